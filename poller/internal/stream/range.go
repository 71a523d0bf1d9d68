package stream

import (
	"context"
	"fmt"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Range is the [reading.Reader] of some keys of a [Snapshot]. It reads for a turn at each barrier.
type Range struct {
	Unit   state.UnitID
	Table  *tableplan.Table
	Cursor *reading.Cursor
	Ranges *reading.Ranges
	Turn   time.Duration

	failures int // in a row
}

// Step reads until the range ends, or the turn does.
func (r *Range) Step(ctx context.Context) (time.Duration, error) {
	if pos := r.Cursor.Position; pos.Range.Cutting {
		return 0, r.Cursor.HandOver(ctx, state.Cut(pos, r.Ranges.Measure(ctx, r.Table.Plan(), pos)))
	}
	view, err := r.Cursor.AwaitView(ctx, func(v *state.View) bool {
		return v.Barrier().After(r.Cursor.Position.Barrier) && v.AtBarrier(v.Barrier())
	})
	if err != nil {
		return 0, err
	}
	outcome, err := r.read(ctx, view.Barrier())
	pos := r.Cursor.Position
	switch pos.Barrier = view.Barrier(); {
	case err == nil && outcome == reading.Ended:
		return 0, r.Cursor.HandOver(ctx, state.Finish())
	case err == nil && outcome == reading.Large:
		pos.Range = &state.KeyRange{Cutting: true}
		return 0, r.Cursor.Flush(ctx, pos, 0)
	case err == nil && outcome == reading.TimeUp:
		r.failures = 0
		return 0, r.Cursor.Flush(ctx, pos, 0)
	case !reading.IsFault(err) || ctx.Err() != nil:
		return 0, err
	}
	// A range that cannot be read sits out some time, so that it holds up nothing else.
	r.failures++
	pos.Barrier = state.Later(pos.Barrier, view.Time).Add(failure.Backoff(r.failures, r.Turn/16, 2*r.Turn)).Truncate(time.Microsecond)
	r.Cursor.Drop()
	_ = r.Cursor.Flush(ctx, pos, 0) // if this fails too, the range is tried again
	return 0, fmt.Errorf("snapshot of table %s: %w", r.Table.Name, err)
}

func (r *Range) read(ctx context.Context, barrier time.Time) (reading.Outcome, error) {
	turnEnds := r.Ranges.TurnBegan(barrier).Add(r.Turn)
	waiting, cancel := context.WithDeadline(ctx, turnEnds)
	defer cancel()
	if waiting.Err() != nil {
		return reading.TimeUp, nil
	}
	leave, err := r.Ranges.Enter(waiting)
	if err != nil {
		return reading.TimeUp, nil //nolint:nilerr // the wait ends with the turn
	}
	defer leave()
	began := time.Now()
	return readTable(ctx, r.Cursor, r.Table, barrier, r.Turn, func(sent int64) reading.Outcome {
		switch {
		case r.Unit.Uncut() && r.Ranges.Large(began, r.Cursor.Position.Read):
			return reading.Large
		case sent > 0 && time.Now().After(turnEnds):
			return reading.TimeUp
		}
		return reading.Ended
	})
}
