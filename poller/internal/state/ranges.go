package state

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// A snapshot or a backfill begins as one read, since most tables are small. One that
// goes on is cut into ranges of keys, which replicas share like any other units.
//
// A backfill's ranges are the parents of their scan. A snapshot's read only at the
// barrier, which the snapshot's own unit moves once all of them are through with it.

// KeyRange is the rest of a range's position.
type KeyRange struct {
	// Last is the range's last key, or nil for the end of the table.
	Last []byte `json:"last,omitempty"`
	// Rows and Total estimate the rows of the range and of its table. They are zero if unknown.
	Rows  int64 `json:"rows,omitempty"`
	Total int64 `json:"total,omitempty"`
	// Cutting is set while a snapshot's range is measured, and so holds no barrier.
	Cutting bool `json:"cutting,omitempty"`
}

// Uncut reports whether a range has the whole rest of its table, and may yet be cut.
func (id UnitID) Uncut() bool { return id.Kind == Range && id.Part == "" }

// Backfills reports whether the unit has existing rows of a table yet to send.
func (u *Unit) Backfills(table string) bool {
	return u.Table == table && (u.Kind == Range || u.Position.Backfill) || slices.Contains(u.Position.Tables, table)
}

// Backfilling reports whether existing rows of a table are yet to be sent.
func (v *View) Backfilling(table string) bool {
	return slices.ContainsFunc(v.Units, func(u Unit) bool { return u.Backfills(table) })
}

// Progress returns how many of a table's existing rows have been read, and an estimate
// of them all, which is zero until the table has been measured.
func (v *View) Progress(table string) (read, total int64) {
	var left, uncut int64
	for i := range v.Units {
		switch u, p := &v.Units[i], &v.Units[i].Position; {
		case u.Table == table && p.Range != nil && p.Range.Total > 0:
			total, left = p.Range.Total, left+max(p.Range.Rows-p.Read, 0)
		case u.Table == table || len(p.Tables) > 0 && p.Tables[0] == table:
			read, uncut = read+p.Read, max(uncut, p.Total)
		}
	}
	if total > 0 {
		return max(total-left, 0), total
	}
	return read, uncut
}

// HasRanges reports whether any unit is a range.
func (v *View) HasRanges() bool {
	return slices.ContainsFunc(v.Units, func(u Unit) bool { return u.Kind == Range })
}

// RangesThrough reports whether no range will read at a barrier, and all that they have read there is confirmed.
func (v *View) RangesThrough(barrier time.Time) bool {
	return !slices.ContainsFunc(v.Units, func(u Unit) bool {
		return u.Kind == Range && !u.Position.Range.Cutting && u.Position.Barrier.Before(barrier)
	})
}

// RangesRest returns the time up to which no range will read.
func (v *View) RangesRest() (until time.Time) {
	for _, u := range v.Units {
		if u.Kind == Range && (until.IsZero() || u.Position.Barrier.Before(until)) {
			until = Later(u.Position.Barrier, v.Barrier())
		}
	}
	return until
}

// SplitByTable gives each table of a snapshot at pos a range of its own. It keeps those that have a condition.
func SplitByTable(pos Position) Handover {
	return Handover{Decide: func(snapshot Unit, _ []Unit) Change {
		c, keys := Change{}, map[string][]byte{}
		maps.Copy(keys, pos.Deferred)
		keys[pos.Tables[0]] = pos.Key
		snapshot.Position = Position{Barrier: pos.Barrier, Where: pos.Where, Deferred: map[string][]byte{}}
		for i, table := range pos.Tables {
			u := Unit{UnitID: UnitID{Kind: Range, Table: table}, Position: Position{Range: &KeyRange{}}}
			// A table that is listed twice is wanted from its beginning.
			if slices.Index(pos.Tables, table) == i && !slices.Contains(pos.Tables[i+1:], table) {
				u.Position.Key = keys[table]
			}
			switch kept := &snapshot.Position; {
			case pos.Where[table] == "" && slices.Index(pos.Tables, table) == i:
				if i == 0 && u.Position.Key != nil {
					u.Position.Read = pos.Read
				}
				c.Reset = append(c.Reset, u)
			case pos.Where[table] == "":
			case kept.Tables == nil:
				kept.Tables, kept.Key = []string{table}, u.Position.Key
			default:
				kept.Tables, kept.Deferred[table] = append(kept.Tables, table), u.Position.Key
			}
		}
		c.Reset = append(c.Reset, snapshot)
		return c
	}}
}

// Cut replaces an uncut range or a scan's backfill, which stands at pos, with ranges that follow one another.
func Cut(pos Position, ranges []KeyRange) Handover {
	return Handover{Reads: []UnitID{SnapshotID}, Decide: func(self Unit, snapshot []Unit) Change {
		c := Change{}
		// The snapshot may be about to leave the stored barrier, having seen this range hold none.
		barrier := (&View{Units: snapshot}).Barrier()
		next := Position{Time: pos.Time, Until: pos.Until, Backfill: pos.Backfill, Key: pos.Key, Barrier: barrier}
		self.Position = pos
		for i, r := range ranges {
			id := UnitID{Kind: Range, Table: self.Table, Part: fmt.Sprintf("%03d", i)}
			next.Range = &r
			c.Reset, self.Position.Parents = append(c.Reset, Unit{UnitID: id, Position: next}), append(self.Position.Parents, id)
			next.Key = r.Last
		}
		if self.Kind == Range {
			c.Delete = []UnitID{self.UnitID}
		} else {
			c.Reset = append(c.Reset, self)
		}
		return c
	}}
}

// FinishBackfill deletes a backfill's range. After the last, the table's scan is past the backfill.
func FinishBackfill(table string) Handover {
	return Handover{Reads: []UnitID{ScanID(table)}, Decide: func(self Unit, scans []Unit) Change {
		for i := range scans {
			p := &scans[i].Position
			if p.Parents = without(p.Parents, self.UnitID); len(p.Parents) == 0 {
				*p = p.Reached(p.Until)
			}
		}
		return Change{Delete: []UnitID{self.UnitID}, Reset: scans}
	}}
}
