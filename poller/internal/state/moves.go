package state

import (
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/poller/internal/problem"
)

// Rewind moves the tables' positions to a time. A stream's tables move together.
// If that skips changes, the copies get a new snapshot, and so do all tables if the settings take snapshots.
func (s Settings) Rewind(v *View, to time.Time, tables []string) (c Change, err error) {
	if err := s.CheckSource(v); err != nil {
		return c, err
	}
	if s.Stream == "" {
		c.Feed = &Feed{}
		for _, t := range s.Tables {
			if !slices.Contains(tables, t.ID) {
				continue
			}
			// Whoever asks for the last hours again may not know that older rows are yet to be sent.
			sendsExisting := func(u Unit) bool { return u.Table == t.ID && !u.Position.Existing.IsZero() }
			from, _ := v.Watermark(t.ID)
			if to.After(from) && (v.Backfilling(t.ID) || slices.ContainsFunc(v.Units, sendsExisting)) {
				c.addGap(v, t.ID, Gap{From: from, To: to, Reason: "a rewind ended its backfill"})
			}
			c.restartScan(v, t, to)
		}
		return c, nil
	}
	from, _ := v.Watermark("")
	c = s.restartStream(v, to, s.Snapshot && to.After(from))
	if v.Feed != nil {
		c.Feed.Removed, c.Feed.Asked = v.Feed.Removed, v.Feed.Asked
	}
	if to.After(from) { // what the schema did in the span that is skipped no longer matters
		for _, id := range s.IDs() {
			if v.Bindings[id].Copy {
				c.Feed.Snapshotted = without(c.Feed.Snapshotted, id)
			}
			c.editHistory(v, id, func(h History) History {
				h.Gaps = slices.DeleteFunc(slices.Clone(h.Gaps), func(g Gap) bool { return s.Snapshot && g.closed() })
				return h.restarted(to)
			})
		}
		return c, nil
	}
	for _, id := range s.IDs() {
		if h := v.History[id]; to.Before(h.Restarted) && to.Before(h.Checked) {
			h = h.withGap(Gap{From: to, To: h.Restarted, Unsure: true,
				Reason: "the schema has changed since, and a rewind had skipped the versions of that span"})
			h.Restarted = to
			c.editHistory(v, id, func(History) History { return h })
		}
	}
	return c, nil
}

// restartScan replaces a table's units with one scan. The scan keeps its owner,
// which stops sending before it starts again.
func (c *Change) restartScan(v *View, t Table, start time.Time) {
	scan := t.scanFrom(start, v.Time)
	for _, u := range v.Units {
		if u.UnitID == scan.UnitID {
			scan.Owner, scan.Position.Again = u.Owner, u.Position.Again
		} else if u.Table == t.ID {
			c.Delete = append(c.Delete, u.UnitID)
		}
	}
	c.Reset = append(c.Reset, scan)
}

// restartStream replaces all units with the query that lists the partitions at
// start. A snapshot that is under way goes on, unless the tables are to get a new one.
func (s Settings) restartStream(v *View, start time.Time, newSnapshot bool) Change {
	first := Unit{UnitID: FirstPartition, Position: Position{Time: start}}
	c := Change{Feed: &Feed{Stream: s.Stream, Tables: s.IDs()}, Reset: []Unit{first}}
	keep := v.Feed != nil && v.Feed.Stream != "" && !newSnapshot
	if keep {
		c.Feed.Snapshotted = within(v.Feed.Snapshotted, c.Feed.Tables)
	}
	for _, u := range v.Units {
		if u.UnitID == SnapshotID && keep {
			u.Position.Barrier = v.Time
			c.Reset = append(c.Reset, u)
		} else if (u.Kind == Range || u.Kind == FanOut) && keep && slices.Contains(c.Feed.Tables, u.Table) {
			c.Reset = append(c.Reset, u)
		} else {
			c.Delete = append(c.Delete, u.UnitID)
		}
	}
	return c
}

// SwitchPoint returns the time from which the settings' stream must be read to
// lose nothing that the stored source has yet to send. A snapshot stands in for
// all that a scan would send, but not for another stream's deletes.
func (s Settings) SwitchPoint(v *View) time.Time {
	start := v.Time
	for _, t := range s.Tables {
		at, read := v.Watermark(t.ID)
		if !s.Snapshot {
			at = resumePoint(v, t)
		}
		if read && at.Before(start) && (!s.Snapshot || v.Feed.Stream != "") {
			start = at
		}
	}
	return start
}

// resumePoint returns the time after which another source must send a table's
// changes, to lose no row that the stored units have yet to send.
func resumePoint(v *View, t Table) time.Time {
	if v.Feed.Stream != "" && v.Backfilling(t.ID) {
		return time.Time{}
	}
	if v.Feed.Stream != "" && !slices.Contains(v.Feed.Tables, t.ID) {
		return t.start(v.Time)
	}
	at, _ := v.Watermark(t.ID)
	return at
}

