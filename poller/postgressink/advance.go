package postgressink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/spez/spez/poller/copysink"
)

// stepRows is about how many staged rows one step of a backlog takes. It always takes whole commits.
const stepRows = 20_000

// errMended ends a transaction that has made way for a step, which is then tried again.
var errMended = errors.New("the step is to be tried again")

// step is one transaction that moves staged changes into the users' tables.
type step struct {
	session
	copysink.Step
	feed string
	// from and to are the marks between which it takes changes.
	from, to string
	targets  []*target
}

// target is a table in a step.
type target struct {
	*stored
	relation *relation
	// touched is set if the step has rows for it, and sweeping if the step ends its resync.
	touched, sweeping bool
}

func (k keeper) Advance(ctx context.Context, feed string, seen copysink.Status, given copysink.Step) error {
	for {
		var mended bool
		err := k.transact(ctx, readWrite, func(tx session) error {
			p, err := tx.lockFeed(ctx, feed, seen)
			if err != nil {
				return err
			}
			s := &step{session: tx, Step: given, feed: feed, from: p.Applied, to: p.Applied}
			if err = s.run(ctx); errors.Is(err, errMended) {
				mended = true
				return nil
			}
			return err
		})
		if err != nil || !mended {
			return k.explainFor(ctx, given.Tables, err)
		}
	}
}

func (s *step) run(ctx context.Context) error {
	if err := s.load(ctx); err != nil {
		return err
	}
	if err := s.exec(ctx, lookUpByKey+"; SET CONSTRAINTS ALL IMMEDIATE"); err != nil {
		return err
	}
	end := max(s.from, markAfter(s.Through))
	if !s.waitsForSnapshot(end) {
		if err := s.move(ctx, end); err != nil {
			return err
		}
	}
	return s.record(ctx)
}

func markAfter(t time.Time) string { return copysink.Mark(t.Add(time.Nanosecond)) }

func (s *step) load(ctx context.Context) error {
	rows, err := s.storedTables(ctx, s.Tables)
	if err != nil {
		return err
	}
	relations, err := s.relations(ctx, s.Tables)
	if err != nil {
		return err
	}
	for _, source := range s.Tables {
		t := &target{stored: rows[source], relation: relations[source]}
		if t.stored == nil || t.Record.Feed != s.feed {
			return copysink.ErrStale
		}
		if t.damage(t.relation, false) != "" {
			if t.Record.Settings != "" {
				return copysink.ErrStale
			}
			// It takes no rows until it is mended and resynced, and meanwhile keeps the copy incomplete.
			t.relation = nil
		}
		s.targets = append(s.targets, t)
	}
	return nil
}

// checkWitnesses makes sure that a witness which is gone after the step is one that the step has deleted.
// The lock waits for another's delete that is under way, and holds off any later one.
func (s *step) checkWitnesses(ctx context.Context) error {
	var witnessed []*table
	for _, t := range s.touched() {
		if t.HasWitnesses {
			witnessed = append(witnessed, t.table)
		}
	}
	emptied, err := s.emptied(ctx, witnessed, "FOR KEY SHARE")
	if len(emptied) > 0 {
		return copysink.ErrStale
	}
	return err
}

// canSweep reports whether a table's resync is over once the changes before a mark are applied.
func (s *step) canSweep(t *target, mark string) bool {
	return !t.Record.Filled && slices.Contains(s.Sweep, t.source) && t.LastRead < mark
}

// fillsBound reports whether a table is being filled whose constraints may hold only once it is whole.
func (t *target) fillsBound() bool {
	return !t.Record.Filled && t.relation != nil && t.relation.bindsRows(t.table)
}

// waitsForSnapshot reports whether all must stay staged, since a table with constraints lacks part of its snapshot.
func (s *step) waitsForSnapshot(end string) bool {
	return slices.ContainsFunc(s.targets, func(t *target) bool { return t.fillsBound() && !s.canSweep(t, end) })
}

