package consumer

import (
	"slices"
	"sync"
	"time"
)

// scheduler holds the events that a subscription has delivered, and decides which
// run next. It does no I/O.
//
// A row is in one of three states: ready, taken by one worker, or resting until a
// retry. Only a ready row gives up events, oldest first, which is all there is to
// order per row. Pub/Sub's own order, by lane, is much coarser than is needed.
type scheduler struct {
	size, bytes int // of a batch
	wait        time.Duration

	mu         sync.Mutex
	changed    *sync.Cond
	alarm      *time.Timer     // signals when the oldest event has waited enough
	rows       map[string]*row // those with events, whatever their state
	ready      []*row
	readyCount int
	readyBytes int
	closed     bool
}

type row struct {
	id      string
	waiting []*delivery
	bytes   int // of waiting
	ready   bool
	rest    *time.Timer
}

func newScheduler(size, bytes int, wait time.Duration) *scheduler {
	s := &scheduler{size: size, bytes: bytes, wait: wait, rows: make(map[string]*row)}
	s.changed = sync.NewCond(&s.mu)
	s.alarm = time.AfterFunc(wait, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed.Signal()
	})
	return s
}

// add puts d behind the other events of its row.
func (s *scheduler) add(d *delivery) {
	d.arrived = time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	r, known := s.rows[d.row]
	if !known {
		r = &row{id: d.row}
		s.rows[d.row] = r
	}
	r.waiting, r.bytes = append(r.waiting, d), r.bytes+d.size
	if !known {
		s.offer(r)
	} else if r.ready {
		s.count(1, d.size)
	}
}

// offer makes a row ready.
func (s *scheduler) offer(r *row) {
	r.ready, s.ready = true, append(s.ready, r)
	s.count(len(r.waiting), r.bytes)
}

// count notes more ready events, and wakes a worker to take them or set the alarm.
func (s *scheduler) count(n, bytes int) {
	first := s.readyCount == 0
	s.readyCount, s.readyBytes = s.readyCount+n, s.readyBytes+bytes
	if first || s.full() {
		s.changed.Signal()
	}
}

func (s *scheduler) full() bool { return s.readyCount >= s.size || s.readyBytes >= s.bytes }

// next waits for a batch, in which the events of a row are adjacent. The caller
// must pass it to finish. It returns nil once the scheduler is closed.
func (s *scheduler) next() []*delivery {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.closed {
		if s.full() {
			return s.take()
		}
		if len(s.ready) > 0 {
			left := s.wait - time.Since(s.ready[0].waiting[0].arrived)
			if left <= 0 {
				return s.take()
			}
			s.alarm.Reset(left)
		}
		s.changed.Wait()
	}
	return nil
}

func (s *scheduler) take() []*delivery {
	batch, bytes := make([]*delivery, 0, min(s.size, s.readyCount)), 0
	fits := func(d *delivery) bool { return len(batch) == 0 || len(batch) < s.size && bytes+d.size <= s.bytes }
	for len(s.ready) > 0 && fits(s.ready[0].waiting[0]) {
		r := s.ready[0]
		s.ready[0], s.ready, r.ready = nil, s.ready[1:], false
		s.readyCount, s.readyBytes = s.readyCount-len(r.waiting), s.readyBytes-r.bytes
		for len(r.waiting) > 0 && fits(r.waiting[0]) {
			d := r.waiting[0]
			r.waiting[0], r.waiting, r.bytes = nil, r.waiting[1:], r.bytes-d.size
			batch, bytes = append(batch, d), bytes+d.size
		}
	}
	if len(s.ready) > 0 {
		s.changed.Signal()
	}
	return batch
}

// finish frees the rows of a batch. Events that are not settled return to the
// front of their row, which first rests for the pause that the first one asks.
func (s *scheduler) finish(batch []*delivery) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(batch) > 0 {
		r := s.rows[batch[0].row]
		var again []*delivery
		for ; len(batch) > 0 && batch[0].row == r.id; batch = batch[1:] {
			if d := batch[0]; !d.settled {
				again, r.bytes = append(again, d), r.bytes+d.size
			}
		}
		r.waiting = slices.Insert(r.waiting, 0, again...)
		switch {
		case len(r.waiting) == 0:
			delete(s.rows, r.id)
		case r.waiting[0].pause > 0 && !s.closed:
			r.rest = time.AfterFunc(r.waiting[0].pause, func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.offer(r)
			})
		default:
			s.offer(r)
		}
	}
}

// close ends the handing out of events.
func (s *scheduler) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.alarm.Stop()
	for _, r := range s.rows {
		if r.rest != nil {
			r.rest.Stop()
		}
	}
	s.changed.Broadcast()
}
