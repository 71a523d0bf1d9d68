package run

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/internal/grace"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

// shutdownTimeout bounds each wait that follows the grace period: for handlers to return, and for the last commits.
const shutdownTimeout = 5 * time.Second

// Handler handles one message, or a batch.
type Handler func(context.Context, []*Lease) error

// Run hands due messages to h until ctx ends, and then stops in two stages.
func (r *Receiver) Run(ctx context.Context, batches bool, h Handler) error {
	// A stop must not cut a claim or a settlement short: messages would wait for their leases, and lose an attempt.
	calls, cancelCalls := context.WithCancel(context.WithoutCancel(ctx))
	intake, stop := context.WithCancel(ctx)
	work, cancelWork := grace.Context(intake, r.cfg.GracePeriod, errStopped)
	defer cancelWork()

	keeper := &renewer{lease: r.cfg.LeaseDuration, recheck: make(chan struct{}, 1), held: map[*Lease]bool{}}
	p := &pool{size: r.cfg.Concurrency, changed: make(chan struct{}, 1), running: map[*call]bool{}, results: verdicts{}}
	p.handle = func(c *call) error { return r.enter(intake, c, p.changed, h) }
	l := &loop{
		cfg: r.cfg, receiver: r, pool: p, keeper: keeper, calls: calls, work: work,
		outage: outage.New(r.queue.Log, "receive"), ended: make(chan func() error, 2), results: verdicts{},
		mostClaimed: cmp.Or(r.cfg.BatchSize, claim.MaxClaim),
	}
	l.presence = &presence{worker: store.Worker{
		ID: rand.Int64(), Name: r.cfg.Name, Kinds: r.taker.rules.Kinds, Shares: r.cfg.PollInterval == 0,
		StartedAt: time.Now(),
	}}
	if batches {
		l.batch.size, l.mostClaimed = cmp.Or(r.cfg.BatchSize, defaultBatch), claim.MaxClaim
	}

	var background sync.WaitGroup
	background.Go(func() {
		keeper.run(calls, r.renew, outage.New(r.queue.Log, "renew leases"), func() { p.cancelLapsed(time.Now()) })
	})
	background.Go(func() { // it does no I/O, so a renewal that hangs cannot keep a handler running past its lease
		for tick := r.cfg.LeaseDuration / 16; gax.Sleep(calls, tick) == nil; {
			p.cancelLapsed(time.Now().Add(tick))
		}
	})
	background.Go(func() {
		for ok := true; ok; ok = gax.Sleep(intake, store.FloorPeriod) == nil {
			r.finder.raiseFloors(intake)
		}
	})
	if !r.cfg.Once {
		background.Go(func() { l.presence.run(intake, r.queue.Store) })
	}
	err := l.receive(intake)
	stop()
	l.finish(cancelCalls)
	cancelCalls()
	background.Wait()
	return err
}

func (r *Receiver) renew(ctx context.Context, vs verdicts) error {
	err := r.settler.settle(ctx, r.settler.renewals, vs)
	if err != nil && ctx.Err() == nil {
		r.queue.Telemetry.Failed(ctx)
	}
	return err
}

// enter calls the handler once it is the call's turn at the gate.
func (r *Receiver) enter(intake context.Context, c *call, changed chan struct{}, h Handler) error {
	first := c.leases[0]
	if r.gate != nil {
		leave, err := r.gate.enter(intake, first.Rule.Slots, func() { signal(changed) })
		if err != nil {
			first.change(func(s *status) { s.deferred = true })
			return err
		}
		signal(changed) // its place in the line is free
		defer leave()
	}
	// After a pause of the whole process, another receiver may have it by now.
	if c.lapsed(time.Now()) {
		return errNotStarted
	}
	return handle(r.queue, c, h)
}

// handle calls the handler, and reports how that went.
func handle(q Queue, c *call, h Handler) error {
	first, attributes := c.leases[0], make([]map[string]string, len(c.leases))
	for i, l := range c.leases {
		attributes[i] = l.Attributes
	}
	ctx, end := q.Telemetry.Process(c.ctx, attributes, first.Row.Key, first.Row.Attempts)
	call := func(ctx context.Context) error {
		c.setHandling(ctx.Err)
		defer func() {
			if ctx.Err() == nil { // a renewal that came too late would void the handler's result
				c.setHandling(nil)
			}
		}()
		return h(ctx, c.leases)
	}
	return attempt.Call(ctx, first.Rule.Timeout, call, func(result attempt.Result) {
		if result.Stack != "" {
			q.Log.ErrorContext(ctx, "a handler panicked", "key", first.Row.Key, "stack", result.Stack)
		}
		switch first.judge(result.Err).action {
		case retry:
			q.Log.WarnContext(ctx, "a handler failed",
				"key", first.Row.Key, "attempt", first.Row.Attempts, "messages", len(c.leases), "error", result.Err)
		case ack, snooze:
			result.Kind = ""
		}
		end(result.Kind)
	})
}
