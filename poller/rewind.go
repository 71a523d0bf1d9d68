package poller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/internal/state"
)

// clockSlack is how far a caller's "now" may be ahead of Spanner's.
const clockSlack = time.Minute

// Move says how a table's position was moved.
type Move struct {
	Table string
	// From is zero for a table that had not got past the beginning.
	From, To time.Time
}

// Rewind moves the positions of the named tables, or of all, so that the feed
// next sends the changes committed after to. It may move them forward as well.
//
// It is safe while replicas run: the units get new tokens, so no checkpoint from
// before can undo it. A change stream's tables move only together, and if the
// feed takes snapshots, moving it forward takes a new one, since changes are skipped.
func (p *Poller) Rewind(ctx context.Context, to time.Time, tables ...string) ([]Move, error) {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
	defer cancel()
	chosen, err := p.choose(tables)
	if err != nil {
		return nil, err
	}
	if p.streaming() && len(chosen) < len(p.tables) {
		return nil, errors.New("the tables of a change stream share its positions: rewind them all, or replay one from the archive")
	}
	now, err := p.now(ctx)
	if err != nil {
		return nil, err
	}
	if to = to.UTC(); to.After(now.Add(clockSlack)) {
		return nil, fmt.Errorf("%s is in the future, and changes until then would be skipped: give an earlier time", to.Format(time.RFC3339))
	} else if to.After(now) {
		to = now
	}
	if err := p.checkRetained(ctx, to); err != nil {
		return nil, err
	}
	var moves []Move
	err = p.store.Update(ctx, "spez-rewind", func(ctx context.Context, tx *state.Tx) error {
		feed, units, err := readAll(ctx, tx)
		if err == nil {
			err = p.checkSource(feed)
		}
		if err != nil {
			return err
		}
		moves = nil
		for _, t := range chosen {
			from, _ := watermark(units, t.id)
			moves = append(moves, Move{Table: t.Name, From: from, To: to})
		}
		if p.streaming() {
			p.restartStream(tx, feed, units, to, now)
		} else {
			restartScans(tx, units, chosen, func(*table) time.Time { return to }, now)
		}
		return nil
	})
	return moves, err
}

func (p *Poller) choose(names []string) ([]*table, error) {
	if len(names) == 0 {
		return p.tables, nil
	}
	var chosen []*table
	for _, name := range names {
		t, err := p.table(name)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(chosen, t) {
			chosen = append(chosen, t)
		}
	}
	return chosen, nil
}

// restartScans replaces the tables' units with one scan each. A scan keeps its
// owner, which stops sending before it starts again.
func restartScans(tx *state.Tx, units []state.Unit, tables []*table, start func(*table) time.Time, now time.Time) {
	tx.PutFeed(state.Feed{})
	for _, t := range tables {
		scan := state.Unit{UnitID: scanID(t), Position: scanFrom(t, start(t), now)}
		for _, u := range units {
			if u.UnitID == scan.UnitID {
				scan.Owner = u.Owner
			} else if u.Table == t.id {
				tx.DeleteUnit(u.UnitID)
			}
		}
		tx.ResetUnit(scan)
	}
}

// restartStream replaces all units with the query that lists the partitions at
// start. A snapshot that is under way goes on, unless changes are being skipped.
func (p *Poller) restartStream(tx *state.Tx, stored *state.Feed, units []state.Unit, start, now time.Time) {
	feed := state.Feed{Stream: strings.ToLower(p.cfg.ChangeStream), Tables: tableIDs(p.tables)}
	from, _ := watermark(units, "")
	keep := stored != nil && stored.Stream != "" && (!p.cfg.Snapshot || !start.After(from))
	if keep {
		feed.Snapshotted = without(stored.Snapshotted, without(stored.Snapshotted, feed.Tables...)...)
	}
	tx.PutFeed(feed)
	for _, u := range units {
		if u.UnitID == snapshotID && keep {
			u.Position.Barrier = now
			tx.ResetUnit(u)
		} else {
			tx.DeleteUnit(u.UnitID)
		}
	}
	tx.ResetUnit(state.Unit{UnitID: firstPartition, Position: state.Position{Time: start}})
}

// SwitchSource makes a feed that read one source read the configured one: a
// change stream in place of scans or of another stream, scans in place of a
// stream, or a stream for fewer tables. Run refuses to do that by itself.
//
// The new source starts at the earliest of the old positions, so nothing is lost
// and a little may repeat. A new stream with [Config.Snapshot] starts with a
// snapshot instead. Replicas that still have the old settings stop with an error.
// If the feed already reads the configured source, nothing changes.
func (p *Poller) SwitchSource(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
	defer cancel()
	view, err := p.store.View(ctx)
	if err != nil || p.checkSource(view.Feed) == nil {
		return err
	}
	// Positions may move on from the view before the commit. That only adds repeats.
	start, err := p.switchPoint(ctx, view)
	if err != nil {
		return err
	}
	return p.store.Update(ctx, "spez-switch", func(ctx context.Context, tx *state.Tx) error {
		feed, units, err := readAll(ctx, tx)
		switch {
		case err != nil || p.checkSource(feed) == nil:
			return err
		case !p.streaming():
			for _, u := range units {
				tx.DeleteUnit(u.UnitID)
			}
			restartScans(tx, nil, p.tables, func(t *table) time.Time { return resumePoint(view, t) }, view.Time)
		case strings.EqualFold(feed.Stream, p.cfg.ChangeStream):
			dropped := without(feed.Tables, tableIDs(p.tables)...)
			feed.Tables, feed.Snapshotted = without(feed.Tables, dropped...), without(feed.Snapshotted, dropped...)
			tx.PutFeed(*feed)
		default:
			p.restartStream(tx, feed, units, start, view.Time)
		}
		return nil
	})
}

// switchPoint returns where a new change stream must start.
func (p *Poller) switchPoint(ctx context.Context, view *state.View) (time.Time, error) {
	start := view.Time
	if !p.streaming() || p.cfg.Snapshot || strings.EqualFold(view.Feed.Stream, p.cfg.ChangeStream) {
		return start, nil
	}
	for _, t := range p.tables {
		if _, read := watermark(view.Units, t.id); read && resumePoint(view, t).Before(start) {
			start = resumePoint(view, t)
		}
	}
	if err := p.checkRetained(ctx, start); err != nil {
		return start, fmt.Errorf("let the feed run on its old source until it has passed the stream's creation, or set snapshot: %w", err)
	}
	return start, nil
}

// resumePoint returns the time after which another source must send a table's
// changes, to lose none that the stored units have yet to send.
func resumePoint(view *state.View, t *table) time.Time {
	snapshot, _ := view.Unit(snapshotID)
	if slices.Contains(snapshot.Position.Tables, t.id) {
		return time.Time{}
	}
	if view.Feed.Stream != "" && !slices.Contains(view.Feed.Tables, t.id) {
		return t.start(view.Time)
	}
	at, _ := watermark(view.Units, t.id)
	return at
}
