package poller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strings"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/poller/internal/capture"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/stream"
	"github.com/spez/spez/poller/internal/tableplan"
)

// wiring makes a feed's parts from its Config. Each run and each command gets parts of its own,
// for the tables that there are at the time.
type wiring struct {
	cfg Config
	// all is the entry for [AllTables], if any. cfg.Tables has only the others.
	all    *Table
	log    *slog.Logger
	health *health.Board
	store  store.Store
}

// named makes the feed of the tables that the settings name.
func (w *wiring) named() *monitor.Feed { return w.feedOf(w.cfg.Tables) }

// present makes the feed of the tables that there are now.
func (w *wiring) present(ctx context.Context) (*monitor.Feed, error) {
	d, err := w.discover(ctx, nil)
	return w.with(monitor.Discovery{Live: d.Live}), err
}

// whole is present with the tables that are gone, and may still have changes to send.
func (w *wiring) whole(ctx context.Context) (*monitor.Feed, error) {
	d, err := w.discover(ctx, nil)
	return w.with(d), err
}

func (w *wiring) discover(ctx context.Context, met []stream.NewTable) (monitor.Discovery, error) {
	if w.all == nil {
		return monitor.Discovery{}, nil
	}
	return w.named().Discover(ctx, met)
}

// with makes the feed of the named tables, and of those that [AllTables] stands for.
func (w *wiring) with(d monitor.Discovery) *monitor.Feed {
	if w.all == nil {
		return w.named()
	}
	tables := slices.Clone(w.cfg.Tables)
	for _, name := range slices.Concat(d.Live, d.Gone) {
		if !slices.ContainsFunc(w.cfg.Tables, func(t Table) bool { return catalog.Fold(t.Name) == catalog.Fold(name) }) {
			t := *w.all
			t.Name = name
			tables = append(tables, t)
		}
	}
	f := w.feedOf(tables)
	f.Stream.Known = map[string]bool{}
	for i, t := range f.Tables {
		f.Stream.Known[t.ID] = true
		t.Discovered = i >= len(w.cfg.Tables)
		f.Settings.Tables[i].Gone = t.Discovered && slices.Contains(d.Gone, t.Name)
	}
	for _, name := range d.Passed {
		f.Stream.Known[catalog.Fold(name)] = true
	}
	return f
}

func (w *wiring) feedOf(tables []Table) *monitor.Feed {
	cfg, byID := w.cfg, map[string]Table{}
	f := &monitor.Feed{
		Settings: state.Settings{Name: cfg.Feed, Stream: strings.ToLower(cfg.ChangeStream), Snapshot: cfg.Snapshot},
		Catalog: &catalog.Catalog{
			Client: cfg.Source, Priority: cfg.Priority, StreamName: cfg.ChangeStream, Timeout: cfg.callTimeout(),
		},
		Store: w.store,
		CheckSink: func(ctx context.Context, id string, plan *tableplan.Plan) error {
			ctx, cancel := context.WithTimeout(ctx, cfg.callTimeout())
			defer cancel()
			return byID[id].checkSinks(ctx, plan)
		},
		Identify: func(ctx context.Context, id string) (string, error) { return byID[id].identify(ctx) },
	}
	if cfg.ChangeStream != "" {
		f.Stream = &stream.Stream{
			Name: cfg.ChangeStream, Catalog: f.Catalog, LatestForMissing: cfg.MissingColumns == Latest, Log: w.log,
		}
	}
	if w.all != nil {
		f.Settings.All = &state.Table{Start: w.all.Start, StartNow: w.all.StartNow}
	}
	for _, t := range tables {
		w.health.Add(t.Name)
		planned := tableplan.New(tableplan.Settings{
			Name: t.Name, Include: t.IncludeColumns, Exclude: t.ExcludeColumns, Namespace: t.Namespace,
			Format: t.Format, Streaming: f.Stream != nil, OldValues: t.OldValues,
			TimestampColumn: t.TimestampColumn, ShardIndex: t.ShardIndex,
			InCommitOrder: t.inCommitOrder(), PollInterval: t.PollInterval,
			Shaping: t.shaping(), Dropped: w.health.Dropped(t.Name),
		}, w.targetOf(t), f.Catalog)
		byID[planned.ID] = t
		f.Tables = append(f.Tables, planned)
		f.Settings.Tables = append(f.Settings.Tables, state.Table{
			ID: planned.ID, Start: t.Start, StartNow: t.StartNow, InCommitOrder: t.inCommitOrder(),
			Outbox: t.PayloadColumn != "",
			Binding: state.Binding{
				Destination: t.destination(), HashKey: planned.HashKey.ID, Hashed: planned.Hashed(),
				Shaping: planned.Digest(), Filter: t.Filter.Text, Copy: t.isCopy(),
			},
		})
	}
	for _, t := range f.Tables {
		t.Feed = f.Tables
	}
	return f
}

// follow calls do with the whole feed, and with a new one for as long as the last is outdated. A feed
// of all tables is also made anew after a problem, if its tables have changed meanwhile.
func (w *wiring) follow(ctx context.Context, do func(*monitor.Feed) (capture.Outcome, error)) (failed error) {
	var met []stream.NewTable
	var last monitor.Discovery
	for tracker := outage.New(w.log, "list tables"); ctx.Err() == nil; {
		d, err := w.discover(ctx, met)
		if failure.IsOutage(err) {
			w.health.Failed(ctx, "", err)
			_ = tracker.Wait(ctx, err) // it fails only when ctx ends
			continue
		}
		if err != nil {
			return err
		}
		tracker.Succeeded(ctx)
		if failed != nil && reflect.DeepEqual(d, last) {
			return failed
		}
		var outcome capture.Outcome
		outcome, failed = do(w.with(d))
		if !outcome.Outdated && !problem.Is(failed) || errors.Is(failed, state.ErrDeleted) {
			return failed
		}
		for _, t := range outcome.Met {
			w.log.InfoContext(ctx, "found another table", "table", t.Name)
		}
		met, last = append(met, outcome.Met...), d
	}
	return ctx.Err()
}

// choose returns the named tables of a feed, or all if none is named.
func choose(f *monitor.Feed, names ...string) (chosen tableplan.Tables, err error) {
	if len(names) == 0 {
		return f.Tables, nil
	}
	for _, name := range names {
		t := f.Tables.Find(name)
		if t == nil {
			return nil, fmt.Errorf("table %.200q is not one of this feed's tables", name)
		}
		if !slices.Contains(chosen, t) {
			chosen = append(chosen, t)
		}
	}
	return chosen, nil
}

// entries returns the entries of [Config.Tables].
func (w *wiring) entries() []Table {
	if w.all == nil {
		return w.cfg.Tables
	}
	return append(slices.Clip(w.cfg.Tables), *w.all)
}

func (w *wiring) requireSinks() error {
	for _, t := range w.entries() {
		if t.Sink == nil {
			return fmt.Errorf("poller: table %q has no sink: set Config.Sink", t.Name)
		}
	}
	return w.requireHashKeys()
}

func (w *wiring) requireHashKeys() error {
	for _, t := range w.entries() {
		if err := t.requireHashKey(); err != nil {
			return err
		}
	}
	return nil
}
