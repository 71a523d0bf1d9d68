// Package state is what a feed stores, and the decisions about it: its units, positions, leases and
// history. It is pure: a function takes a [View], and returns a [Share] or a [Change].
package state

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/spez/spez/poller/internal/problem"
)

// ErrDeleted stops a replica that was away while its feed was deleted, and would otherwise begin it anew.
var ErrDeleted = problem.Fatal("start it again only if it is to begin anew", "the feed has been deleted")

// Feed is the source that a feed's positions belong to.
type Feed struct {
	// Stream is the change stream that the feed reads, or empty if it scans.
	Stream string `json:"stream,omitempty"`
	// Tables are the tables that the stream's partitions are read for. A
	// replica that lacked one would move positions past its changes.
	Tables []string `json:"tables,omitempty"`
	// Snapshotted are the tables whose snapshot has begun.
	Snapshotted []string `json:"snapshotted,omitempty"`
	// Asked are the tables that were to be resynced before the stream was read for them.
	Asked []string `json:"asked,omitempty"`
	// Removed are the tables that an operator has taken out of a stream's feed.
	Removed []string `json:"removed,omitempty"`
}

// Replica is one running poller's lease, which covers all the units it owns.
type Replica struct {
	ID string
	// Scope is equal among replicas that are set to do the same work.
	Scope string
	// Shaping has, for each table that the replica is set for, a digest of all that decides what its events show.
	Shaping map[string]string
	Renewed time.Time
	Lease   time.Duration
	// Health is read only for a status.
	Health Health
}

// LiveAt reports whether the lease holds at a time taken from Spanner.
func (r Replica) LiveAt(now time.Time) bool { return !now.After(r.Renewed.Add(r.Lease)) }

// Kind says what a unit reads.
type Kind string

// The kinds of unit.
const (
	Scan      Kind = "scan"      // a table, less the shards that it has handed out
	Shard     Kind = "shard"     // the rows of a table that have one shard value
	Partition Kind = "partition" // one partition of a change stream
	Snapshot  Kind = "snapshot"  // the rows that a stream's tables already held
	Range     Kind = "range"     // some keys of a large snapshot or backfill
	Ended     Kind = "ended"     // what is kept of a partition with a mutable key range, while others may name it
)

// HasWatermark reports whether a unit of the kind follows changes through time.
func (k Kind) HasWatermark() bool { return k == Scan || k == Shard || k == Partition || k == FanOut }

// UnitID names a unit within its feed.
type UnitID struct {
	Kind Kind `json:"kind"`
	// Table is the folded name of a scan's, a shard's or a range's table.
	Table string `json:"table,omitempty"`
	// Part is a shard's value or a partition's token. The partition with no
	// token is the query that lists the first partitions.
	Part string `json:"part,omitempty"`
}

// The units of which a stream's feed has at most one.
var (
	// FirstPartition is the query that lists a stream's partitions at a time.
	FirstPartition = UnitID{Kind: Partition}
	SnapshotID     = UnitID{Kind: Snapshot}
)

// ScanID names a table's scan.
func ScanID(table string) UnitID { return UnitID{Kind: Scan, Table: table} }

// PartitionID names a partition.
func PartitionID(token string) UnitID { return UnitID{Kind: Partition, Part: token} }

// Reads reports whether the unit reads a table. A stream's units read them all.
func (id UnitID) Reads(table string) bool { return id.Table == "" || id.Table == table }

// Unit is a piece of work that one replica does at a time.
type Unit struct {
	UnitID
	// Owner is a replica's ID, or empty.
	Owner string
	// Token changes with the owner, and whenever another hand moves the
	// position. Only a writer that holds the stored token may write.
	Token int64
	// Seq counts the positions reached under this token. A write of an earlier
	// one is dropped, so a repeated commit does nothing.
	Seq      int64
	Position Position
}

// Fence voids the unit's token. Tokens are random, not counted, so that a unit
// which is deleted and made again cannot repeat one.
func (u *Unit) Fence() { u.Token, u.Seq = rand.Int64(), 0 }

// View is a feed's state at one moment, rejected rows aside.
type View struct {
	// Time is that moment, by Spanner's clock.
	Time time.Time
	// Feed is nil until the feed first runs.
	Feed *Feed
	// Bindings is by table.
	Bindings map[string]Binding
	// Wanted is the latest time that someone has waited for. Replicas hurry to get there.
	Wanted time.Time
	// Copied is by table.
	Copied map[string]Copied
	// Paused is when the feed was paused, or zero.
	Paused time.Time
	// Exit is the fault that last stopped a replica, until another starts.
	Exit     problem.Problem
	Replicas []Replica
	Units    []Unit
	// History is by table. A replica's tick does without it.
	History map[string]History
}

