package feed

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
)

// Status is the stored state of a feed. Its JSON is what `spez status --json`
// prints, so fields are only ever added.
type Status struct {
	Feed string `json:"feed"`
	// Time is when it was read, by Spanner's clock.
	Time     time.Time           `json:"time"`
	Source   string              `json:"source"`
	Tables   []admin.SharedTable `json:"tables"`
	Replicas []admin.Replica     `json:"replicas"`
	Units    []admin.Unit        `json:"units"`
	// Rejects are the first 1,000.
	Rejects []admin.Reject `json:"rejects"`
	Queues  []admin.Queue  `json:"queues"`
	Gaps    []admin.Gap    `json:"gaps"`
	// MixedShaping lists the tables that live replicas filter, hash or route in different ways.
	MixedShaping []string  `json:"mixed_shaping,omitempty"`
	PausedSince  time.Time `json:"paused_since,omitzero"`
	// Exit is the fault that stopped the last replica. PeerExit has lately stopped one while others run.
	Exit     admin.Problem `json:"exit,omitzero"`
	PeerExit admin.Problem `json:"peer_exit,omitzero"`

	handle poller.Feed
	silent map[string]time.Time
}

// View returns the feed as the console has it.
func (s Status) View() admin.Feed {
	f := admin.Feed{
		ID: s.handle.String(), Name: s.Feed, Flags: Flags(s.handle), Source: s.Source,
		PausedSince: s.PausedSince, Exit: s.Exit, PeerExit: s.PeerExit, MixedShaping: s.MixedShaping,
		Tables: slices.Clone(s.Tables), Replicas: slices.Clone(s.Replicas), Silent: s.silent,
	}
	for i := range f.Tables {
		f.Tables[i].Feed = f.ID
	}
	for i := range f.Replicas {
		f.Replicas[i].Feed = f.ID
	}
	return f
}

// Report reads the feed's stored state and the depth of its queues.
func (f *Feed) Report(ctx context.Context) (Status, error) {
	s, err := f.report(ctx)
	if err == nil {
		s.Queues = depths(ctx, f.queues, 0)
	}
	return s, err
}

func (f *Feed) report(ctx context.Context) (Status, error) {
	stored, err := f.Feed().Status(ctx)
	if err != nil {
		return Status{}, err
	}
	if len(stored.Units) == 0 {
		stored.ChangeStream = f.cfg.Settings.ChangeStream // the feed has never run
	}
	s := statusOf(f.cfg.Settings.FeedName, stored, f.reported(stored))
	s.handle = f.Feed()
	return s, nil
}

