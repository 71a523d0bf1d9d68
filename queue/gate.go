package queue

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

// How long a job may wait at the gate before it goes back to its queue, where another worker may get it.
const (
	patience = 10 * time.Second
	// kindPatience holds if as many of its kind are already waiting as can run.
	kindPatience = time.Second
)

// gate shares a worker's concurrency among its queues, and keeps each kind within its own.
// Each start moves a queue on by its stride, and the queue that is furthest back goes next.
type gate struct {
	mu      sync.Mutex
	free    int
	shares  map[*Queue]*share
	waiting []*waiter
	pass    float64 // of the last start, so that a queue saves up no turns while it is idle
}

type share struct {
	stride, pass float64
	running      int
}

// kindSlots belongs to the gate's lock. A limit of zero is none.
type kindSlots struct {
	limit, running, waiting int
	lastStart               time.Time
	lastTook                time.Duration
}

func (k *kindSlots) full() bool { return k.limit > 0 && k.running == k.limit }

type waiter struct {
	share *share
	kind  *kindSlots
	turn  chan struct{}
}

// enter waits for a job's turn. It calls queued once the job is in line.
func (g *gate) enter(ctx context.Context, q *Queue, k *kindSlots, queued func()) (leave func(), err error) {
	w, wait, putOff := &waiter{g.shares[q], k, make(chan struct{})}, patience, errNotStarted
	g.mu.Lock()
	if k.full() {
		putOff = Snooze(kindPatience + rand.N(kindPatience))
	}
	if k.full() && k.waiting >= k.limit {
		if wait = kindPatience; max(k.lastTook, time.Since(k.lastStart))*time.Duration(k.waiting/k.limit) > wait {
			g.mu.Unlock()
			return nil, putOff
		}
	}
	g.waiting, k.waiting, w.share.pass = append(g.waiting, w), k.waiting+1, max(w.share.pass, g.pass)
	g.admit()
	g.mu.Unlock()
	queued()

	select {
	case <-w.turn:
	case <-time.After(wait):
		err = putOff
	case <-ctx.Done():
		err = errNotStarted
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if i := slices.Index(g.waiting, w); i >= 0 {
		g.waiting, k.waiting = slices.Delete(g.waiting, i, i+1), k.waiting-1
		return nil, err
	}
	began := time.Now()
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.free, w.share.running, k.running, k.lastTook = g.free+1, w.share.running-1, k.running-1, time.Since(began)
		g.admit()
	}, nil
}

// vacancy returns for how many more jobs a queue has room, given how many it has in its pool. Among
// several queues each may have one waiting, or the first to claim would win, whatever its weight.
func (g *gate) vacancy(q *Queue, pooled int) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.shares[q]
	n := g.free + min(len(g.shares)-1, 1) - (pooled - s.running)
	for _, w := range g.waiting {
		if w.share == s && w.kind.full() {
			n++
		}
	}
	return n
}

func (g *gate) admit() {
	for g.free > 0 {
		next := -1
		for i, w := range g.waiting {
			if !w.kind.full() && (next < 0 || w.share.pass < g.waiting[next].share.pass) {
				next = i
			}
		}
		if next < 0 {
			return
		}
		w := g.waiting[next]
		g.waiting, g.free, g.pass = slices.Delete(g.waiting, next, next+1), g.free-1, max(g.pass, w.share.pass)
		w.share.pass, w.share.running = w.share.pass+w.share.stride, w.share.running+1
		w.kind.running, w.kind.waiting, w.kind.lastStart = w.kind.running+1, w.kind.waiting-1, time.Now()
		close(w.turn)
	}
}
