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
	"github.com/spez/spez/poller/internal/copying"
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
	Probe bool
	// Copies are those that the feed keeps, to which it is known as Owner.
	Copies []copying.Copy
	Owner  string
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
	copies  *copies

	shaping map[string]string
	// disputed has the tables that another live replica shapes otherwise. It belongs to the replica's loop.
	disputed map[string]state.Replica
	disputes *health.Watch

	began time.Time               // by Spanner's clock
	fail  context.CancelCauseFunc // ends the run, with an error or nil

	mu            sync.Mutex
	outcome       Outcome
	unfilledSince map[string]time.Time // by table
}

// Outcome says how a run without an error has ended.
type Outcome struct {
	// Outdated is set if the feed must be made anew from its settings, and run again.
	Outdated bool
	// Met are the tables that a feed of all tables found changes of, and did not know.
	Met []stream.NewTable
}

// New returns a Capture. It makes no calls.
func New(cfg Config) *Capture {
	c := &Capture{cfg: cfg, budget: delivery.NewBudget(cfg.BufferBytes), started: time.Now()}
	c.watch = cfg.Health.Watch(func(problem.Activity) bool { return false })
	c.disputes = cfg.Health.Watch(func(problem.Activity) bool { return cfg.Feed.Stream != nil })
	c.shaping, c.unfilledSince = cfg.Feed.Shaping(), map[string]time.Time{}
	c.gate = reading.NewGate(cfg.patience(), c.budget.Tight)
	c.ranges = reading.NewRanges(cfg.Lease/4, cfg.Log)
	member := replica.Config{
		Store: cfg.Feed.Store, Name: cfg.Replica, Log: cfg.Log,
		Lease: cfg.Lease, Checkpoint: cfg.Checkpoint, GracePeriod: cfg.GracePeriod,
		Scope: c.scope, Shaping: c.shaping, Outdated: c.outdated,
		CanRun: func(id state.UnitID) bool { return id.Kind != state.Ended && (id.Table == "" || c.fit(id.Table)) },
		Adopt:  c.adopt, Work: c.work, Ticked: c.ticked, Health: c.report,
	}
	if cfg.Once {
		member.Done = c.caughtUp
	}
	c.replica = replica.New(member)
	c.monitor = monitor.New(monitor.Config{
		Feed: cfg.Feed, Interval: 3 * cfg.Lease, Once: cfg.Once, Log: cfg.Log,
		Begun: func() bool { v := c.replica.View(); return v != nil && v.Feed != nil },
		Failed: func(ctx context.Context, table string, err error) {
			cfg.Health.Failed(ctx, table, err)
			c.watch.Failed(table, problem.Planning, err)
		},
		Fit: func(fit string) {
			c.watch.Ended(func(table string, _ problem.Activity) bool { return table == fit })
		},
	})
	c.copies = newCopies(c)
	return c
}

func (c *Capture) adopt(v *state.View) (state.Change, error) {
	if c.cfg.Once && !v.Paused.IsZero() {
		return state.Change{}, ErrPaused
	}
	rivals := v.Rivals(c.shaping)
	return c.cfg.Feed.Settings.Adopt(v, func(table string) bool {
		_, disputed := rivals[table]
		return c.fit(table) && !disputed
	})
}

func (c *Capture) outdated(v *state.View) bool {
	outdated := c.cfg.Feed.Settings.Outdated(v)
	if outdated {
		c.restart()
	}
	return outdated
}

// restart ends the run cleanly, so that the next can be planned by what this one has learnt.
func (c *Capture) restart(met ...stream.NewTable) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outcome = Outcome{Outdated: true, Met: append(c.outcome.Met, met...)}
	c.fail(nil)
}

