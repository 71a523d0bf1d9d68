package reading

import (
	"cmp"
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	// BacklogLinger is how long a reader that has more rows at hand lets batches fill.
	BacklogLinger = 100 * time.Millisecond

	maxChunkBytes = 256 << 10
	// skipsPerMark is how many rows a pass may skip before it notes its progress.
	skipsPerMark = 10_000
	// dropsPerChunk ends a chunk, so that the position moves over rows that shaping drops.
	dropsPerChunk = 2000
)

// IsFault reports whether a step's error says that something went wrong.
func IsFault(err error) bool {
	return err != nil && !errors.Is(err, delivery.ErrStalled)
}

// Reader is one kind of unit's way of reading.
type Reader interface {
	// Step reads on from the cursor, and returns how long to pause. After an error
	// it is called again, so it may stop anywhere.
	Step(ctx context.Context) (pause time.Duration, err error)
}

// Output is all that a reader knows of the rest of the poller.
type Output interface {
	// Push hands on rows, with the position that holds after them.
	Push(context.Context, delivery.Chunk[state.Position]) error
	// HandOver waits until all that was pushed is confirmed, and then ends the unit.
	HandOver(context.Context, state.Handover) error
	// AwaitView waits until the feed's state meets a condition, and returns it.
	AwaitView(context.Context, func(*state.View) bool) (*state.View, error)
	// Trace is called before a table is read, and its result afterwards.
	Trace(ctx context.Context, table string) (context.Context, func(error))
	// Progressed says that a step which goes on for long is going well.
	Progressed(context.Context)
}

// Cursor is a unit's place in its source. It gathers rows into chunks, and is for one goroutine.
type Cursor struct {
	Output
	Gate      *Gate
	ChunkRows int
	// Position is that of the last chunk pushed. Reading always resumes here, so
	// rows that were added and not pushed may be dropped at any time.
	Position state.Position

	items    []delivery.Item
	buf      []byte // never used again once pushed, so a sink may keep its events
	rowBytes int    // what items keep alive besides
	dropped  int
	// The next chunk is likely to be the size of the last.
	lastItems, lastBytes int

	offered  int64 // bytes, over all chunks
	hasRead  bool  // a pass has ended
	wasLarge bool  // the last pass was a large read, so the next is likely to be one
	flowing  bool  // the last pass did not fail or stall
	silences Silences
}

// Add adds a row, and reports whether the chunk is full and must be flushed.
func (c *Cursor) Add(l *tableplan.Layout, row []*structpb.Value, change tableplan.Change) (full bool) {
	if c.items == nil {
		c.items, c.buf = make([]delivery.Item, 0, c.lastItems), make([]byte, 0, c.lastBytes+c.lastBytes/16)
	}
	it, buf, keep := l.Encode(c.buf, row, change)
	if c.buf = buf; !keep {
		l.Table.Dropped.Add(1)
		c.dropped++
		return c.dropped >= dropsPerChunk
	}
	c.items, c.rowBytes = append(c.items, it), c.rowBytes+it.RowMemory()
	return len(c.items) >= c.ChunkRows || len(c.buf)+c.rowBytes >= maxChunkBytes
}

// Empty reports whether no row has been added since the last flush.
func (c *Cursor) Empty() bool { return len(c.items)+c.dropped == 0 }

// Flush pushes the rows added, with the position that holds after them.
func (c *Cursor) Flush(ctx context.Context, pos state.Position, linger time.Duration) error {
	chunk := delivery.Chunk[state.Position]{Items: c.items, Position: pos, Linger: linger}
	if len(c.items) > 0 {
		chunk.Size = int64(cap(c.buf) + c.rowBytes + cap(c.items)*delivery.ItemOverhead)
		c.lastItems, c.lastBytes = len(c.items), min(len(c.buf), 2*maxChunkBytes)
	}
	c.offered += chunk.Size
	c.Drop()
	err := c.Push(ctx, chunk)
	if err == nil {
		c.Position = pos
	}
	return err
}

// Drop forgets the rows added since the last flush.
func (c *Cursor) Drop() { c.items, c.buf, c.rowBytes, c.dropped = nil, nil, 0, 0 }

// RowLimit returns the [Pass.Limit] for a read that could be long. It is short until the destination takes
// rows, so that a table which cannot send costs Spanner little. The second chunk waits for the first.
func (c *Cursor) RowLimit() int {
	if c.flowing {
		return 0
	}
	return 2 * c.ChunkRows
}

