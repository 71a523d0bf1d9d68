package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

var errUnplanned = errors.New("the table has not been looked at yet")

// Config configures a [Monitor].
type Config struct {
	Feed     *Feed
	Interval time.Duration
	// Once makes a table's lasting fault final.
	Once bool
	Log  *slog.Logger
	// Begun reports whether this run has seen the feed stored. A feed that is missing after that has been deleted.
	Begun func() bool
	// Failed is told why a table cannot be captured, and Fit of each that can.
	Failed func(ctx context.Context, table string, err error)
	Fit    func(table string)
}

// Monitor notices what no read runs into: a table or a topic that has appeared, a new
// shard index, a stream that has stopped watching a table.
type Monitor struct {
	cfg Config

	refreshing sync.Mutex
	lastLook   time.Time // when the schema was last looked at

	accounting sync.Mutex
	accounted  time.Time // when Account last refreshed

	mu      sync.Mutex
	unfit   map[string]error // by table, and absent for one that can be captured
	history map[string]state.History
}

// New returns a Monitor for which no table is fit yet.
func New(cfg Config) *Monitor {
	m := &Monitor{cfg: cfg, unfit: map[string]error{}}
	for _, t := range cfg.Feed.Tables {
		m.unfit[t.ID] = errUnplanned
	}
	return m
}

// Start readies the stored state and the tables for a run. It may be called again after an error.
func (m *Monitor) Start(ctx context.Context) error {
	f := m.cfg.Feed
	if _, err := f.Catalog.Dialect(ctx); err != nil { // it tells a missing database from missing tables
		return err
	}
	view, err := f.Open(ctx)
	if err != nil {
		return err
	}
	if err := f.Settings.Check(view); err != nil {
		return err
	}
	if err := f.recallFilters(ctx, view); err != nil {
		return err
	}
	if err := m.migrate(ctx, view); err != nil {
		return err
	}
	if err := m.Refresh(ctx); err != nil || view.Exit.What == "" {
		return err
	}
	return f.Store.SetExit(ctx, problem.Problem{})
}

// migrate brings an earlier release's state to today's format. That stops its replicas, so it
// first makes sure that this one can take their place, and waits for a sink that is away.
func (m *Monitor) migrate(ctx context.Context, view *state.View) error {
	f := m.cfg.Feed
	if older, err := f.Store.IsOlder(ctx); err != nil || !older {
		return err
	}
	schema, err := f.Catalog.Snapshot(ctx, catalog.Latest, f.Settings.IDs()...)
	if err != nil {
		return err
	}
	plans, errs := make([]*tableplan.Plan, len(f.Tables)), make([]error, len(f.Tables))
	f.eachTable(func(i int, t *tableplan.Table) {
		if plans[i], errs[i] = m.planTable(ctx, t, schema, view); errs[i] != nil || plans[i] == nil {
			return
		}
		if err := f.CheckSink(ctx, t.ID, plans[i]); err != nil { // planTable has let only an outage pass
			errs[i] = failure.Outage(fmt.Errorf("the sink of table %s must answer before the upgrade: %w", t.Name, err))
		}
	})
	if i := slices.IndexFunc(errs, failure.IsOutage); i >= 0 {
		return errs[i]
	}
	if err := f.canRun(ctx, plans, errs); err != nil {
		return err
	}
	return f.Store.Migrate(ctx)
}

// Run refreshes until ctx ends, it finds a fatal problem, or the feed's tables or destinations are outdated.
func (m *Monitor) Run(ctx context.Context) (outdated bool, err error) {
	for gax.Sleep(ctx, m.cfg.Interval) == nil {
		if err = m.Refresh(ctx); err == nil {
			outdated, err = m.cfg.Feed.hasNewTable(ctx)
		}
		switch {
		case problem.IsFatal(err):
			return false, err
		case outdated || m.cfg.Feed.identityChanged(ctx):
			return true, nil
		case err != nil && !failure.IsOutage(err): // the reads and ticks themselves report an outage
			m.cfg.Log.ErrorContext(ctx, "could not check the schema for changes", "error", err)
		}
	}
	return false, nil
}

