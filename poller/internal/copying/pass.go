package copying

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// pass is one look at a copy and at the feed, and what follows from it.
type pass struct {
	*Driver
	copy   *driven
	status copysink.Status
	view   *state.View
	// tables are the copy's, less those that have gone from a feed of all tables.
	tables tableplan.Tables
	// histories are by the time from which they run.
	histories map[time.Time]history
}

// pass does the next thing that a copy needs, and reports whether more may be needed at once.
// Without advance it stops short of passing on the confirmed time.
func (d *Driver) pass(ctx context.Context, c *driven, advance bool) (again bool, err error) {
	p := &pass{Driver: d, copy: c, histories: map[time.Time]history{}}
	for _, t := range c.Tables {
		gone := d.cfg.Feed.Settings.Tables[slices.Index(d.cfg.Feed.Tables, t)].Gone
		if !t.Discovered || !gone && d.schema.plans[t.ID] != nil {
			p.tables = append(p.tables, t)
		}
	}
	if again, err = p.run(ctx, advance); errors.Is(err, copysink.ErrStale) {
		return true, nil
	}
	return again && err == nil, err
}

func (p *pass) run(ctx context.Context, advance bool) (again bool, err error) {
	if p.copy.status != nil {
		p.status, p.copy.status = *p.copy.status, nil
	} else if p.status, err = p.inspect(ctx); err != nil {
		return false, err
	}
	if p.view, err = p.cfg.Feed.Store.View(ctx); err != nil {
		return false, err
	}
	if same, err := p.checkSchema(ctx); err != nil || !same {
		return err == nil, err
	}
	if err := p.cfg.Feed.Settings.Check(p.view); err != nil {
		return false, err
	}
	if p.view.Feed == nil && slices.ContainsFunc(slices.Collect(maps.Values(p.status.Records)), unowned) {
		return false, problem.Fatal(takeOverFix(p.cfg.Owner),
			"%s was filled by a feed of an earlier release, and %s has never run", p.copy.Keeper.Name(), p.cfg.Owner)
	}
	next, err := p.plan(ctx)
	switch {
	case err != nil:
		return false, err
	case next.restored || len(next.prepare) > 0:
		return true, p.prepare(ctx, next)
	case len(next.resync) > 0 || len(next.closedGaps) > 0:
		return true, p.resync(ctx, next)
	case !advance || next.waiting:
		return false, nil
	}
	if again, err = p.advance(ctx, next); err == nil && !again {
		err = next.gap
	}
	return again, err
}

func (p *pass) inspect(ctx context.Context) (copysink.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.Timeout)
	defer cancel()
	status, err := p.copy.Keeper.Inspect(ctx, p.cfg.Owner, names(p.tables))
	if err != nil {
		return status, err
	}
	p.copy.place = status.Place
	for _, other := range p.copies {
		if other != p.copy && other.place == status.Place && status.Place != "" {
			return status, problem.Fatal("give their tables one and the same sink",
				"%s and %s are one copy, whose tables must advance together", other.Keeper.Name(), p.copy.Keeper.Name())
		}
	}
	return status, checkOwner(p.cfg.Owner, p.copy.Copy, status)
}

func unowned(r copysink.Record) bool { return r.Feed == "" }

func takeOverFix(owner string) string {
	name, _, _ := strings.Cut(owner, "@")
	return "send this feed elsewhere, or stop that one and run `spez switch-sink --feed-name " + name +
		"` to hand the copy over"
}

// checkOwner refuses a copy that another feed fills. Two would overwrite and delete each other's rows.
func checkOwner(owner string, c Copy, status copysink.Status) error {
	fix := takeOverFix(owner)
	for _, table := range slices.Sorted(maps.Keys(status.Records)) {
		if other := status.Records[table].Feed; other != "" && other != owner {
			return problem.Fatal(fix, "the copy of %s in %s belongs to feed %s, and this is %s", table, c.Keeper.Name(),
				other, owner)
		}
	}
	if status.Owner != "" && status.Owner != owner {
		return problem.Fatal("choose another feedName, or "+fix, "%s has the progress of feed %s, and this is %s",
			c.Keeper.Name(), status.Owner, owner)
	}
	return nil
}

