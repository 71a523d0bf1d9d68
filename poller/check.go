package poller

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/state"
)

// largeTable is the number of rows from which a scan without an index is worth a warning.
const largeTable = 20_000

// Finding is something that [Poller.Check] found wrong.
type Finding struct {
	// Subject is what was checked: a table's name, "source", "state" or "stream".
	Subject string
	Problem string
	// Fix may be empty where Problem is a service's own message.
	Fix string
	// Warning marks a finding that does not keep Run from working.
	Warning bool
}

type findings []Finding

// add adds an error, or each of several that were joined.
func (f *findings) add(subject string, err error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok { // only the outermost error is a list of findings
		for _, err := range joined.Unwrap() {
			f.add(subject, err)
		}
	} else if p, ok := errors.AsType[*problem](err); ok {
		*f = append(*f, Finding{Subject: subject, Problem: p.what, Fix: p.fix})
	} else if err != nil {
		*f = append(*f, Finding{Subject: subject, Problem: err.Error()})
	}
}

func (f *findings) warn(subject, fix, format string, args ...any) {
	*f = append(*f, Finding{Subject: subject, Problem: fmt.Sprintf(format, args...), Fix: fix, Warning: true})
}

// Check tries all that Run needs, the sinks and the right to write the state
// included, and returns everything that is wrong. It changes nothing.
func (p *Poller) Check(ctx context.Context) []Finding {
	var found findings
	within := func(f func(context.Context)) {
		ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
		defer cancel()
		f(ctx)
	}
	var view *state.View
	var cat catalog.Catalog
	var infos map[string]*catalog.Table
	var sourceErr error
	within(func(ctx context.Context) { cat, infos, sourceErr = p.tableInfos(ctx) })
	found.add("source", sourceErr)
	if sourceErr == nil || p.cfg.State.DatabaseName() != p.cfg.Source.DatabaseName() {
		within(func(ctx context.Context) { view = p.checkState(ctx, &found) })
	}
	var plans []*plan
	for _, t := range p.tables {
		within(func(ctx context.Context) {
			if found.add(t.Name, checkSink(ctx, t)); sourceErr != nil {
				return
			}
			pl, err := p.planFor(ctx, cat, t, infos[t.id], latest)
			if found.add(t.Name, err); err == nil {
				plans = append(plans, pl)
				p.checkScan(ctx, pl, &found)
				if pl.info.Name != t.Name {
					found.warn(t.Name, "keep to one spelling, or name the topic",
						"the database spells it %s; both spellings share a position, but each has its own default topic", pl.info.Name)
				}
			}
		})
	}
	if p.streaming() && sourceErr == nil {
		within(func(ctx context.Context) { p.checkStreamFully(ctx, cat, view, plans, &found) })
	}
	return found
}

// checkState returns the feed's state, if it can be read and is this source's.
func (p *Poller) checkState(ctx context.Context, found *findings) *state.View {
	view, err := p.store.View(ctx)
	if found.add("state", err); err != nil {
		return nil
	}
	// No replica has an empty ID, so this tries the right to write and nothing else.
	found.add("state", p.store.Update(ctx, "spez-check", func(_ context.Context, tx *state.Tx) error {
		tx.DeleteReplica("")
		return nil
	}))
	rejects, err := p.store.RejectsAfter(ctx, state.Reject{}, 1)
	if found.add("state", err); len(rejects) > 0 {
		found.warn("state", "list them with `spez status`, then resend or dismiss them with `spez rejects`", "some rows were rejected and have not been sent")
	}
	if err := p.checkSource(view.Feed); err != nil {
		found.add("state", err)
		return nil
	}
	return view
}

