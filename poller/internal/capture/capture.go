// Package capture is one run of a feed. It gives each unit that its replica takes a
// reader and a pipeline, and decides what a failure means for the run.
package capture

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/replica"
	"github.com/spez/spez/poller/internal/scan"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/stream"
	"github.com/spez/spez/poller/internal/tableplan"
)

// ErrPaused ends a run that was to catch up.
var ErrPaused = problem.Fatal("run `spez feeds resume`", "the feed is paused, and so cannot catch up")

// Config configures a [Capture]. The time limits that it lacks follow from Lease,
// the one setting that says how long the operator will wait for a silent part.
type Config struct {
	Feed                           *monitor.Feed
	Replica                        string
	Lease, Checkpoint, GracePeriod time.Duration
	// Timeout bounds one attempt to send a batch.
	Timeout     time.Duration
	BufferBytes int
	Once        bool
	// Probe lets idle scans share their queries.
	Probe  bool
	Health *health.Board
	Log    *slog.Logger

	// Name names a unit in the log. OnTake and OnRelease are called around the work on it.
	Name      func(state.UnitID) string
	OnTake    func(state.UnitID)
	OnRelease func(state.UnitID, replica.Reason)
}

// patience is how long a read stays open while it holds up others, or is held up.
func (c Config) patience() time.Duration { return max(c.Lease/2, time.Second) }

// stallAfter is how long a batch may be on its way before that counts as trouble.
func (c Config) stallAfter() time.Duration { return min(c.patience(), 10*time.Second) }

// Capture is one run.
type Capture struct {
	cfg     Config
	monitor *monitor.Monitor
	replica *replica.Replica
	budget  *delivery.Budget
	gate    *reading.Gate
	ranges  *reading.Ranges
	watch   *health.Watch // for trouble that is no unit's
	started time.Time     // by this process's clock
	probes  scan.Probes

	began time.Time               // by Spanner's clock
	fail  context.CancelCauseFunc // ends the run with an error
}

// New returns a Capture. It makes no calls.
func New(cfg Config) *Capture {
	c := &Capture{cfg: cfg, budget: delivery.NewBudget(cfg.BufferBytes), started: time.Now()}
	c.watch = cfg.Health.Watch(func(state.Activity) bool { return false })
	c.gate = reading.NewGate(cfg.patience(), c.budget.Tight)
	c.ranges = reading.NewRanges(cfg.Lease/4, func() bool { return c.replica.View().FirstRelease() == "" }, cfg.Log)
	member := replica.Config{
		Store: cfg.Feed.Store, Name: cfg.Replica, Lease: cfg.Lease, Checkpoint: cfg.Checkpoint, GracePeriod: cfg.GracePeriod, Log: cfg.Log,
		Scope:  c.scope,
		CanRun: func(id state.UnitID) bool { return id.Kind != state.Ended && (id.Table == "" || c.fit(id.Table)) },
		Adopt:  c.adopt, Work: c.work, Ticked: c.ticked, Health: c.report,
	}
	if cfg.Once {
		member.Done = c.caughtUp
	}
	c.replica = replica.New(member)
	c.monitor = monitor.New(monitor.Config{
		Feed: cfg.Feed, Replica: c.replica.ID(), Interval: 3 * cfg.Lease, Once: cfg.Once, Log: cfg.Log,
		Begun: func() bool { v := c.replica.View(); return v != nil && v.Feed != nil },
		Failed: func(ctx context.Context, table string, err error) {
			cfg.Health.Failed(ctx, table, err)
			c.watch.Failed(table, state.Planning, err)
		},
		Fit: func(fit string) { c.watch.Ended(func(table string, _ state.Activity) bool { return table == fit }) },
	})
	return c
}

func (c *Capture) adopt(v *state.View) (state.Change, error) {
	if c.cfg.Once && !v.Paused.IsZero() {
		return state.Change{}, ErrPaused
	}
	return c.cfg.Feed.Settings.Adopt(v, c.fit)
}

func (c *Capture) ticked(ctx context.Context, err error) {
	if err == nil {
		c.watch.Ended(func(table string, _ state.Activity) bool { return table == "" })
		return
	}
	c.cfg.Health.Failed(ctx, "", err)
	c.watch.Failed("", state.Checkpointing, err)
}

