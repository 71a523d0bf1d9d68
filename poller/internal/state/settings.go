package state

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/poller/internal/problem"
)

// backfillAge is how far back a new position must lie for its first window to
// be read in key order. A nearer one is likely to match a small part of the
// table, which a query picks out for less.
const backfillAge = time.Hour

// Settings is the part of a process's settings that the stored state must agree with.
type Settings struct {
	// Name is the feed's, for messages.
	Name string
	// Stream is the change stream in lower case, or empty to scan.
	Stream   string
	Snapshot bool
	Tables   []Table
	// All is set if the feed is of all tables, of which there may be none yet. It says where they start.
	All *Table
}

// Table is one table's part of [Settings].
type Table struct {
	// ID is the folded name.
	ID       string
	Start    time.Time
	StartNow bool
	// InCommitOrder forbids reading a scan's window in key order.
	InCommitOrder bool
	// Destination is empty if the table has no sink here, or one with no name.
	Destination string
	// HashKey is the ID of the key, if columns are hashed.
	HashKey string
	// Gone marks a discovered table that the stream no longer watches, and so takes no snapshot.
	Gone bool
}

func (t Table) start(now time.Time) time.Time {
	if t.StartNow {
		return now
	}
	return t.Start.UTC()
}

// scanFrom returns a scan that is to send what follows start.
func (t Table) scanFrom(start, now time.Time) Unit {
	u := Unit{UnitID: ScanID(t.ID), Position: Position{Time: start}}
	if start.Before(now.Add(-backfillAge)) && !t.InCommitOrder {
		u.Position.Until, u.Position.Backfill = now, true
	}
	return u
}

// IDs returns the IDs of the tables.
func (s Settings) IDs() []string {
	ids := make([]string, len(s.Tables))
	for i, t := range s.Tables {
		ids[i] = t.ID
	}
	return ids
}

// Check refuses a feed whose positions were made for another source or destination.
func (s Settings) Check(v *View) error {
	if err := s.CheckSource(v); err != nil {
		return err
	}
	if moved := s.redirected(v); len(moved) > 0 {
		t := moved[0]
		return problem.Fatal("choose another feedName to send to both, or run `spez switch-sink` to move the feed for good",
			"feed %s sends table %s to %s, which would never get the rows that these settings send to %s", s.Name, t.ID, v.Ties.Destinations[t.ID], t.Destination)
	}
	if changed := s.rekeyed(v); len(changed) > 0 {
		return problem.Fatal("restore hashKey and hashColumns, or run `spez switch-sink` to accept that equal values no longer give equal hashes",
			"feed %s has hashed columns of table %s with a key that these settings do not use", s.Name, changed[0].ID)
	}
	return nil
}

// rekeyed returns the tables that were hashed with another key than theirs, or now have none.
func (s Settings) rekeyed(v *View) []Table {
	return slices.DeleteFunc(slices.Clone(s.Tables), func(t Table) bool { return cmp.Or(v.Ties.HashKeys[t.ID], t.HashKey) == t.HashKey })
}

// CheckSource refuses a feed whose positions were made for another source.
func (s Settings) CheckSource(v *View) error {
	const fix = "run `spez switch-source` to carry its positions over, or choose another feedName to start afresh"
	if v.Feed == nil {
		return nil
	}
	name := func(stream string) string {
		if stream == "" {
			return "table scans"
		}
		return "change stream " + stream
	}
	if v.Feed.Stream != s.Stream {
		return problem.Fatal(fix, "feed %s reads %s, but the settings ask for %s", s.Name, name(v.Feed.Stream), name(s.Stream))
	}
	ids := s.IDs()
	if missing := without(v.StreamTables(), ids...); len(missing) > 0 {
		return problem.Fatal("list every table, or "+fix, "feed %s also reads %s from its change stream, and these settings would skip those changes", s.Name, strings.Join(missing, ", "))
	}
	if removed := without(v.Ties.Removed, without(v.Ties.Removed, ids...)...); len(removed) > 0 && s.Stream != "" {
		return problem.Fatal("take it out of tableName, or run `spez switch-source` with these settings to add it again",
			"feed %s no longer reads %s, which `spez switch-source` removed", s.Name, strings.Join(removed, ", "))
	}
	return nil
}

