package capture

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/stream"
)

// report returns the health to store with the lease.
func (c *Capture) report() state.Health { return c.cfg.Health.Report(time.Now(), c.cfg.stallAfter()) }

// Problems returns this replica's problems, also those that it cannot store. It makes no calls.
func (c *Capture) Problems() []problem.Problem {
	problems := c.cfg.Health.Problems(time.Now(), c.cfg.stallAfter())
	for i := range problems {
		problems[i].Replica = c.replica.ID()
	}
	return problems
}

// storeExit leaves word of a fault of the set-up that ends the run, for an operator who finds no replica.
func (c *Capture) storeExit(ctx context.Context, err error) {
	if !problem.Is(err) || errors.Is(err, ErrPaused) {
		return
	}
	exit := health.Describe(problem.Planning, err)
	exit.Since, exit.Replica = time.Now(), c.replica.ID()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.cfg.patience())
	defer cancel()
	_ = c.cfg.Feed.Store.SetExit(ctx, exit) // the run's own error says the same
}

// Gauges returns where each table stands, by ID. It makes no calls.
func (c *Capture) Gauges() map[string]health.Gauges {
	units, now := c.replica.Units()
	uptime, all := time.Since(c.started), map[string]health.Gauges{}
	for _, t := range c.cfg.Feed.Tables {
		g, read := health.Gauges{Gaps: len(c.monitor.Gaps(t.ID))}, false
		for i := range units {
			if u := &units[i]; u.Reads(t.ID) && u.Kind != state.Ended {
				g.Lag, read = max(g.Lag, Lag(u, t.PollInterval, now.Add(-uptime), now)), true
				g.Backfilling = g.Backfilling || u.Backfills(t.ID) || !u.Position.Existing.IsZero()
				if u.Owner != "" {
					g.Units++
				}
			}
		}
		if g.Backfilling {
			g.BackfillRows, g.BackfillTotal = (&state.View{Units: units}).Progress(t.ID)
		}
		if !read {
			g.Lag = uptime
		} else {
			g.Lag = max(g.Lag, c.copyLag(t.ID, now))
		}
		all[t.ID] = g
	}
	return all
}

// copyLag returns how far a table's copy is behind. A tick's view does not say since when
// one is being filled, so that counts from when this run first saw it so.
func (c *Capture) copyLag(table string, now time.Time) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	view := c.replica.View()
	if !view.Bindings[table].Copy || !view.Copied[table].Complete().IsZero() {
		delete(c.unfilledSince, table)
		return view.CopyLag(table, now.Add(-stream.Heartbeat))
	}
	c.unfilledSince[table] = cmp.Or(c.unfilledSince[table], now)
	return now.Sub(c.unfilledSince[table])
}

// Lag returns how far a unit is behind, not counting the pause between a table's polls, if
// that is known. One that is at the beginning with no window open has been behind since start.
func Lag(u *state.Unit, poll time.Duration, start, now time.Time) time.Duration {
	since, pause := u.Position.Time, stream.Heartbeat
	switch {
	case u.Kind == state.Snapshot:
		since = u.Position.Barrier
	case u.Position.Backfill:
		since = u.Position.Until
	case !u.Position.Existing.IsZero():
		since = u.Position.Existing
	case u.Kind == state.Range:
		return 0 // its snapshot's lag stands for it
	case since.IsZero():
		since = start
	}
	if poll > 0 && u.Table != "" {
		pause = poll
	}
	return max(now.Sub(since)-pause, 0)
}
