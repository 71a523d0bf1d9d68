package delivery

import (
	"errors"
	"slices"

	"github.com/spez/spez/event"
)

// fullBatchBytes closes a batch. With the chunk that may straddle it, a batch of
// ordinary rows stays far below the 10 MB of a request.
const fullBatchBytes = 2 << 20

type laneID struct {
	target *Target
	n      int
}

// lane sends its items in order, one batch at a time.
type lane struct {
	orderingKey string
	batchSize   int
	queue       []*Item
	bytes       int
	busy        bool
}

func (l *lane) add(it *Item) { l.queue, l.bytes = append(l.queue, it), l.bytes+it.Bytes() }

// cut takes the next batch off the queue, in whole chunks if asked.
func (l *lane) cut(wholeChunks bool, size int) []*Item {
	n, bytes := 0, 0
	for n < len(l.queue) && bytes < fullBatchBytes {
		step := 1
		if wholeChunks {
			step = l.queue[n].chunk.left
		}
		if n > 0 && n+step > size {
			break
		}
		bytes, n = bytes+dataBytes(l.queue[n:n+step]), n+step
	}
	batch := l.queue[:n:n]
	l.queue, l.bytes = l.queue[n:], l.bytes-bytes
	return batch
}

func dataBytes(items []*Item) (n int) {
	for _, it := range items {
		n += it.Bytes()
	}
	return n
}

func (p *Pipeline[P]) laneOf(it *Item) *lane {
	t, id := it.Target, laneID{}
	if p.cfg.Serial == 0 {
		id = laneID{t, it.Event.Lane(t.Lanes)}
	}
	l := p.lanes[id]
	if l == nil {
		l = &lane{batchSize: p.cfg.Serial}
		if p.cfg.Serial == 0 {
			l.batchSize = t.BatchEvents
			if !t.Unordered {
				l.orderingKey = event.OrderingKey(t.Table, id.n)
			}
		}
		p.lanes[id] = l
	}
	return l
}

// flush lets everything pushed so far go without waiting for fuller batches.
func (p *Pipeline[P]) flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.linger != nil {
		p.linger.Stop()
	}
	p.flushed, p.linger = p.tail, nil
	p.wake()
}

// wake starts a sender for each lane that has a batch and no sender. An idle
// pipeline thus has no goroutines.
func (p *Pipeline[P]) wake() {
	for _, l := range p.lanes {
		if !l.busy && p.ready(l) && (!p.retrying || p.busy == p.doubts) {
			l.busy, p.busy = true, p.busy+1
			p.senders.Go(func() { p.send(l) })
		}
	}
}

func (p *Pipeline[P]) ready(l *lane) bool {
	if len(l.queue) == 0 || p.stuck != nil || p.ctx.Err() != nil {
		return false
	}
	return len(l.queue) >= l.batchSize || l.bytes >= fullBatchBytes || l.queue[0].chunk.seq <= p.flushed
}

func (p *Pipeline[P]) send(l *lane) {
	var batch []*Item
	var mark *Mark[P]
	for err := error(nil); ; err = p.deliver(l, batch, mark) {
		if batch, mark = p.next(l, batch, err); batch == nil {
			return
		}
	}
}

// next settles the batch that a lane has tried, if any, and cuts its next, if any.
// A serial lane's batch comes with the mark that holds after it.
func (p *Pipeline[P]) next(l *lane, tried []*Item, err error) ([]*Item, *Mark[P]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case err == nil && len(tried) > 0:
		p.settle(tried)
	case errors.Is(err, errStuck): // Finish may yet want the batch, and nothing may overtake it
		l.queue, l.bytes = slices.Concat(tried, l.queue), l.bytes+dataBytes(tried)
	case err != nil:
		p.end(err)
	}
	if l.busy = p.ready(l); !l.busy {
		p.busy--
		p.changed.Raise()
		return nil, nil
	}
	size := l.batchSize
	if p.cfg.SerialBacklog != nil {
		size = p.cfg.SerialBacklog()
	}
	batch := l.cut(p.cfg.Serial != 0, size)
	if p.cfg.Serial == 0 {
		return batch, nil
	}
	last := batch[len(batch)-1].chunk
	i := slices.IndexFunc(p.pending, func(c pending[P]) bool { return c.progress == last })
	return batch, &Mark[P]{last.seq, p.pending[i].position}
}

func (p *Pipeline[P]) settle(delivered []*Item) {
	for _, it := range delivered {
		it.done = true
		it.chunk.left--
	}
	clear(delivered) // the queue's array must not keep the chunks alive
	before := p.confirmed.Seq
	if p.advance(); p.stuck != nil {
		return
	}
	if p.proven = true; p.retrying {
		p.retrying = false
		p.wake()
	}
	// Only a moving mark ends an outage: one lane may work while another does not.
	if p.confirmed.Seq != before && p.outage.Succeeded(p.ctx) {
		p.cfg.Budget.retryAll()
	}
}