// report returns the health to store.
func (c *Capture) report(exit error) state.Health {
	h := c.cfg.Health.Report(time.Now(), c.cfg.stallAfter())
	if exit != nil && !errors.Is(exit, ErrPaused) && !errors.As(exit, new(*stream.NewTable)) {
		h.Exit = &state.Trouble{Activity: state.Planning, Since: time.Now()}
		h.Exit.What, h.Exit.Fix = health.Describe(state.Planning, exit)
	}
	return h
}

// Troubles returns this replica's troubles, also those that it cannot store. It makes no calls.
func (c *Capture) Troubles() []state.Trouble {
	return c.cfg.Health.Troubles(time.Now(), c.cfg.stallAfter())
}

// ID returns the replica's name as an owner.
func (c *Capture) ID() string { return c.replica.ID() }

// Run captures changes until ctx ends, or with [Config.Once] until it has caught up.
func (c *Capture) Run(ctx context.Context) error {
	ctx, c.fail = context.WithCancelCause(health.WithWarnings(ctx, c.cfg.Log))
	var monitoring sync.WaitGroup
	defer monitoring.Wait()
	defer c.fail(nil)
	defer c.watch.Close()
	stopObserving, err := c.cfg.Health.Observe(c.Gauges)
	if err != nil {
		return err
	}
	defer stopObserving()
	if err := c.prepare(ctx); err != nil {
		return err
	}
	monitoring.Go(func() { c.fail(c.monitor.Run(ctx)) })
	return c.replica.Run(ctx)
}

// prepare waits until Spanner answers, and makes sure that there is work to do.
func (c *Capture) prepare(ctx context.Context) error {
	tracker := outage.New(c.cfg.Log, "start")
	for {
		err := c.monitor.Refresh(ctx)
		if err == nil {
			c.began, err = c.cfg.Feed.Catalog.Now(ctx)
		}
		if err == nil {
			tracker.Succeeded(ctx)
			c.cfg.Log.InfoContext(ctx, "started", "replica", c.replica.ID(), "tables", len(c.cfg.Feed.Tables))
			return nil
		}
		if !failure.IsOutage(err) {
			return err
		}
		c.cfg.Health.Failed(ctx, "", err)
		c.watch.Failed("", state.Planning, err)
		if err := tracker.Wait(ctx, err); err != nil {
			return err
		}
	}
}

// Unfit returns why a table is not being captured, or nil.
func (c *Capture) Unfit(table string) error { return c.monitor.Unfit(table) }

func (c *Capture) fit(table string) bool {
	return slices.ContainsFunc(c.cfg.Feed.Tables, func(t *tableplan.Table) bool { return t.ID == table }) && c.Unfit(table) == nil
}

// scope names the work that this replica can do. Replicas that disagree on whether
// a table is fit get different scopes, so neither leaves its units to the other.
func (c *Capture) scope() string {
	tables := slices.DeleteFunc(c.cfg.Feed.Settings.IDs(), func(id string) bool { return c.Unfit(id) != nil })
	slices.Sort(tables)
	return fmt.Sprintf(state.ScopeMark+"%.8x", sha256.Sum256([]byte(c.cfg.Feed.Settings.Stream+","+strings.Join(tables, ","))))
}

// caughtUp reports whether every position has passed the start of the run.
func (c *Capture) caughtUp(view *state.View) bool {
	for _, t := range c.cfg.Feed.Tables {
		if err := c.Unfit(t.ID); err != nil && !failure.IsOutage(err) {
			continue
		}
		if !view.HasSent(t.ID, c.began) || !view.Barrier().IsZero() {
			return false
		}
	}
	return true
}

// failed notes an error of a table, or of all tables if there is no name.
func (c *Capture) failed(ctx context.Context, table string, err error, lasting bool) {
	if !errors.As(err, new(*stream.NewTable)) {
		c.cfg.Health.Failed(ctx, table, err)
	}
	switch {
	case problem.IsFatal(err), lasting && c.cfg.Once && c.cfg.Feed.Stream != nil:
		c.fail(err)
	case lasting && c.cfg.Once:
		t := c.cfg.Feed.Tables.Find(table)
		c.monitor.SetUnfit(t.ID, fmt.Errorf("table %s: %w", t.Name, err))
		c.replica.Nudge()
	}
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
				g.Backfilling = g.Backfilling || u.Backfills(t.ID)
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
		}
		all[t.ID] = g
	}
	return all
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