// Copied is how far a table's copy was last found to be. One that is behind that has been restored.
type Copied struct {
	Through time.Time `json:"through,omitzero"`
	// Filled is unset while the copy lacks part of a snapshot.
	Filled bool `json:"filled,omitempty"`
}

// Complete returns the time as of which the copy had all rows, or zero.
func (c Copied) Complete() time.Time {
	if !c.Filled {
		return time.Time{}
	}
	return c.Through
}

// Equal reports whether the two say the same.
func (c Copied) Equal(other Copied) bool {
	return c.Through.Equal(other.Through) && c.Filled == other.Filled
}

// Name returns a table's spelling, or its ID if the history lacks that.
func (v *View) Name(table string) string { return cmp.Or(v.History[table].Name, table) }

// Unit finds a unit.
func (v *View) Unit(id UnitID) (Unit, bool) {
	if i := slices.IndexFunc(v.Units, func(u Unit) bool { return u.UnitID == id }); i >= 0 {
		return v.Units[i], true
	}
	return Unit{}, false
}

// Watermark returns the time up to which all of a table's changes have been sent,
// and whether any unit reads it.
func (v *View) Watermark(table string) (t time.Time, found bool) {
	for _, u := range v.Units {
		if u.Kind.HasWatermark() && u.Reads(table) && (!found || u.Position.Time.Before(t)) {
			t, found = u.Position.Time, true
		}
	}
	return t, found
}

// HasSent reports whether all of a table's changes up to a time have been sent, and
// nothing else is under way for it. A copy must also have applied them.
func (v *View) HasSent(table string, until time.Time) bool {
	if v.Bindings[table].Copy && v.Copied[table].Complete().Before(until) {
		return false
	}
	if v.Feed != nil && v.Feed.Stream != "" && !slices.Contains(v.Feed.Tables, table) {
		return false
	}
	at, read := v.Watermark(table)
	return read && !at.Before(until) && !slices.ContainsFunc(v.Units, func(u Unit) bool {
		return u.Backfills(table) || u.Table == table && u.Position.Again != nil
	})
}

// CopyLag returns how far a table's copy is behind a time, or zero if it has none. One that is
// being filled has been behind since its resync began, which only a view with histories knows.
func (v *View) CopyLag(table string, now time.Time) time.Duration {
	since := cmp.Or(v.Copied[table].Complete(), v.History[table].Resync.Began)
	if !v.Bindings[table].Copy || since.IsZero() {
		return 0
	}
	return max(now.Sub(since), 0)
}

// Barrier returns the time that a stream's partitions must not pass, or zero. A
// stale view is safe: a barrier only rises, unless every unit is fenced with it.
func (v *View) Barrier() time.Time {
	snapshot, _ := v.Unit(SnapshotID)
	return snapshot.Position.Barrier
}

// AtBarrier reports whether the barrier is stored and every partition has sent
// all changes up to it. A child that waits for a parent begins after the parent.
func (v *View) AtBarrier(barrier time.Time) bool {
	return v.Barrier().Equal(barrier) && !slices.ContainsFunc(v.Units, func(u Unit) bool {
		return u.Kind == Partition && len(u.Position.Parents) == 0 && u.Position.Time.Before(barrier)
	})
}

// StreamTables returns the tables that a stream's feed reads.
func (v *View) StreamTables() []string {
	if v.Feed == nil {
		return nil
	}
	return v.Feed.Tables
}

// RemovedTables returns the tables that an operator has taken out of a stream's feed.
func (v *View) RemovedTables() []string {
	if v.Feed == nil {
		return nil
	}
	return v.Feed.Removed
}

// without returns a copy of list that lacks the given elements.
func without[T comparable](list []T, unwanted ...T) []T {
	return slices.DeleteFunc(slices.Clone(list), func(e T) bool { return slices.Contains(unwanted, e) })
}

// within returns a copy of list that has only the given elements.
func within[T comparable](list, wanted []T) []T {
	return slices.DeleteFunc(slices.Clone(list), func(e T) bool { return !slices.Contains(wanted, e) })
}
