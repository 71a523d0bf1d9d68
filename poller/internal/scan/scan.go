// Package scan reads a table, or some of its shards, by its commit-timestamp column.
//
// It works in windows. A strong read sees every commit up to its own timestamp
// and none after, so that timestamp ends the window and begins the next, with no
// margin and no clock of ours. A row is in a window at most once, so a window
// may be sent in any order, and resumed on a fresh snapshot: a row that has been
// written meanwhile has left it for a later one.
package scan

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Reader is the [reading.Reader] of a scan, a shard, or a range of a backfill.
type Reader struct {
	Unit   state.UnitID
	Table  *tableplan.Table
	Cursor *reading.Cursor
	Ranges *reading.Ranges
	Probes *Probes // nil if the table always polls for itself
	// NoRepeats forbids getting past a fault by sending rows again.
	NoRepeats bool
	// Account puts on record what the table's row deletion policy may have taken beyond the stored position.
	Account func(context.Context) error
	Log     *slog.Logger

	// narrowed, if set, ends the next sorted window early, because the whole
	// proved too large to sort.
	narrowed time.Time
	// backfillBegan is when this reader first read a backfill, and measured is set once that has proved small.
	backfillBegan time.Time
	measured      bool
	idle          idleness
}

// window is the span after a position, as one step is to read it.
type window struct {
	state.Position
	plan *tableplan.Plan
	// at is the time to read at, which is usually [catalog.Latest].
	at time.Time
}

// query selects the window's rows up to a time.
func (w window) query(until time.Time) *tableplan.Query {
	q := w.plan.Query().Between(w.Time, until)
	if w.Shards == nil || !selects(w.plan, w.Shards) {
		return q
	}
	numbers, null := shardValues(w.Shards)
	return q.InShards(w.Shards.Column, numbers, null, w.Shards.Except)
}

func (r *Reader) request(tag string) reading.Request {
	return reading.Request{Tag: tag, Priority: r.Table.Catalog.Priority}
}

// Step reads the next window.
func (r *Reader) Step(ctx context.Context) (time.Duration, error) {
	plan := r.Table.Plan()
	// Once the scan has caught up, nothing shows that it was further behind than the table's rows live.
	at, lifetime := r.Cursor.Position.Time, plan.RowLifetime()
	if lifetime > 0 && !tableplan.IsFirstRead(at) && time.Since(at) > lifetime {
		if err := r.Account(ctx); err != nil {
			return 0, err
		}
	}
	ctx, done := r.Cursor.Trace(ctx, r.Table.ID)
	pause, err := r.read(ctx, window{Position: r.Cursor.Position, plan: plan})
	if reading.IsFault(err) && ctx.Err() == nil && !failure.IsOutage(err) {
		// The table may have changed under the read.
		if fresh, planErr := r.Table.Describe(ctx, catalog.Latest); planErr != nil {
			err = planErr
		} else if fresh != plan {
			r.Table.SetPlan(fresh)
			pause, err = 0, nil
		}
	}
	done(err)
	if err != nil {
		return 0, err
	}
	return pause, nil
}

// read reads a window, and returns how long to pause.
func (r *Reader) read(ctx context.Context, w window) (pause time.Duration, err error) {
	root, stopping := r.Unit.Kind == state.Scan, !w.Stop.IsZero()
	switch {
	case w.Range != nil:
		return 0, r.backfillRange(ctx, w)
	case root && w.Shards != nil && (w.Again != nil || !indexes(w.plan, w.Shards)):
		return 0, r.Cursor.HandOver(ctx, state.Merge(w.Position))
	case w.Again != nil:
		return 0, r.again(ctx, w)
	case !root && !indexes(w.plan, w.Shards) && !stopping:
		return r.Table.PollInterval, nil // the table's scan is about to merge its shards
	case stopping && !w.Time.Before(w.Stop):
		return 0, r.Cursor.HandOver(ctx, state.Finish(state.Unit{UnitID: state.ScanID(r.Table.ID), Position: state.Position{Time: w.Stop}}))
	case stopping && !selects(w.plan, w.Shards):
		if w, err = r.beforeShardsWent(ctx, w); err != nil {
			return 0, err
		}
	}
	switch {
	case w.Backfill:
		return 0, r.backfill(ctx, w)
	case !w.Until.IsZero():
		return 0, r.resume(ctx, w)
	case stopping || !r.narrowed.IsZero():
		_, err := r.sorted(ctx, w)
		return 0, err
	case root && w.plan.Shards != nil:
		return r.splitShards(ctx, w)
	case !root:
		return r.pollShard(ctx, w)
	}
	return r.poll(ctx, w)
}

// sorted reads a new window in commit order, and returns how long to pause.
func (r *Reader) sorted(ctx context.Context, w window) (pause time.Duration, err error) {
	until := w.Stop
	if !r.narrowed.IsZero() {
		until = r.narrowed
	}
	p := r.newPass(ctx, w, until, r.request("spez-scan").Query(w.query(until).InCommitOrder()))
	p.After = func(c tableplan.Change, key []byte) state.Position {
		within := w.Within(c.Time)
		within.Key = key
		return within
	}
	outcome, err := r.Cursor.Read(ctx, p)
	if tooLarge(err) && r.Cursor.Position.Until.IsZero() {
		return 0, r.shrink(ctx, w, until, err)
	}
	if r.narrowed = (time.Time{}); err != nil || outcome != reading.Ended {
		return 0, err
	}
	if until.IsZero() {
		if until, err = p.Txn.Timestamp(); err != nil {
			return 0, err
		}
	}
	return r.Table.PollInterval, r.Cursor.Flush(ctx, w.Reached(until), 0)
}