// plan is what a copy's tables need next.
type plan struct {
	// restored is set if the copy lacks changes that it has confirmed, and rewind if they can be sent again.
	restored, rewind bool
	prepare          []copysink.Table
	resync           map[string]copysink.Record // by ID
	closedGaps       []string
	sweep            tableplan.Tables
	// waiting is set while the feed has yet to begin a table's snapshot, and so may have skipped changes.
	waiting bool
	gap     error
}

func (p *pass) plan(ctx context.Context) (next plan, err error) {
	var lost string
	if next.restored, err = p.restored(ctx); err != nil {
		return next, err
	} else if next.restored && p.view.Feed != nil && !p.status.Through.IsZero() {
		if next.rewind, err = p.reaches(ctx, p.status.Through); err != nil {
			return next, err
		}
	}
	if next.restored && !next.rewind {
		lost = "its copy was restored from further back than the change stream reaches"
	}
	next.resync = map[string]copysink.Record{}
	for _, t := range p.tables {
		f, err := p.facts(ctx, t)
		if err != nil {
			return next, err
		}
		f.restored, f.lost = next.restored, lost
		barrier := p.view.Barrier()
		if f.reading && !f.began.Before(p.status.Records[t.Name].Since) && !p.status.Through.Before(barrier) {
			f.lost = "its snapshot is of a time that the copy has passed"
		}
		p.planTable(&next, t, f)
	}
	return next, nil
}

func (p *pass) planTable(next *plan, t *tableplan.Table, f facts) {
	next.waiting = next.waiting || !f.begun
	for _, g := range p.view.History[t.ID].Gaps {
		if g.To.IsZero() {
			next.gap = problem.New("mend the cause, and the table is resynced by itself",
				"the copy is incomplete, since %s", g.Describe(t.Name))
		} else if !f.gap && !slices.Contains(next.closedGaps, t.ID) {
			next.closedGaps = append(next.closedGaps, t.ID)
		}
	}
	if f.columns == nil && f.record == nil {
		next.waiting = true
		return
	}
	switch action, record := decide(f); action {
	case note:
		next.prepare = append(next.prepare, copysink.Table{Name: t.Name, Record: record})
	case reshape:
		plan := p.schema.plans[t.ID]
		table := copysink.Table{Name: t.Name, Record: record, Schema: plan.Schema}
		for _, c := range plan.Info.Columns {
			if !plan.Sends(c.Name) {
				table.Withheld = append(table.Withheld, c.Name)
			}
		}
		next.prepare = append(next.prepare, table)
	case resync:
		next.resync[t.ID] = record
	case sweep:
		next.sweep = append(next.sweep, t)
	}
}

// restored reports whether the copy has gone back in time: by its own word, or since the feed knows it to have been
// further.
func (p *pass) restored(ctx context.Context) (bool, error) {
	behind := func(t *tableplan.Table) bool {
		_, known := p.status.Records[t.Name]
		return p.status.Stages && known && p.view.Copied[t.ID].Through.After(p.status.Through)
	}
	if len(p.status.Records) == 0 || !p.status.Restored && !slices.ContainsFunc(p.tables, behind) {
		return false, nil
	}
	// Another replica may have moved it on since.
	status, err := p.inspect(ctx)
	if err == nil && status.Version != p.status.Version {
		err = copysink.ErrStale
	}
	return true, err
}

