package poller

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/state"
)

// maxBatchBytes closes a batch. With the chunk that may straddle it, a batch of
// ordinary rows stays far below the 10 MB of a request.
const maxBatchBytes = 2 << 20

// errStalled tells a reader to close its read until the sink has caught up.
var errStalled = errors.New("the sink has stalled")

// item is an event on its way to the sink.
type item struct {
	event  event.Event
	layout *layout
	key    []byte
	// refusal says why the row could not be encoded, if so.
	refusal error
	chunk   *chunk
}

// mark is a position, numbered in the order in which the unit reached it.
type mark struct {
	seq int64
	pos state.Position
}

// chunk is a run of items, and the mark that holds once they and all earlier
// ones are confirmed.
type chunk struct {
	mark
	items []item
	size  int64
	span  trace.SpanContext
	left  int // items not yet confirmed
}

type laneID struct {
	table *table
	n     int
}

// lane sends its items in order, one batch at a time.
type lane struct {
	orderingKey string
	batchSize   int
	queue       []*item
	bytes       int
	busy        bool
}

// pipeline carries one unit's events from its reader to its sink, through lanes
// that run side by side. Its one invariant: confirmed moves over a chunk only
// when that chunk and every earlier one has been delivered whole.
type pipeline struct {
	ctx    context.Context // ends the lanes
	budget *budget
	// deliver returns nil once a batch is sent or recorded as rejected, and an
	// error only when the pipeline is to end.
	deliver func(ctx context.Context, orderingKey string, items []*item) error
	// advanced is told of each confirmed position, under mu.
	advanced func(before, after state.Position)
	// serial, if not zero, is the batch size of a single lane for all items,
	// whose batches end where chunks end so that each has a mark to commit.
	serial int
	held   int64 // belongs to the budget

	mu        sync.Mutex
	lanes     map[laneID]*lane
	chunks    []*chunk // unconfirmed, oldest first
	tail      int64    // the seq of the last chunk pushed
	flushed   int64    // chunks up to this seq wait for no fuller batch
	linger    *time.Timer
	confirmed mark
	emptied   signal
	closed    bool
	senders   sync.WaitGroup
}

// push adds a chunk, whose items may wait up to linger for a fuller batch. It
// waits for room, and returns errStalled if none comes within patience.
func (p *pipeline) push(ctx context.Context, c *chunk, linger, patience time.Duration) error {
	for retry := p.budget.take(&p.held, c.size); retry != nil; retry = p.budget.take(&p.held, c.size) {
		p.flush()
		began := time.Now()
		select {
		case <-retry:
			patience -= time.Since(began)
		case <-time.After(patience):
			return errStalled
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tail++
	c.seq, c.left = p.tail, len(c.items)
	if last := len(p.chunks) - 1; last >= 0 && len(c.items) == 0 && len(p.chunks[last].items) == 0 {
		p.chunks = p.chunks[:last] // bare marks must not pile up behind a stuck sink
	}
	p.chunks = append(p.chunks, c)
	for i := range c.items {
		it := &c.items[i]
		it.chunk = c
		l := p.laneOf(it)
		l.queue, l.bytes = append(l.queue, it), l.bytes+len(it.event.Data)
	}
	if linger == 0 {
		p.flushed = p.tail
	} else if p.linger == nil && len(c.items) > 0 {
		p.linger = time.AfterFunc(linger, p.flush)
	}
	p.advance()
	p.wake()
	return nil
}

func (p *pipeline) laneOf(it *item) *lane {
	t, id := it.layout.table, laneID{}
	if p.serial == 0 {
		id = laneID{t, it.event.Lane(t.OrderingLanes)}
	}
	l := p.lanes[id]
	if l == nil {
		l = &lane{batchSize: p.serial}
		if p.serial == 0 {
			l.batchSize = t.BatchSize
			if !t.Unordered {
				l.orderingKey = event.OrderingKey(t.Name, id.n)
			}
		}
		p.lanes[id] = l
	}
	return l
}

// flush lets everything pushed so far go without waiting for fuller batches.
func (p *pipeline) flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.linger != nil {
		p.linger.Stop()
	}
	p.flushed, p.linger = p.tail, nil
	p.wake()
}

// wake starts a sender for each lane that has a batch and no sender. An idle
// unit thus has no goroutines here.
func (p *pipeline) wake() {
	for _, l := range p.lanes {
		if !l.busy && !p.closed && p.ready(l) {
			l.busy = true
			p.senders.Go(func() { p.send(l) })
		}
	}
}

func (p *pipeline) ready(l *lane) bool {
	return len(l.queue) > 0 && (len(l.queue) >= l.batchSize || l.bytes >= maxBatchBytes || l.queue[0].chunk.seq <= p.flushed)
}

func (p *pipeline) send(l *lane) {
	for batch := p.next(l, nil); batch != nil; batch = p.next(l, batch) {
		if p.deliver(p.ctx, l.orderingKey, batch) != nil {
			return // the lane stays busy, so that nothing overtakes the batch
		}
	}
}

// next confirms the batch that a lane has delivered, and cuts its next, if any.
func (p *pipeline) next(l *lane, delivered []*item) []*item {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, it := range delivered {
		it.chunk.left--
	}
	clear(delivered) // the queue's array must not keep the chunks alive
	p.advance()
	if l.busy = p.ready(l); !l.busy {
		return nil
	}
	n, bytes := cut(l.queue, l.batchSize, p.serial != 0)
	batch := l.queue[:n:n]
	l.queue, l.bytes = l.queue[n:], l.bytes-bytes
	return batch
}

// cut returns the length and the bytes of the next batch of a queue: whole
// chunks if asked, and otherwise items of one schema.
func cut(queue []*item, batchSize int, wholeChunks bool) (n, bytes int) {
	for n < len(queue) && bytes < maxBatchBytes {
		step := 1
		if wholeChunks {
			step = len(queue[n].chunk.items)
		} else if queue[n].layout != queue[0].layout {
			break
		}
		if n > 0 && n+step > batchSize {
			break
		}
		for _, it := range queue[n : n+step] {
			bytes += len(it.event.Data)
		}
		n += step
	}
	return n, bytes
}

// advance confirms the chunks at the head that have been delivered whole.
func (p *pipeline) advance() {
	before, size := p.confirmed, int64(0)
	for len(p.chunks) > 0 && p.chunks[0].left == 0 {
		p.confirmed, size = p.chunks[0].mark, size+p.chunks[0].size
		p.chunks[0], p.chunks = nil, p.chunks[1:]
	}
	if size > 0 {
		p.budget.give(&p.held, size)
	}
	if p.confirmed.seq != before.seq {
		p.advanced(before.pos, p.confirmed.pos)
		p.emptied.raise()
	}
}

// mark returns the last confirmed mark.
func (p *pipeline) mark() mark {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.confirmed
}

// drain waits until everything pushed has been confirmed.
func (p *pipeline) drain(ctx context.Context) error {
	p.flush()
	for {
		p.mu.Lock()
		empty, changed := len(p.chunks) == 0, p.emptied.next()
		p.mu.Unlock()
		if empty {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// close waits for the lanes, whose context must have ended, and gives back the
// memory of whatever they did not deliver.
func (p *pipeline) close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.flush()
	p.senders.Wait()
	p.budget.give(&p.held, math.MaxInt64)
}