// reportDisputes says why the tables are held that live replicas shape differently.
func (c *Capture) reportDisputes(ctx context.Context, v *state.View) {
	rivals := v.Rivals(c.shaping)
	c.disputes.Ended(func(table string, _ problem.Activity) bool { return rivals[table].ID == "" })
	for table, rival := range rivals {
		name := c.cfg.Feed.Tables.Name(table)
		err := problem.New("finish the rollout, or give all replicas the same settings",
			"replicas %s and %s would send different rows or columns of table %s, so none sends it",
			c.replica.ID(), rival.ID, name)
		if c.disputed[table].ID == "" {
			c.cfg.Log.WarnContext(ctx, err.Error(), "table", name)
			c.cfg.Health.Failed(ctx, table, err)
			c.disputes.Failed(table, problem.Sending, err)
		}
		// The lease of a replica that has crashed is worth waiting out.
		if c.cfg.Once && rival.Renewed.After(c.began) {
			c.fail(err)
		}
	}
	c.disputed = rivals
}

func (c *Capture) ticked(ctx context.Context, err error) {
	if err == nil {
		c.watch.Ended(func(table string, _ problem.Activity) bool { return table == "" })
		c.reportDisputes(ctx, c.replica.View())
		c.copies.Saw(c.replica.View())
		return
	}
	c.cfg.Health.Failed(ctx, "", err)
	c.watch.Failed("", problem.Checkpointing, err)
}

// Run captures changes until ctx ends, the feed is outdated, or with [Config.Once] it has caught up.
func (c *Capture) Run(ctx context.Context) (Outcome, error) {
	err := c.run(ctx)
	if problem.IsFatal(err) && c.copies.outlive(ctx) {
		return Outcome{Outdated: true}, nil
	}
	c.storeExit(ctx, err)
	if c.outcome.Outdated && errors.Is(err, context.Canceled) {
		err = nil
	}
	return c.outcome, err
}

func (c *Capture) run(ctx context.Context) error {
	ctx, c.fail = context.WithCancelCause(health.WithWarnings(ctx, c.cfg.Log))
	var monitoring sync.WaitGroup
	defer monitoring.Wait()
	defer c.fail(nil)
	defer c.watch.Close()
	defer c.disputes.Close()
	defer c.copies.watch.Close()
	stopObserving, err := c.cfg.Health.Observe(c.Gauges)
	if err != nil {
		return err
	}
	defer stopObserving()
	if err := c.prepare(ctx); err != nil {
		return err
	}
	monitoring.Go(func() {
		outdated, err := c.monitor.Run(ctx)
		if outdated {
			c.restart()
		}
		c.fail(err)
	})
	monitoring.Go(func() { c.copies.Run(ctx) })
	return c.replica.Run(ctx)
}

// prepare waits until Spanner answers, and makes sure that there is work to do.
func (c *Capture) prepare(ctx context.Context) error {
	tracker := outage.New(c.cfg.Log, "start")
	for {
		err := c.monitor.Start(ctx)
		if err == nil {
			err = c.copies.Start(ctx)
		}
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
		c.watch.Failed("", problem.Planning, err)
		if err := tracker.Wait(ctx, err); err != nil {
			return err
		}
	}
}

// Unfit returns why a table is not being captured, or nil.
func (c *Capture) Unfit(table string) error { return c.monitor.Unfit(table) }

func (c *Capture) fit(table string) bool {
	return slices.ContainsFunc(c.cfg.Feed.Tables, func(t *tableplan.Table) bool { return t.ID == table }) &&
		c.Unfit(table) == nil
}

// scope names the work that this replica can do. Replicas that disagree on whether
// a table is fit get different scopes, so neither leaves its units to the other.
func (c *Capture) scope() string {
	tables := slices.DeleteFunc(c.cfg.Feed.Settings.IDs(), func(id string) bool { return c.Unfit(id) != nil })
	slices.Sort(tables)
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(c.cfg.Feed.Settings.Stream+","+strings.Join(tables, ","))))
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
	c.cfg.Health.Failed(ctx, table, err)
	switch {
	case problem.IsFatal(err), failure.IsSessionLost(err), lasting && c.cfg.Once && c.cfg.Feed.Stream != nil:
		c.fail(err)
	case lasting && c.cfg.Once:
		t := c.cfg.Feed.Tables.Find(table)
		c.monitor.SetUnfit(t.ID, fmt.Errorf("table %s: %w", t.Name, err))
		c.replica.Wake()
	}
}