func (p *pass) facts(ctx context.Context, t *tableplan.Table) (f facts, err error) {
	h, shaping := p.view.History[t.ID], t.Fingerprint()
	f = facts{
		feed: p.cfg.Owner, settings: shaping + "/" + t.HashKey.ID,
		rivals: len(p.view.Rivals(map[string]string{t.ID: shaping})) > 0,
		damage: p.status.Damage[t.Name], outdated: p.status.Outdated[t.Name], now: p.schema.read,
		begun: p.view.Feed != nil && slices.Contains(p.view.Feed.Snapshotted, t.ID), began: h.Resync.Began,
		reading: p.view.Backfilling(t.ID), through: confirmed(p.view), copied: p.view.Copied[t.ID].Filled,
		resent: h.MayLackResent(p.status.Through) || p.view.Backfilling(t.ID),
		gap:    slices.ContainsFunc(h.Gaps, func(g state.Gap) bool { return g.To.IsZero() }),
	}
	record, known := p.status.Records[t.Name]
	if known {
		f.record = &record
	}
	planned := p.schema.plans[t.ID]
	if planned == nil { // it was dropped
		f.gap = true
		return f, nil
	}
	f.columns = planned.Schema.Columns()
	f.changed = p.schema.effective.After(record.Checked) || !slices.Equal(record.Columns, copysink.Tags(f.columns))
	if !known || !f.changed || record.Feed != "" && record.Settings != f.settings {
		return f, nil
	}
	f.drift, err = p.driftSince(ctx, t.ID, record, f.columns, record.Checked)
	if err != nil || f.drift != "" || p.status.Through.IsZero() || !p.status.Through.Before(record.Checked) {
		return f, err
	}
	// The copy has yet to apply changes from before its last check. They may have an earlier column of a new one's name.
	added := slices.DeleteFunc(slices.Clone(f.columns),
		func(c avro.Column) bool { return slices.Contains(record.Columns, copysink.Tag(c)) })
	if len(added) > 0 {
		f.drift, err = p.driftSince(ctx, t.ID, copysink.Record{}, added, p.status.Through)
	}
	return f, err
}

func (p *pass) driftSince(ctx context.Context, table string, r copysink.Record, columns []avro.Column,
	since time.Time) (_ string, err error) {
	versions, walked := p.histories[since]
	if !walked {
		if versions, err = p.historySince(ctx, since); err != nil {
			return "", err
		}
		p.histories[since] = versions
	}
	if versions == nil {
		return "the source's schema has changed, and Spanner no longer knows how", nil
	}
	return drift(r, columns, versions.of(table), p.status.DropsColumns), nil
}

// prepare changes the copy's records. A restore is forgotten only once all that follows from it is stored:
// by the copy after the rewind, and by the feed after the records.
func (p *pass) prepare(ctx context.Context, next plan) error {
	if next.rewind {
		if err := p.rewind(ctx); err != nil {
			return err
		}
	}
	wentBack := next.restored || len(p.status.Records) == 0
	if wentBack {
		unfilled := func(t *tableplan.Table) state.Copied { return state.Copied{Through: p.view.Copied[t.ID].Through} }
		if err := p.putCopied(ctx, unfilled); err != nil {
			return err
		}
	}
	err := p.slowly(ctx, func(ctx context.Context) error {
		return p.copy.Keeper.Prepare(ctx, p.cfg.Owner, p.status, next.prepare)
	})
	if err != nil || !wentBack {
		return err
	}
	return p.putCopied(ctx, func(*tableplan.Table) state.Copied { return state.Copied{} })
}

// rewind has all that follows the copy's progress sent again. Even where no stored position
// is past that, the units need new tokens: replicas may hold later ones that they have yet to store.
func (p *pass) rewind(ctx context.Context) error {
	f := p.cfg.Feed
	p.cfg.Log.WarnContext(ctx, "a copy was restored or restarted, so the feed goes back to where that stands",
		"copy", p.copy.Keeper.Name(), "to", p.status.Through.Format(time.RFC3339Nano))
	defer p.cfg.Changed()
	return f.Store.Change(ctx, "spez-rewind", p.view, func(v *state.View) (state.Change, error) {
		to, _ := v.Watermark("")
		if p.status.Through.Before(to) {
			to = p.status.Through
		}
		return f.Settings.Rewind(v, to, f.Settings.IDs())
	})
}

