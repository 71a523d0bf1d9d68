package poller

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/poller/internal/capture"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/replica"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/tableplan"
)

// UnitKind says what a unit reads.
type UnitKind string

// The kinds of unit.
const (
	KindScan      = UnitKind(state.Scan)      // a table, less its shards
	KindShard     = UnitKind(state.Shard)     // the rows with one shard value
	KindPartition = UnitKind(state.Partition) // a partition of the change stream
	KindSnapshot  = UnitKind(state.Snapshot)  // the rows that the stream's tables already held
	KindRange     = UnitKind(state.Range)     // some keys of a large snapshot or backfill
)

// Unit is a piece of a feed's work, which one replica does at a time.
type Unit struct {
	Kind UnitKind
	// Table is empty for a stream's partitions and snapshot, which serve all of its tables.
	Table string
	// Name is a shard's value, a partition's token or a range's number.
	Name string
}

// String names the unit for people. It shortens a partition's token.
func (u Unit) String() string {
	s := string(u.Kind)
	for _, part := range []string{u.Table, u.Name[max(0, len(u.Name)-20):]} {
		if part != "" {
			s += " " + part
		}
	}
	return s
}

// ReleaseReason says why a replica gave up a unit.
type ReleaseReason string

// The reasons for giving up a unit.
const (
	Stopped    = ReleaseReason(replica.Stopped)    // Run is ending
	Rebalanced = ReleaseReason(replica.Rebalanced) // another replica has too little
	Finished   = ReleaseReason(replica.Finished)   // the unit ended, or was split or merged
	Fenced     = ReleaseReason(replica.Fenced)     // a rewind, or a takeover after the lease lapsed
	Paused     = ReleaseReason(replica.Paused)     // see [Feed.Pause]
	Disputed   = ReleaseReason(replica.Disputed)   // see [Status.MixedShaping]
)

// Status is a feed's stored state, as any replica would see it.
type Status struct {
	// Time is when it was read, by Spanner's clock.
	Time time.Time
	// ChangeStream is the stream that the feed reads, or empty if it scans.
	ChangeStream string
	// Tables are those that the feed has begun to read.
	Tables []string
	// Replicas are those whose leases hold.
	Replicas []string
	Units    []UnitStatus
	// Rejected counts the rejected rows of each table that has any.
	Rejected map[string]int
	// Rejects lists the first 1,000 of them. [Feed.Rejects] pages through them all.
	Rejects []Reject
	// Gaps are the spans in which changes may have been missed.
	Gaps []Gap
	// Destinations has the name of what each table is tied to, if its sink has one.
	Destinations map[string]string
	// MixedShaping lists the tables of which live replicas would send different rows or columns. None sends them.
	MixedShaping []string
	// Backfills has the tables whose existing rows are yet to be sent, by a scan or a snapshot.
	Backfills map[string]Backfill
	// ByTable has each of Tables, and those that a replica is set for and cannot capture. ByReplica has each of Replicas.
	ByTable   map[string]TableStatus
	ByReplica map[string]ReplicaStatus
	// PausedSince is when the feed was paused, or zero.
	PausedSince time.Time
	// Exit is the fault that stopped the last replica, while none runs. PeerExit is one that has
	// stopped a replica, or kept it from starting, in the last ten minutes and while others run.
	Exit, PeerExit Problem
	// Silent has when each replica was last heard of that has neither renewed its lease nor given it up.
	Silent map[string]time.Time
}

// Backfill is how far all replicas together have got through a table's existing rows.
type Backfill struct {
	// Total is an estimate. It is zero until the table has been read for some seconds, and then measured.
	// From then on Rows is an estimate too.
	Rows, Total int64
}

// UnitStatus is where a unit stands.
type UnitStatus struct {
	Unit
	// Owner is the replica that holds the unit, or empty.
	Owner string
	// Position is the time up to which all changes have been sent. It is zero at
	// the beginning. For a snapshot, it is the time being read.
	Position time.Time
	// Lag is how far Position is behind, not counting the pause between polls.
	// During a backfill it is the time since that began.
	Lag time.Duration
	// Backfilling is set while the rows that the table already held are read.
	Backfilling bool
	// Waiting is set until the units that come before it have finished.
	Waiting bool
}

const maxListedRejects = 1000

// Status reads the feed's state. It covers the whole feed, with any tables that
// other replicas are configured for.
func (f Feed) Status(ctx context.Context) (Status, error) {
	if f.wiring == nil {
		return readStatus(ctx, f.store(), nil)
	}
	return readStatus(ctx, f.store(), f.wiring.named().Tables)
}

// readStatus takes the spelling and the pause between polls from the configured tables, and those of others from their history.
func readStatus(ctx context.Context, store store.Store, configured tableplan.Tables) (Status, error) {
	ctx, cancel := context.WithTimeout(ctx, store.Timeout)
	defer cancel()
	view, err := store.Whole(ctx)
	if err != nil {
		return Status{}, err
	}
	for _, t := range configured {
		h := view.History[t.ID]
		h.Name, h.Outline.Poll = t.Name, t.PollInterval
		view.History[t.ID] = h
	}
	s := statusOf(view)
	counts, err := store.CountRejects(ctx)
	if err != nil || len(counts) == 0 {
		return s, err
	}
	for id, n := range counts {
		s.Rejected[view.Name(id)] = n
	}
	page, err := store.RejectsAfter(ctx, state.Reject{}, maxListedRejects)
	s.Rejects = rejectsOf(view, page)
	return s, err
}