// reported returns the configured tables, with those that the feed has found in place of "*".
func (f *Feed) reported(stored poller.Status) (names []string) {
	for _, t := range f.cfg.Settings.Tables {
		if t.Name != config.AllTables || len(stored.Tables) == 0 {
			names = append(names, t.Name)
		}
	}
	for _, name := range stored.Tables {
		if f.cfg.Settings.HasAllTables() && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return withTroubled(names, stored)
}

// withTroubled adds the feed's other tables that have a problem or rejected rows. They
// may be another replica's, or no longer captured, and no view of the feed may hide them.
func withTroubled(names []string, stored poller.Status) []string {
	troubled := slices.Collect(maps.Keys(stored.Rejected))
	for name, t := range stored.ByTable {
		if t.Problem.What != "" {
			troubled = append(troubled, name)
		}
	}
	slices.Sort(troubled)
	return append(names, slices.DeleteFunc(slices.Compact(troubled), func(name string) bool { return slices.Contains(names, name) })...)
}

// Stored reads the state of a feed whose settings are not at hand, without its queues.
func Stored(ctx context.Context, f poller.Feed) (Status, error) {
	stored, err := f.Status(ctx)
	s := statusOf(f.Name, stored, withTroubled(slices.Sorted(maps.Keys(stored.ByTable)), stored))
	s.handle = f
	return s, err
}

func statusOf(feed string, stored poller.Status, tables []string) Status {
	s := Status{
		Feed: feed, Time: stored.Time, Source: "scan", MixedShaping: stored.MixedShaping, PausedSince: stored.PausedSince,
		Exit: problem(stored.Exit), PeerExit: problem(stored.PeerExit), silent: stored.Silent,
		Tables: []admin.SharedTable{}, Replicas: []admin.Replica{}, Units: []admin.Unit{}, Rejects: []admin.Reject{}, Queues: []admin.Queue{}, Gaps: []admin.Gap{},
	}
	if stored.ChangeStream != "" {
		s.Source = "change stream " + stored.ChangeStream
	}
	owned, units, gaps, begun := map[string]int{}, map[string][]admin.Unit{}, map[string][]admin.Gap{}, map[string]bool{}
	for _, u := range stored.Units {
		unit := admin.Unit{Table: u.Table, Kind: string(u.Kind), Name: u.Name, Owner: u.Owner, Position: u.Position, LagSeconds: u.Lag.Seconds(), Backfilling: u.Backfilling, Waiting: u.Waiting}
		s.Units, units[u.Table], owned[u.Owner] = append(s.Units, unit), append(units[u.Table], unit), owned[u.Owner]+1
	}
	for _, name := range stored.Replicas {
		s.Replicas = append(s.Replicas, replicaOf(name, stored, owned[name]))
	}
	s.Rejects = append(s.Rejects, rejectsOf(stored.Rejects)...)
	for _, g := range stored.Gaps {
		s.Gaps, gaps[g.Table] = append(s.Gaps, admin.Gap(g)), append(gaps[g.Table], admin.Gap(g))
	}
	for _, name := range stored.Tables {
		begun[name] = true
	}
	for _, name := range tables {
		detail := admin.Detail{Gaps: gaps[name]}
		if begun[name] { // a unit with no table is part of a change stream, and so of every table
			detail.Units, detail.StreamUnits = units[name], units[""]
		}
		s.Tables = append(s.Tables, tableOf(name, stored, detail))
	}
	return s
}

func problem(p poller.Problem) admin.Problem {
	p.Since = p.Since.UTC()
	return p
}

func replicaOf(name string, stored poller.Status, units int) admin.Replica {
	says := stored.ByReplica[name]
	r := admin.Replica{Name: name, Units: units, State: admin.Running, Renewed: says.Renewed}
	switch {
	case says.Stopping:
		r.State = admin.Stopping
	case says.Paused && !stored.PausedSince.IsZero():
		r.State = admin.Paused
	}
	return r
}

// tableOf takes the worst of a table's units.
func tableOf(name string, stored poller.Status, detail admin.Detail) admin.SharedTable {
	health, backfill := stored.ByTable[name], stored.Backfills[name]
	detail.Schema, detail.ResyncBegan, detail.ResyncReason = health.Schema, health.ResyncBegan, health.ResyncReason
	for _, c := range health.Columns {
		detail.Columns = append(detail.Columns, admin.Column(c))
	}
	t := admin.SharedTable{
		Name: name, Owners: []string{}, Rejected: int64(stored.Rejected[name]), Gaps: len(detail.Gaps), Destination: stored.Destinations[name],
		BackfillRows: backfill.Rows, BackfillTotal: backfill.Total, BackfillSecondsLeft: health.TimeLeft.Round(time.Second).Seconds(),
		Rate: health.Rate, Problem: problem(health.Problem), LastProblem: problem(health.LastProblem), WaitsFor: health.WaitsFor, Detail: detail,
	}
	t.LagSeconds = health.CopyLag.Seconds()
	units := slices.Concat(detail.Units, detail.StreamUnits)
	for i, u := range units {
		if t.LagSeconds = max(t.LagSeconds, u.LagSeconds); i == 0 || u.Position.Before(t.Position) {
			t.Position = u.Position
		}
		if u.Owner != "" && !slices.Contains(t.Owners, u.Owner) {
			t.Owners = append(t.Owners, u.Owner)
		}
	}
	slices.Sort(t.Owners)
	t.State = stateOf(t, stored, units)
	return t
}

func stateOf(t admin.SharedTable, stored poller.Status, units []admin.Unit) string {
	staying := func(replica string) bool { return !stored.ByReplica[replica].Stopping }
	backfilling := slices.ContainsFunc(units, func(u admin.Unit) bool { return u.Backfilling })
	mayBeStuck := stored.ByTable[t.Name].Unmoved && t.Overdue()
	switch {
	case t.Problem.Stalled:
		return admin.Stalled
	case t.Problem.What != "":
		return admin.Failing
	case len(t.WaitsFor) > 0:
		return admin.Waiting
	case t.Gaps > 0:
		return admin.Incomplete
	case len(units) == 0:
		return admin.NotStarted
	case len(t.Owners) == 0 && !stored.PausedSince.IsZero():
		return admin.Paused
	case !stored.PausedSince.IsZero():
		return admin.Pausing
	case len(t.Owners) == 0 && stored.ByTable[t.Name].Omitted:
		return admin.Stopped
	case len(t.Owners) == 0:
		return admin.Starting
	case !slices.ContainsFunc(t.Owners, staying):
		return admin.Stopping
	case backfilling && mayBeStuck && t.Rate == 0 && stored.ChangeStream == "":
		return admin.Starting // a snapshot is left out, since its tables and partitions wait their turn
	case backfilling:
		return admin.Backfilling
	case t.LagSeconds > admin.BehindAfter.Seconds():
		return admin.Behind
	case mayBeStuck:
		return admin.Starting
	}
	return admin.Running
}
