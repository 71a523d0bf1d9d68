// Package tableplan turns a table's settings and its catalog entry into a plan:
// which columns to read, how to ask for them, and how a row becomes an event. It
// knows nothing of positions.
package tableplan

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
)

// NoShards is the [Settings.ShardIndex] that keeps a table's scan in one unit.
const NoShards = "none"

// Settings is what a user has said about a table, with defaults filled in.
type Settings struct {
	Name             string
	Include, Exclude []string
	Namespace        string
	Format           event.Format
	// Streaming is set if changes come from a change stream, which OldValues needs.
	Streaming, OldValues bool
	// Discovered is set if the settings do not name the table. It may then go, and lacks a plan if it went before the run began.
	Discovered bool
	Shaping
	// Dropped counts the rows that shaping drops.
	Dropped *atomic.Int64
	// The rest is for scans.
	TimestampColumn string
	ShardIndex      string
	InCommitOrder   bool
	PollInterval    time.Duration
}

// Table is a configured table, with its current plan.
type Table struct {
	Settings
	// ID is the folded name, which the state and event IDs use.
	ID string
	// Target is stamped on the table's items.
	Target  *delivery.Target
	Catalog *catalog.Catalog
	// Feed has all the tables of the feed, since a document may not show what one of them hides.
	Feed Tables

	plan     atomic.Pointer[Plan]
	history  atomic.Pointer[ColumnHistory]
	reshaped atomic.Pointer[time.Time]
}

// ColumnHistory is what the feed knows of a table's columns that its catalog entry does not say.
type ColumnHistory struct {
	// Withheld has the dropped columns that events lacked, and that old stream records still have. Each comes with a
	// time at which the table was without it, or zero for ever. A later column of the same name is another.
	Withheld map[string]time.Time
	// Added says when the feed first saw each column that was added, by lower-case name.
	Added map[string]time.Time
}

// New returns a table that has no plan yet.
func New(s Settings, target *delivery.Target, cat *catalog.Catalog) *Table {
	t := &Table{Settings: s, ID: catalog.Fold(s.Name), Target: target, Catalog: cat}
	t.Remember(ColumnHistory{})
	return t
}

// Plan returns the current plan, which is nil until the table is found fit to read.
func (t *Table) Plan() *Plan { return t.plan.Load() }

// SetPlan makes a plan the current one.
func (t *Table) SetPlan(p *Plan) { t.plan.Store(p) }

// Remember replaces the table's column history.
func (t *Table) Remember(h ColumnHistory) { t.history.Store(&h) }

// AddedAfter reports whether the feed saw the table without a column, and first saw it after a time.
func (t *Table) AddedAfter(column string, at time.Time) bool {
	return t.history.Load().Added[strings.ToLower(column)].After(at)
}

