package consumer

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/queue"
)

// WatchConfig configures [Watch]. The zero value will do.
type WatchConfig struct {
	// MaxWait, if set, makes the sequence yield a nil event and a nil error
	// whenever nothing has arrived for this long.
	MaxWait time.Duration
	// OnStart is called once every event sent from now on will be seen.
	OnStart func()
	// OnJob, if set, is called with each message of a queue that does not claim to be an event,
	// in place of an error that is [ErrUndecodable]. An error from it ends the sequence.
	OnJob func(queue.Envelope) error
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
}

// Watch yields the events that are sent while the loop runs, in order per row.
// It needs no set-up, remembers nothing and takes nothing from any consumer: on
// Pub/Sub it makes a subscription of its own and removes it afterwards, and a
// queue it only reads.
//
// The sequence goes on after an error that is [ErrUndecodable]. It ends after any
// other, and with no error when ctx ends.
func Watch(ctx context.Context, source Source, cfg WatchConfig) iter.Seq2[*Event, error] {
	if cfg.OnStart == nil {
		cfg.OnStart = func() {}
	}
	return func(yield func(*Event, error) bool) {
		log := cmp.Or(cfg.Logger, slog.Default())
		w := &watcher{source: source, cfg: cfg, log: log, messages: make(chan queue.Envelope)}
		if err := w.run(ctx, yield); err != nil && ctx.Err() == nil {
			yield(nil, err)
		}
	}
}

type watcher struct {
	source   Source
	cfg      WatchConfig
	log      *slog.Logger
	messages chan queue.Envelope // from Pub/Sub, the Key is the message's ID
}

// run returns nil if yield asks for no more.
func (w *watcher) run(ctx context.Context, yield func(*Event, error) bool) error {
	if !w.source.valid() {
		return errors.New("consumer: Watch needs a Source with a client and a name")
	}
	if err := w.findTopic(ctx); err != nil {
		return err
	}
	reader, err := newReader(w.source, w.log, func(context.Context, error) {})
	if err != nil {
		return err
	}
	feed := w.feedFromTopic
	if w.source.spanner != nil {
		feed = w.feedFromQueue
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel(nil)
	wg.Go(func() { cancel(feed(ctx)) })
	for {
		var idle <-chan time.Time
		if w.cfg.MaxWait > 0 {
			idle = time.After(w.cfg.MaxWait)
		}
		var e *Event
		var err error
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-idle:
		case m := <-w.messages:
			if w.cfg.OnJob != nil && w.source.spanner != nil && m.Attributes[event.AttrID] == "" {
				if err := w.cfg.OnJob(m); err != nil {
					return err
				}
				continue
			}
			if e, err = reader.open(ctx, m); err != nil && !errors.Is(err, ErrUndecodable) {
				return cmp.Or(context.Cause(ctx), err)
			}
		}
		if !yield(e, err) {
			return nil
		}
	}
}

func (r *reader) open(ctx context.Context, m queue.Envelope) (e *Event, err error) {
	e = &Event{Attempt: 1}
	if e.Event, err = parse(m.Attributes, m.Payload); err == nil {
		err = r.complete(ctx, e)
	}
	if err != nil {
		return nil, fmt.Errorf("message %s: %w", m.Key, err)
	}
	return e, nil
}

// findTopic replaces a subscription with its topic, to leave its messages alone.
func (w *watcher) findTopic(ctx context.Context) error {
	client := w.source.pubsub
	if client == nil || w.source.topic {
		return nil
	}
	sub, err := client.SubscriptionAdminClient.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: w.source.String()})
	if err != nil {
		return fmt.Errorf("find the topic of %s: %w", w.source, err)
	}
	w.source = Topic(client, sub.GetTopic())
	return nil
}

func (w *watcher) pass(ctx context.Context, m queue.Envelope) {
	select {
	case w.messages <- m:
	case <-ctx.Done():
	}
}

func (w *watcher) feedFromTopic(ctx context.Context) error {
	client := w.source.pubsub
	sub := subscription.Durable(client, "spez-watch-"+strings.ToLower(rand.Text()), w.source.name)
	// In case this process cannot clean up. A day is the least that Pub/Sub allows.
	sub.ExpirationPolicy.Ttl = durationpb.New(24 * time.Hour)
	sub.MessageRetentionDuration = durationpb.New(time.Hour)
	_, err := subscription.Create(ctx, client, sub)
	if err == nil || ctx.Err() != nil { // an interrupted call may have created it
		defer func() {
			if err := deleteSubscription(ctx, client, sub.GetName()); err != nil {
				w.log.Warn("a temporary subscription is left, and expires in a day", "error", err)
			}
		}()
	}
	if err != nil {
		return err
	}
	w.cfg.OnStart()
	return subscription.Receive(ctx, client, sub.GetName(), subscription.Limits{Messages: minHeld, Bytes: 16 << 20}, func(m *subscription.Message) {
		w.pass(ctx, queue.Envelope{Key: m.ID, Attributes: m.Attributes, Payload: m.Data})
		m.Ack()
	})
}

func (w *watcher) feedFromQueue(ctx context.Context) error {
	q, err := queue.New(queue.Config{Client: w.source.spanner, Name: w.source.name, Logger: w.log})
	if err != nil {
		return err
	}
	if err := q.Check(ctx); err != nil {
		return err
	}
	now, err := spannerTime(ctx, w.source.spanner)
	if err != nil {
		return err
	}
	w.cfg.OnStart()
	return q.Watch(ctx, now, func(m queue.Envelope) error {
		w.pass(ctx, m)
		return ctx.Err()
	})
}

// spannerTime returns a time before every commit to come, which this host's
// clock cannot promise.
func spannerTime(ctx context.Context, client *spanner.Client) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	tx := client.Single()
	rows := tx.QueryWithOptions(ctx, spanner.NewStatement("SELECT 1"), spanner.QueryOptions{RequestTag: "spez-watch"})
	if err := rows.Do(func(*spanner.Row) error { return nil }); err != nil {
		return time.Time{}, fmt.Errorf("read the time from %s: %w", client.DatabaseName(), err)
	}
	return tx.Timestamp()
}
