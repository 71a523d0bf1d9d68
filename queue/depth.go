package queue

import (
	"context"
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
	// countLimit bounds what a count costs, which would be most when the backlog is largest and the gauges are needed.
	countLimit = 10_000
)

// ObserveDepth reports [Queue.StatsUpTo] 10,000 as the gauges spez.queue.depth, spez.queue.depth_capped
// and spez.queue.oldest_due_age until stop is called. It counts only when metrics are
// collected, and at most every ten seconds. While a slow count goes on, the gauges
// show the one before. A running receiver does this itself; call it in a sender to
// see a queue that has lost all its receivers.
func (q *Queue) ObserveDepth() (stop func(), err error) {
	counting, cancel := context.WithCancel(context.Background())
	c, t := &depthCounter{q: q, ctx: counting, outage: outage.New(q.log, "count messages")}, q.tel
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		// An error from a callback would cost the process all its other metrics.
		if stats, known := c.latest(ctx); known {
			for state, n := range map[string]int64{"due": stats.Due, "delayed": stats.Delayed, "blocked": stats.Blocked, "in_flight": stats.InFlight, "dead": stats.Dead} {
				labels, capped := t.with(attribute.String("spez.queue.state", state)), int64(0)
				if stats.Capped && n == countLimit {
					capped = 1
				}
				o.ObserveInt64(t.depth, n, labels)
				o.ObserveInt64(t.capped, capped, labels)
			}
			o.ObserveFloat64(t.oldestDue, stats.OldestDue.Seconds(), t.with())
		}
		return nil
	}, t.depth, t.capped, t.oldestDue)
	if err != nil {
		cancel()
		return nil, q.wrap("observe depth", err)
	}
	return func() {
		_ = registration.Unregister()
		cancel()
		c.running.Wait()
	}, nil
}

// depthCounter counts a queue's messages in the background, one count at a time.
type depthCounter struct {
	q       *Queue
	ctx     context.Context
	outage  *outage.Tracker
	running sync.WaitGroup

	mu    sync.Mutex
	busy  bool
	next  time.Time
	stats Stats
	known bool
}

// latest starts a count if one is due, and returns the last that has ended, unless that failed.
func (c *depthCounter) latest(ctx context.Context) (Stats, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.busy && !time.Now().Before(c.next) {
		done := make(chan struct{})
		c.busy = true
		c.running.Go(func() { defer close(done); c.count() })
		c.mu.Unlock()
		select {
		case <-done:
		case <-time.After(countWait):
		case <-ctx.Done():
		}
		c.mu.Lock()
	}
	return c.stats, c.known
}

func (c *depthCounter) count() {
	ctx, began := c.ctx, time.Now()
	stats, err := c.q.statsUpTo(ctx, countLimit)
	if err == nil {
		c.outage.Succeeded(ctx)
	} else if c.ctx.Err() == nil {
		c.outage.Failed(ctx, err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.busy, c.next, c.stats, c.known = false, time.Now().Add(max(countEvery, time.Since(began))), stats, err == nil
}
