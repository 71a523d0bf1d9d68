package monitor

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/stream"
	"github.com/spez/spez/poller/internal/tableplan"
)

// A feed of all tables runs with a fixed list, like any other. When it learns of a table
// that is not on the list, the run ends and begins again.

// queueMark begins the name of a column in every queue's table.
const queueMark = "spez_format_"

// otherOwnTables are those that Spez makes beside the state tables and queues.
var otherOwnTables = []string{"spez_schemas", "spez_handled_v1"}

// Discovery is what "all tables" stands for at one time.
type Discovery struct {
	// Live are the tables that the stream watches.
	Live []string
	// Gone are those that it no longer does, and of which it may still have changes to send.
	Gone []string
	// Passed are those whose changes are not sent: Spez's own, and gone ones that an operator has removed.
	Passed []string
}

// Discover lists the tables. Those that were met count too, even if they no longer exist.
// A stream that is missing stands for one that watches all, which is what setup would create.
func (f *Feed) Discover(ctx context.Context, met []stream.NewTable) (d Discovery, err error) {
	view, err := f.Store.View(ctx)
	if failure.IsOutage(err) {
		return d, err
	} else if err != nil {
		view = &state.View{} // whatever needs the state reports this itself
	}
	if d.Live, d.Passed, err = f.watched(ctx, catalog.Latest); err != nil {
		return d, err
	}
	note := func(list *[]string, name string) {
		if !slices.ContainsFunc(slices.Concat(d.Live, d.Gone, d.Passed), func(n string) bool { return catalog.Fold(n) == catalog.Fold(name) }) {
			*list = append(*list, name)
		}
	}
	for _, id := range view.RemovedTables() {
		note(&d.Passed, id)
	}
	for _, id := range view.StreamTables() {
		note(&d.Gone, cmp.Or(view.History[id].Name, id))
	}
	for _, t := range met {
		if tableplan.ContainsFold(d.Live, t.Name) || tableplan.ContainsFold(d.Passed, t.Name) {
			continue
		}
		// If that version has expired, reading the table's change stops the feed and says so.
		if _, own, err := f.watched(ctx, t.At); failure.IsOutage(err) {
			return d, err
		} else if slices.Contains(own, t.Name) {
			note(&d.Passed, t.Name)
		}
		note(&d.Gone, t.Name)
	}
	return d, nil
}

// watched returns the user's tables that the stream watched at a time, and all of Spez's own.
func (f *Feed) watched(ctx context.Context, at time.Time) (tables, own []string, err error) {
	names, queues, err := f.Catalog.List(ctx, at, queueMark)
	if err != nil {
		return nil, nil, err
	}
	s, err := f.Catalog.Stream(ctx, at, f.Stream.Name)
	for _, name := range names {
		if queues[name] || store.IsTable(name) || tableplan.ContainsFold(otherOwnTables, name) {
			own = append(own, name)
		} else if _, watched := cmp.Or(s, &catalog.Stream{All: true}).Watches(name); watched {
			tables = append(tables, name)
		}
	}
	return tables, own, err
}

// hasNewTable reports whether the feed is of all tables, and one has appeared or come back.
func (f *Feed) hasNewTable(ctx context.Context) (bool, error) {
	if f.Settings.All == nil {
		return false, nil
	}
	live, _, err := f.watched(ctx, catalog.Latest)
	return err == nil && slices.ContainsFunc(live, func(name string) bool {
		return !slices.ContainsFunc(f.Settings.Tables, func(t state.Table) bool {
			return t.ID == catalog.Fold(name) && !t.Gone
		})
	}), err
}
