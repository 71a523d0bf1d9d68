// Package monitor holds a feed's settings against the source's schema: once, for a
// report, or again and again beside a run. It plans the tables, says which can be
// captured, and records the spans in which changes may have been missed.
package monitor

import (
	"context"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/stream"
	"github.com/spez/spez/poller/internal/tableplan"
)

// parallelism bounds the tables that are looked into at once.
const parallelism = 8

// Feed is a feed's settings, its source and its stored state.
type Feed struct {
	Settings state.Settings
	Tables   tableplan.Tables
	Catalog  *catalog.Catalog
	// Stream is nil if the feed scans.
	Stream *stream.Stream
	Store  store.Store
	// CheckSink returns a [problem.Problem] if a table's destination is not ready, and
	// any other error if it cannot be reached. The plan is nil if the table has none.
	CheckSink func(ctx context.Context, table string, p *tableplan.Plan) error
	// Identify returns the identity of a table's destination, or "" if it has none.
	Identify func(ctx context.Context, table string) (string, error)
}

// eachTable calls do for every table, several at once.
func (f *Feed) eachTable(do func(i int, t *tableplan.Table)) {
	var group errgroup.Group
	group.SetLimit(parallelism)
	for i, t := range f.Tables {
		group.Go(func() error { do(i, t); return nil })
	}
	_ = group.Wait() // nothing returns an error
}

// planned returns the plans of the tables that have one.
func planned(plans []*tableplan.Plan) []*tableplan.Plan {
	return slices.DeleteFunc(slices.Clone(plans), func(p *tableplan.Plan) bool { return p == nil })
}

// Plan plans one table as it is now. It needs no state tables.
func (f *Feed) Plan(ctx context.Context, t *tableplan.Table) (*tableplan.Plan, error) {
	schema, err := f.Catalog.Snapshot(ctx, catalog.Latest, t.Name)
	if err != nil {
		return nil, err
	}
	return f.plan(ctx, t, schema, nil)
}

// Count returns how many rows meet an operator's condition, and refuses one that is none.
func (f *Feed) Count(ctx context.Context, t *tableplan.Table, condition string) (rows int64, err error) {
	p, err := f.Plan(ctx, t)
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, f.Catalog.Timeout)
	defer cancel()
	run := func(stmt spanner.Statement) error {
		open := reading.Request{Tag: "spez-check", Priority: f.Catalog.Priority}.Query(stmt)
		return open(ctx, f.Catalog.Client.Single()).Do(func(row *spanner.Row) error { return row.Column(0, &rows) })
	}
	// Text such as "a) OR (b" would pass in brackets, and undo the terms beside it. It cannot pass here as well.
	if err = run(p.Query().Where("CASE WHEN " + condition + "\nTHEN FALSE END").Count()); err == nil {
		err = run(p.Query().Where(condition).Count())
	}
	if err != nil && !failure.IsOutage(err) && status.Code(err) != codes.PermissionDenied {
		return 0, problem.New("write what would follow WHERE, as in CustomerID = 7", "that is not a condition on table %s (%s)", t.Name, spanner.ErrDesc(err))
	}
	return rows, err
}

// plan plans a table, and refuses a column list with a name that the feed has never had:
// a misspelt column would be leaked or lost. Once a table is planned, a column that
// goes missing has been dropped, which is no fault. The view may be nil.
func (f *Feed) plan(
	ctx context.Context, t *tableplan.Table, schema catalog.Snapshot, view *state.View,
) (*tableplan.Plan, error) {
	info := schema.Tables[t.ID]
	p, err := t.PlanFor(ctx, info, schema.At)
	if err != nil || t.Plan() != nil || len(t.Unmatched(info)) == 0 {
		return p, err
	}
	if view == nil {
		if view, err = f.Store.View(ctx); failure.IsOutage(err) {
			return nil, err
		} else if err != nil {
			view = &state.View{}
		}
	}
	unknown := slices.DeleteFunc(t.Unmatched(info), func(name string) bool {
		_, known := view.History[t.ID].Columns.Get(name)
		return known
	})
	if len(unknown) == 0 {
		return p, nil
	}
	then, err := f.tableAtPosition(ctx, t, view)
	if failure.IsOutage(err) {
		return nil, err
	}
	for _, name := range unknown {
		if _, existed := then.Column(name); !existed {
			fix := "correct the list of columns to include or exclude"
			if t.Streaming && len(t.Exclude) > 0 {
				fix += "; if it was dropped, older records still have it, so name the columns to send in includeColumns instead"
			}
			return nil, problem.New(fix, "table %s has no column %s", t.Name, name)
		}
	}
	return p, nil
}

// tableAtPosition returns a table's columns where the feed stands or would start.
// If it cannot tell, the table has none.
func (f *Feed) tableAtPosition(ctx context.Context, t *tableplan.Table, view *state.View) (*catalog.Table, error) {
	at, err := f.position(view, t.ID), error(nil)
	if at.IsZero() && f.Stream != nil {
		at, err = f.Stream.Earliest(ctx)
	}
	var infos map[string]*catalog.Table
	if err == nil {
		infos, err = f.Catalog.Columns(ctx, at, t.Name)
	}
	if infos[t.ID] == nil {
		return &catalog.Table{}, err
	}
	return infos[t.ID], err
}

// position returns the time after which the feed is to send a table's changes.
func (f *Feed) position(view *state.View, table string) time.Time {
	adoption, _ := f.Settings.Adopt(view, func(string) bool { return true }) // a refusal adopts nothing
	at, _ := view.With(adoption).Watermark(table)
	return at
}

// checkStart refuses to begin a stream's feed at a time that it could not read.
func (f *Feed) checkStart(ctx context.Context, view *state.View) error {
	if f.Stream == nil || view.Feed != nil {
		return nil
	}
	start := f.position(view, "")
	if start.IsZero() || !start.Before(view.Time) {
		return nil
	}
	return f.Stream.CheckStart(ctx, f.Tables, start)
}

// lookAt returns what a plan, made for the table as of a time, says of its columns.
func lookAt(p *tableplan.Plan, at time.Time) state.Look {
	l := state.Look{At: at, Sent: map[string]bool{}, Unmatched: map[string]bool{}}
	for _, c := range p.Info.Columns {
		l.Sent[c.Name] = p.Sends(c.Name)
	}
	for _, name := range p.Table.Unmatched(p.Info) {
		l.Unmatched[name] = tableplan.ContainsFold(p.Table.Exclude, name)
	}
	return l
}

// columnHistory returns what a table's plans need to know of its stored columns, given the table as of a time.
func columnHistory(columns state.Columns, info *catalog.Table, at time.Time) tableplan.ColumnHistory {
	h := tableplan.ColumnHistory{Withheld: map[string]time.Time{}, Added: map[string]time.Time{}}
	for name, c := range columns {
		if _, exists := info.Column(name); !exists && c.Withheld {
			h.Withheld[name] = at
		} else if !c.WithheldUntil.IsZero() {
			h.Withheld[name] = c.WithheldUntil
		}
		h.Added[strings.ToLower(name)] = c.Added
	}
	return h
}
