package run

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

const (
	// gateWait is how long a call may wait at the gate before it goes back to its queue, where another worker may
	// get it.
	gateWait = 10 * time.Second
	// fullWait takes its place if as many with its Slots are already waiting as can run.
	fullWait = time.Second
)

// Gate is one queue's entrance to the handlers that several queues share. Each start moves a
// queue on by its stride, and the queue that is furthest back goes next.
type Gate struct {
	*handlers
	stride, pass float64
	running      int
}

type handlers struct {
	mu           sync.Mutex
	free, queues int
	waiting      []*waiter
	lastPass     float64 // so that a queue saves up no turns while it is idle
}

// NewGates returns a Gate for each weight, to n handlers in all.
func NewGates(n int, weights []int) []*Gate {
	shared, gates := &handlers{free: n, queues: len(weights)}, make([]*Gate, len(weights))
	for i, weight := range weights {
		gates[i] = &Gate{handlers: shared, stride: 1 / float64(weight)}
	}
	return gates
}

// Slots limits the calls of one rule at a time. The gates' lock guards it.
type Slots struct {
	// Limit is no limit if it is zero.
	Limit int

	running, waiting int
	lastStart        time.Time
	lastTook         time.Duration
}

func (s *Slots) full() bool { return s.Limit > 0 && s.running == s.Limit }

type waiter struct {
	gate  *Gate
	slots *Slots
	turn  chan struct{}
}

// enter waits for a call's turn, and calls queued once it is in line. Its error is a [Snooze].
func (g *Gate) enter(ctx context.Context, s *Slots, queued func()) (leave func(), err error) {
	w, wait, refusal := &waiter{g, s, make(chan struct{})}, gateWait, errNotStarted
	g.mu.Lock()
	defer g.mu.Unlock()
	if s.full() {
		refusal = Snooze(fullWait + rand.N(fullWait))
	}
	if s.full() && s.waiting >= s.Limit {
		wait = fullWait
		if expected := max(s.lastTook, time.Since(s.lastStart)) * time.Duration(s.waiting/s.Limit); expected > wait {
			return nil, refusal
		}
	}
	g.waiting = append(g.waiting, w)
	g.pass = max(g.pass, g.lastPass)
	s.waiting++
	g.admit()

	g.mu.Unlock()
	queued()
	select {
	case <-w.turn:
	case <-time.After(wait):
	case <-ctx.Done():
		refusal = errNotStarted
	}
	g.mu.Lock()
	if i := slices.Index(g.waiting, w); i >= 0 {
		g.waiting = slices.Delete(g.waiting, i, i+1)
		s.waiting--
		return nil, refusal
	}
	began := time.Now()
	return func() { g.leave(s, time.Since(began)) }, nil
}

func (g *Gate) leave(s *Slots, took time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.free++
	g.running--
	s.running--
	s.lastTook = took
	g.admit()
}

// vacancy returns for how many more calls the queue has room, given how many it has in its pool. Among
// several queues each may have one waiting, or the first to claim would win, whatever its weight.
func (g *Gate) vacancy(pooled int) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	n := g.free + min(g.queues-1, 1) - (pooled - g.running)
	for _, w := range g.waiting {
		if w.gate == g && w.slots.full() {
			n++
		}
	}
	return n
}

func (h *handlers) admit() {
	for ; h.free > 0; h.free-- {
		next := -1
		for i, w := range h.waiting {
			if !w.slots.full() && (next < 0 || w.gate.pass < h.waiting[next].gate.pass) {
				next = i
			}
		}
		if next < 0 {
			return
		}
		w := h.waiting[next]
		h.waiting = slices.Delete(h.waiting, next, next+1)
		h.lastPass = max(h.lastPass, w.gate.pass)
		w.gate.pass += w.gate.stride
		w.gate.running++
		w.slots.running++
		w.slots.waiting--
		w.slots.lastStart = time.Now()
		close(w.turn)
	}
}
