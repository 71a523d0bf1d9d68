package queue

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/spez/spez/internal/attempt"
)

// errStopped is the cause with which a handler's context ends after the grace period.
var errStopped = errors.New("the receiver stopped")

// pool runs handlers, at most Concurrency at a time, and knows every message
// whose lease must be kept.
type pool struct {
	*Receiver
	handler BatchHandler
	changed chan struct{} // signalled when a job ends
	workers sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	waiting  []*job
	running  map[*job]bool
	held     map[*Delivery]bool
	results  verdicts
	finished recentCount
}

// job is one call of the handler.
type job struct {
	deliveries []*Delivery
	ctx        context.Context
	cancel     context.CancelCauseFunc
}

// load counts a pool's jobs.
type load struct{ waiting, running, recent int }

func newPool(r *Receiver, h BatchHandler) *pool {
	return &pool{Receiver: r, handler: h, changed: make(chan struct{}, 1), running: map[*job]bool{}, held: map[*Delivery]bool{}, results: verdicts{}}
}

func (p *pool) submit(ctx context.Context, ds []*Delivery) {
	j := &job{deliveries: ds}
	j.ctx, j.cancel = context.WithCancelCause(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		p.giveBack(j)
	case len(p.running) < p.cfg.Concurrency:
		p.running[j] = true
		p.workers.Go(func() { p.work(j) })
	default:
		p.waiting = append(p.waiting, j)
	}
}

// work runs j, and then waiting jobs until there is none.
func (p *pool) work(j *job) {
	var err error
	// A handler that calls runtime.Goexit, as t.Fatal does, takes this goroutine
	// with it. Its place goes to a new one.
	defer func() {
		if j == nil {
			return
		}
		if next := p.end(j, attempt.ErrExited); next != nil {
			p.workers.Go(func() { p.work(next) })
		}
	}()
	for j != nil {
		// After a pause of the whole process, another receiver may have it by now.
		if err = errNotStarted; !j.lapsed(time.Now()) {
			err = p.handle(j)
		}
		j = p.end(j, err)
	}
}

var errNotStarted = Snooze(0)

// end records j's results, and returns the job to run in its place.
func (p *pool) end(j *job, err error) (next *job) {
	stopped := context.Cause(j.ctx) == errStopped //nolint:errorlint // our own value, never wrapped
	j.cancel(nil)
	results := make(verdicts, len(j.deliveries))
	for _, d := range j.deliveries {
		v := p.policy.judge(int(d.row.attempts), cmp.Or(d.status().failure, err))
		if stopped && v.action != ack { // the stop is to blame, not the message
			v = verdict{action: release}
		}
		results[d] = v
	}
	defer signal(p.changed)
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.Copy(p.results, results)
	p.finished.add(time.Now())
	delete(p.running, j)
	if len(p.waiting) > 0 {
		next, p.waiting[0] = p.waiting[0], nil
		p.waiting, p.running[next] = p.waiting[1:], true
	}
	return next
}

// handle calls the handler once.
func (p *pool) handle(j *job) error {
	ctx, span := p.q.tel.startProcess(j.ctx, j.deliveries)
	began, first := time.Now(), j.deliveries[0].row
	return attempt.Call(ctx, p.cfg.Timeout, func(ctx context.Context) error {
		// A handler that ignores its context must not keep its messages for ever.
		defer context.AfterFunc(ctx, func() { p.forget(each(j.deliveries, verdict{})) })()
		return p.handler(ctx, slices.Clone(j.deliveries))
	}, func(result attempt.Result) {
		if result.Stack != "" {
			p.log.ErrorContext(ctx, "a handler panicked", "key", first.key, "stack", result.Stack)
		}
		switch p.policy.judge(int(first.attempts), result.Err).action {
		case retry:
			p.log.WarnContext(ctx, "a handler failed", "key", first.key, "attempt", first.attempts, "messages", len(j.deliveries), "error", result.Err)
		case ack, snooze:
			result.Kind = ""
		}
		p.q.tel.endProcess(ctx, span, began, result.Kind)
	})
}

// collect hands over the results so far.
func (p *pool) collect() (verdicts, load) {
	p.mu.Lock()
	defer p.mu.Unlock()
	results := p.results
	p.results = verdicts{}
	return results, load{waiting: len(p.waiting), running: len(p.running), recent: p.finished.get(time.Now())}
}

// close gives back the waiting jobs, and any that are submitted later.
func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.waiting {
		p.giveBack(j)
	}
	p.closed, p.waiting = true, nil
}

func (p *pool) giveBack(j *job) {
	j.cancel(nil)
	maps.Copy(p.results, each(j.deliveries, verdict{action: release}))
}

// recentCount counts the events of the last half second to one second.
type recentCount struct {
	since             time.Time
	current, previous int
}

func (c *recentCount) add(now time.Time) {
	c.get(now)
	c.current++
}

func (c *recentCount) get(now time.Time) int {
	const period = 500 * time.Millisecond
	switch age := now.Sub(c.since); {
	case age >= 2*period:
		*c = recentCount{since: now}
	case age >= period:
		*c = recentCount{since: c.since.Add(period), previous: c.current}
	}
	return c.current + c.previous
}