// resync begins the snapshots that no other replica has begun meanwhile.
func (p *pass) resync(ctx context.Context, next plan) error {
	f := p.cfg.Feed
	defer p.cfg.Changed()
	if len(next.closedGaps) > 0 {
		p.logResync(ctx, next.closedGaps, "the change stream has missed some of its changes")
		return f.Store.Change(ctx, "spez-resync", p.view, func(v *state.View) (c state.Change, err error) {
			c, _, err = f.Settings.CloseGaps(v, next.closedGaps, true)
			return c, err
		})
	}
	ids := slices.Sorted(maps.Keys(next.resync))
	reason := next.resync[ids[0]].Reason
	ids = slices.DeleteFunc(ids, func(id string) bool { return next.resync[id].Reason != reason })
	p.logResync(ctx, ids, reason)
	return f.Store.Change(ctx, "spez-resync", p.view, func(v *state.View) (state.Change, error) {
		begun := func(id string) bool { return !v.History[id].Resync.Began.Before(next.resync[id].Since) }
		if due := slices.DeleteFunc(slices.Clone(ids), begun); len(due) > 0 {
			return f.Settings.Resync(v, due, reason)
		}
		return state.Change{}, nil
	})
}

// LeaveExpired moves a feed whose position the stream no longer has to the present, with a new snapshot, and
// reports whether it was so. It leaves that to the operator if any table's sink takes events, since those would be
// lost.
func (d *Driver) LeaveExpired(ctx context.Context) (expired bool, err error) {
	f := d.cfg.Feed
	if len(d.ids) == 0 || len(d.ids) < len(f.Tables) {
		return false, nil
	}
	view, err := f.Store.View(ctx)
	if err != nil {
		return false, err
	}
	position, _ := view.Watermark("")
	if position.IsZero() {
		return false, nil
	}
	if err := f.Settings.Check(view); err != nil {
		return false, err
	}
	if reached, err := d.reaches(ctx, position); reached || err != nil {
		return false, err
	}
	err = f.Store.Change(ctx, "spez-rewind", view, func(v *state.View) (state.Change, error) {
		if stored, _ := v.Watermark(""); !stored.Equal(position) { // another replica has seen to it
			return state.Change{}, nil
		}
		return f.Settings.Rewind(v, v.Time, f.Settings.IDs())
	})
	if err == nil {
		d.logResync(ctx, d.ids, "the change stream no longer has the feed's position")
	}
	return err == nil, err
}

// reaches reports whether the stream can still give whole rows from a time on.
func (d *Driver) reaches(ctx context.Context, from time.Time) (bool, error) {
	f := d.cfg.Feed
	if _, err := f.Stream.Describe(ctx, catalog.Latest); err != nil {
		return false, err
	}
	err := f.Stream.CheckStart(ctx, f.Tables, from)
	if problem.Is(err) {
		return false, nil
	}
	return err == nil, err
}

func (d *Driver) logResync(ctx context.Context, ids []string, reason string) {
	d.cfg.Log.WarnContext(ctx, "resyncing", "tables", strings.Join(ids, ","), "reason", reason)
}

// slowly makes a call whose work may be of any size.
func (p *pass) slowly(ctx context.Context, call func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, p.copy.stepTimeout)
	defer cancel()
	err := call(limited)
	if err == nil {
		p.copy.stepTimeout = p.cfg.Timeout
	} else if limited.Err() != nil {
		p.copy.stepTimeout *= 2
	}
	return err
}

// asProblem words a copy's error for pages with no login, unless it is an outage. The result wraps a [copysink.Held].
func asProblem(c Copy, err error) error {
	held, isHeld := errors.AsType[*copysink.Held](err)
	switch {
	case isHeld && held.Row != "":
		return heldAtRow{&problem.Problem{What: held.What + ", at a row that the replica's log names", Fix: held.Fix}, held}
	case isHeld:
		return heldAtRow{&problem.Problem{What: held.What, Fix: held.Fix}, held}
	case err == nil, problem.Is(err), failure.IsOutage(err), errors.As(err, new(net.Error)) && !failure.IsRefusal(err):
		return err
	}
	return &problem.Problem{What: "the copy in " + c.Keeper.Name() + " cannot be kept", Fix: err.Error()}
}

// heldAtRow reads as the copy's own error, with the row, and is stored as the problem, without it.
type heldAtRow struct {
	problem error
	held    *copysink.Held
}

func (h heldAtRow) Error() string   { return h.held.Error() }
func (h heldAtRow) Unwrap() []error { return []error{h.problem, h.held} }
