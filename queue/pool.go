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
	intake  context.Context // ends when no more handlers are to start
	changed chan struct{}   // signalled when a job ends
	recheck chan struct{}   // signalled when any claim may have been lost
	workers sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	waiting  []*job
	running  map[*job]bool
	held     map[*Delivery]bool
	results  verdicts
	forecast forecast
}

// job is one call of the handler.
type job struct {
	deliveries []*Delivery
	ctx        context.Context
	cancel     context.CancelCauseFunc
	since      time.Time // when it began to wait, and then to run
}

// load is how busy a pool is.
type load struct {
	waiting, running int
	forecast         forecast
	giveBackAt       time.Time // zero if no job waits
}

// maxWait is how long a job that was claimed ahead may wait. Then the forecast was wrong, and other receivers get their chance.
const maxWait = 3 * time.Second

func newPool(r *Receiver, h BatchHandler) *pool {
	return &pool{Receiver: r, handler: h, changed: make(chan struct{}, 1), recheck: make(chan struct{}, 1), running: map[*job]bool{}, held: map[*Delivery]bool{}, results: verdicts{}}
}

func (p *pool) submit(ctx context.Context, ds []*Delivery) {
	j := &job{deliveries: ds, since: time.Now()}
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
		err = p.start(j)
		j = p.end(j, err)
	}
}

// start calls the handler once it is the job's turn.
func (p *pool) start(j *job) error {
	if p.worker != nil {
		leave, err := p.worker.enter(p.intake, j.deliveries[0], func() { signal(p.changed) })
		if d := j.deliveries[0]; err != nil {
			d.change(func(s *status) { s.putOff = d.kind != nil })
			return err
		}
		signal(p.changed) // its place at the gate is free
		defer leave()
	}
	// After a pause of the whole process, another receiver may have it by now.
	if j.lapsed(time.Now()) {
		return errNotStarted
	}
	return p.handle(j)
}

var errNotStarted = Snooze(0)

// end records j's results, and returns the job to run in its place.
func (p *pool) end(j *job, err error) (next *job) {
	stopped := context.Cause(j.ctx) == errStopped //nolint:errorlint // our own value, never wrapped
	j.cancel(nil)
	results := make(verdicts, len(j.deliveries))
	for _, d := range j.deliveries {
		v := d.policy().judge(int(d.row.attempts), cmp.Or(d.status().failure, err))
		if stopped && v.action != ack { // the stop is to blame, not the message
			v = verdict{action: release}
		}
		results[d] = v
	}
	defer signal(p.changed)
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.Copy(p.results, results)
	p.forecast.add(time.Since(j.since))
	delete(p.running, j)
	if len(p.waiting) > 0 {
		next, p.waiting[0] = p.waiting[0], nil
		p.waiting, p.running[next], next.since = p.waiting[1:], true, time.Now()
	}
	return next
}

// handle calls the handler once.
func (p *pool) handle(j *job) error {
	ctx, span := p.q.tel.startProcess(j.ctx, j.deliveries)
	began, first := time.Now(), j.deliveries[0].row
	return attempt.Call(ctx, j.deliveries[0].timeout(), func(ctx context.Context) error {
		// A handler that ignores its context must not keep its messages for ever.
		defer context.AfterFunc(ctx, func() { p.forget(each(j.deliveries, verdict{})) })()
		return p.handler(ctx, slices.Clone(j.deliveries))
	}, func(result attempt.Result) {
		if result.Stack != "" {
			p.log.ErrorContext(ctx, "a handler panicked", "key", first.key, "stack", result.Stack)
		}
		switch j.deliveries[0].policy().judge(int(first.attempts), result.Err).action {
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
	if len(p.waiting) > 0 && time.Since(p.waiting[0].since) >= maxWait {
		p.giveBackWaiting()
		p.forecast.earned = 0
	}
	results, ld := p.results, load{waiting: len(p.waiting), running: len(p.running), forecast: p.forecast}
	if p.results = (verdicts{}); len(p.waiting) > 0 {
		ld.giveBackAt = p.waiting[0].since.Add(maxWait)
	}
	return results, ld
}

// drained notes that the last n jobs were all that was due. What comes next may be of another sort.
func (p *pool) drained(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forecast.earned = min(p.forecast.earned, 2*n)
}

// close gives back the waiting jobs, and any that are submitted later.
func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.giveBackWaiting()
}

func (p *pool) giveBackWaiting() {
	for _, j := range p.waiting {
		p.giveBack(j)
	}
	p.waiting = nil
}

func (p *pool) giveBack(j *job) {
	j.cancel(nil)
	maps.Copy(p.results, each(j.deliveries, verdict{action: release}))
}

// forecast says how many jobs to claim ahead: quick handlers then share commits, and slow ones leave the rest to other receivers.
type forecast struct {
	took time.Duration // a moving average
	// earned grows with each job that ends, so that a few quick ones do not stand for a thousand.
	earned int
}

func (f *forecast) add(took time.Duration) {
	f.took = cmp.Or(f.took, took)
	f.took, f.earned = max(f.took+(took-f.took)/8, time.Microsecond), min(f.earned+7, maxBatch)
}

func (f forecast) quick() bool { return f.took > 0 && f.took < time.Second }

// ahead returns how many jobs so many handlers are expected to start within a second.
func (f forecast) ahead(handlers int) int {
	if !f.quick() {
		return 0
	}
	return min(f.earned, min(handlers, maxBatch)*int(time.Second/f.took))
}
