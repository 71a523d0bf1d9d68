package scan

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// backfill reads a window in key order, or until it proves worth cutting into ranges.
func (r *Reader) backfill(ctx context.Context, w window) error {
	if r.backfillBegan.IsZero() {
		r.backfillBegan = time.Now()
	}
	outcome, err := r.readKeys(ctx, w, nil, func(rows int64) bool {
		return r.Unit.Kind == state.Scan && !r.measured && w.Total == 0 && r.Ranges.Large(r.backfillBegan, rows)
	})
	if pos := r.Cursor.Position; err == nil && outcome == reading.Large {
		ranges := r.Ranges.Measure(ctx, w.plan, pos)
		if r.measured = ranges[0].Total < 3*pos.Read; !r.measured {
			return r.Cursor.HandOver(ctx, state.Cut(pos, ranges))
		}
		pos.Total = ranges[0].Total
		return r.Cursor.Flush(ctx, pos, 0)
	}
	if err != nil || outcome != reading.Ended {
		return err
	}
	r.backfillBegan, r.measured = time.Time{}, false
	return r.Cursor.Flush(ctx, w.Reached(w.Until), 0)
}

func (r *Reader) backfillRange(ctx context.Context, w window) error {
	leave, err := r.Ranges.Enter(ctx)
	if err != nil {
		return err
	}
	outcome, err := r.readKeys(ctx, w, w.Range.Last, func(int64) bool { return false })
	if leave(); err != nil || outcome != reading.Ended {
		return err
	}
	return r.Cursor.HandOver(ctx, state.FinishBackfill(r.Table.ID))
}

// readKeys sends a window's rows up to a key. Between two chunks it asks whether to stop.
func (r *Reader) readKeys(ctx context.Context, w window, last []byte, large func(rows int64) bool) (reading.Outcome, error) {
	request := r.request("spez-backfill")
	request.Limit = r.Cursor.RowLimit()
	p := r.newPass(ctx, w, w.Until, request.InRange(w.plan, w.Key, last))
	classify, pos := p.Classify, w.Position
	p.Stop = func() reading.Outcome {
		if large(r.Cursor.Position.Read) {
			return reading.Large
		}
		return reading.Ended
	}
	p.Classify = func(row []*structpb.Value) (tableplan.Change, bool, error) {
		pos.Read++
		return classify(row)
	}
	p.After = func(_ tableplan.Change, key []byte) state.Position {
		pos.Key = key
		return pos
	}
	p.Limit, p.FlushAll = request.Limit, w.Range != nil
	return r.Cursor.Read(ctx, p)
}
