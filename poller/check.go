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
	p, err := p.expanded(ctx)
	if err != nil {
		return []Finding{{Subject: "source", Problem: err.Error()}}
	}
	var found []Finding
	for _, t := range p.entries() {
		if err := t.requireHashKey(); err != nil {
			found = append(found, Finding{Subject: t.Name, Problem: err.Error()})
		}
	}
	for _, f := range p.feed.Check(ctx) {
		found = append(found, Finding(f))
	}
	return found
}

// Schema returns the schema that a configured table's events would have now.
// It needs neither the state tables nor a sink.
func (p *Poller) Schema(ctx context.Context, table string) (*avro.Schema, error) {
	plan, err := p.plan(ctx, table)
	if err != nil {
		return nil, err
	}
	return plan.Schema, nil
}

func (p *Poller) plan(ctx context.Context, table string) (*tableplan.Plan, error) {
	if p.all != nil && p.feed.Tables.Find(table) == nil { // spare each of many tables a listing
		p = p.with(monitor.Discovery{Live: []string{table}})
	}
	chosen, err := p.choose(table)
	if err != nil {
		return nil, err
	}
	return p.feed.Plan(ctx, chosen[0])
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
	stream, shards, err := p.feed.SourceDDL(ctx, slices.ContainsFunc(p.entries(), func(t Table) bool { return t.OldValues }))
	return SourceDDL{Stream: stream, Shards: shards}, err
}
