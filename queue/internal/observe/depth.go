package observe

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/spez/spez/internal/outage"
)

const (
	countEvery = 10 * time.Second
	// countWait is how long a collection of metrics waits for a fresh count.
	countWait = 3 * time.Second
	// CountLimit bounds what a count costs, which would be most when the backlog is largest and the gauges are needed.
	CountLimit = 10_000
)

// Depth is what the gauges show.
type Depth struct {
	ByState   map[string]int64
	Capped    bool
	OldestDue time.Duration

	Workers, OverdueSchedules, Tenants, UnknownKinds int
}

// Depth feeds the gauges from count until stop is called.
func (t *Telemetry) Depth(log *slog.Logger, count func(context.Context) (Depth, error)) (stop func(), err error) {
	counting, cancel := context.WithCancel(context.Background())
	c := &counter{count: count, outage: outage.New(log, "count messages")}
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		if d := c.latest(ctx, counting); d != nil {
			t.observe(o, d)
		}
		return nil // an error would cost the process all its other metrics
	}, t.depth, t.capped, t.oldestDue, t.workers, t.overdue, t.tenants, t.unknownKinds)
	if err != nil {
		cancel()
		return nil, err
	}
	return func() {
		_ = registration.Unregister()
		cancel()
		c.running.Wait()
	}, nil
}

func (t *Telemetry) observe(o metric.Observer, d *Depth) {
	for state, n := range d.ByState {
		labels, capped := t.with(attribute.String("spez.queue.state", state)), int64(0)
		if d.Capped && n == CountLimit {
			capped = 1
		}
		o.ObserveInt64(t.depth, n, labels)
		o.ObserveInt64(t.capped, capped, labels)
	}
	o.ObserveFloat64(t.oldestDue, d.OldestDue.Seconds(), t.with())
	o.ObserveInt64(t.workers, int64(d.Workers), t.with())
	o.ObserveInt64(t.overdue, int64(d.OverdueSchedules), t.with())
	o.ObserveInt64(t.tenants, int64(d.Tenants), t.with())
	o.ObserveInt64(t.unknownKinds, int64(d.UnknownKinds), t.with())
}

// counter counts in the background, one count at a time.
type counter struct {
	count   func(context.Context) (Depth, error)
	outage  *outage.Tracker
	running sync.WaitGroup

	mu   sync.Mutex
	busy bool
	next time.Time
	last *Depth // nil if the last count failed
}

// latest starts a count if one is due, and returns the last that has ended.
func (c *counter) latest(ctx, counting context.Context) *Depth {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.busy && !time.Now().Before(c.next) {
		waiting, done := context.WithTimeout(ctx, countWait)
		c.busy = true
		c.running.Go(func() {
			defer done()
			c.run(counting)
		})
		c.mu.Unlock()
		<-waiting.Done()
		c.mu.Lock()
	}
	return c.last
}

func (c *counter) run(ctx context.Context) {
	began := time.Now()
	d, err := c.count(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.busy, c.last = false, nil
	c.next = time.Now().Add(max(countEvery, time.Since(began)))
	if err == nil {
		c.last = &d
		c.outage.Succeeded(ctx)
	} else if ctx.Err() == nil {
		c.outage.Failed(ctx, err)
	}
}
