package run

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/queue/internal/claim"
)

// maxWait is how long a call that was claimed ahead may wait. Then the forecast was wrong, and other receivers get
// their chance.
const maxWait = 3 * time.Second

var (
	// errStopped is the cause with which a handler's context ends after the grace period.
	errStopped = errors.New("the receiver stopped")
	// errNotStarted gives a call's messages back at once, at no cost in attempts.
	errNotStarted = Snooze(0)
)

// pool makes calls of a handler, a limited number at a time.
type pool struct {
	size    int
	handle  func(*call) error
	changed chan struct{} // signalled when a call ends

	mu       sync.Mutex
	closed   bool
	starting bool // a goroutine is on its way to the waiting calls
	waiting  []*call
	running  map[*call]bool
	results  verdicts
	forecast forecast
}

// call is one call of the handler.
type call struct {
	leases []*Lease
	ctx    context.Context
	cancel context.CancelCauseFunc
	since  time.Time // when it began to wait, and then to run
	// rank is how many calls of its tenant were in the pool when it came. It is zero if it has no tenant.
	rank int
}

// lapsed reports whether, at t, another receiver could hold one of the call's messages.
func (c *call) lapsed(t time.Time) bool {
	for _, l := range c.leases {
		if st := l.status(); st.result == lose || st.result == "" && st.until.Before(t) {
			return true
		}
	}
	return false
}

func (c *call) setHandling(contextErr func() error) {
	for _, l := range c.leases {
		l.change(func(s *status) { s.handlerErr = contextErr })
	}
}

// load is how busy a pool is.
type load struct {
	calls      int // that wait or run
	forecast   forecast
	giveBackAt time.Time // zero if no call waits
}

func (p *pool) submit(ctx context.Context, leases []*Lease) {
	c := &call{leases: leases, since: time.Now()}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiting = slices.Insert(p.waiting, p.placeFor(c), c)
	if p.closed {
		p.giveBackWaiting()
	}
	p.startWaiting()
}

// placeFor lets the call of a tenant pass those of tenants that have more in the pool.
func (p *pool) placeFor(c *call) int {
	place, tenant := len(p.waiting), c.leases[0].Row.Tenant
	if tenant == "" {
		return place
	}
	for _, other := range slices.AppendSeq(slices.Clip(p.waiting), maps.Keys(p.running)) {
		if other.leases[0].Row.Tenant == tenant {
			c.rank++
		}
	}
	for place > 0 && p.waiting[place-1].rank > c.rank && p.waiting[place-1].leases[0].Row.Tenant != tenant {
		place--
	}
	return place
}

// startWaiting starts one goroutine at a time, which starts the next. So quick handlers share a few, and
// are spared the growing of a new stack for each call.
func (p *pool) startWaiting() {
	if !p.starting && len(p.waiting) > 0 && len(p.running) < p.size {
		p.starting = true
		go p.work()
	}
}

// work makes calls for as long as any waits.
func (p *pool) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.startWaiting() // in case a handler has ended this goroutine
	for p.starting = false; len(p.waiting) > 0 && len(p.running) < p.size; {
		c := p.waiting[0]
		p.waiting[0] = nil
		p.waiting = p.waiting[1:]
		p.running[c], c.since = true, time.Now()
		p.startWaiting()
		p.run(c)
	}
}

// run makes a call, and lets go of the lock meanwhile.
func (p *pool) run(c *call) {
	p.mu.Unlock()
	err := attempt.ErrExited // unless the handler returns
	defer func() {
		results := c.end(err)
		p.mu.Lock()
		for i, l := range c.leases {
			p.results[l] = results[i]
		}
		p.forecast.add(time.Since(c.since))
		delete(p.running, c)
		signal(p.changed)
	}()
	err = p.handle(c)
}

// end returns the verdict on each message of a call whose handler has returned err.
func (c *call) end(err error) []verdict {
	stopped := errors.Is(context.Cause(c.ctx), errStopped)
	c.cancel(nil)
	results := make([]verdict, len(c.leases))
	for i, l := range c.leases {
		results[i] = l.judge(cmp.Or(l.status().failure, err))
		if stopped && results[i].action != ack { // the stop is to blame, not the message
			results[i] = verdict{action: release}
		}
	}
	return results
}

// collect hands over the results so far.
func (p *pool) collect() (verdicts, load) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiting) > 0 && time.Since(p.waiting[0].since) >= maxWait {
		p.giveBackWaiting()
		p.forecast.trusted = 0
	}
	results, ld := p.results, load{calls: len(p.waiting) + len(p.running), forecast: p.forecast}
	p.results = verdicts{}
	if len(p.waiting) > 0 {
		ld.giveBackAt = p.waiting[0].since.Add(maxWait)
	}
	return results, ld
}

// drained notes that the last n messages were all that was due. What comes next may be of another sort.
func (p *pool) drained(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forecast.trusted = min(p.forecast.trusted, 2*n)
}

// cancelLapsed ends the context of each call whose claim may be another's at t.
func (p *pool) cancelLapsed(t time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.running {
		if c.lapsed(t) {
			c.cancel(ErrClaimLost)
		}
	}
}

// close gives back the waiting calls, and any that are submitted later.
func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.giveBackWaiting()
}

func (p *pool) giveBackWaiting() {
	for _, c := range p.waiting {
		c.cancel(nil)
		maps.Copy(p.results, each(c.leases, verdict{action: release}))
	}
	p.waiting = nil
}

// forecast says how many calls to claim ahead for. Quick handlers then share commits, and slow ones leave the rest
// to others.
type forecast struct {
	took time.Duration // a moving average
	// trusted is the most calls to expect that of. It grows with each that ends, so a few do not stand for a thousand.
	trusted int
}

func (f *forecast) add(took time.Duration) {
	f.took = cmp.Or(f.took, took)
	f.took = max(f.took+(took-f.took)/8, time.Microsecond)
	f.trusted = min(f.trusted+7, claim.MaxClaim)
}

func (f forecast) quick() bool { return f.took > 0 && f.took < time.Second }

// ahead returns how many calls so many handlers are expected to start within a second.
func (f forecast) ahead(handlers int) int {
	return min(f.trusted, f.within(time.Second, handlers))
}

func (f forecast) within(d time.Duration, handlers int) int {
	if !f.quick() {
		return 0
	}
	return int(time.Duration(min(handlers, claim.MaxBatch)) * d / f.took)
}