// move applies the changes before the end, or a first part of them.
func (s *step) move(ctx context.Context, end string) (err error) {
	to := end
	if !s.Whole && !slices.ContainsFunc(s.targets, (*target).fillsBound) {
		if to, err = s.bound(ctx, end); err != nil {
			return err
		}
	}
	err = s.moveUpTo(ctx, to, to == end)
	if violatesConstraint(err) && to < end { // a later commit may have mended it
		err = s.moveUpTo(ctx, end, true)
	}
	if err != nil {
		return s.blame(ctx, err)
	}
	return s.exec(ctx, "DELETE FROM "+stagedTable+" WHERE feed = $1 AND version < $2", feedKey(s.feed), s.to)
}

// bound returns where a step of [stepRows] ends. That is after a whole microsecond, which complete_through can show.
func (s *step) bound(ctx context.Context, end string) (string, error) {
	const query = "SELECT version FROM " + stagedTable +
		" WHERE feed = $1 AND version >= $2 AND version < $3 ORDER BY version OFFSET $4 LIMIT 1"
	var version string
	err := s.row(ctx, query, feedKey(s.feed), s.from, end, stepRows).Scan(&version)
	if errors.Is(err, pgx.ErrNoRows) {
		return end, nil
	}
	last := copysink.TimeOf(version).Add(time.Microsecond - time.Nanosecond).Truncate(time.Microsecond)
	return min(end, markAfter(last)), err
}

func (s *step) moveUpTo(ctx context.Context, to string, last bool) error {
	s.to = to
	var staged []string
	const query = "SELECT ARRAY(SELECT DISTINCT table_name FROM " + stagedTable +
		" WHERE feed = $1 AND version >= $2 AND version < $3)"
	if err := s.row(ctx, query, feedKey(s.feed), s.from, s.to).Scan(&staged); err != nil {
		return err
	}
	for _, t := range s.targets {
		t.sweeping = last && s.canSweep(t, to)
		t.touched = t.relation != nil && (t.sweeping || slices.Contains(staged, t.source))
	}
	if err := s.checkWitnesses(ctx); err != nil {
		return err
	}
	return s.apply(ctx)
}

func (s *step) touched() []*target {
	return slices.DeleteFunc(slices.Clone(s.targets), func(t *target) bool { return !t.touched })
}

// record writes how far the copy now is.
func (s *step) record(ctx context.Context) error {
	complete := s.to != ""
	var statements []string
	for _, t := range s.targets {
		filled := t.Record.Filled || t.sweeping
		complete = complete && filled
		// A first snapshot's rows pass no step. A disowned table is resynced whatever befalls it.
		if t.Record.Settings != "" && (t.touched || !filled && !t.HasWitnesses) {
			statements = append(statements, t.noteRowsSQL(filled))
		}
	}
	through := "NULL"
	if complete {
		through = literal(progress{Applied: s.to}.through().Format(time.RFC3339Nano))
	}
	name, key := literal(feedName(s.feed)), feedKey(s.feed)
	for _, r := range s.Recorded {
		statements = append(statements, fmt.Sprintf("DELETE FROM %s WHERE feed = %d AND id = %s", refusedTable, key,
			literal(r.ID)))
	}
	return s.execAll(ctx, append(statements,
		fmt.Sprintf("UPDATE %s SET applied = %s, written_by = %s WHERE feed = %s", feedsTable, literal(s.to),
			thisTransaction, name),
		fmt.Sprintf(`INSERT INTO %s SELECT %s, %s, %d + count(*) FROM %s WHERE feed = %d
			ON CONFLICT (feed) DO UPDATE SET complete_through = excluded.complete_through, rejected = excluded.rejected`,
			progressTable, name, through, s.Rejected, refusedTable, key)))
}

// noteRowsSQL gives a table new witnesses if it needs them, and may mark it as filled.
func (t *target) noteRowsSQL(filled bool) string {
	set, where := "witnesses = "+t.witnessesSQL(), "table_name = "+literal(t.source)
	if filled {
		set += `, record = record || '{"filled": true}', has_rows = EXISTS (SELECT FROM ` + t.name + ")"
	}
	if t.HasWitnesses && !t.sweeping {
		where += " AND NOT " + t.witnessedSQL("")
	}
	return "UPDATE " + tablesTable + " SET " + set + " WHERE " + where
}
