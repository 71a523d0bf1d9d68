package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/stream"
	"github.com/spez/spez/poller/internal/tableplan"
)

// largeTable is the number of rows from which a scan without an index is worth a warning.
const largeTable = 20_000

// Finding is something that [Feed.Check] found wrong.
type Finding struct {
	Subject, Problem, Fix string
	Warning               bool
}

type findings []Finding

// add adds an error, or each of several that were joined.
func (f *findings) add(subject string, err error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok { // only the outermost error is a list of findings
		for _, err := range joined.Unwrap() {
			f.add(subject, err)
		}
	} else if p, ok := errors.AsType[*problem.Problem](err); ok {
		*f = append(*f, Finding{Subject: subject, Problem: p.What, Fix: p.Fix})
	} else if err != nil {
		*f = append(*f, Finding{Subject: subject, Problem: err.Error()})
	}
}

func (f *findings) warn(subject, fix, format string, args ...any) {
	*f = append(*f, Finding{Subject: subject, Problem: fmt.Sprintf(format, args...), Fix: fix, Warning: true})
}

// Check tries all that a run needs, and returns everything that is wrong. Each call
// has its own time limit, and one that fails is a finding. It changes nothing.
func (f *Feed) Check(ctx context.Context) []Finding {
	var found findings
	var view *state.View
	schema, sourceErr := f.Catalog.Snapshot(ctx, catalog.Latest, f.Settings.IDs()...)
	found.add("source", sourceErr)
	if sourceErr == nil || f.Store.Client.DatabaseName() != f.Catalog.Client.DatabaseName() {
		view = f.checkState(ctx, &found)
	}
	plans, ofTables := make([]*tableplan.Plan, len(f.Tables)), make([]findings, len(f.Tables))
	f.eachTable(func(i int, t *tableplan.Table) {
		defer func() { ofTables[i].add(t.Name, f.CheckSink(ctx, t.ID, plans[i])) }()
		if sourceErr != nil || t.Discovered && schema.Tables[t.ID] == nil {
			return
		}
		var err error
		if plans[i], err = f.plan(ctx, t, schema, view); err != nil {
			plans[i] = nil
			ofTables[i].add(t.Name, err)
		} else {
			checkTable(ctx, plans[i], &ofTables[i])
			checkShaping(t, view, &ofTables[i])
		}
	})
	found = append(found, slices.Concat(ofTables...)...)
	if view != nil && sourceErr == nil {
		f.checkGaps(ctx, view, plans, &found)
	}
	if f.Stream != nil && sourceErr == nil {
		f.checkStream(ctx, view, planned(plans), &found)
	}
	return found
}

// checkState returns the feed's state, if it can be read and fits the settings.
func (f *Feed) checkState(ctx context.Context, found *findings) *state.View {
	view, err := f.Store.View(ctx)
	if found.add("state", err); err != nil {
		return nil
	}
	// No replica has an empty ID, so this tries the right to write and nothing else.
	found.add("state", f.Store.Update(ctx, "spez-check", func(_ context.Context, tx *store.Tx) error {
		tx.DeleteReplica("")
		return nil
	}))
	rejects, err := f.Store.RejectsAfter(ctx, state.Reject{}, 1)
	if found.add("state", err); len(rejects) > 0 {
		found.warn("state", "list them with `spez status`, then resend or dismiss them with `spez rejects`", "some rows were rejected and have not been sent")
	}
	if err := cmp.Or(f.identify(ctx, view), f.Settings.Check(view)); err != nil {
		found.add("state", err)
		return nil
	}
	return view
}

// checkGaps warns of the gaps on record, and of those that the next run will record.
func (f *Feed) checkGaps(ctx context.Context, view *state.View, plans []*tableplan.Plan, found *findings) {
	observations, _, err := f.audit(ctx, view, plans, catalog.Latest)
	found.add("source", err)
	for _, t := range f.Tables {
		for _, gap := range view.History[t.ID].Observe(observations[t.ID]...).Gaps {
			found.warn(t.Name, state.GapFix, "%s", gap.Describe(t.Name))
		}
	}
}