// resume reads the rest of an open window.
func (r *Reader) resume(ctx context.Context, w window) error {
	if w.Shards != nil && !selects(w.plan, w.Shards) {
		w.Key = nil // it says nothing of the other shards' rows, which now come too
	}
	_, err := r.inKeyOrder(ctx, w, r.request("spez-scan").Query(w.query(w.Until).AfterKey(w.Key).InKeyOrder()))
	if tooLarge(err) && w.Shards == nil {
		pos := r.Cursor.Position
		pos.Backfill = true
		return r.Cursor.Flush(ctx, pos, 0)
	}
	return err
}

// inKeyOrder sends those rows of a read in key order that lie in an open window, and returns how long to pause.
func (r *Reader) inKeyOrder(ctx context.Context, w window, open reading.Opener) (pause time.Duration, err error) {
	p := r.newPass(ctx, w, w.Until, open)
	p.After = func(_ tableplan.Change, key []byte) state.Position {
		w.Key = key
		return w.Position
	}
	if outcome, err := r.Cursor.Read(ctx, p); err != nil || outcome != reading.Ended {
		return 0, err
	}
	return r.Table.PollInterval, r.Cursor.Flush(ctx, w.Reached(w.Until), 0)
}

// again sends the rows that an operator has asked for, as they are now. A row that is
// newer than the position is left to its own window, so that it does not come twice or
// overtake. The table's shards have been merged for this, so none can send a newer version meanwhile.
func (r *Reader) again(ctx context.Context, w window) error {
	pos, until := w.Position, w.Latest()
	w.Time = time.Time{}
	p := r.newPass(ctx, w, until, r.request("spez-resend").Query(w.plan.Query().Where(pos.Again.Where).AfterKey(pos.Again.Key).InKeyOrder()))
	p.After = func(_ tableplan.Change, key []byte) state.Position {
		pos.Again = &state.Again{Where: pos.Again.Where, Key: key}
		return pos
	}
	outcome, err := r.Cursor.Read(ctx, p)
	if reading.BlamesCondition(err) {
		// Holding the table's changes back for it would be the greater harm.
		r.Log.ErrorContext(ctx, "a request to send rows again no longer fits the table, and is dropped: run `spez resend` anew", "table", r.Table.Name)
	} else if err != nil || outcome != reading.Ended {
		return err
	}
	pos.Again = nil
	return r.Cursor.Flush(ctx, pos, 0)
}

// tooLarge reports whether a query could not sort its rows, or took so long that
// its snapshot expired.
func tooLarge(err error) bool {
	return status.Code(err) == codes.ResourceExhausted || status.Code(err) == codes.FailedPrecondition
}

// shrink deals with a window that was too large to sort. It becomes a backfill,
// unless order or a shard's bounds forbid that. Then it is halved in time.
func (r *Reader) shrink(ctx context.Context, w window, until time.Time, cause error) error {
	var first, last spanner.NullTime
	err := reading.Rows(ctx, r.single(w.at), r.request("spez-scan").Query(w.query(until).Span()), r.Table.Catalog.Timeout<<6, func(row *spanner.Row) error {
		return row.Columns(&first, &last)
	})
	if err != nil || !last.Valid {
		return cause
	}
	r.Log.InfoContext(ctx, "a window is too large to sort; reading it another way", "cause", cause)
	if r.narrowed = (time.Time{}); last.Time.After(first.Time) && (r.Table.InCommitOrder || w.Shards != nil) {
		r.narrowed = first.Time.Add(last.Time.Sub(first.Time) / 2)
		return nil
	}
	w.Until, w.Backfill = last.Time, w.Shards == nil
	return r.Cursor.Flush(ctx, w.Position, 0)
}

func (r *Reader) single(at time.Time) *spanner.ReadOnlyTransaction {
	return r.Table.Catalog.Client.Single().WithTimestampBound(catalog.Bound(at))
}

// newPass prepares to send those rows of a read whose timestamps are after the
// window's start, and not after until if that is set.
func (r *Reader) newPass(ctx context.Context, w window, until time.Time, open reading.Opener) reading.Pass {
	txn := r.single(w.at)
	var text string // the rows of a commit share a timestamp, so parse it once
	var ts time.Time
	return reading.Pass{
		Plan: w.plan, Txn: txn, Open: open, Silence: r.Table.Catalog.Timeout,
		First: func() error {
			r.idle.wake()
			return r.checkColumns(ctx, w.plan, txn)
		},
		Classify: func(row []*structpb.Value) (c tableplan.Change, send bool, err error) {
			if next := row[w.plan.Timestamp].GetStringValue(); next != text || next == "" {
				if ts, err = w.plan.CommitTime(row); err != nil {
					return c, false, err
				}
				text = next
			}
			return tableplan.Change{Op: event.Upsert, Time: ts}, ts.After(w.Time) && (until.IsZero() || !ts.After(until)), nil
		},
	}
}

// checkColumns makes sure that the plan fits the very snapshot being read, so
// that no row goes out without a column that it has. It runs only when there is
// a row, which leaves an idle poll at one call.
func (r *Reader) checkColumns(ctx context.Context, plan *tableplan.Plan, txn *spanner.ReadOnlyTransaction) error {
	at, err := txn.Timestamp()
	if err != nil {
		return err
	}
	infos, err := r.Table.Catalog.Columns(ctx, at, r.Table.Name)
	if info := infos[r.Table.ID]; err == nil && (info == nil || info.Unknown != "" || !slices.Equal(info.Columns, plan.Info.Columns)) {
		return fmt.Errorf("the columns of %s changed", r.Table.Name)
	}
	return err
}
