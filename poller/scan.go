package poller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/state"
)

// backfillAge is how far back a new position must lie for its first window to
// be read in key order. A nearer one is likely to match a small part of the
// table, which a query picks out for less.
const backfillAge = time.Hour

// scanFrom returns the position of a scan that is to send what follows start.
func scanFrom(t *table, start, now time.Time) state.Position {
	pos := state.Position{Time: start}
	if start.Before(now.Add(-backfillAge)) && !t.inCommitOrder() {
		pos.Until, pos.Backfill = now, true
	}
	return pos
}

// scanReader reads a table, or some of its shards, by its timestamp column.
//
// It works in windows. A strong read sees every commit up to its own timestamp
// and none after, so that timestamp ends the window and begins the next, with no
// margin and no clock of ours. A row is in a window at most once, so a window
// may be sent in any order, and resumed on a fresh snapshot: a row that has been
// written meanwhile has left it for a later one.
type scanReader struct {
	*worker
	// narrowed, if set, ends the next sorted window early, because the whole
	// proved too large to sort.
	narrowed time.Time
}

func (s *scanReader) request(tag string) request { return request{tag, s.cfg.Priority} }

func (s *scanReader) step(ctx context.Context) (time.Duration, error) {
	pl := s.table.plan.Load()
	ctx, done := s.telemetry.polling(ctx, s.table)
	caughtUp, err := s.window(ctx, pl, s.out.pos)
	if err != nil && ctx.Err() == nil && !isOutage(err) && !errors.Is(err, errStalled) && !errors.Is(err, errAgain) {
		// The table may have changed under the read.
		if fresh, replanErr := s.replan(ctx); replanErr != nil {
			err = replanErr
		} else if fresh != pl {
			err = errAgain
		}
	}
	done(err)
	if err != nil || !caughtUp {
		return 0, err
	}
	return s.table.PollInterval, nil
}

func (s *scanReader) replan(ctx context.Context) (*plan, error) {
	ctx, cancel := context.WithTimeout(ctx, s.cfg.sendTimeout())
	defer cancel()
	pl, err := s.describe(ctx, s.table, latest)
	if err == nil {
		s.table.plan.Store(pl)
	}
	return pl, err
}

// window reads the next window, and reports whether it reached the present.
func (s *scanReader) window(ctx context.Context, pl *plan, pos state.Position) (caughtUp bool, err error) {
	root := s.unit.Kind == state.Scan
	switch {
	case root && pos.Shards != nil && !pl.indexes(pos.Shards):
		return false, s.mergeShards(ctx)
	case !root && !pl.indexes(pos.Shards) && pos.Stop.IsZero():
		return true, nil // the table's scan is about to merge its shards
	case pos.Backfill:
		s.turn.large = true
		return false, s.inKeyOrder(ctx, pl, pos, latest, s.request("spez-backfill").allAfter(pl, pos.Key))
	case !pos.Until.IsZero():
		return false, s.resume(ctx, pl, pos)
	case !pos.Stop.IsZero() && !pos.Time.Before(pos.Stop):
		return false, s.finish(ctx, state.Unit{UnitID: scanID(s.table), Position: state.Position{Time: pos.Stop}})
	case !pos.Stop.IsZero() || !s.narrowed.IsZero():
		return false, s.sorted(ctx, pl, pos)
	case root && pl.shards != nil:
		return s.splitShards(ctx, pl, pos)
	case !root:
		return s.pollShard(ctx, pl, pos)
	}
	return true, s.sorted(ctx, pl, pos)
}

// sorted reads a new window in commit order.
func (s *scanReader) sorted(ctx context.Context, pl *plan, pos state.Position) error {
	until := pos.Stop
	if !s.narrowed.IsZero() {
		until = s.narrowed
	}
	stmt := pl.newQuery().between(pos.Time, until).inShards(pl.filter(pos)).inCommitOrder()
	p := s.newPass(ctx, pl, latest, s.request("spez-scan").query(stmt), pos.Time, until)
	p.cursor = func(c change, key []byte) state.Position {
		within := pos.Within(c.time)
		within.Key = key
		return within
	}
	err := s.pass(ctx, p)
	if tooLarge(err) && s.out.pos.Until.IsZero() {
		return s.shrink(ctx, pl, pos, until, err)
	}
	if err == nil && until.IsZero() {
		until, err = p.txn.Timestamp()
	}
	if s.narrowed = (time.Time{}); err != nil {
		return err
	}
	return s.out.push(ctx, pos.Reached(until), 0)
}