// checkTable warns of what makes a table's events other than a user may expect.
func checkTable(ctx context.Context, p *tableplan.Plan, found *findings) {
	t := p.Table
	if !t.Streaming {
		checkScan(ctx, p, found)
	}
	if p.Info.Name != t.Name {
		found.warn(t.Name, "keep to one spelling, or name the topic",
			"the database spells it %s; both spellings share a position, but each has its own default topic", p.Info.Name)
	}
	if len(p.Unrecorded) > 0 {
		found.warn(t.Name, "to send them, name every column to send in includeColumns; or list them in excludeColumns",
			"the change stream does not record generated or unlisted columns, so events lack %s", strings.Join(p.Unrecorded, ", "))
	}
	if len(p.Extra) > 0 {
		found.warn(t.Name, "have the stream watch them, or what they are computed from",
			"%s must be read at each commit, and a change to no other column makes no event", strings.Join(p.Extra, ", "))
	}
}

// checkScan warns of what makes a scan slow, or blind to some rows.
func checkScan(ctx context.Context, p *tableplan.Plan, found *findings) {
	name, ts, cat := p.Table.Name, p.Columns[p.Timestamp], p.Table.Catalog
	if c, _ := p.Info.Column(ts); c.Nullable {
		found.warn(name, "make the column NOT NULL, or set changeStream",
			"column %s may be NULL, and after its first read a scan does not see a row that is written so", ts)
	}
	shardFix := "set changeStream, or add a shard index"
	if ddl := p.ShardDDL(); ddl != nil {
		shardFix += ": " + strings.Join(ddl, "; ")
	}
	for _, index := range append([]catalog.Index{{Name: "the primary key", Key: p.Info.Key}}, p.Info.Indexes...) {
		if len(index.Key) > 0 && index.Key[0].Column == ts {
			found.warn(name, "do without it, and "+shardFix, "%s starts with %s, which makes a hot spot: every write goes to one server", index.Name, ts)
		}
	}
	if p.Shards != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, cat.Timeout)
	defer cancel()
	rows := 0
	open := reading.Request{Tag: "spez-check", Priority: cat.Priority}.Read(p.Info.Name, spanner.AllKeys(), []string{ts}, spanner.ReadOptions{Limit: largeTable})
	found.add(name, open(ctx, cat.Client.Single()).Do(func(*spanner.Row) error {
		rows++
		return nil
	}))
	if rows == largeTable {
		found.warn(name, shardFix, "the table has %d rows or more and no shard index, so every poll scans it", largeTable)
	}
}

func (f *Feed) checkStream(ctx context.Context, view *state.View, plans []*tableplan.Plan, found *findings) {
	s, err := f.Stream.Describe(ctx, catalog.Latest)
	if found.add("stream", err); err != nil {
		return
	}
	found.add("stream", f.Stream.Check(ctx, catalog.Latest, plans...))
	f.checkReads(ctx, s, plans, found)
	if f.Settings.All == nil && (s.All || slices.ContainsFunc(s.Tables, f.passesOver)) {
		found.warn("stream", "if consumers wait for whole transactions, capture every table that those write",
			"change stream %s watches other tables too, and spez_txn_record counts their records, which are not sent",
			s.Name)
	}
	for _, option := range s.Exclusions {
		if option == "allow_txn_exclusion" && s.All {
			continue // that is how such a stream leaves out Spez's own transactions
		}
		found.warn("stream", "unset the option if consumers need every change", "change stream %s has %s set, so it leaves changes out", s.Name, option)
	}
	for _, option := range s.OtherOptions {
		found.warn("stream", "make sure that it leaves no changes out", "change stream %s has option %s, which this release does not know", s.Name, option)
	}
	// Reading where the feed would also tries the right to read the stream.
	start, err := f.Catalog.Now(ctx)
	if found.add("stream", err); err != nil {
		return
	}
	if view != nil {
		if at := f.position(view, ""); !at.IsZero() && at.Before(start) {
			start = at
		}
	}
	if view != nil && view.Feed != nil { // its backlog may well need no old versions
		found.add("stream", f.Stream.CheckRetained(ctx, start))
	} else {
		found.add("stream", f.Stream.CheckStart(ctx, f.Tables, start))
	}
}

