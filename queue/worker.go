package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/queue/internal/run"
	"github.com/spez/spez/queue/internal/store"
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
func (k Kind[T]) Message(value T) (Message, error) { return k.messageWith(value, nil) }

// Send sends a value as a job of this kind. One Message may follow it, to give the job a key, a delay and the like.
func (k Kind[T]) Send(ctx context.Context, q *Queue, value T, with ...Message) error {
	m, err := k.messageWith(value, with)
	if err != nil {
		return q.store.Wrap("send", err)
	}
	return q.Send(ctx, m)
}

// SendTx is like [Kind.Send], and takes effect if tx commits.
func (k Kind[T]) SendTx(
	ctx context.Context, tx *spanner.ReadWriteTransaction, q *Queue, value T, with ...Message,
) error {
	m, err := k.messageWith(value, with)
	if err != nil {
		return q.store.Wrap("send", err)
	}
	return q.SendTx(ctx, tx, m)
}

func (k Kind[T]) messageWith(value T, with []Message) (m Message, err error) {
	if len(with) > 0 {
		m = with[0]
	}
	if len(with) > 1 || m.Payload != nil || m.Kind != "" {
		return m, errors.New("at most one Message may follow the value, with no Payload or Kind of its own")
	}
	m.Kind = k.Name
	m.Payload, err = k.codec().Marshal(value)
	return m, err
}

// Decode returns the value in a payload. Its error is [Permanent].
func (k Kind[T]) Decode(payload []byte) (T, error) {
	return NewTyped(nil, k.codec()).Decode(payload)
}

// KindConfig has what may differ from kind to kind. Zero means as in the worker's [ReceiverConfig].
type KindConfig struct {
	// Concurrency is the most jobs of the kind that this worker runs at one time. Those that would wait
	// long are put off for a moment, so give a kind with a large backlog a queue of its own.
	Concurrency            int
	MaxAttempts            int
	Timeout                time.Duration
	MinBackoff, MaxBackoff time.Duration
	// OnDead is called in the transaction that makes a dead letter of a job, also if its last attempt crashed.
	// So its writes and sends in tx happen exactly once for each dead letter. If it fails, or takes over ten
	// seconds, the job stays delayed, is not handled again, and OnDead is called again after a backoff.
	OnDead func(ctx context.Context, tx *spanner.ReadWriteTransaction, d DeadLetter) error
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
// A job of an unknown kind is set aside, with no attempt lost, for any worker that knows it.
type Worker struct {
	cfg      WorkerConfig
	checked  run.Config
	rules    map[string]*run.Rule // by kind
	handlers map[*run.Rule]Handler
	errs     []error // of Handle
}

// NewWorker returns a Worker with no handlers. It makes no call to Spanner.
func NewWorker(cfg WorkerConfig) (*Worker, error) {
	checked, err := run.Config(cfg.Receiver).Checked()
	if err != nil {
		return nil, fmt.Errorf("queue: %w", err)
	}
	invalid := func(q Weighted) bool { return q.Queue == nil || q.Weight < 0 }
	if len(cfg.Queues) == 0 || slices.ContainsFunc(cfg.Queues, invalid) {
		return nil, errors.New("queue: WorkerConfig.Queues needs a queue, and no weight may be negative")
	}
	for i, q := range cfg.Queues {
		if slices.ContainsFunc(cfg.Queues[:i], func(other Weighted) bool { return other.Queue == q.Queue }) {
			return nil, fmt.Errorf("queue: WorkerConfig.Queues has %s twice", q.Queue.name)
		}
	}
	return &Worker{cfg: cfg, checked: checked, rules: map[string]*run.Rule{}, handlers: map[*run.Rule]Handler{}}, nil
}

// Handle gives a worker the handler of a kind. Call it before [Worker.Run], which reports any
// mistake. The kind with no name takes the messages that have none.
func Handle[T any](w *Worker, k Kind[T], cfg KindConfig, h func(context.Context, *Delivery, T) error) {
	c := w.checked
	c.Concurrency = cmp.Or(cfg.Concurrency, c.Concurrency)
	c.MaxAttempts = cmp.Or(cfg.MaxAttempts, c.MaxAttempts)
	c.Timeout = cmp.Or(cfg.Timeout, c.Timeout)
	c.MaxBackoff = cmp.Or(cfg.MaxBackoff, max(c.MaxBackoff, cfg.MinBackoff))
	c.MinBackoff = cmp.Or(cfg.MinBackoff, min(c.MinBackoff, c.MaxBackoff))
	if _, err := c.Checked(); err != nil {
		w.errs = append(w.errs, fmt.Errorf("queue: kind %q: %w", k.Name, err))
	} else if len(k.Name) > store.MaxLaneText {
		w.errs = append(w.errs, fmt.Errorf("queue: the name of kind %.40q is over %d bytes", k.Name, store.MaxLaneText))
	} else if w.rules[k.Name] != nil {
		w.errs = append(w.errs, fmt.Errorf("queue: kind %q has two handlers", k.Name))
	}
	handler := NewTyped(nil, k.codec()).Handler(h)
	for _, wrap := range slices.Backward(w.cfg.Middleware) {
		handler = wrap(handler)
	}
	rule := c.Rule()
	rule.Slots = &run.Slots{Limit: cfg.Concurrency}
	if cfg.OnDead != nil {
		rule.OnDead = func(ctx context.Context, tx *spanner.ReadWriteTransaction, l *run.Lease, reason string) error {
			return cfg.OnDead(ctx, tx, DeadLetter{envelopeOf(l.Row), int(l.Row.Attempts), reason, time.Now()})
		}
	}
	w.rules[k.Name], w.handlers[rule] = rule, handler
}

// Run works as [Receiver.Run] does, on all the queues.
func (w *Worker) Run(ctx context.Context) error {
	if err := errors.Join(w.errs...); err != nil {
		return err
	}
	// Jobs must be waiting at the gate for it to have a choice, and those that wait for their kind must keep no
	// others out.
	cfg := w.checked
	cfg.Concurrency *= min(len(w.cfg.Queues), 2)
	rules := run.Rules{For: func(kind string) *run.Rule { return w.rules[kind] }}
	rules.Kinds = append([]string{}, slices.Sorted(maps.Keys(w.rules))...)
	rules.Strictest.MaxAttempts, rules.Laxest.MaxAttempts = math.MaxInt, 1
	for _, rule := range w.rules {
		cfg.Concurrency += rule.Slots.Limit
		if n := rule.MaxAttempts; n == Unlimited {
			rules.Laxest.MaxAttempts = math.MaxInt
		} else if n > 1 { // a single attempt leaves no time to find the job that crashes the process
			rules.Strictest.MaxAttempts = min(rules.Strictest.MaxAttempts, n)
			rules.Laxest.MaxAttempts = max(rules.Laxest.MaxAttempts, n)
		}
	}
	var weights []int
	for _, q := range w.cfg.Queues {
		weights = append(weights, cmp.Or(q.Weight, 1))
	}
	group, ctx := errgroup.WithContext(ctx)
	for i, gate := range run.NewGates(w.checked.Concurrency, weights) {
		r := w.cfg.Queues[i].Queue.newReceiver(cfg, rules, gate)
		group.Go(func() error {
			return r.Run(ctx, func(ctx context.Context, d *Delivery) error { return w.handlers[d.lease.Rule](ctx, d) })
		})
	}
	return group.Wait()
}
