package state

import (
	"bytes"
	"maps"
	"slices"
	"time"
)

// Position says how far a unit has got. Its slices and maps are never changed in place.
type Position struct {
	// Time is the watermark: every change at or before it has been sent.
	Time time.Time `json:"time,omitzero"`
	// Until, if set, ends an open window (Time, Until] that is partly sent.
	Until time.Time `json:"until,omitzero"`
	// Key is the last row sent of a window or a snapshot that goes in key order.
	Key []byte `json:"key,omitempty"`
	// Read counts the rows of a snapshot or a backfill up to Key.
	Read int64 `json:"read,omitempty"`
	// Total estimates the rows of a snapshot's table or a backfill that is not cut into ranges.
	Total int64 `json:"total,omitempty"`
	// Range is set for a unit of that kind, which reads on from Key.
	Range *KeyRange `json:"range,omitempty"`
	// Backfill marks an open window that is too large to sort.
	Backfill bool `json:"backfill,omitempty"`
	// Existing is set while a scan that must keep commit order sends the rows that were there at this time.
	// That is a backfill to an operator, and is read like any other window.
	Existing time.Time `json:"existing,omitzero"`
	// Sent says how far each of a partition's transactions at Until has got.
	Sent []Sent `json:"sent,omitempty"`
	// MovingIn is set once a partition has sent all that precedes the keys which move in at Until.
	MovingIn bool `json:"moving_in,omitempty"`

	// Shards, if set, limits a scan or a shard to some of its table's rows.
	Shards *Shards `json:"shards,omitempty"`
	// Stop, if set, is where a shard ends and its table's scan takes over.
	Stop time.Time `json:"stop,omitzero"`

	// Barrier is the time that a snapshot reads at, and that partitions wait at. A
	// snapshot's range reads at the snapshot's, and promises never to do so at this or an earlier one.
	Barrier time.Time `json:"barrier,omitzero"`
	// Tables are those that a snapshot has yet to finish. Key is in the first.
	Tables []string `json:"tables,omitempty"`
	// Deferred holds the Key of tables that failed and were put last.
	Deferred map[string][]byte `json:"deferred,omitempty"`

	// Where limits the snapshot of some tables to the rows that meet an SQL condition.
	Where map[string]string `json:"where,omitempty"`
	// Again, if set, are rows that a table's scan is to send again before it goes on.
	Again *Again `json:"again,omitempty"`

	// FanOut is set for a unit of that kind, which reads on from Key.
	FanOut *Cause `json:"fan_out,omitempty"`

	// Parents must all finish before anyone takes this unit. Each strikes
	// itself off in the transaction that deletes it.
	Parents []UnitID `json:"parents,omitempty"`
}

// Reached returns p with every change up to t sent, and no window open. It
// never moves the watermark back.
func (p Position) Reached(t time.Time) Position {
	p.Time = Later(p.Time, t)
	if !p.Time.Before(p.Existing) {
		p.Existing = time.Time{}
	}
	p.Until, p.Key, p.Read, p.Total, p.Backfill, p.Sent, p.MovingIn = time.Time{}, nil, 0, 0, false, nil, false
	return p
}

// Within returns p with every change before t sent, and a window open on t alone.
func (p Position) Within(t time.Time) Position {
	p = p.Reached(t.Add(-time.Nanosecond))
	p.Until = t
	return p
}

// Beyond reports whether more has been sent at p than at an earlier position of its unit.
func (p Position) Beyond(before Position) bool {
	return p.Time.After(before.Time) || !bytes.Equal(p.Key, before.Key) || !slices.Equal(p.Sent, before.Sent) ||
		len(p.Tables) < len(before.Tables) || p.Again != before.Again
}

// Latest returns the latest commit time of anything that has been sent.
func (p Position) Latest() time.Time { return Later(p.Time, p.Until) }

// Again picks rows by an SQL condition.
type Again struct {
	Where string `json:"where"`
	// Key is the last of them that has been sent.
	Key []byte `json:"key,omitempty"`
}

// Sent marks a place in a transaction: the first Mods rows of the record with
// that Sequence, and all earlier records, have been sent.
type Sent struct {
	Transaction string `json:"transaction"`
	Sequence    string `json:"sequence,omitempty"`
	// In formats 1 and 2, Record has the sequence's number instead, and its series is appended to Transaction.
	Record int64 `json:"record,omitempty"`
	Mods   int   `json:"mods"`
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

// NextTable returns a snapshot's position at its next table. With unfinished set,
// the present table is put last, to go on from its key.
func (p Position) NextTable(unfinished bool) Position {
	table, deferred := p.Tables[0], map[string][]byte{}
	maps.Copy(deferred, p.Deferred)
	if p.Tables = p.Tables[1:]; unfinished {
		p.Tables, deferred[table] = slices.Concat(p.Tables, []string{table}), p.Key
	} else {
		p.Where = maps.Clone(p.Where)
		delete(p.Where, table)
	}
	if p.Key, p.Read, p.Total, p.Deferred = nil, 0, 0, deferred; len(p.Tables) > 0 {
		p.Key = deferred[p.Tables[0]]
		delete(deferred, p.Tables[0])
	}
	return p
}

// latestOf returns the latest commit time that any of the units has sent.
func latestOf(units []Unit) time.Time {
	var t time.Time
	for _, u := range units {
		t = Later(t, u.Position.Latest())
	}
	return t
}

// Later returns the later of two times.
func Later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
