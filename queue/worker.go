package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// Kind is a kind of job, whose payloads are values of type T. Senders and workers share it.
type Kind[T any] struct {
	Name string
	// Codec is [JSON] by default.
	Codec Codec[T]
}

func (k Kind[T]) codec() Codec[T] {
	if k.Codec == nil {
		return JSON[T]()
	}
	return k.Codec
}

// Message returns a message of this kind, whose other fields the caller may set.
func (k Kind[T]) Message(value T) (Message, error) {
	payload, err := k.codec().Marshal(value)
	return Message{Kind: k.Name, Payload: payload}, err
}

// Decode returns the value in a payload. Its error is [Permanent].
func (k Kind[T]) Decode(payload []byte) (T, error) {
	return (&Typed[T]{codec: k.codec()}).Decode(payload)
}

// KindConfig has what may differ from kind to kind. Zero means as in the worker's [ReceiverConfig].
type KindConfig struct {
	// Concurrency is the most jobs of the kind that this worker runs at one time. Those that would wait
	// long are put off for a moment, so give a kind with a large backlog a queue of its own.
	Concurrency            int
	MaxAttempts            int
	Timeout                time.Duration
	MinBackoff, MaxBackoff time.Duration
}

// Weighted is a queue and its share of a worker. The default Weight is 1.
type Weighted struct {
	Queue  *Queue
	Weight int
}

// WorkerConfig configures a [Worker].
type WorkerConfig struct {
	// Queues are served by weight while more than one has due jobs. One at least is required.
	Queues []Weighted
	// Middleware goes around every handler, the first outermost.
	Middleware []func(Handler) Handler
	// Receiver holds for each queue, except that its Concurrency is for all together.
	Receiver ReceiverConfig
}

// Worker receives from one or more queues, and hands each job to the handler of its kind.
// A job of an unknown kind is put off, with no attempt lost, until a worker that knows it runs.
type Worker struct {
	cfg   WorkerConfig
	kinds map[string]*kind
	errs  []error // of Handle
	gate  gate

	warnedAt atomic.Int64 // of an unknown kind, in Unix seconds
}

type kind struct {
	handler Handler
	policy  policy
	timeout time.Duration
	slots   kindSlots
}

// NewWorker returns a Worker with no handlers. It makes no call to Spanner.
func NewWorker(cfg WorkerConfig) (*Worker, error) {
	batchSize := cfg.Receiver.BatchSize
	cfg.Receiver = cfg.Receiver.withDefaults()
	if err := cfg.Receiver.validate(); err != nil {
		return nil, fmt.Errorf("queue: %w", err)
	}
	cfg.Receiver.BatchSize = batchSize // left at zero, it lets claims grow
	if len(cfg.Queues) == 0 || slices.ContainsFunc(cfg.Queues, func(q Weighted) bool { return q.Queue == nil || q.Weight < 0 }) {
		return nil, errors.New("queue: WorkerConfig.Queues needs a queue, and no weight may be negative")
	}
	w := &Worker{cfg: cfg, kinds: map[string]*kind{}, gate: gate{free: cfg.Receiver.Concurrency, shares: map[*Queue]*share{}}}
	for _, q := range cfg.Queues {
		if w.gate.shares[q.Queue] != nil {
			return nil, fmt.Errorf("queue: WorkerConfig.Queues has %s twice", q.Queue.name)
		}
		w.gate.shares[q.Queue] = &share{stride: 1 / float64(cmp.Or(q.Weight, 1))}
	}
	return w, nil
}

// Handle gives a worker the handler of a kind. Call it before [Worker.Run], which reports any
// mistake. The kind with no name takes the messages that have none.
func Handle[T any](w *Worker, k Kind[T], cfg KindConfig, h func(context.Context, *Delivery, T) error) {
	c := w.cfg.Receiver.withDefaults()
	c.MaxAttempts, c.Timeout, c.Concurrency = cmp.Or(cfg.MaxAttempts, c.MaxAttempts), cmp.Or(cfg.Timeout, c.Timeout), cmp.Or(cfg.Concurrency, c.Concurrency)
	c.MaxBackoff = cmp.Or(cfg.MaxBackoff, max(c.MaxBackoff, cfg.MinBackoff))
	c.MinBackoff = cmp.Or(cfg.MinBackoff, min(c.MinBackoff, c.MaxBackoff))
	if err := c.validate(); err != nil {
		w.errs = append(w.errs, fmt.Errorf("queue: kind %q: %w", k.Name, err))
	} else if w.kinds[k.Name] != nil {
		w.errs = append(w.errs, fmt.Errorf("queue: kind %q has two handlers", k.Name))
	}
	handler := (&Typed[T]{codec: k.codec()}).Handler(h)
	for _, wrap := range slices.Backward(w.cfg.Middleware) {
		handler = wrap(handler)
	}
	w.kinds[k.Name] = &kind{handler: handler, policy: c.policy(), timeout: c.Timeout, slots: kindSlots{limit: cfg.Concurrency}}
}

// Run works as [Receiver.Run] does, on all the queues.
func (w *Worker) Run(ctx context.Context) error {
	if err := errors.Join(w.errs...); err != nil {
		return err
	}
	// Jobs must be waiting at the gate for it to have a choice, and those that wait for their kind must keep no others out.
	cfg := w.cfg.Receiver
	cfg.Concurrency *= min(len(w.cfg.Queues), 2)
	fewest, most := math.MaxInt, 1
	for _, k := range w.kinds {
		cfg.Concurrency += k.slots.limit
		if n := k.policy.MaxAttempts; n == Unlimited {
			most = math.MaxInt
		} else if n > 1 { // a single attempt leaves no time to find the job that crashes the process
			fewest, most = min(fewest, n), max(most, n)
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, q := range w.cfg.Queues {
		r, _ := q.Queue.NewReceiver(cfg) // NewWorker has checked it
		r.worker, r.policy.fewest, r.policy.most = w, fewest, most
		group.Go(func() error {
			return r.Run(ctx, func(ctx context.Context, d *Delivery) error { return d.kind.handler(ctx, d) })
		})
	}
	return group.Wait()
}

// kindOf returns nil if there is no worker, or it does not know the kind.
func (w *Worker) kindOf(name string) *kind {
	if w == nil {
		return nil
	}
	return w.kinds[name]
}

// enter waits for a job's turn. Its error is a [Snooze].
func (w *Worker) enter(ctx context.Context, d *Delivery, queued func()) (leave func(), err error) {
	if d.kind == nil {
		if last, now := w.warnedAt.Load(), time.Now().Unix(); now-last >= 60 && w.warnedAt.CompareAndSwap(last, now) {
			d.receiver.log.WarnContext(ctx, "jobs of a kind that this worker does not know wait for one that does", "kind", d.Kind)
		}
		return nil, Snooze(10 * w.cfg.Receiver.PollInterval)
	}
	return w.gate.enter(ctx, d.receiver.q, &d.kind.slots, queued)
}

func (d *Delivery) policy() policy {
	if d.kind != nil {
		return d.kind.policy
	}
	return d.receiver.policy
}

func (d *Delivery) timeout() time.Duration {
	if d.kind != nil {
		return d.kind.timeout
	}
	return d.receiver.cfg.Timeout
}