// Withheld returns the columns of the table as it was at a time that are left out whatever the settings say.
func (t *Table) Withheld(at time.Time) (names []string) {
	for name, until := range t.history.Load().Withheld {
		if until.IsZero() || !at.IsZero() && !at.After(until) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Wants reports whether a column that the table had at a time, and that is not part of the key, is to be sent.
func (t *Table) Wants(column string, at time.Time) bool {
	return !ContainsFold(t.Exclude, column) && !ContainsFold(t.Withheld(at), column) &&
		(len(t.Include) == 0 || ContainsFold(t.Include, column))
}

// Unmatched returns the columns that the settings list and the table lacks.
func (t *Table) Unmatched(info *catalog.Table) []string {
	return slices.DeleteFunc(slices.Concat(t.Include, t.Exclude), func(name string) bool {
		_, exists := info.Column(name)
		return exists
	})
}

// Describe plans how to read the table as it was at a time.
func (t *Table) Describe(ctx context.Context, at time.Time) (*Plan, error) {
	schema, err := t.Catalog.Snapshot(ctx, at, t.Name)
	if err != nil {
		return nil, err
	}
	return t.PlanFor(ctx, schema.Tables[t.ID], schema.At)
}

// PlanFor returns the current plan if it still fits the table's catalog entry, or a new one. The time
// is that of the entry: at any other, a column that was dropped in between would pass for a hidden one.
func (t *Table) PlanFor(ctx context.Context, info *catalog.Table, at time.Time) (*Plan, error) {
	if err := t.checkReadable(info); err != nil {
		return nil, err
	}
	if t.Embed != nil {
		return t.planDocument(ctx, at)
	}
	old := t.Plan()
	superseded := func(c catalog.Column) bool { return old.Supersedes(c.Name, at) }
	if old != nil && reflect.DeepEqual(old.Info, info) && !slices.ContainsFunc(info.Columns, superseded) {
		return old, nil
	}
	d, err := t.Catalog.Dialect(ctx)
	if err != nil {
		return nil, err
	}
	p := &Plan{Dialect: d, Info: info, Timestamp: -1}
	if err := t.fill(ctx, p, at); err != nil {
		return nil, err
	}
	return p, nil
}

func (t *Table) checkReadable(info *catalog.Table) error {
	switch {
	case info == nil:
		return problem.New("create it, correct tableName or the embed that names it, or grant this account the right to read it",
			"table %s does not exist in %s", t.Name, t.Catalog.Client.DatabaseName())
	case info.Unknown != "":
		return problem.New("name an ordinary table, or upgrade Spez", "Spez does not know how to capture %s, because %s", t.Name, info.Unknown)
	}
	return nil
}

// fill completes a plan that has its catalog entry and its joins.
func (t *Table) fill(ctx context.Context, p *Plan, at time.Time) (err error) {
	p.at = at
	if err := t.checkHashed(ctx, p.Info, at); err != nil {
		return err
	}
	p.types, err = t.visibleColumns(ctx, p, at)
	if status.Code(err) == codes.PermissionDenied {
		return problem.New("grant roles/spanner.databaseReader on "+t.Catalog.Client.DatabaseName()+", or grant the database role SELECT on the table",
			"this account may not read table %s", t.Name)
	} else if err != nil {
		return fmt.Errorf("read the columns of %s: %w", t.Name, err)
	}
	read, err := p.chooseColumns(t, at)
	if err != nil {
		return err
	}
	if p.Layout, err = NewLayout(t, read, p.Unsent, p.embedColumns()...); err != nil || t.Streaming {
		return err
	}
	return p.planScan()
}

// visibleColumns returns the types of the key, of the columns that may be sent, and of those that only join.
// Which columns are hidden, only SELECT * tells in both dialects and on every version.
func (t *Table) visibleColumns(ctx context.Context, p *Plan, at time.Time) (map[string]*spannerpb.Type, error) {
	d, info, joining := p.Dialect, p.Info, p.joinColumns()
	named := func(wanted func(catalog.Column) bool) (list []string) {
		for _, c := range info.Columns {
			onlyJoins := ContainsFold(joining, c.Name) && !t.Wants(c.Name, at)
			if info.IsKey(c.Name) || onlyJoins || !isTokenList(c) && wanted(c) {
				list = append(list, rowAlias+"."+d.Quote(c.Name))
			}
		}
		return list
	}
	list := named(func(c catalog.Column) bool { return ContainsFold(t.Include, c.Name) })
	if len(t.Include) == 0 {
		types, err := t.selectTypes(ctx, d, info, at, append(list, rowAlias+".*"))
		if status.Code(err) != codes.PermissionDenied {
			return types, err
		}
		// Fine-grained access control refuses * to a role that may read only some columns.
		hidden, err := t.Catalog.Hidden(ctx, at, info)
		if err != nil {
			return nil, err
		}
		list = named(func(c catalog.Column) bool { return t.Wants(c.Name, at) && !slices.Contains(hidden, c.Name) })
	}
	return t.selectTypes(ctx, d, info, at, list)
}

func (t *Table) selectTypes(ctx context.Context, d dialect.Dialect, info *catalog.Table, at time.Time, list []string) (map[string]*spannerpb.Type, error) {
	ctx, cancel := context.WithTimeout(ctx, t.Catalog.Timeout)
	defer cancel()
	sql := fmt.Sprintf("SELECT %s FROM %s AS %s LIMIT 0", strings.Join(list, ", "), d.Quote(info.Name), rowAlias)
	rows := t.Catalog.Client.Single().WithTimestampBound(catalog.Bound(at)).
		QueryWithOptions(ctx, spanner.NewStatement(sql), spanner.QueryOptions{RequestTag: "spez-catalog", Priority: t.Catalog.Priority})
	err := rows.Do(func(*spanner.Row) error { return nil })
	types := map[string]*spannerpb.Type{}
	for _, f := range rows.Metadata.GetRowType().GetFields() {
		types[f.Name] = f.Type
	}
	return types, err
}

// ContainsFold reports whether a name is in a list, however it is spelled.
func ContainsFold(names []string, name string) bool {
	return slices.ContainsFunc(names, func(n string) bool { return strings.EqualFold(n, name) })
}

// Tables are a feed's tables, in the order of its settings.
type Tables []*Table

// Find returns a table however it is spelled, or nil.
func (ts Tables) Find(name string) *Table {
	id := catalog.Fold(name)
	if i := slices.IndexFunc(ts, func(t *Table) bool { return t.ID == id }); i >= 0 {
		return ts[i]
	}
	return nil
}

// Name returns a stored table's name as the settings spell it.
func (ts Tables) Name(id string) string {
	if t := ts.Find(id); t != nil {
		return t.Name
	}
	return id
}

// IDs returns the tables' IDs.
func (ts Tables) IDs() []string {
	ids := make([]string, len(ts))
	for i, t := range ts {
		ids[i] = t.ID
	}
	return ids
}
