package poller

import (
	"context"
	"slices"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/tableplan"
)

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

// Check tries all that Run needs, the sinks and the right to write the state
// included, and returns everything that is wrong. It changes nothing.
func (p *Poller) Check(ctx context.Context) []Finding {
	feed, err := p.wiring.whole(ctx)
	if err != nil {
		return []Finding{{Subject: "source", Problem: err.Error()}}
	}
	var found []Finding
	for _, t := range p.wiring.entries() {
		if err := t.requireHashKey(); err != nil {
			found = append(found, Finding{Subject: t.Name, Problem: err.Error()})
		}
	}
	for _, f := range feed.Check(ctx) {
		found = append(found, Finding(f))
	}
	return append(found, p.wiring.checkCopies(ctx, feed)...)
}

// Tables returns the names of the feed's tables. For [AllTables] it asks the
// database which ones the stream now watches. Otherwise it makes no calls.
func (p *Poller) Tables(ctx context.Context) (names []string, err error) {
	f, err := p.wiring.present(ctx)
	if err != nil {
		return nil, err
	}
	for _, t := range f.Tables {
		names = append(names, t.Name)
	}
	return names, nil
}

// Schema returns the schema that a configured table's events would have now.
// It needs neither the state tables nor a sink.
func (p *Poller) Schema(ctx context.Context, table string) (*avro.Schema, error) {
	_, plan, err := p.plan(ctx, table)
	if err != nil {
		return nil, err
	}
	return plan.Schema, nil
}

// plan plans one table as it is now. It spares each of many tables a listing of them all.
func (p *Poller) plan(ctx context.Context, table string) (*monitor.Feed, *tableplan.Plan, error) {
	live := []string{table}
	for _, t := range p.wiring.cfg.Tables { // what the feed hides in an embedded table decides what a document may show
		live = appendEmbedded(live, t.Embed)
	}
	f := p.wiring.with(monitor.Discovery{Live: live})
	chosen, err := choose(f, table)
	if err != nil {
		return nil, nil, err
	}
	plan, err := f.Plan(ctx, chosen[0])
	return f, plan, err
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
	oldValues := slices.ContainsFunc(p.wiring.entries(), func(t Table) bool { return t.OldValues })
	stream, shards, err := p.wiring.named().SourceDDL(ctx, oldValues)
	return SourceDDL{Stream: stream, Shards: shards}, err
}
