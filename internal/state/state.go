// Package state stores a feed's units, positions, leases and rejected rows in
// Spanner. It uses key reads and mutations only, so one code path serves both
// dialects.
package state

import (
	"math/rand/v2"
	"time"
)

// Version is the format of the tables and of the JSON in them. Each feed's row
// records it.
const Version = 1

// Feed is what all of a feed's replicas must agree on.
type Feed struct {
	// Stream is the change stream that the feed reads, or empty if it scans.
	Stream string `json:"stream,omitempty"`
	// Tables are the tables that the stream's partitions are read for. A
	// replica that lacked one would move positions past its changes.
	Tables []string `json:"tables,omitempty"`
	// Snapshotted are the tables whose snapshot has begun.
	Snapshotted []string `json:"snapshotted,omitempty"`
}

// Replica is one running poller's lease, which covers all the units it owns.
type Replica struct {
	ID string
	// Scope is equal among replicas that are set to do the same work.
	Scope   string
	Renewed time.Time
	Lease   time.Duration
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
)

// UnitID names a unit within its feed.
type UnitID struct {
	Kind Kind `json:"kind"`
	// Table is the folded name of a scan's or a shard's table.
	Table string `json:"table,omitempty"`
	// Part is a shard's value or a partition's token. The partition with no
	// token is the query that lists the first partitions.
	Part string `json:"part,omitempty"`
}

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

// Position says how far a unit has got. Its slices are never changed in place.
type Position struct {
	// Time is the watermark: every change at or before it has been sent.
	Time time.Time `json:"time,omitzero"`
	// Until, if set, ends an open window (Time, Until] that is partly sent.
	Until time.Time `json:"until,omitzero"`
	// Key is the last row sent of a window or a snapshot that goes in key order.
	Key []byte `json:"key,omitempty"`
	// Backfill marks an open window that is too large to sort.
	Backfill bool `json:"backfill,omitempty"`
	// Sent says how far each of a partition's transactions at Until has got.
	Sent []Sent `json:"sent,omitempty"`

	// Shards, if set, limits a scan or a shard to some of its table's rows.
	Shards *Shards `json:"shards,omitempty"`
	// Stop, if set, is where a shard ends and its table's scan takes over.
	Stop time.Time `json:"stop,omitzero"`

	// Barrier is the time that a snapshot reads at, and that partitions wait at.
	Barrier time.Time `json:"barrier,omitzero"`
	// Tables are those that a snapshot has yet to finish. Key is in the first.
	Tables []string `json:"tables,omitempty"`

	// Parents must all finish before anyone takes this unit. Each strikes
	// itself off in the transaction that deletes it.
	Parents []UnitID `json:"parents,omitempty"`
}

// Reached returns p with every change up to t sent, and no window open. It
// never moves the watermark back.
func (p Position) Reached(t time.Time) Position {
	if t.After(p.Time) {
		p.Time = t
	}
	p.Until, p.Key, p.Backfill, p.Sent = time.Time{}, nil, false, nil
	return p
}

// Within returns p with every change before t sent, and a window open on t alone.
func (p Position) Within(t time.Time) Position {
	p = p.Reached(t.Add(-time.Nanosecond))
	p.Until = t
	return p
}

// Latest returns the latest commit time of anything that has been sent.
func (p Position) Latest() time.Time {
	if p.Until.After(p.Time) {
		return p.Until
	}
	return p.Time
}

// Sent marks a place in a transaction: the first Mods rows of record Record,
// and all earlier records, have been sent.
type Sent struct {
	Transaction string `json:"transaction"`
	Record      int64  `json:"record"`
	Mods        int    `json:"mods"`
}

// Shards picks rows by the value of a shard column.
type Shards struct {
	Column string `json:"column"`
	// Expression is how the column was generated. If that changes, rows have
	// moved between shards, and Values no longer say what has been sent.
	Expression string `json:"expression,omitempty"`
	// Values are decimal numbers, or Null.
	Values []string `json:"values"`
	// Except picks the rows that have none of the values.
	Except bool `json:"except,omitempty"`
}

// Null stands for NULL among shard values.
const Null = "null"

// View is all of a feed's state at one moment, rejected rows aside.
type View struct {
	// Time is that moment, by Spanner's clock.
	Time time.Time
	// Feed is nil until the feed first runs.
	Feed     *Feed
	Replicas []Replica
	Units    []Unit
}

// Unit finds a unit.
func (v *View) Unit(id UnitID) (Unit, bool) {
	for _, u := range v.Units {
		if u.UnitID == id {
			return u, true
		}
	}
	return Unit{}, false
}