// checkScan warns of what makes a scan slow, or blind to some rows.
func (p *Poller) checkScan(ctx context.Context, pl *plan, found *findings) {
	if p.streaming() {
		return
	}
	name, ts := pl.table.Name, pl.columns[pl.timestamp]
	if c, _ := pl.info.Column(ts); c.Nullable {
		found.warn(name, "make the column NOT NULL, or set changeStream", "column %s may be NULL, and a scan never sees such a row", ts)
	}
	shardFix := "set changeStream, or add a shard index"
	if ddl := pl.shardDDL(); ddl != nil {
		shardFix += ": " + strings.Join(ddl, "; ")
	}
	for _, index := range append([]catalog.Index{{Name: "the primary key", Key: pl.info.Key}}, pl.info.Indexes...) {
		if len(index.Key) > 0 && index.Key[0].Column == ts {
			found.warn(name, "do without it, and "+shardFix, "%s starts with %s, which makes a hot spot: every write goes to one server", index.Name, ts)
		}
	}
	if pl.shards != nil {
		return
	}
	rows := 0
	open := request{"spez-check", p.cfg.Priority}.read(pl.info.Name, spanner.AllKeys(), []string{ts}, spanner.ReadOptions{Limit: largeTable})
	found.add(name, open(ctx, p.cfg.Source.Single()).Do(func(*spanner.Row) error {
		rows++
		return nil
	}))
	if rows == largeTable {
		found.warn(name, shardFix, "the table has %d rows or more and no shard index, so every poll scans it", largeTable)
	}
}

func (p *Poller) checkStreamFully(ctx context.Context, cat catalog.Catalog, view *state.View, plans []*plan, found *findings) {
	found.add("stream", p.checkStream(ctx, cat, latest, plans...))
	s, err := cat.Stream(ctx, latest, p.cfg.ChangeStream)
	if err != nil || s == nil {
		return
	}
	for _, pl := range plans {
		if len(pl.unrecorded) > 0 {
			found.warn(pl.table.Name, "compute them in the consumer, and list them in excludeColumns",
				"a change stream does not record generated columns, so events lack %s", strings.Join(pl.unrecorded, ", "))
		}
	}
	for _, option := range []string{"exclude_insert", "exclude_update", "exclude_delete", "exclude_ttl_deletes", "allow_txn_exclusion"} {
		if strings.EqualFold(s.Options[option], "true") {
			found.warn("stream", "unset the option if consumers need every change", "change stream %s has %s set, so it leaves changes out", s.Name, option)
		}
	}
	// Reading where the feed would also tries the right to read the stream.
	start, err := cat.Now(ctx)
	if found.add("stream", err); err != nil {
		return
	}
	if view != nil {
		units := append(p.adoptStream(view.Feed, view.Units, start).units, view.Units...)
		if at, _ := watermark(units, ""); !at.IsZero() && at.Before(start) {
			start = at
		}
	}
	found.add("stream", p.checkRetained(ctx, start))
}

// SourceDDL holds schema changes for the source database.
type SourceDDL struct {
	// Stream creates the configured change stream for the configured tables, with
	// whole rows. It is empty if the stream exists. It fails if it is repeated.
	Stream []string
	// Shards gives each scanned table that lacks one a shard column and its
	// index. It is advice: Spez never alters a user's table.
	Shards []string
}

// SourceDDL returns the schema changes that the source needs or would gain by.
func (p *Poller) SourceDDL(ctx context.Context) (SourceDDL, error) {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
	defer cancel()
	cat, infos, err := p.tableInfos(ctx)
	if err != nil {
		return SourceDDL{}, err
	}
	var ddl SourceDDL
	var watched []catalog.Watched
	for _, t := range p.tables {
		pl, err := p.planFor(ctx, cat, t, infos[t.id], latest)
		if err != nil {
			return SourceDDL{}, err
		}
		if watched = append(watched, catalog.Watched{Table: pl.info.Name, AllColumns: true}); !p.streaming() && pl.shards == nil && t.ShardIndex == "" {
			ddl.Shards = append(ddl.Shards, pl.shardDDL()...)
		}
	}
	if !p.streaming() {
		return ddl, nil
	}
	s, err := cat.Stream(ctx, latest, p.cfg.ChangeStream)
	if err == nil && s == nil {
		ddl.Stream = []string{createStreamDDL(cat.Dialect, p.cfg.ChangeStream, watched)}
	}
	return ddl, err
}
