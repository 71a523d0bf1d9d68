package poller

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/internal/state"
)

var (
	// firstPartition is the query that lists a stream's partitions at a time.
	firstPartition = state.UnitID{Kind: state.Partition}
	snapshotID     = state.UnitID{Kind: state.Snapshot}
)

// adoption is the writes that bring a feed's state into line with the settings.
type adoption struct {
	feed  *state.Feed // nil if it stays
	units []state.Unit
}

func (a adoption) empty() bool { return a.feed == nil && len(a.units) == 0 }

func (a adoption) write(tx *state.Tx) {
	if a.feed != nil {
		tx.PutFeed(*a.feed)
	}
	for _, u := range a.units {
		tx.ResetUnit(u)
	}
}

// adopt decides what the state lacks for these tables. It only ever adds: a
// change that could skip something is refused, and left to SwitchSource.
func (p *Poller) adopt(stored *state.Feed, units []state.Unit, tables []*table, now time.Time) (adoption, error) {
	if err := p.checkSource(stored); err != nil {
		return adoption{}, err
	}
	if p.streaming() {
		return p.adoptStream(stored, units, now), nil
	}
	var a adoption
	if stored == nil {
		a.feed = &state.Feed{}
	}
	known := make(map[state.UnitID]bool, len(units))
	for _, u := range units {
		known[u.UnitID] = true
	}
	for _, t := range tables {
		if !known[scanID(t)] {
			a.units = append(a.units, state.Unit{UnitID: scanID(t), Position: scanFrom(t, t.start(now), now)})
		}
	}
	return a, nil
}

func (p *Poller) adoptStream(stored *state.Feed, units []state.Unit, now time.Time) adoption {
	feed := state.Feed{Stream: strings.ToLower(p.cfg.ChangeStream), Tables: tableIDs(p.tables)}
	if stored != nil {
		feed.Snapshotted = stored.Snapshotted
	}
	var unread []string
	if p.cfg.Snapshot {
		unread = without(feed.Tables, feed.Snapshotted...)
	}
	if stored != nil && len(stored.Tables) == len(feed.Tables) && len(unread) == 0 {
		return adoption{}
	}

	// Every unit gets a new token. That stops the replicas that would pass over a
	// new table's changes, or run past a barrier that they have not seen.
	units = slices.Clone(units)
	if stored == nil {
		start := now
		for _, t := range p.tables {
			if !p.cfg.Snapshot && t.start(now).Before(start) {
				start = t.start(now)
			}
		}
		units = []state.Unit{{UnitID: firstPartition, Position: state.Position{Time: start}}}
	}
	if len(unread) > 0 {
		barrier := later(now, latestOf(units))
		i := slices.IndexFunc(units, func(u state.Unit) bool { return u.UnitID == snapshotID })
		if i < 0 {
			i, units = len(units), append(units, state.Unit{UnitID: snapshotID})
		}
		units[i].Position.Barrier = barrier
		units[i].Position.Tables = slices.Concat(units[i].Position.Tables, unread)
		feed.Snapshotted = slices.Concat(feed.Snapshotted, unread)
	}
	return adoption{feed: &feed, units: units}
}

// checkSource refuses a feed whose positions were made for something else.
func (p *Poller) checkSource(stored *state.Feed) error {
	const fix = "run `spez switch-source` to carry its positions over, or choose another feedName to start afresh"
	if stored == nil {
		return nil
	}
	if !strings.EqualFold(stored.Stream, p.cfg.ChangeStream) {
		return fatalf(fix, "feed %s reads %s, but the settings ask for %s", p.cfg.Feed, sourceName(stored.Stream), sourceName(p.cfg.ChangeStream))
	}
	if missing := without(stored.Tables, tableIDs(p.tables)...); len(missing) > 0 {
		return fatalf("list every table, or "+fix, "feed %s also reads %s from its change stream, and these settings would skip those changes", p.cfg.Feed, strings.Join(missing, ", "))
	}
	return nil
}

func sourceName(stream string) string {
	if stream == "" {
		return "table scans"
	}
	return "change stream " + stream
}

func (t *table) start(now time.Time) time.Time {
	if t.StartNow {
		return now
	}
	return t.Start.UTC()
}

// covers reports whether a unit reads a table.
func (p *Poller) covers(id state.UnitID, t *table) bool { return id.Table == "" || id.Table == t.id }

// tablesOf returns the configured tables that a unit reads.
func (p *Poller) tablesOf(id state.UnitID) []*table {
	return slices.DeleteFunc(slices.Clone(p.tables), func(t *table) bool { return !p.covers(id, t) })
}

func readAll(ctx context.Context, tx *state.Tx) (*state.Feed, []state.Unit, error) {
	feed, err := tx.Feed(ctx)
	if err != nil {
		return nil, nil, err
	}
	units, err := tx.AllUnits(ctx)
	return feed, units, err
}

// latestOf returns the latest commit time that any of the units has sent.
func latestOf(units []state.Unit) time.Time {
	var t time.Time
	for _, u := range units {
		t = later(t, u.Position.Latest())
	}
	return t
}

// watermark returns the time up to which the units have sent all of a table's
// changes, and whether any of them reads it. A snapshot has no such time.
func watermark(units []state.Unit, table string) (t time.Time, found bool) {
	for _, u := range units {
		if u.Kind != state.Snapshot && (u.Table == "" || u.Table == table) && (!found || u.Position.Time.Before(t)) {
			t, found = u.Position.Time, true
		}
	}
	return t, found
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
