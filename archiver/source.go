package archiver

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/schemastore/pubsubschemas"
	"github.com/spez/spez/schemastore/spannerschemas"
)

// inboxSize is how many of the messages held may wait to be encoded.
const inboxSize = 1024

// source is a subscription or a queue. run feeds a roller until ctx ends, and
// closes it while its acknowledgements can still be sent.
type source struct {
	name string
	run  func(ctx context.Context, r *roller) error
}

func (w *Writer) subscriptionSource(id string) source {
	name := subscription.Name(w.cfg.PubSub, id)
	return source{name: name, run: func(ctx context.Context, r *roller) error {
		schemas, err := pubsubschemas.Beside(w.cfg.PubSub.TopicAdminClient, name)
		if err != nil {
			return err
		}
		r.start(archive.NewEncoder(schemas))

		receiving, stop := context.WithCancel(context.WithoutCancel(ctx))
		defer stop()
		defer r.closeAt(ctx, stop)()
		limits := subscription.Limits{Messages: w.share / minCharge, Bytes: w.share}
		add, stopAdding := r.adder(ctx)
		defer stopAdding()
		err = subscription.Receive(receiving, w.cfg.PubSub, name, limits, func(m *subscription.Message) {
			msg := message{id: m.ID, attrs: m.Attributes, data: m.Data, size: m.Size, stored: m.Ack}
			m.Attributes, m.Data = nil, nil
			add(msg) // one that is not taken goes back when receiving ends
		})
		if status.Code(err) == codes.NotFound {
			err = fmt.Errorf("%w; spez setup creates it", err)
		}
		return err
	}}
}

// adder returns a function that adds messages, in order, on one lasting goroutine.
// Pub/Sub's client starts a goroutine for each message, and growing that one's stack
// for the encoder would cost more than the encoding.
func (r *roller) adder(ctx context.Context) (add func(message), stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	inbox := make(chan message, inboxSize)
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			select {
			case m := <-inbox:
				r.add(ctx, m)
			case <-ctx.Done():
				return
			}
		}
	})
	add = func(m message) {
		select {
		case inbox <- m:
		case <-ctx.Done():
		}
	}
	return add, func() { cancel(); wg.Wait() }
}

// A queue's handler waits until its batch is stored, so many run at once. A roll
// takes at most half of them by size and a quarter by time, which leaves some to
// receive while it is uploaded.
const queueHandlers = 64

func (w *Writer) queueSource(name string) (source, error) {
	cfg := w.cfg
	q, err := queue.New(queue.Config{Client: cfg.Spanner, Name: name, Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider})
	if err != nil {
		return source{}, err
	}
	receiver, err := q.NewReceiver(queue.ReceiverConfig{
		Concurrency: queueHandlers, BatchSize: w.share / minCharge / queueHandlers, BatchWait: cfg.RollInterval / (queueHandlers / 4),
		MaxBufferBytes: w.share, MaxPerGroup: 1000, LeaseDuration: cfg.LeaseDuration, GracePeriod: cfg.GracePeriod,
		// No message is at fault for an outage of Storage, however long.
		MaxAttempts: queue.Unlimited, Timeout: queue.Unlimited,
	})
	return source{name: name, run: func(ctx context.Context, r *roller) error {
		r.start(archive.NewEncoder(spannerschemas.New(cfg.Spanner)))
		defer r.closeAt(ctx, func() {})()
		return receiver.RunBatch(ctx, func(handling context.Context, ds []*queue.Delivery) error {
			return r.addAndWait(ctx, handling, ds)
		})
	}}, err
}

// addAndWait returns nil, which acknowledges the batch, once all of it is stored.
func (r *roller) addAndWait(intake, handling context.Context, ds []*queue.Delivery) error {
	var stored atomic.Int64
	all := make(chan struct{})
	count := func() {
		if stored.Add(1) == int64(len(ds)) {
			close(all)
		}
	}
	for _, d := range ds {
		m := message{id: d.Key, attrs: d.Attributes, data: d.Payload, size: len(d.Payload) + len(d.Key) + len(d.Group), stored: count}
		for k, v := range d.Attributes {
			m.size += len(k) + len(v)
		}
		if !r.add(intake, m) {
			return queue.Snooze(0)
		}
	}
	select {
	case <-all:
		return nil
	case <-r.closed:
	case <-handling.Done():
	}
	if stored.Load() == int64(len(ds)) {
		return nil
	}
	return queue.Snooze(0)
}

// closeAt closes r when ctx ends, and then calls after. The function that it
// returns does so at once if that is still to come, and waits for it.
func (r *roller) closeAt(ctx context.Context, after func()) func() {
	closeNow := sync.OnceFunc(func() {
		r.close()
		after()
	})
	stop := context.AfterFunc(ctx, closeNow)
	return func() {
		stop()
		closeNow()
	}
}