// resume reads the rest of an open window.
func (s *scanReader) resume(ctx context.Context, pl *plan, pos state.Position) error {
	if pos.Shards != nil && pl.filter(pos) == nil {
		pos.Key = nil // it says nothing of the other shards' rows, which now come too
	}
	stmt := pl.newQuery().between(pos.Time, pos.Until).inShards(pl.filter(pos)).afterKey(pos.Key).inKeyOrder()
	err := s.inKeyOrder(ctx, pl, pos, latest, s.request("spez-scan").query(stmt))
	if tooLarge(err) && pos.Shards == nil {
		pos = s.out.pos
		pos.Backfill = true
		return s.out.push(ctx, pos, 0)
	}
	return err
}

// inKeyOrder sends those rows of a read in key order that lie in pos's window.
func (s *scanReader) inKeyOrder(ctx context.Context, pl *plan, pos state.Position, at time.Time, open opener) error {
	p := s.newPass(ctx, pl, at, open, pos.Time, pos.Until)
	p.cursor = func(_ change, key []byte) state.Position {
		pos.Key = key
		return pos
	}
	if err := s.pass(ctx, p); err != nil {
		return err
	}
	return s.out.push(ctx, pos.Reached(pos.Until), 0)
}

// tooLarge reports whether a query could not sort its rows, or took so long that
// its snapshot expired.
func tooLarge(err error) bool {
	return status.Code(err) == codes.ResourceExhausted || status.Code(err) == codes.FailedPrecondition
}

// shrink deals with a window that was too large to sort. It becomes a backfill,
// unless order or a shard's bounds forbid that. Then it is halved in time.
func (s *scanReader) shrink(ctx context.Context, pl *plan, pos state.Position, until time.Time, cause error) error {
	var first, last spanner.NullTime
	stmt := pl.newQuery().between(pos.Time, until).inShards(pl.filter(pos)).span()
	err := readRows(ctx, s.cfg.Source.Single(), s.request("spez-scan").query(stmt), s.cfg.sendTimeout()<<6, func(row *spanner.Row) error {
		return row.Columns(&first, &last)
	})
	if err != nil || !last.Valid {
		return cause
	}
	s.log.InfoContext(ctx, "a window is too large to sort; reading it another way", "cause", cause)
	if s.narrowed = (time.Time{}); last.Time.After(first.Time) && (s.table.inCommitOrder() || pos.Shards != nil) {
		s.narrowed = first.Time.Add(last.Time.Sub(first.Time) / 2)
		return errAgain
	}
	pos.Until, pos.Backfill = last.Time, pos.Shards == nil
	if err := s.out.push(ctx, pos, 0); err != nil {
		return err
	}
	return errAgain
}

// newPass prepares to send the rows of a read whose timestamps are in
// (after, until], or after after if until is zero.
func (s *scanReader) newPass(ctx context.Context, pl *plan, at time.Time, open opener, after, until time.Time) pass {
	txn := s.cfg.Source.Single().WithTimestampBound(catalog.Bound(at))
	var text string // the rows of a commit share a timestamp, so parse it once
	var ts time.Time
	return pass{
		plan: pl, txn: txn, open: open,
		first: func() error { return s.checkColumns(ctx, pl, txn) },
		classify: func(row []*structpb.Value) (c change, send bool, err error) {
			if next := row[pl.timestamp].GetStringValue(); next == "" {
				return c, false, nil // NULL
			} else if next != text {
				if ts, err = time.Parse(time.RFC3339Nano, next); err != nil {
					return c, false, fmt.Errorf("column %s no longer holds timestamps", pl.columns[pl.timestamp])
				}
				text = next
			}
			return change{op: event.Upsert, time: ts}, ts.After(after) && (until.IsZero() || !ts.After(until)), nil
		},
	}
}

// checkColumns makes sure that the plan fits the very snapshot being read, so
// that no row goes out without a column that it has. It runs only when there is
// a row, which leaves an idle poll at one call.
func (s *scanReader) checkColumns(ctx context.Context, pl *plan, txn *spanner.ReadOnlyTransaction) error {
	ctx, cancel := context.WithTimeout(ctx, s.cfg.sendTimeout())
	defer cancel()
	at, err := txn.Timestamp()
	if err != nil {
		return err
	}
	columns, err := catalog.Catalog{Client: s.cfg.Source, Dialect: pl.dialect}.Columns(ctx, at, pl.info.Name)
	if err == nil && !slices.Equal(columns, pl.info.Columns) {
		return fmt.Errorf("the columns of %s changed", s.table.Name)
	}
	return err
}

func scanID(t *table) state.UnitID { return state.UnitID{Kind: state.Scan, Table: t.id} }