// SwitchSource makes the settings' source the feed's. Another stream starts at the
// [Settings.SwitchPoint], or at earliest if that is later, which leaves a gap.
func (s Settings) SwitchSource(v *View, earliest time.Time) (c Change) {
	switch {
	case s.CheckSource(v) == nil:
		return c
	case v.Feed.Stream == s.Stream:
		return s.switchTables(v)
	case s.Stream == "":
		c.Feed = &Feed{}
		for _, u := range v.Units {
			c.Delete = append(c.Delete, u.UnitID)
		}
		for _, t := range s.Tables {
			c.Reset = append(c.Reset, t.scanFrom(resumePoint(v, t), v.Time))
		}
	default:
		c = s.restartStream(v, Later(s.SwitchPoint(v), earliest), s.Snapshot)
	}
	from := s.SwitchPoint(v)
	for _, id := range s.IDs() {
		c.editHistory(v, id, func(h History) History {
			if h = h.restarted(Later(from, earliest)); from.Before(earliest) {
				reason := "change stream " + v.Feed.Stream + " could no longer be read, and a snapshot shows no deletes"
				h = h.withGap(Gap{From: from, To: earliest, Reason: reason})
			}
			return h
		})
	}
	return c
}

// switchTables takes tables out of a stream's feed, and lets removed ones in again.
// Replicas that still list a removed table stop, and cannot add it back.
func (s Settings) switchTables(v *View) Change {
	feed, ids := *v.Feed, s.IDs()
	dropped := without(v.StreamTables(), ids...)
	feed.Tables, feed.Snapshotted = without(feed.Tables, dropped...), without(feed.Snapshotted, dropped...)
	feed.Removed = without(slices.Concat(feed.Removed, dropped), ids...)
	c := Change{Feed: &feed}
	for _, u := range v.Units {
		if slices.Contains(dropped, u.Table) {
			c.Delete = append(c.Delete, u.UnitID)
		}
	}
	for _, id := range dropped {
		// If the table comes back it may go anywhere, but what was hashed stays so.
		b := v.Bindings[id]
		b.Destination, b.Identity = "", ""
		c.editBinding(v, id, b)
		c.editHistory(v, id, func(h History) History { return History{Columns: h.Columns, Removed: v.Time} })
	}
	for _, id := range within(v.Feed.Removed, ids) {
		c.editHistory(v, id, func(h History) History {
			// A feed of all tables promises every change of a new one, and has passed over those under this name.
			if s.All != nil && !s.Snapshot {
				h = h.withGap(Gap{From: h.Removed, To: v.Time, Reason: "`spez switch-source` had removed a table of that name"})
			}
			h.Removed = time.Time{}
			return h
		})
	}
	return c
}

// CloseGaps forgets the tables' gaps, and returns how many. With resend, it has each
// such table sent again whole, and keeps the gaps that have not ended yet.
func (s Settings) CloseGaps(v *View, tables []string, resend bool) (c Change, closed int, err error) {
	var again []string
	for _, t := range s.Tables {
		gaps := v.History[t.ID].Gaps
		left := slices.DeleteFunc(slices.Clone(gaps), func(g Gap) bool { return g.closed() || !resend })
		if !slices.Contains(tables, t.ID) || len(left) == len(gaps) {
			continue
		}
		closed += len(gaps) - len(left)
		c.editHistory(v, t.ID, func(h History) History { h.Gaps = left; return h })
		if resend {
			again = append(again, t.ID)
		}
	}
	c.resync(v, s, again, "it had a gap")
	return c, closed, s.CheckSource(v)
}

// ResendWhere has the rows of a table that meet a condition sent again.
func (s Settings) ResendWhere(v *View, table, condition string) (c Change, err error) {
	scan, scanned := v.Unit(ScanID(table))
	snapshot, _ := v.Unit(SnapshotID)
	switch err := s.CheckSource(v); {
	case err != nil:
		return c, err
	case !scanned && !slices.Contains(v.StreamTables(), table):
		return c, problem.New("run it first", "feed %s has not begun to read %s", s.Name, table)
	case scan.Position.Again != nil || len(scan.Position.Parents) > 0 || !scanned && v.Backfilling(table):
		return c, problem.New("try again once `spez wait` has returned",
			"feed %s is still sending other rows of %s", s.Name, table)
	case scanned:
		scan.Position.Again = &Again{Where: condition}
		return Change{Reset: []Unit{scan}}, nil
	}
	if v.Bindings[table].Copy {
		c.editHistory(v, table, func(h History) History { h.Resending = true; return h })
	}
	c.Reset = withSnapshot(v.Units, []string{table}, v.Time)
	where := map[string]string{table: condition}
	maps.Copy(where, snapshot.Position.Where)
	c.Reset[len(c.Reset)-1].Position.Where = where
	return c, nil
}

// NoteResend notes that some of a table's rows are sent again, if that is to a copy.
func NoteResend(v *View, table string) (c Change) {
	if v.Bindings[table].Copy {
		c.editHistory(v, table, func(h History) History { h.Resent = v.Time; return h })
	}
	return c
}

// NoteEndedResends dates each [Settings.ResendWhere] to a copy that has ended. Its rows are read over
// several turns, and the copy's progress passes the first of them before the last is sent.
func NoteEndedResends(v *View) (c Change, _ error) {
	for table, h := range v.History {
		if h.Resending && !v.Backfilling(table) {
			c.editHistory(v, table, func(h History) History { h.Resent, h.Resending = v.Time, false; return h })
		}
	}
	return c, nil
}

// MayLackResent reports whether a copy that is complete through a time may lack rows that were sent again.
func (h History) MayLackResent(through time.Time) bool { return h.Resending || h.Resent.After(through) }

// Hurry decides to ask the replicas to get to a time.
func Hurry(until time.Time) func(*View) (Change, error) {
	return func(v *View) (c Change, _ error) {
		if v.Feed != nil && until.After(v.Wanted) {
			c.Wanted = until
		}
		return c, nil
	}
}
