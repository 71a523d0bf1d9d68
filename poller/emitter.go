package poller

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/state"
)

const (
	maxChunkBytes = 256 << 10
	// itemOverhead is what an event occupies besides its data and key.
	itemOverhead = 300

	// A reader that has more rows at hand lets batches fill for this long.
	backlogLinger = 100 * time.Millisecond
)

// change is what a reader knows of a row besides its values.
type change struct {
	op               event.Op
	time             time.Time
	transaction, tag string
	// places counts a stream transaction's changes by row. It is nil elsewhere.
	places map[string]int
}

// encode appends a row's key and data to buf, and returns its item, which shares
// buf. A row that cannot be encoded gives an item with a refusal.
func (l *layout) encode(buf []byte, database string, row []*structpb.Value, c change) (item, []byte) {
	start := len(buf)
	buf = l.appendKey(buf, row)
	it := item{layout: l, key: buf[start:len(buf):len(buf)]}
	it.event = event.Event{
		ID: event.NewID(event.Change{
			Database: database, Table: l.table.id, Key: it.key, CommitTime: c.time,
			TransactionID: c.transaction, Place: c.count(l.table, it.key), Snapshot: c.op == event.Snapshot,
		}),
		Table: l.table.Name, Op: c.op, CommitTime: c.time,
		SchemaName: l.schema.Name(), Format: l.table.Format,
		TransactionID: c.transaction, TransactionTag: c.tag,
	}
	grown, err := l.schema.Append(buf, l.table.Format, row[:l.width])
	if err != nil {
		it.refusal = err
		return it, buf
	}
	it.event.Data = grown[len(buf):len(grown):len(grown)]
	return it, grown
}

// count notes a change to a row, and returns how many the transaction made before.
func (c change) count(t *table, key []byte) int {
	if c.places == nil {
		return 0
	}
	row := c.transaction + "\x00" + t.id + "\x00" + string(key)
	n := c.places[row]
	c.places[row] = n + 1
	return n
}

// emitter gathers a reader's rows into chunks. Only the reader uses it.
type emitter struct {
	pipe      *pipeline
	database  string
	chunkRows int
	patience  time.Duration

	// pos is the position of the last chunk pushed. Reading always resumes here,
	// so rows that were added and not pushed may be dropped at any time.
	pos state.Position
	// pushed counts bytes.
	pushed int64

	items []item
	buf   []byte // never used again once pushed, so a sink may keep its events
	// The next chunk is likely to be the size of the last.
	lastItems, lastBytes int
}

// add adds a row, and reports whether the chunk is full and must be pushed.
func (e *emitter) add(l *layout, row []*structpb.Value, c change) (full bool) {
	if e.items == nil {
		e.items, e.buf = make([]item, 0, e.lastItems), make([]byte, 0, e.lastBytes+e.lastBytes/16)
	}
	var it item
	it, e.buf = l.encode(e.buf, e.database, row, c)
	e.items = append(e.items, it)
	return len(e.items) >= e.chunkRows || len(e.buf) >= maxChunkBytes
}

// push hands on the rows added, with the position that holds after them.
func (e *emitter) push(ctx context.Context, pos state.Position, linger time.Duration) error {
	c := &chunk{mark: mark{pos: pos}, items: e.items, span: trace.SpanContextFromContext(ctx)}
	if len(e.items) > 0 {
		c.size = int64(cap(e.buf) + cap(e.items)*itemOverhead)
		e.lastItems, e.lastBytes = len(e.items), min(len(e.buf), 2*maxChunkBytes)
	}
	e.drop()
	if err := e.pipe.push(ctx, c, linger, e.patience); err != nil {
		return err
	}
	e.pos, e.pushed = pos, e.pushed+c.size
	return nil
}

// drop forgets the rows added since the last push.
func (e *emitter) drop() { e.items, e.buf = nil, nil }
