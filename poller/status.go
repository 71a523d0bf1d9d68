package poller

import (
	"context"
	"slices"
	"time"

	"github.com/spez/spez/internal/state"
)

// UnitKind says what a unit reads.
type UnitKind string

// The kinds of unit.
const (
	KindScan      = UnitKind(state.Scan)      // a table, less its shards
	KindShard     = UnitKind(state.Shard)     // the rows with one shard value
	KindPartition = UnitKind(state.Partition) // a partition of the change stream
	KindSnapshot  = UnitKind(state.Snapshot)  // the rows that the stream's tables already held
)

// Unit is a piece of a feed's work, which one replica does at a time.
type Unit struct {
	Kind UnitKind
	// Table is empty for a stream's units, which serve all of its tables.
	Table string
	// Name is a shard's value or a partition's token.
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

func (p *Poller) unitOf(id state.UnitID) Unit {
	return Unit{Kind: UnitKind(id.Kind), Table: p.displayName(id.Table), Name: id.Part}
}

// displayName returns a stored table's name as the settings spell it.
func (p *Poller) displayName(id string) string {
	if t := p.byID[id]; t != nil {
		return t.Name
	}
	return id
}

// Status is a feed's stored state, as any replica would see it.
type Status struct {
	// Time is when it was read, by Spanner's clock.
	Time time.Time
	// ChangeStream is the stream that the feed reads, or empty if it scans.
	ChangeStream string
	// Replicas are those whose leases hold.
	Replicas []string
	Units    []UnitStatus
	// Rejected counts the rejected rows of each table that has any.
	Rejected map[string]int
	// Rejects lists the first 1,000 of them.
	Rejects []Reject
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
	// Backfilling is set while existing rows are read in key order.
	Backfilling bool
	// Waiting is set until the units that come before it have finished.
	Waiting bool
}

const maxListedRejects = 1000

// Status reads the feed's state. It covers the whole feed, with any tables that
// other replicas are configured for.
func (p *Poller) Status(ctx context.Context) (Status, error) {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
	defer cancel()
	view, err := p.store.View(ctx)
	if err != nil {
		return Status{}, err
	}
	s := Status{Time: view.Time, Rejected: map[string]int{}}
	if view.Feed != nil {
		s.ChangeStream = view.Feed.Stream
	}
	for _, r := range view.Replicas {
		if r.LiveAt(view.Time) {
			s.Replicas = append(s.Replicas, r.ID)
		}
	}
	for _, u := range view.Units {
		us := p.unitStatus(u, view.Time, view.Time)
		if slices.Contains(s.Replicas, u.Owner) {
			us.Owner = u.Owner
		}
		s.Units = append(s.Units, us)
	}
	err = p.store.Rejects(ctx, func(r state.Reject) error {
		table := p.displayName(r.Table)
		if s.Rejected[table]++; len(s.Rejects) < maxListedRejects {
			s.Rejects = append(s.Rejects, Reject{Table: table, ID: r.ID, Key: r.KeyText, CommitTime: r.CommitTime, Reason: r.Reason})
		}
		return nil
	})
	return s, err
}

// unitStatus describes a unit at a time. A unit that is at the beginning and has
// no window open has been behind since the given start.
func (p *Poller) unitStatus(u state.Unit, start, now time.Time) UnitStatus {
	pos := u.Position
	s := UnitStatus{Unit: p.unitOf(u.UnitID), Position: pos.Time, Backfilling: pos.Backfill, Waiting: len(pos.Parents) > 0}
	since, pause := pos.Time, heartbeat
	switch {
	case u.Kind == state.Snapshot:
		since, s.Position, s.Backfilling = pos.Barrier, pos.Barrier, true
	case pos.Backfill:
		since = pos.Until
	case since.IsZero():
		since = start
	}
	if t := p.byID[u.Table]; t != nil {
		pause = t.PollInterval
	}
	s.Lag = max(now.Sub(since)-pause, 0)
	return s
}

// Progress is how one table is doing, as this process sees it.
type Progress struct {
	Table string
	// Rows and Bytes count what this process has sent.
	Rows, Bytes int64
	// Units is how many of the table's units this process holds.
	Units int
	// Lag is the greatest [UnitStatus.Lag] among all the table's units. It grows
	// while Spanner cannot be reached, and while the table cannot be captured.
	Lag time.Duration
	// Backfilling is set while any replica reads the table's existing rows.
	Backfilling bool
	// LastError is the last error that this process met, cured or not, and
	// LastErrorTime is when.
	LastError     string
	LastErrorTime time.Time
}

// Progress returns the progress of each configured table. It makes no calls.
func (p *Poller) Progress() []Progress {
	all := make([]Progress, len(p.tables))
	index := make(map[string]int, len(p.tables))
	for i, t := range p.tables {
		all[i], index[t.id] = Progress{Table: t.Name, Rows: t.rows.Load(), Bytes: t.bytes.Load()}, i
		t.mu.Lock()
		if t.lastErr != nil {
			all[i].LastError, all[i].LastErrorTime = t.lastErr.Error(), t.lastErrAt
		}
		t.mu.Unlock()
	}
	if r := p.running.Load(); r != nil {
		r.addProgress(all, index)
	}
	return all
}

func (r *replica) addProgress(all []Progress, index map[string]int) {
	local, now := r.localPositions()
	uptime, read := time.Since(r.started), make([]bool, len(all))
	var units []state.Unit
	if view := r.view.Load(); view != nil {
		units = view.Units
	}
	for _, u := range units {
		pos, held := local[u.UnitID]
		if held {
			u.Position = pos
		}
		s := r.unitStatus(u, now.Add(-uptime), now)
		for _, t := range r.tablesOf(u.UnitID) {
			pr := &all[index[t.id]]
			pr.Lag, read[index[t.id]] = max(pr.Lag, s.Lag), true
			pr.Backfilling = pr.Backfilling || u.Position.Backfill || slices.Contains(u.Position.Tables, t.id)
			if held {
				pr.Units++
			}
		}
	}
	for i := range all {
		if !read[i] {
			all[i].Lag = uptime
		}
	}
}
