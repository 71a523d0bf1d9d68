package stream

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/document"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Snapshot is the [reading.Reader] of the rows that a stream's tables already hold.
//
// It takes turns with the partitions. They send every change up to the barrier
// and wait. It reads at exactly that time, for a while, and then moves the
// barrier to the present. So a row gets its changes up to some barrier, its
// snapshot as of that barrier, and then the rest: it never goes backwards, and
// the snapshot never needs a version older than one turn.
//
// If it proves large, it gives each table a range, and is left to move the barrier.
type Snapshot struct {
	Tables  tableplan.Tables
	Catalog *catalog.Catalog
	Cursor  *reading.Cursor
	Ranges  *reading.Ranges
	// Turn is how long the snapshot holds the partitions back at a time.
	Turn time.Duration

	// turnEnds is when to move the barrier, or zero while it is the partitions' turn.
	turnEnds time.Time
	failures int // in a row
	// began is when it first read, and rows is how many it has read since.
	began time.Time
	rows  int64
}

// Step reads a table until it ends, or the turn does.
func (s *Snapshot) Step(ctx context.Context) (time.Duration, error) {
	pos := s.Cursor.Position
	if len(pos.Tables) == 0 {
		return 0, s.followRanges(ctx, pos)
	}
	t := s.Tables.Find(pos.Tables[0])
	if t == nil { // the feed has dropped it
		return 0, s.Cursor.Flush(ctx, pos.NextTable(false), 0)
	}
	if _, err := s.Cursor.AwaitView(ctx, func(v *state.View) bool { return v.AtBarrier(pos.Barrier) }); err != nil {
		return 0, err
	}
	if s.turnEnds.IsZero() {
		s.turnEnds = time.Now().Add(s.Turn)
	}
	if s.began.IsZero() {
		s.began = time.Now()
	}
	outcome, err := readTable(ctx, s.Cursor, t, pos.Barrier, s.Turn, func(sent int64) reading.Outcome {
		switch {
		case pos.Where[t.ID] == "" && s.Ranges.Large(s.began, s.rows+sent):
			return reading.Large
		case sent > 0 && time.Now().After(s.turnEnds):
			return reading.TimeUp
		}
		return reading.Ended
	})
	s.rows += s.Cursor.Position.Read - pos.Read
	switch {
	case err == nil && outcome == reading.Large:
		return 0, s.Cursor.HandOver(ctx, state.SplitByTable(s.Cursor.Position))
	case err == nil && outcome == reading.Ended:
		s.failures = 0
		return 0, s.Cursor.Flush(ctx, s.Cursor.Position.NextTable(false), 0)
	case err == nil && outcome == reading.TimeUp:
		s.failures = 0
		return 0, s.endTurn(ctx, s.Cursor.Position, 0)
	case reading.BlamesCondition(err) && pos.Where[t.ID] != "":
		// Trying for ever would keep the table from any other snapshot.
		_ = s.Cursor.Flush(ctx, s.Cursor.Position.NextTable(false), 0) // if this fails, the request is tried again
		return 0, &reading.TableError{Table: t.ID, Err: fmt.Errorf("a request to send rows of %s again no longer fits the table, and is dropped: run `spez resend` anew", t.Name)}
	case !reading.IsFault(err) || ctx.Err() != nil:
		return 0, err
	}
	// A table that cannot be read goes last, and the partitions get a turn of some
	// length, so that it holds up neither them nor the other tables.
	s.failures++
	pause := failure.Backoff(s.failures, s.Turn/16, 2*s.Turn)
	_ = s.endTurn(ctx, s.Cursor.Position.NextTable(true), pause) // if this fails too, the table is tried again
	return 0, &reading.TableError{Table: t.ID, Err: fmt.Errorf("snapshot of table %s: %w", t.Name, err)}
}

// readTable sends a table's rows after the cursor, as of a barrier. Between two chunks it
// asks stop, with the number of rows that it has sent.
func readTable(
	ctx context.Context, cursor *reading.Cursor, t *tableplan.Table, barrier time.Time, turn time.Duration,
	stop func(sent int64) reading.Outcome,
) (_ reading.Outcome, err error) {
	ctx, done := cursor.Trace(ctx, t.ID)
	defer func() { done(err) }()
	infos, err := t.Catalog.Tables(ctx, barrier, t.Name)
	if err != nil || t.Discovered && infos[t.ID] == nil { // a gap tells of a dropped table
		return reading.Ended, err
	}
	plan, err := t.PlanFor(ctx, infos[t.ID], barrier)
	if err != nil {
		return reading.Ended, err
	}
	pos, req := cursor.Position, reading.Request{Tag: "spez-snapshot", Priority: t.Catalog.Priority}
	open, before := req.InRange(plan, pos.Key, cmp.Or(pos.Range, &state.KeyRange{}).Last), pos.Read
	if condition := pos.Where[t.ID]; condition != "" {
		open = req.Query(plan.Query().Where(condition).AfterKey(pos.Key).InKeyOrder())
	}
	if plan.Embeds != nil {
		return readDocuments(ctx, cursor, document.Reader{Plan: plan, At: barrier}, open, stop)
	}
	return cursor.Read(ctx, reading.Pass{
		Plan:     plan,
		Txn:      t.Catalog.Client.Single().WithTimestampBound(spanner.ReadTimestamp(barrier)),
		Open:     open,
		Silence:  turn / 2,
		FlushAll: true,
		Stop:     func() reading.Outcome { return stop(pos.Read - before) },
		Classify: func([]*structpb.Value) (c tableplan.Change, send bool, err error) {
			pos.Read++
			return tableplan.Change{Op: event.Snapshot, Time: barrier}, true, nil
		},
		After: func(_ tableplan.Change, key []byte) state.Position {
			pos.Key = key
			return pos
		},
	})
}

// followRanges ends a turn of the ranges, or the snapshot if none is left.
func (s *Snapshot) followRanges(ctx context.Context, pos state.Position) error {
	view, err := s.Cursor.AwaitView(ctx, func(v *state.View) bool {
		return !v.HasRanges() || v.AtBarrier(pos.Barrier) && v.RangesThrough(pos.Barrier)
	})
	if err != nil {
		return err
	} else if !view.HasRanges() {
		return s.Cursor.HandOver(ctx, state.Finish())
	}
	return s.endTurn(ctx, pos, max(view.RangesRest().Sub(view.Time), 0))
}

// endTurn lets the partitions go on until some time from now. The new barrier is
// stored, like any position, only once the rows before it are confirmed.
func (s *Snapshot) endTurn(ctx context.Context, pos state.Position, ahead time.Duration) error {
	if _, err := s.Cursor.AwaitView(ctx, func(v *state.View) bool { return v.RangesThrough(pos.Barrier) }); err != nil {
		return err
	}
	now, err := s.Catalog.Now(ctx)
	if err != nil {
		return err
	}
	pos.Barrier, s.turnEnds = state.Later(pos.Barrier, now.Add(ahead).Truncate(time.Microsecond)), time.Time{}
	s.Cursor.Drop()
	return s.Cursor.Flush(ctx, pos, 0)
}
