package reading

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// gateWidth is how many large reads may be open at once, and how many trial reads.
	// gRPC buffers up to 16 MiB for each, out of the budget's sight.
	gateWidth = 4
	// largeReadBytes is the size from which a read counts as large.
	largeReadBytes = 1 << 20
	// trialTime is how long a trial read keeps its slot. One that is slower is most
	// likely waiting for Spanner, and so takes no memory.
	trialTime = time.Second
)

// Gate bounds the memory that open reads take before their rows reach the budget.
//
// A read that is known or turns out to be large needs one of a few slots, first come
// first served. So, apart from those, does a trial read: a unit's first, whose size
// nobody knows, and any read while memory is short. An ordinary poll needs none.
type Gate struct {
	large, trial, documents chan struct{}
	waiting                 atomic.Int32 // for a large slot
	timeSlice               time.Duration
	tight                   func() bool
}

// NewGate returns a gate at which a large read keeps others waiting for at most
// timeSlice. tight reports whether memory is short.
func NewGate(timeSlice time.Duration, tight func() bool) *Gate {
	slots := func() chan struct{} { return make(chan struct{}, gateWidth) }
	return &Gate{large: slots(), trial: slots(), documents: slots(), timeSlice: timeSlice, tight: tight}
}

// Assemble waits for a slot in which to put documents together. leave is never nil.
func (g *Gate) Assemble(ctx context.Context) (leave func(), err error) {
	select {
	case g.documents <- struct{}{}:
		return func() { <-g.documents }, nil
	case <-ctx.Done():
		return func() {}, ctx.Err()
	}
}

// ticket is one read's way through the gate.
type ticket struct {
	gate     *Gate
	endTrial func()
	since    time.Time // when it got a large slot, or zero
}

// enter waits for a read's slot, if it needs one. A first read whose destination has just taken rows may have a
// slot of either kind, so that it need not wait for the trials of tables that cannot send.
func (g *Gate) enter(ctx context.Context, large, first, flowing bool) (*ticket, error) {
	t := &ticket{gate: g, endTrial: func() {}}
	var largeSlots, trialSlots chan struct{}
	switch {
	case large:
		largeSlots = g.large
		g.waiting.Add(1)
		defer g.waiting.Add(-1)
	case first && flowing:
		largeSlots, trialSlots = g.large, g.trial
	case first || g.tight():
		trialSlots = g.trial
	default:
		return t, nil
	}
	select {
	case largeSlots <- struct{}{}:
		t.since = time.Now()
		return t, nil
	case trialSlots <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	free := sync.OnceFunc(func() { <-trialSlots })
	timer := time.AfterFunc(trialTime, free)
	t.endTrial = func() { timer.Stop(); free() }
	return t, nil
}

// grow reports whether a read that has come to so many bytes may go on. If not it must close, and queue for a slot.
func (t *ticket) grow(bytes int64) bool {
	if !t.since.IsZero() || bytes < largeReadBytes {
		return true
	}
	select {
	case t.gate.large <- struct{}{}:
		t.since = time.Now()
		t.endTrial()
		return true
	default:
		return false
	}
}

// proceed is grow for a read that has made progress, and so may also have had its time.
func (t *ticket) proceed(bytes int64) bool {
	if !t.since.IsZero() && t.gate.waiting.Load() > 0 && time.Since(t.since) > t.gate.timeSlice {
		return false
	}
	return t.grow(bytes)
}

func (t *ticket) leave() {
	if t.endTrial(); !t.since.IsZero() {
		<-t.gate.large
	}
}