func statusOf(view *state.View) Status {
	s := Status{
		Time: view.Time, PausedSince: view.Paused, Rejected: map[string]int{}, Backfills: map[string]Backfill{}, Destinations: map[string]string{},
		ByTable: map[string]TableStatus{}, ByReplica: map[string]ReplicaStatus{}, Silent: map[string]time.Time{},
	}
	if view.Feed != nil {
		s.ChangeStream = view.Feed.Stream
	}
	for _, id := range view.StreamTables() {
		s.Tables = append(s.Tables, view.Name(id))
	}
	for id, b := range view.Bindings {
		if b.Destination != "" {
			s.Destinations[view.Name(id)] = b.Destination
		}
	}
	disputed := map[string]state.Replica{}
	for _, r := range view.Replicas {
		if r.LiveAt(view.Time) {
			s.Replicas = append(s.Replicas, r.ID)
			maps.Copy(disputed, view.Rivals(r.Shaping))
		}
	}
	for _, id := range slices.Sorted(maps.Keys(disputed)) {
		s.MixedShaping = append(s.MixedShaping, view.Name(id))
	}
	s.addUnits(view)
	for _, name := range s.Tables {
		if id := catalog.Fold(name); view.Backfilling(id) {
			rows, total := view.Progress(id)
			s.Backfills[name] = Backfill{rows, total}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(view.History)) {
		for _, g := range view.History[id].Gaps {
			s.Gaps = append(s.Gaps, Gap{Table: view.Name(id), From: g.From, To: g.To, Reason: g.Reason, Unsure: g.Unsure})
		}
	}
	s.addHealth(view)
	return s
}

func (s *Status) addUnits(view *state.View) {
	for _, u := range view.Units {
		if u.Kind == state.Ended {
			continue
		}
		us := UnitStatus{
			Unit: Unit{UnitKind(u.Kind), view.Name(u.Table), u.Part}, Position: u.Position.Time,
			Lag:         capture.Lag(&u, view.History[u.Table].Outline.Poll, view.Time, view.Time),
			Backfilling: u.Position.Backfill || !u.Position.Existing.IsZero(),
			Waiting:     len(u.Position.Parents) > 0,
		}
		if slices.Contains(s.Replicas, u.Owner) {
			us.Owner = u.Owner
		}
		if u.Kind == state.Scan {
			s.Tables = append(s.Tables, us.Table)
		} else if !u.Kind.HasWatermark() && s.ChangeStream != "" {
			us.Position, us.Backfilling = view.Barrier(), true
		}
		s.Units = append(s.Units, us)
	}
}

// Progress is how one table is doing, as this process sees it.
type Progress struct {
	Table string
	// Rows and Bytes count what this process has sent.
	Rows, Bytes int64
	// Filtered counts the rows that it has read and dropped, as the table's settings ask.
	Filtered int64
	// Units is how many of the table's units this process holds.
	Units int
	// Lag is the greatest [UnitStatus.Lag] among all the table's units, or its copy's. It grows
	// while Spanner cannot be reached, and while the table cannot be captured.
	Lag time.Duration
	// Backfilling is set while any replica reads the table's existing rows.
	Backfilling bool
	Backfill    Backfill
	// LastError is the last error that this process met, cured or not, and
	// LastErrorTime is when.
	LastError     string
	LastErrorTime time.Time
	// Problem is what this process has trouble with now. Unlike [TableStatus.Problem], it is known while Spanner is away.
	Problem Problem
	// Gaps counts the table's entries in [Status.Gaps].
	Gaps int
}

// Progress returns the progress of each configured table, and of those that
// [AllTables] last stood for in a run. It makes no calls.
func (p *Poller) Progress() []Progress {
	tables := p.last.Load().Tables
	var gauges map[string]health.Gauges
	problems := map[string]Problem{}
	if run := p.running.Load(); run != nil {
		gauges = run.Gauges()
		for _, t := range run.Problems() {
			problems[t.Table] = t
		}
	}
	all := make([]Progress, len(tables))
	for i, t := range tables {
		c, g := p.wiring.health.Counts(t.ID), gauges[t.ID]
		all[i] = Progress{
			Table: t.Name, Rows: c.Rows, Bytes: c.Bytes, Filtered: t.Dropped.Load(), LastError: c.LastError, LastErrorTime: c.LastErrorTime,
			Units: g.Units, Lag: g.Lag, Backfilling: g.Backfilling, Backfill: Backfill{g.BackfillRows, g.BackfillTotal}, Gaps: g.Gaps,
			Problem: cmp.Or(problems[""], problems[t.Name]),
		}
	}
	return all
}