// Pass is one read of a table's rows.
type Pass struct {
	Plan *tableplan.Plan
	Txn  *spanner.ReadOnlyTransaction
	Open Opener
	// Limit, if set, is the most rows that Open gives. A pass that gets as many has [Yielded].
	Limit int
	// Silence is how long Spanner may send nothing, at the first try.
	Silence time.Duration
	// First, if set, is called before the first row is used.
	First func() error
	// Stop, if set, is asked before the first row of each chunk, and ends the pass with any outcome but [Ended].
	Stop func() Outcome
	// Classify says what change a row is, or that it is not to be sent.
	Classify func(row []*structpb.Value) (c tableplan.Change, send bool, err error)
	// After is the position just after a row.
	After func(c tableplan.Change, key []byte) state.Position
	// FlushAll flushes the last rows too, for a caller that has no position to follow them.
	FlushAll bool
}

// Outcome says why a pass is over, if it has not failed.
type Outcome int

// The outcomes. After any but the first, all the rows that were added have been flushed.
const (
	Ended   Outcome = iota // there are no more rows
	Yielded                // it has made way for another read, and is to go on at once
	Large                  // it has gone on long enough to be worth sharing
	TimeUp                 // the snapshot's turn is over
)

// Read adds a pass's rows. If it has [Ended], the last of them are yet to be flushed,
// with the position that the caller knows to follow the read.
func (c *Cursor) Read(ctx context.Context, p Pass) (outcome Outcome, err error) {
	ticket, err := c.Gate.enter(ctx, c.wasLarge, !c.hasRead, c.flowing)
	if err != nil {
		return Ended, err
	}
	defer ticket.leave()
	r := passing{Cursor: c, Pass: p, ticket: ticket, start: c.offered}
	for row, failed := range All(ctx, p.Txn, p.Open, c.silences.Limit(p.Silence)) {
		if err = failed; err == nil {
			outcome, err = r.take(ctx, row)
		}
		if p.Limit--; p.Limit == 0 && outcome == Ended {
			outcome = Yielded
		}
		if err != nil || outcome != Ended {
			break
		}
	}
	ended := err == nil && outcome == Ended
	if r.unmarked > 0 && (p.FlushAll || !ended) && ctx.Err() == nil {
		err = cmp.Or(err, r.mark(ctx)) // keep what was read, even if the read has failed
	}
	c.hasRead, c.flowing = c.hasRead || ended, err == nil && ctx.Err() == nil
	c.wasLarge = max(c.offered-r.start, r.firstBytes) >= largeReadBytes || c.wasLarge && !ended
	c.silences.Note(err)
	return outcome, cmp.Or(err, ctx.Err())
}

// passing is a pass that is under way.
type passing struct {
	*Cursor
	Pass
	ticket *ticket
	// start is what the cursor had offered before the pass, and firstBytes the size of its first row.
	start, firstBytes int64
	// row and change are the last that was taken. unmarked counts those since the last position.
	row      []*structpb.Value
	change   tableplan.Change
	unmarked int
}

// take adds a row, and returns [Ended] unless the pass must stop.
func (r *passing) take(ctx context.Context, found *spanner.Row) (_ Outcome, err error) {
	if r.Stop != nil && r.Empty() {
		if outcome := r.Stop(); outcome != Ended {
			return outcome, nil
		}
	}
	first := r.row == nil
	if r.row = Values(r.row, found); first {
		// One row can make a read large, and must not be kept through First without a slot.
		if r.firstBytes = int64(proto.Size(&structpb.ListValue{Values: r.row})); !r.ticket.grow(r.firstBytes) {
			return Yielded, nil
		}
	}
	if first && r.First != nil {
		err = r.First()
	}
	var send bool
	if err == nil {
		r.change, send, err = r.Classify(r.row)
	}
	if err != nil {
		r.unmarked = 0 // a mark would lie past a row that was not sent
		return Ended, err
	}
	full := send && r.Add(&r.Plan.Layout, r.row, r.change)
	if r.unmarked++; !full && r.unmarked < skipsPerMark {
		return Ended, nil
	}
	if err := r.mark(ctx); err != nil || r.ticket.proceed(r.offered-r.start) {
		return Ended, err
	}
	return Yielded, nil
}

// mark flushes the rows so far, with the position after the last.
func (r *passing) mark(ctx context.Context) error {
	r.unmarked = 0
	return r.Flush(ctx, r.After(r.change, r.Plan.AppendKey(nil, r.row)), BacklogLinger)
}

// TableError is a fault of one table in a unit that reads several.
type TableError struct {
	// Table is the table's ID.
	Table string
	Err   error
}

func (e *TableError) Error() string { return e.Err.Error() }
func (e *TableError) Unwrap() error { return e.Err }
