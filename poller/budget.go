package poller

import (
	"context"
	"sync"
	"sync/atomic"
)

// budget bounds the bytes of unconfirmed events in the process.
//
// A unit may hold no more than it leaves free. One whose sink is stuck therefore
// ends up with half, the next with a quarter, and there is always room for the
// rest. A unit that holds nothing is always let in, so that a row larger than
// the budget still passes.
type budget struct {
	mu    sync.Mutex
	free  int64
	freed signal
}

// take adds n bytes to held, which belongs to the budget's lock. If there is no
// room, it returns a channel that closes when there may be.
func (b *budget) take(held *int64, n int64) (retry <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if *held > 0 && n > 0 && *held+n > b.free-n {
		return b.freed.next()
	}
	*held += n
	b.free -= n
	return nil
}

// give returns n of the bytes in held, or all of them if n is more.
func (b *budget) give(held *int64, n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	n = min(n, *held)
	*held -= n
	b.free += n
	b.freed.raise()
}

const (
	// largeReads is how many large reads may be open at once. gRPC buffers up to
	// 16 MiB for each, out of the budget's sight.
	largeReads = 4
	// largeReadBytes is the size from which a read counts as large.
	largeReadBytes = 1 << 20
)

// turns hands out the right to keep a large read open, first come first served.
type turns struct {
	slots   chan struct{}
	waiting atomic.Int32
}

func newTurns() *turns { return &turns{slots: make(chan struct{}, largeReads)} }

func (t *turns) try() bool {
	select {
	case t.slots <- struct{}{}:
		return true
	default:
		return false
	}
}

func (t *turns) wait(ctx context.Context) error {
	t.waiting.Add(1)
	defer t.waiting.Add(-1)
	select {
	case t.slots <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *turns) done() { <-t.slots }