// Refresh plans every table afresh, admits those that have become fit, and brings the
// stored history up to date. It returns an error only for what concerns all tables.
func (m *Monitor) Refresh(ctx context.Context) error {
	m.refreshing.Lock()
	defer m.refreshing.Unlock()
	f := m.cfg.Feed
	schema, err := f.Catalog.Snapshot(ctx, catalog.Latest, f.Settings.IDs()...)
	if err != nil {
		return err
	}
	begun := m.cfg.Begun() // asked before the read, since the feed may begin just after it
	view, err := f.Store.View(ctx)
	if err == nil {
		err = f.Settings.Check(view)
	}
	if err != nil {
		return err
	} else if begun && view.Feed == nil {
		return state.ErrDeleted
	}
	if err := f.checkStart(ctx, view); err != nil {
		return err
	}
	plans, errs := make([]*tableplan.Plan, len(f.Tables)), make([]error, len(f.Tables))
	f.eachTable(func(i int, t *tableplan.Table) { plans[i], errs[i] = m.planTable(ctx, t, schema, view) })
	// A table is admitted only once the feed remembers which of its columns are withheld.
	if err := m.updateHistory(ctx, view, plans, schema.At); err != nil {
		return err
	}
	if err := f.redocument(ctx, view, plans); err != nil {
		return err
	}
	for i, t := range f.Tables {
		m.admit(ctx, t, plans[i], errs[i])
		errs[i] = m.Unfit(t.ID)
	}
	return f.canRun(ctx, plans, errs)
}

// Account is [Monitor.Refresh] for the scans that are behind their rows' lifetime. They share one a minute.
func (m *Monitor) Account(ctx context.Context) error {
	m.accounting.Lock()
	defer m.accounting.Unlock()
	if time.Since(m.accounted) < time.Minute {
		return nil
	}
	err := m.Refresh(ctx)
	if err == nil {
		m.accounted = time.Now()
	}
	return err
}

// canRun returns why the feed cannot run, given why each of its tables cannot be captured.
func (f *Feed) canRun(ctx context.Context, plans []*tableplan.Plan, unfit []error) error {
	if f.Stream == nil {
		if slices.Contains(unfit, nil) {
			return nil
		}
		return errors.Join(unfit...)
	}
	// A stream's positions are shared, so it cannot start without a table.
	if err := cmp.Or(unfit...); err != nil {
		return err
	}
	return f.Stream.Check(ctx, catalog.Latest, planned(plans)...)
}

func (m *Monitor) planTable(
	ctx context.Context, t *tableplan.Table, schema catalog.Snapshot, view *state.View,
) (*tableplan.Plan, error) {
	info, before := schema.Tables[t.ID], m.Unfit(t.ID)
	if m.cfg.Once && before != nil && !errors.Is(before, errUnplanned) && !failure.IsOutage(before) {
		return nil, before // the run has given up on it
	}
	if info != nil || t.Discovered {
		t.Remember(columnHistory(view.History[t.ID].Columns, cmp.Or(info, &catalog.Table{}), schema.At))
	}
	if stored := view.Bindings[t.ID].Shaping; info == nil && t.Discovered && stored != "" && stored != t.Digest() {
		return nil, problem.New("run `spez switch-source` to do without them", "table %s is gone, and its last changes would not be filtered, hashed or routed as before", t.Name)
	} else if info == nil && t.Discovered {
		return nil, nil //nolint:nilnil // it is gone, which its gap reports
	}
	p, err := m.cfg.Feed.plan(ctx, t, schema, view)
	if err == nil && before != nil {
		// A sink that is merely away is waited for when there is something to send.
		if err := m.cfg.Feed.CheckSink(ctx, t.ID, p); problem.Is(err) {
			return nil, err
		}
	}
	return p, err
}

