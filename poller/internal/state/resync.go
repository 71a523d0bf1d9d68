package state

import (
	"maps"
	"slices"
	"time"
)

// Resync records that a table's present rows are being sent anew, or last were.
type Resync struct {
	// Began is no later than any time at which the rows are read.
	Began  time.Time `json:"began"`
	Reason string    `json:"reason"`
}

// Resync has the tables' present rows sent again, from the first: a scan starts over, and a stream takes a
// snapshot in place of any that is under way. The resync lasts for as long as [View.Backfilling].
func (s Settings) Resync(v *View, tables []string, reason string) (c Change, err error) {
	c.resync(v, s, tables, reason)
	return c, s.CheckSource(v)
}

// resync adds a resync to a change that does nothing else to the units.
func (c *Change) resync(v *View, s Settings, tables []string, reason string) {
	if len(tables) == 0 {
		return
	}
	for _, t := range s.Tables {
		if !slices.Contains(tables, t.ID) {
			continue
		}
		c.noteResync(v, t.ID, reason)
		if s.Stream == "" {
			c.restartScan(v, t, time.Time{})
		}
	}
	if s.Stream == "" {
		return
	}
	// A replica that lacks a table would pass over its snapshot, so that of a new one begins when it is adopted.
	if unread := without(tables, v.StreamTables()...); len(unread) > 0 && v.Feed != nil {
		feed := *v.Feed
		feed.Asked, c.Feed = slices.Concat(without(feed.Asked, unread...), unread), &feed
	}
	if tables = within(tables, v.StreamTables()); len(tables) == 0 {
		return
	}
	var units []Unit
	for _, u := range v.Units {
		if u.Kind == Range && slices.Contains(tables, u.Table) {
			c.Delete = append(c.Delete, u.UnitID)
			continue
		}
		if u.UnitID == SnapshotID {
			u.Position = u.Position.withoutTables(tables)
		}
		units = append(units, u)
	}
	c.Reset = withSnapshot(units, tables, v.Time)
}

func (c *Change) noteResync(v *View, table, reason string) {
	c.editHistory(v, table, func(h History) History {
		h.Resync = Resync{Began: v.Time, Reason: reason}
		return h
	})
}

// withoutTables returns a snapshot's position with nothing left of some tables.
func (p Position) withoutTables(tables []string) Position {
	for len(p.Tables) > 0 && slices.Contains(tables, p.Tables[0]) {
		p = p.NextTable(false)
	}
	p.Tables, p.Deferred, p.Where = without(p.Tables, tables...), maps.Clone(p.Deferred), maps.Clone(p.Where)
	for _, table := range tables {
		delete(p.Deferred, table)
		delete(p.Where, table)
	}
	return p
}

// withSnapshot returns a stream's units, with a snapshot that reads the tables from
// their beginning, as the last. All must be reset, since no partition has seen the new barrier.
func withSnapshot(units []Unit, tables []string, now time.Time) []Unit {
	if len(tables) == 0 {
		return units
	}
	snapshot, _ := (&View{Units: units}).Unit(SnapshotID)
	snapshot.UnitID, snapshot.Position.Barrier = SnapshotID, Later(now, latestOf(units))
	snapshot.Position.Tables = slices.Concat(snapshot.Position.Tables, tables)
	return append(slices.DeleteFunc(slices.Clone(units), func(u Unit) bool { return u.UnitID == SnapshotID }), snapshot)
}
