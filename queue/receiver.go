package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/run"
)

// Unlimited lifts the limit of MaxAttempts or Timeout.
const Unlimited = -1

// ReceiverConfig configures a [Receiver]. Zero means the default.
type ReceiverConfig struct {
	// Concurrency is the most handler calls at one time. The default is 10.
	Concurrency int
	// BatchSize is the most messages in a batch for RunBatch, and in one claim for Run.
	// By default a batch has 100, and a claim from 100 to 8,000: more if Spanner is far away.
	// A receiver claims ahead only what it expects to start within a second.
	BatchSize int
	// BatchBytes is the most bytes in a batch of more than one message. The default
	// is MaxBufferBytes.
	BatchBytes int
	// BatchWait is how long RunBatch holds a batch's first message while it waits
	// for more. By default it does not wait.
	BatchWait time.Duration
	// MaxPerGroup is the most messages of one group in a batch or a Claim, up to
	// 1,000. They are consecutive and in order, and no other receiver has any of
	// that group meanwhile. The default is 1, which is also what Run always takes.
	MaxPerGroup int
	// MaxBufferBytes is the most bytes of messages held at one time, except that a
	// larger message is taken alone. The default is 64 MiB.
	MaxBufferBytes int
	// PollInterval, if set, is the longest pause between this receiver's looks at an idle queue. By
	// default all idle receivers take turns, at 18 looks a second in all, so that a job starts at once.
	PollInterval time.Duration
	// LeaseDuration is how long a claim lasts unless renewed, and so how long a
	// crashed receiver's messages wait. The default is 30s, and the least 100ms.
	LeaseDuration time.Duration
	// Timeout ends a handler's context and the renewal of its leases. The default
	// is 10 minutes; [Unlimited] is allowed.
	Timeout time.Duration
	// MaxAttempts is how many attempts fail before a message becomes a dead letter.
	// The default is 20; [Unlimited] is allowed.
	MaxAttempts int
	// MinBackoff is the pause after a first failure. It doubles with each further
	// one up to MaxBackoff, and up to a quarter is added at random. The defaults
	// are 1s and 10 minutes.
	MinBackoff, MaxBackoff time.Duration
	// GracePeriod is how long running handlers may go on after a stop. The default
	// is 20s.
	GracePeriod time.Duration
	// Once makes Run and RunBatch return when they hold nothing and nothing is due.
	Once bool
	// Name is shown as [Job.Worker]. The default is the host's name and the process's ID.
	Name string
}

// Receiver takes messages from a queue. It is safe for concurrent use, and any
// number of receivers, in any number of processes, may share a queue.
type Receiver struct {
	q   *Queue
	run *run.Receiver
}

// NewReceiver returns a receiver for q. It makes no call to Spanner.
func (q *Queue) NewReceiver(cfg ReceiverConfig) (*Receiver, error) {
	checked, err := run.Config(cfg).Checked()
	if err != nil {
		return nil, fmt.Errorf("queue %s: %w", q.name, err)
	}
	rule := checked.Rule()
	rules := run.Rules{For: func(string) *run.Rule { return rule }, Strictest: rule.Policy, Laxest: rule.Policy}
	return q.newReceiver(checked, rules, nil), nil
}

func (q *Queue) newReceiver(cfg run.Config, rules run.Rules, gate *run.Gate) *Receiver {
	parts := run.Queue{Store: q.store, Log: q.log, Telemetry: q.tel, Fire: q.fire}
	return &Receiver{q, run.New(parts, cfg, rules, gate)}
}

// Handler handles one message. Returning nil acknowledges it. An error or a
// panic is a failed attempt; see also [Permanent] and [Snooze].
//
// The context ends at the Timeout, at the end of the GracePeriod, or with the
// cause [ErrClaimLost] when the lease could not be kept.
type Handler func(context.Context, *Delivery) error

// BatchHandler is like [Handler] for a batch, in which each group's messages are
// in order. Its result applies to every message not given to [Delivery.Fail].
type BatchHandler func(context.Context, []*Delivery) error

// Run hands due messages to h, and renews their leases while it works. It waits
// out Spanner's outages, and fails only if the queue is missing or unusable.
//
// When ctx ends, Run gives back the messages that it has not started, lets
// running handlers go on for the GracePeriod, and then cancels them. It returns
// nil once their results are stored, and waits at most five seconds for a cancelled one.
func (r *Receiver) Run(ctx context.Context, h Handler) error {
	return r.receive(ctx, false, func(ctx context.Context, ds []*Delivery) error { return h(ctx, ds[0]) })
}

// RunBatch is like [Receiver.Run], with a batch for each call. A message that has
// used half its attempts comes in a batch of its own, so that one bad message
// does not make dead letters of its neighbours.
func (r *Receiver) RunBatch(ctx context.Context, h BatchHandler) error {
	return r.receive(ctx, true, h)
}

func (r *Receiver) receive(ctx context.Context, batches bool, h BatchHandler) error {
	stop, err := r.q.ObserveDepth()
	if err != nil {
		return err
	}
	defer stop()
	return r.run.Run(ctx, batches, func(ctx context.Context, leases []*run.Lease) error {
		return h(ctx, r.deliveries(leases))
	})
}

// Claim takes up to n due messages, for callers who want a loop of their own.
// It does not wait: an empty result means that nothing is due. The messages come
// in the order sent, and total at most MaxBufferBytes unless there is only one.
//
// Each is the caller's for LeaseDuration. Settle it with [Receiver.Ack],
// [Receiver.AckTx], [Receiver.Nack] or [Receiver.Release], or keep it longer with
// [Receiver.Extend]. Otherwise the attempt fails, and it is delivered again.
func (r *Receiver) Claim(ctx context.Context, n int) ([]*Delivery, error) {
	if n < 1 {
		return nil, r.q.store.Wrap("claim", fmt.Errorf("cannot claim %d messages: ask for at least 1", n))
	}
	leases, err := r.run.Claim(ctx, n)
	return r.deliveries(leases), err
}

// Ack removes messages from the queue, in as few commits as Spanner allows.
//
// Like Nack, Release and Extend, it deals with every message that is still held,
// and returns [ErrClaimLost] if any was not. After any other error it is safe to
// call again.
func (r *Receiver) Ack(ctx context.Context, ds ...*Delivery) error {
	return r.run.Ack(ctx, leasesOf(ds))
}

// Nack ends an attempt as a handler does by returning cause: the messages come
// again after a backoff, or become dead letters. The cause may be [Permanent] or
// a [Snooze].
func (r *Receiver) Nack(ctx context.Context, cause error, ds ...*Delivery) error {
	return r.run.Nack(ctx, cmp.Or(cause, errors.New("no reason given")), leasesOf(ds))
}

// Release gives messages back at once, and does not count the attempt.
func (r *Receiver) Release(ctx context.Context, ds ...*Delivery) error {
	return r.run.Release(ctx, leasesOf(ds))
}

// Extend makes the messages' leases last for at least d from now. Handlers need
// not call it.
func (r *Receiver) Extend(ctx context.Context, d time.Duration, ds ...*Delivery) error {
	return r.run.Extend(ctx, d, leasesOf(ds))
}

// AckTx is [Delivery.AckTx] for many messages, with the round trips of one. If
// any claim was lost, none is acknowledged.
func (r *Receiver) AckTx(ctx context.Context, tx *spanner.ReadWriteTransaction, ds ...*Delivery) error {
	return r.run.AckTx(ctx, tx, leasesOf(ds))
}
