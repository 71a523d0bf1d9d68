package state

import (
	"cmp"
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
	// Binding is what these settings send to and shape by. Its Former are those that the table is planned with.
	Binding
	// FormerUnusable is set if one of those no longer fits the table, or cannot be parsed.
	FormerUnusable bool
	// Outbox is set if its rows are messages, which no change of filter may send a second time.
	Outbox bool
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
	switch {
	case !start.Before(now.Add(-backfillAge)):
	case t.InCommitOrder:
		u.Position.Existing = now
	default:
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
	return s.checkBindings(v)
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
	if v.Feed.Stream == "" && slices.ContainsFunc(s.Tables, func(t Table) bool { return t.Copy }) {
		return problem.Fatal(
			"run `spez setup`, which creates the stream, and then `spez switch-source`, which resyncs the copy",
			"feed %s reads table scans, but its copy needs change stream %s, since a scan misses deletes", s.Name, s.Stream)
	}
	if v.Feed.Stream != s.Stream {
		return problem.Fatal(fix, "feed %s reads %s, but the settings ask for %s",
			s.Name, name(v.Feed.Stream), name(s.Stream))
	}
	ids := s.IDs()
	if missing := without(v.StreamTables(), ids...); len(missing) > 0 {
		return problem.Fatal("list every table, or "+fix,
			"feed %s also reads %s from its change stream, and these settings would skip those changes",
			s.Name, strings.Join(missing, ", "))
	}
	if removed := within(v.Feed.Removed, ids); len(removed) > 0 && s.Stream != "" {
		return problem.Fatal("take it out of tableName, or run `spez switch-source` with these settings to add it again",
			"feed %s no longer reads %s, which `spez switch-source` removed", s.Name, strings.Join(removed, ", "))
	}
	return nil
}

// Adopt decides the next thing that the state lacks for the tables that are ready, and is asked again until
// there is none. It only ever adds: a change that could skip something is refused, and left to the operator.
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
	if !c.Empty() {
		return c, nil
	}
	return s.bind(v, tables), nil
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
			if !s.Snapshot && !t.Copy && t.start(v.Time).Before(start) {
				start = t.start(v.Time)
			}
		}
		units = []Unit{{UnitID: FirstPartition, Position: Position{Time: start}}}
	}
	added, unread := without(s.IDs(), feed.Tables...), []string(nil)
	for _, t := range s.Tables {
		wanted := s.Snapshot || t.Copy || slices.Contains(feed.Asked, t.ID)
		if wanted && !t.Gone && !slices.Contains(feed.Snapshotted, t.ID) {
			unread = append(unread, t.ID)
		}
	}
	if len(added)+len(unread) == 0 && v.Feed != nil {
		return Change{}
	}
	feed.Tables, feed.Snapshotted = slices.Concat(feed.Tables, added), slices.Concat(feed.Snapshotted, unread)
	feed.Asked = without(feed.Asked, unread...)
	// Every unit gets a new token. That stops the replicas that would pass over a
	// new table's changes, or run past a barrier that they have not seen.
	c := Change{Feed: &feed, Reset: withSnapshot(units, unread, v.Time)}
	for _, table := range unread {
		c.noteResync(v, table, "it has had no snapshot since the feed began to read it")
	}
	return c
}