// redirected returns the tables that are tied to another destination than theirs.
func (s Settings) redirected(v *View) []Table {
	return slices.DeleteFunc(slices.Clone(s.Tables), func(t Table) bool {
		return t.Destination == "" || cmp.Or(v.Ties.Destinations[t.ID], t.Destination) == t.Destination
	})
}

// Adopt decides what the state lacks for the tables that are ready. It only ever
// adds: a change that could skip something is refused, and left to the operator.
func (s Settings) Adopt(v *View, ready func(table string) bool) (c Change, err error) {
	if err := s.Check(v); err != nil {
		return c, err
	}
	tables := slices.DeleteFunc(slices.Clone(s.Tables), func(t Table) bool { return !ready(t.ID) })
	if s.Stream != "" {
		c = s.adoptStream(v)
	} else {
		c = adoptScans(v, tables)
	}
	c.Ties = tie(v, tables)
	if format := v.neededFormat(); v.Feed != nil && format != cmp.Or(v.Format, firstFormat) {
		c.Format = format
	}
	return c, nil
}

// tie returns the ties with the tables' destinations and hash keys, or nil if they have them.
func tie(v *View, tables []Table) (ties *Ties) {
	for _, t := range tables {
		destination := cmp.Or(t.Destination, v.Ties.Destinations[t.ID])
		if destination == v.Ties.Destinations[t.ID] && t.HashKey == v.Ties.HashKeys[t.ID] {
			continue
		}
		if ties == nil {
			ties = v.Ties.clone()
		}
		ties.set(t.ID, destination, t.HashKey)
	}
	return ties
}

func (t Ties) clone() *Ties {
	clone := &Ties{Destinations: map[string]string{}, HashKeys: map[string]string{}, Removed: t.Removed}
	maps.Copy(clone.Destinations, t.Destinations)
	maps.Copy(clone.HashKeys, t.HashKeys)
	return clone
}

func (t *Ties) set(table, destination, hashKey string) {
	if t.Destinations[table] = destination; destination == "" {
		delete(t.Destinations, table)
	}
	if t.HashKeys[table] = hashKey; hashKey == "" {
		delete(t.HashKeys, table)
	}
}

func adoptScans(v *View, tables []Table) (c Change) {
	if v.Feed == nil {
		c.Feed = &Feed{}
	}
	known := make(map[UnitID]bool, len(v.Units))
	for _, u := range v.Units {
		known[u.UnitID] = true
	}
	for _, t := range tables {
		if !known[ScanID(t.ID)] {
			c.Reset = append(c.Reset, t.scanFrom(t.start(v.Time), v.Time))
		}
	}
	return c
}

func (s Settings) adoptStream(v *View) Change {
	feed, units := Feed{Stream: s.Stream}, v.Units
	if v.Feed != nil {
		feed = *v.Feed
	} else {
		start := v.Time
		for _, t := range append(slices.Clip(s.Tables), *cmp.Or(s.All, &Table{StartNow: true})) {
			if !s.Snapshot && t.start(v.Time).Before(start) {
				start = t.start(v.Time)
			}
		}
		units = []Unit{{UnitID: FirstPartition, Position: Position{Time: start}}}
	}
	added, unread := without(s.IDs(), feed.Tables...), []string(nil)
	for _, t := range s.Tables {
		if s.Snapshot && !t.Gone && !slices.Contains(feed.Snapshotted, t.ID) {
			unread = append(unread, t.ID)
		}
	}
	if len(added)+len(unread) == 0 && v.Feed != nil {
		return Change{}
	}
	feed.Tables, feed.Snapshotted = slices.Concat(feed.Tables, added), slices.Concat(feed.Snapshotted, unread)
	// Every unit gets a new token. That stops the replicas that would pass over a
	// new table's changes, or run past a barrier that they have not seen.
	return Change{Feed: &feed, Reset: withSnapshot(units, unread, v.Time)}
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
