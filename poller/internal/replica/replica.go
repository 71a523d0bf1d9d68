// Package replica holds one process's lease, and decides which of a feed's units
// run here. It knows nothing of what a unit does.
package replica

import (
	"context"
	"crypto/rand"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spez/spez/internal/cond"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
)

// Config configures a [Replica].
type Config struct {
	Store store.Store
	// Name is how the replica appears as an owner, before a suffix that is new for each run.
	Name                           string
	Lease, Checkpoint, GracePeriod time.Duration
	Log                            *slog.Logger

	// Scope returns a text that is equal among replicas for which CanRun is.
	Scope  func() string
	CanRun func(state.UnitID) bool
	// Shaping is stored with the lease. A table that a live replica shapes otherwise is sent by none.
	Shaping map[string]string
	// Outdated ends the run, before it takes a unit, when it is true of the state.
	Outdated func(*state.View) bool
	// Adopt returns what the stored state lacks, or refuses it.
	Adopt func(*state.View) (state.Change, error)
	// Work does a task until it is stopped, on a goroutine of its own.
	Work func(*Task)
	// Done, if set, ends the run when it is true of the state. Such a run waits out no lasting fault.
	Done func(*state.View) bool
	// Ticked is told how each tick ended.
	Ticked func(context.Context, error)
	// Health returns what to store beside the lease.
	Health func() state.Health
}

// Replica is one run's membership of a feed.
type Replica struct {
	cfg   Config
	id    string
	lease lease
	// reads and commits set the time limits of a tick.
	reads, commits pace.Pace
	wakes          chan struct{}
	leaving        atomic.Bool

	mu     sync.Mutex
	view   *state.View // the last that the loop has seen
	viewAt time.Time   // when, by this process's clock
	viewed cond.Signal
	tasks  map[state.UnitID]*Task // written by the loop alone
}

// New returns a Replica. It makes no calls.
func New(cfg Config) *Replica {
	least, most := max(cfg.Lease/4, 2*time.Second), max(6*cfg.Lease, time.Minute)
	return &Replica{
		reads: pace.Pace{Least: least, Most: most}, commits: pace.Pace{Least: least, Most: most},
		cfg: cfg, id: cfg.Name + "-" + strings.ToLower(rand.Text()[:8]),
		wakes: make(chan struct{}, 1), tasks: map[state.UnitID]*Task{},
	}
}

// ID returns the name under which the replica owns units.
func (r *Replica) ID() string { return r.id }

// Run keeps the lease and a fair share of the units until ctx ends, or [Config.Done] or
// [Config.Outdated] holds. It then stops its tasks, stores their positions and hands the units back.
func (r *Replica) Run(ctx context.Context) error {
	// A tick is never cut short, so that a stop finds no commit in doubt.
	lasting := context.WithoutCancel(ctx)
	defer r.leave(lasting)
	tracker := outage.New(r.cfg.Log, "checkpoint")
	for settled := false; ; {
		began := time.Now()
		err := r.tick(lasting)
		pause := r.cfg.Checkpoint - time.Since(began)
		switch {
		case problem.IsFatal(err), problem.IsLasting(err) && (!settled || r.cfg.Done != nil):
			return err
		case err != nil && !r.Leaving():
			r.cfg.Ticked(ctx, err)
			pause = min(tracker.Failed(ctx, err), r.cfg.Checkpoint)
		case r.Leaving(), r.done(lasting):
			return nil
		default:
			settled = true
			r.cfg.Ticked(ctx, nil)
			tracker.Succeeded(ctx)
		}
		select {
		case <-ctx.Done():
		case <-r.wakes:
		case <-time.After(pause):
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
}

// done reports whether [Config.Done] holds. The last view's positions are newer than its list of units,
// so it can lack a unit to which a task has since left work. Only a new read can tell.
func (r *Replica) done(ctx context.Context) bool {
	if r.cfg.Done == nil || !r.cfg.Done(r.View()) {
		return false
	}
	view, err := r.read(ctx)
	return err == nil && r.cfg.Done(view) // the next tick reports an error that lasts
}

// QuickestCommit returns about what a commit with nothing in it takes.
func (r *Replica) QuickestCommit() time.Duration { return r.commits.Quickest() }

// Wake asks for a tick now.
func (r *Replica) Wake() {
	select {
	case r.wakes <- struct{}{}:
	default:
	}
}

// Leaving reports whether the run is ending.
func (r *Replica) Leaving() bool { return r.leaving.Load() }

// leave stops the tasks, keeping the lease while they drain, and hands back
// their units. If Spanner is away, the lease is left to lapse.
func (r *Replica) leave(ctx context.Context) {
	r.leaving.Store(true)
	for _, t := range r.tasks {
		t.stop(Stopped)
	}
	for slices.ContainsFunc(r.reports(), func(rp report) bool { return !rp.ended }) {
		select {
		case <-r.wakes:
		case <-time.After(r.cfg.Checkpoint):
			_ = r.tick(ctx) // a failure shows below, or as the end of the grace period
		}
	}
	r.lease.end()
	if r.View() == nil {
		return
	}
	// Ending the lease frees every unit that still names this replica.
	handBack := func(ctx context.Context) error {
		return r.commit(ctx, &round{reports: r.reports(), last: true})
	}
	err := r.commits.Try(ctx, handBack)
	if failure.IsOutage(err) {
		err = r.commits.Try(ctx, handBack) // one more try is cheaper than repeats
	}
	if err != nil {
		r.cfg.Log.WarnContext(ctx, "could not hand back the units; another replica takes them when the lease lapses",
			"error", err)
	}
	r.cfg.Log.InfoContext(ctx, "stopped", "replica", r.id)
}

func (r *Replica) publish(view *state.View) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.view == nil || !r.view.Time.Equal(view.Time) {
		r.viewAt = time.Now()
	}
	r.view = view
	r.viewed.Raise()
}

// View returns the stored state as last seen, or nil before the first tick.
func (r *Replica) View() *state.View {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.view
}

// AwaitView waits until the stored state meets a condition, and returns it. It is for tasks.
func (r *Replica) AwaitView(ctx context.Context, ok func(*state.View) bool) (*state.View, error) {
	for {
		r.mu.Lock()
		view, changed := r.view, r.viewed.Next()
		r.mu.Unlock()
		if ok(view) {
			return view, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Units returns the feed's units and Spanner's time, as near as it can tell without
// asking. Only those that run here have an owner, and they have their confirmed positions.
func (r *Replica) Units() ([]state.Unit, time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.view == nil {
		return nil, time.Now()
	}
	units := slices.Clone(r.view.Units)
	for i := range units {
		u := &units[i]
		if u.Owner = ""; r.tasks[u.UnitID] != nil {
			if rp := r.tasks[u.UnitID].report(); !rp.ended {
				u.Owner, u.Position = r.id, rp.position
			}
		}
	}
	return units, r.view.Time.Add(time.Since(r.viewAt))
}
