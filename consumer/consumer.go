// Package consumer gives an application the changes that Spez captures, decoded,
// with the same code from a Pub/Sub subscription or a Spez queue.
//
// [Watch] shows new events and remembers nothing. A [Consumer] is for work that
// must be done: it acknowledges an event only after its handler has succeeded or
// the event has become a dead letter. Events of one row reach the handler in
// order and one call at a time. An event can come more than once; [ExactlyOnce] makes
// its writes to Spanner happen exactly once.
package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/queue"
)

// Unlimited lifts the limit of MaxAttempts or Timeout.
const Unlimited = queue.Unlimited

// Handler handles one event. Returning nil acknowledges it. An error or a panic
// is a failed attempt, which is repeated unless the error is [Permanent].
type Handler func(context.Context, *Event) error

// BatchHandler is like [Handler] for a batch, in which the events of a row are in
// order. A batch that fails is halved until the events at fault stand alone, and
// only they lose an attempt. So a call that fails must be safe to repeat.
type BatchHandler func(context.Context, []*Event) error

// Permanent marks a failure that no retry can mend. The event becomes a dead
// letter at once.
func Permanent(err error) error { return failure.Permanent(err) }

// Config configures a [Consumer]. Zero means the default.
type Config struct {
	// Source is a [Subscription] or a [Queue]. Required.
	Source Source
	// DeadLetterTopic takes a subscription's dead letters. Without it, one stops
	// the consumer and stays in the subscription. A queue keeps its own.
	DeadLetterTopic string

	// Concurrency is the most handler calls at one time. The default is 10.
	Concurrency int
	// BatchSize and BatchBytes bound a batch; a larger event goes alone. The
	// defaults are 100, and a quarter of MaxBufferBytes.
	BatchSize, BatchBytes int
	// BatchWait is how long an event waits for its batch to fill. The default is 100ms.
	BatchWait time.Duration
	// MaxBufferBytes bounds the messages that are held and not yet acknowledged.
	// The Pub/Sub client may read as much again ahead. The default is 64 MiB.
	MaxBufferBytes int

	// Timeout ends the context of a handler call. The row waits until the call has
	// returned. The default is 10 minutes; [Unlimited] is allowed.
	Timeout time.Duration
	// MaxAttempts is how many attempts fail before an event becomes a dead letter.
	// The default is 20; [Unlimited] is allowed.
	MaxAttempts int
	// MinBackoff is the pause after a first failure. It doubles with each further
	// one up to MaxBackoff. The defaults are 1s and 10 minutes.
	MinBackoff, MaxBackoff time.Duration
	// GracePeriod is how long running handlers may go on after a stop. The default is 20s.
	GracePeriod time.Duration

	// LeaseDuration is how long the events of a consumer that has died wait for
	// another. The default is 30s. On Pub/Sub it is kept from 10s to 10 minutes.
	LeaseDuration time.Duration
	// PollInterval, if set, is the longest pause between looks at an idle queue. By default
	// all idle receivers take turns, so that an event is handled at once.
	PollInterval time.Duration

	// OnStart is called when the source has been checked and receiving begins.
	OnStart func()
	// OnStop is called last, if OnStart was due, with the error that Run returns,
	// or after a clean stop with the cause of its context's end.
	OnStop func(reason error)
	// OnError is told of failures outside the handler that the consumer outlives,
	// such as an undecodable message or a schema that cannot be fetched just now.
	// Calls may be concurrent.
	OnError func(error)

	// Logger defaults to [slog.Default]. It gets handlers' errors, and never a row.
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

func (c Config) withDefaults() Config {
	c.Concurrency = cmp.Or(c.Concurrency, 10)
	c.MaxBufferBytes = cmp.Or(c.MaxBufferBytes, 64<<20)
	c.BatchSize = cmp.Or(c.BatchSize, 100)
	c.BatchBytes = cmp.Or(c.BatchBytes, max(c.MaxBufferBytes/4, 1))
	c.BatchWait = cmp.Or(c.BatchWait, 100*time.Millisecond)
	c.Timeout = cmp.Or(c.Timeout, 10*time.Minute)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 20)
	c.MaxBackoff = cmp.Or(c.MaxBackoff, max(c.MinBackoff, 10*time.Minute))
	c.MinBackoff = cmp.Or(c.MinBackoff, min(c.MaxBackoff, time.Second))
	c.GracePeriod = cmp.Or(c.GracePeriod, 20*time.Second)
	c.LeaseDuration = cmp.Or(c.LeaseDuration, 30*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.OnStart == nil {
		c.OnStart = func() {}
	}
	if c.OnStop == nil {
		c.OnStop = func(error) {}
	}
	if c.OnError == nil {
		c.OnError = func(error) {}
	}
	return c
}

func (c Config) validate() error {
	var errs []error
	need := func(ok bool, field, rule string) {
		if !ok {
			errs = append(errs, fmt.Errorf("%s must %s", "Config."+field, rule))
		}
	}
	need(c.Source.valid(), "Source", "come from Subscription or Queue, with a client and a name")
	need(!c.Source.topic, "Source", "not be a Topic, which remembers nothing: see CreateSubscription")
	need(c.DeadLetterTopic == "" || c.Source.spanner == nil, "DeadLetterTopic", "be empty for a queue, which keeps its own dead letters")
	need(c.Concurrency > 0, "Concurrency", "not be negative")
	need(c.MaxBufferBytes > 0, "MaxBufferBytes", "not be negative")
	need(c.BatchSize > 0, "BatchSize", "not be negative")
	need(c.BatchBytes > 0 && c.BatchBytes <= c.MaxBufferBytes, "BatchBytes", "be from 1 to MaxBufferBytes")
	need(c.BatchWait > 0, "BatchWait", "not be negative")
	need(c.Timeout >= Unlimited, "Timeout", "be positive or Unlimited")
	need(c.MaxAttempts >= Unlimited, "MaxAttempts", "be positive or Unlimited")
	need(c.MinBackoff > 0, "MinBackoff", "not be negative")
	need(c.MaxBackoff >= c.MinBackoff, "MaxBackoff", "be at least MinBackoff")
	need(c.GracePeriod > 0, "GracePeriod", "not be negative")
	need(c.LeaseDuration > 0, "LeaseDuration", "not be negative")
	return errors.Join(errs...)
}

// Consumer handles the events of a subscription or a queue. Consumers of one
// source, in any number of processes, share its events.
type Consumer struct {
	cfg      Config
	log      *slog.Logger
	tel      *telemetry
	queue    *queue.Queue // nil for a subscription, as is receiver
	receiver *queue.Receiver
}

// New returns a Consumer. It makes no call to the source.
func New(cfg Config) (*Consumer, error) {
	cfg = cfg.withDefaults()
	err := cfg.validate()
	c := &Consumer{cfg: cfg, log: cfg.Logger.With("source", cfg.Source.name)}
	if err == nil {
		c.tel, err = newTelemetry(cfg)
	}
	if err == nil && cfg.Source.spanner != nil {
		err = c.openQueue()
	}
	if err != nil {
		return nil, fmt.Errorf("consumer: %w", err)
	}
	return c, nil
}

// Run hands events to h until ctx ends. It waits out outages, and fails if the
// source is unusable, an event comes from a newer release of Spez, or a dead
// letter has nowhere to go.
//
// At a stop it starts no more calls, lets those running go on for the GracePeriod
// and then cancels them. It returns when they have, and gives back every event
// that was not handled.
func (c *Consumer) Run(ctx context.Context, h Handler) error {
	return c.run(ctx, false, func(ctx context.Context, events []*Event) error { return h(ctx, events[0]) })
}

// RunBatch is like [Consumer.Run], with a batch for each call.
func (c *Consumer) RunBatch(ctx context.Context, h BatchHandler) error {
	return c.run(ctx, true, h)
}

func (c *Consumer) run(ctx context.Context, batches bool, h BatchHandler) error {
	reader, err := newReader(c.cfg.Source, c.log, c.report)
	if err != nil {
		return err
	}
	r := &run{Consumer: c, reader: reader, handler: h, batches: batches}
	check, receive := r.checkSubscription, r.receiveSubscription
	if c.queue != nil {
		check, receive = c.queue.Check, r.receiveQueue
	}
	if err := check(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}

	intake, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	r.stop = stop
	c.cfg.OnStart()
	r.fail(receive(intake))
	c.cfg.OnStop(cmp.Or(r.failure, context.Cause(ctx)))
	return r.failure
}

// report tells of a failure outside the handler that the consumer outlives.
func (c *Consumer) report(ctx context.Context, err error) {
	c.tel.errors.Add(ctx, 1, c.tel.labels)
	c.cfg.OnError(err)
}