// checkReads says what the stream's records will cost in reads, and for how long those can be made.
func (f *Feed) checkReads(ctx context.Context, s *catalog.Stream, plans []*tableplan.Plan, found *findings) {
	var tables []string
	for _, p := range plans {
		if stream.NeedsReads(s.CaptureType, p) {
			tables = append(tables, p.Table.Name)
		}
	}
	if len(tables) == 0 {
		return
	}
	reads := "up to one read for each transaction and table, and one for each 1,000 changes of a backlog"
	if slices.ContainsFunc(plans, func(p *tableplan.Plan) bool { return len(p.Extra) > 0 }) {
		reads = "up to two reads for each transaction and table"
	} else if len(s.Exclusions)+len(s.OtherOptions) > 0 {
		reads = "one read for each transaction and table"
	}
	found.warn("stream", "accept the reads, or use a stream whose value_capture_type is NEW_ROW_AND_OLD_VALUES and that records every column to send",
		"change stream %s (%s) lacks columns of %s, which costs %s", s.Name, s.CaptureType, strings.Join(tables, ", "), reads)
	kept, err := f.Catalog.VersionRetention(ctx)
	if found.add("stream", err); err == nil && catalog.Period(kept) < min(catalog.Period(s.Retention), catalog.Period("7d")) {
		d, wanted := plans[0].Dialect, slices.MinFunc([]string{s.Retention, "7d"}, func(a, b string) int { return cmp.Compare(catalog.Period(a), catalog.Period(b)) })
		found.warn("stream", fmt.Sprintf(d.Pick("ALTER DATABASE %s SET OPTIONS (version_retention_period = '%s')", "ALTER DATABASE %s SET spanner.version_retention_period TO '%s'"),
			d.Quote(path.Base(f.Catalog.Client.DatabaseName())), wanted),
			"the database keeps old versions for %s, so after a longer outage those columns cannot be read exactly", kept)
	}
}

// passesOver reports whether the feed has no use for a table's changes.
func (f *Feed) passesOver(w catalog.Watched) bool {
	embeds := func(t *tableplan.Table) bool { return slices.Contains(t.DocumentTables(), catalog.Fold(w.Table)) }
	return f.Tables.Find(w.Table) == nil && !slices.ContainsFunc(f.Tables, embeds)
}

// SourceDDL returns the statement that creates the stream, if it is missing, and
// those that would give the scanned tables shard indexes.
func (f *Feed) SourceDDL(ctx context.Context, oldValues bool) (streamDDL, shardDDL []string, err error) {
	schema, err := f.Catalog.Snapshot(ctx, catalog.Latest, f.Settings.IDs()...)
	if err != nil {
		return nil, nil, err
	}
	plans, errs := make([]*tableplan.Plan, len(f.Tables)), make([]error, len(f.Tables))
	f.eachTable(func(i int, t *tableplan.Table) { plans[i], errs[i] = f.plan(ctx, t, schema, nil) })
	if err := cmp.Or(errs...); err != nil {
		return nil, nil, err
	}
	if f.Stream == nil {
		for _, p := range plans {
			if p.Shards == nil && p.Table.ShardIndex == "" {
				shardDDL = append(shardDDL, p.ShardDDL()...)
			}
		}
		return nil, shardDDL, nil
	}
	s, err := f.Catalog.Stream(ctx, catalog.Latest, f.Stream.Name)
	if err != nil || s != nil {
		return nil, nil, err
	}
	var watched []catalog.Watched
	for _, p := range stream.Parts(plans) {
		if f.Settings.All == nil {
			watched = append(watched, catalog.Watched{Table: p.Info.Name, AllColumns: true})
		}
	}
	d, err := f.Catalog.Dialect(ctx)
	return []string{stream.CreateDDL(d, f.Stream.Name, watched, oldValues || slices.ContainsFunc(plans, stream.NeedsOldValues))}, nil, err
}
