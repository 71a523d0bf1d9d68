package stream

import (
	"context"
	"time"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/document"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/rowkey"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// fanOutPage is small beside a batch, so that the reads of live changes never wait long behind one.
const fanOutPage = 200

// FanOut is the [reading.Reader] of the many documents that one changed row is in. It goes through
// the rows that hold it in key order, a page at a time, and sends their documents as they are by then.
type FanOut struct {
	Table  *tableplan.Table
	Stream *Stream
	Cursor *reading.Cursor
	Ranges *reading.Ranges
	// Turn is how long it keeps a slot from other large reads.
	Turn time.Duration
}

// Step reads until the rows end, or the turn does.
func (f *FanOut) Step(ctx context.Context) (time.Duration, error) {
	if outcome, err := f.takeTurn(ctx); err != nil || outcome != reading.Ended {
		return 0, err
	}
	// The documents bear the times at which they were read. The unit holds the feed's watermark
	// before the change until the partitions have passed those, so that it never rests between.
	lastRead, err := f.Table.Catalog.Now(ctx)
	if err != nil {
		return 0, err
	}
	if f.Table.KeepsSeconds() {
		lastRead = endOfSecond(lastRead)
	}
	_, err = f.Cursor.AwaitView(ctx, func(v *state.View) bool {
		passed, _ := v.Watermark("")
		return passed.After(lastRead) || v.FanOuts() >= maxFanOuts // the partitions may then be waiting for this
	})
	if err != nil {
		return 0, err
	}
	return 0, f.Cursor.HandOver(ctx, state.FinishFanOut())
}

func (f *FanOut) takeTurn(ctx context.Context) (reading.Outcome, error) {
	leave, err := f.Ranges.Enter(ctx)
	if err != nil {
		return reading.Ended, err
	}
	defer leave()
	ctx, done := f.Cursor.Trace(ctx, f.Table.ID)
	outcome, err := f.read(ctx, time.Now().Add(f.Turn))
	done(err)
	return outcome, err
}

func (f *FanOut) read(ctx context.Context, turnEnds time.Time) (reading.Outcome, error) {
	pos, cat := f.Cursor.Position, f.Table.Catalog
	j := joinAt(f.Table.Plan(), pos.FanOut.Path)
	link, err := rowkey.Decode(f.Table.HashKey.Open(pos.FanOut.Values))
	if j == nil || err != nil || len(link) != len(j.OuterColumns) {
		return reading.Ended, nil //nolint:nilerr // the embed or the hash key has changed, and the resync sends all
	}
	d := newDocuments(f.Table, f.Stream, f.Cursor)
	query := j.Outer.Query().Holding(j, link).AfterKey(pos.Key).Keys()
	open := reading.Request{Tag: "spez-fan-out", Priority: cat.Priority}.Query(query)
	var page []document.Tuple
	for row, err := range reading.All(ctx, cat.Client.Single(), open, cat.Timeout) {
		if err != nil {
			return reading.Ended, err
		}
		if page = append(page, reading.Values(nil, row)); len(page) < fanOutPage {
			continue
		}
		if err := f.sendPage(ctx, d, page); err != nil || time.Now().After(turnEnds) {
			return reading.TimeUp, err
		}
		page = nil
	}
	return reading.Ended, f.sendPage(ctx, d, page)
}

// sendPage sends the documents of some rows of the join's outer table, and moves past the last of those.
func (f *FanOut) sendPage(ctx context.Context, d *documents, keys []document.Tuple) error {
	if len(keys) == 0 {
		return nil
	}
	leave, err := d.begin(ctx, catalog.Latest)
	if err != nil {
		return err
	}
	defer leave()
	pos := f.Cursor.Position
	j := joinAt(d.reader.Plan, pos.FanOut.Path)
	if j == nil || len(j.Outer.Info.Key) != len(keys[0]) {
		return nil // the schema has just changed, and the resync sends all
	}
	if err := d.search().FromKeys(ctx, j.Outer, keys); err != nil {
		return err
	}
	pos.Key = j.Outer.AppendKey(nil, document.RowOf(j.Outer, keys[len(keys)-1]))
	return d.finish(ctx, pos)
}

func joinAt(root *tableplan.Plan, path string) *tableplan.Join {
	for part := range root.Parts() {
		if part.Join != nil && part.Join.Path == path {
			return part.Join
		}
	}
	return nil
}