func (m *Monitor) admit(ctx context.Context, t *tableplan.Table, p *tableplan.Plan, err error) {
	wasFit := m.Unfit(t.ID) == nil
	if err == nil && p != nil {
		t.SetPlan(p)
	}
	if !wasFit { // once a table has been fit, its reads go on trying
		m.SetUnfit(t.ID, err)
	}
	if err == nil {
		m.cfg.Fit(t.ID)
	}
	if err == nil || ctx.Err() != nil || wasFit && failure.IsOutage(err) {
		return
	}
	m.cfg.Failed(ctx, t.ID, err)
	// A scan's reads report what is wrong, and so does a run that cannot start.
	if wasFit && t.Streaming || !wasFit && !t.Streaming && len(m.cfg.Feed.Tables) > 1 {
		m.cfg.Log.ErrorContext(ctx, "a table cannot be captured; the others go on", "table", t.Name, "error", err)
	}
}

// updateHistory stores what has become of the tables, and reminds the operator of gaps.
// plans are of the schema at a time, and nil for a table that had none then.
func (m *Monitor) updateHistory(ctx context.Context, view *state.View, plans []*tableplan.Plan, at time.Time) error {
	f := m.cfg.Feed
	observations, now, err := f.audit(ctx, view, plans, m.lastLook)
	if err != nil {
		return err
	}
	var after *state.View
	started := make([][]string, len(plans))
	err = f.Store.Change(ctx, "spez-history", view, func(v *state.View) (state.Change, error) {
		c, rivals := state.Change{History: map[string]state.History{}}, v.Rivals(f.Shaping())
		for i, t := range f.Tables {
			h := v.History[t.ID]
			if h.Checked.Equal(view.History[t.ID].Checked) { // or another hand has been there since
				h = h.Observe(observations[t.ID]...)
			}
			if f.Settings.All != nil {
				h.Name = t.Name
			}
			if plans[i] != nil {
				h.Name, h.Outline = t.Name, outline(plans[i])
				look := lookAt(plans[i], at)
				look.Unsure = rivals[t.ID].ID != "" || !reflect.DeepEqual(v.History[t.ID].Columns, view.History[t.ID].Columns)
				h.Columns, started[i] = h.Columns.With(look, now)
				position, _ := v.Watermark(t.ID)
				h = h.Expire(position, v.Time, plans[i].RowLifetime())
			}
			if !reflect.DeepEqual(h, v.History[t.ID]) {
				c.History[t.ID] = h
			}
		}
		after = v.With(c)
		return c, f.Settings.Check(v)
	})
	if err != nil {
		return err
	}
	m.mu.Lock()
	m.history, m.lastLook = after.History, now
	m.mu.Unlock()
	for i, t := range f.Tables {
		if plans[i] != nil {
			t.Remember(columnHistory(after.History[t.ID].Columns, plans[i].Info, at))
		}
		for _, name := range started[i] {
			m.cfg.Log.InfoContext(ctx, "events now have another column", "table", t.Name, "column", name)
		}
		for _, gap := range after.History[t.ID].Gaps {
			if f.Settings.Tables[i].Copy {
				break // its resync mends it, and says so
			}
			m.cfg.Log.ErrorContext(ctx, gap.Describe(t.Name), "table", t.Name, "fix", state.GapFix)
		}
	}
	return nil
}

func outline(p *tableplan.Plan) state.Outline {
	o := state.Outline{Schema: p.Schema.Name()}
	if !p.Table.Streaming {
		o.Poll = p.Table.PollInterval
	}
	for _, c := range p.Schema.Columns() {
		o.Fields = append(o.Fields, state.Field(c))
	}
	return o
}

// Gaps returns a table's gaps as of the last refresh.
func (m *Monitor) Gaps(table string) []state.Gap {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.history[table].Gaps
}

// Unfit returns why a table is not being captured, or nil.
func (m *Monitor) Unfit(table string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.unfit[table]
}

// SetUnfit says why a table is not being captured, or with nil that it is.
func (m *Monitor) SetUnfit(table string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unfit[table] = err
}
