package delivery

import (
	"sync"
	"time"

	"github.com/spez/spez/internal/cond"
)

const (
	// smallChunk is the size up to which a pipeline that holds nothing is always let
	// in, so that a quiet table's rows pass however many others are stuck.
	smallChunk = 64 << 10
	// retrySpacing is the least time between two stuck pipelines' next tries, which
	// keeps their reads from crowding out the healthy ones'.
	retrySpacing = 500 * time.Millisecond
)

// Budget bounds the bytes of the unconfirmed events of several pipelines.
//
// A pipeline may hold no more than it leaves free, so a slow one ends up with half,
// the next with a quarter, and there is room for the rest. Those whose target is not yet
// known to work share the first quarter. One chunk at a time may pass outside the budget, so that a row of any
// size gets through.
type Budget struct {
	mu          sync.Mutex
	limit, free int64
	overdrawn   bool
	freed       cond.Signal

	nextRetry time.Time
	recovered cond.Signal
}

// NewBudget returns a budget of so many bytes.
func NewBudget(limit int) *Budget { return &Budget{limit: int64(limit), free: int64(limit)} }

// Tight reports whether the budget is running out.
func (b *Budget) Tight() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.free < b.limit/4 || b.overdrawn
}

// account is one pipeline's part of a budget, whose lock guards it.
type account struct {
	held int64
	// overdrawn is set while held is the one chunk outside the budget.
	overdrawn bool
	// reserved is set while held is room kept for the next chunk.
	reserved bool
}

// take adds n bytes to an account. If there is no room, it returns a channel that
// closes when there may be.
func (b *Budget) take(a *account, n int64, proven, reserve bool) (retry <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.reserved {
		b.release(a, a.held)
	}
	switch {
	case n == 0:
	case !a.overdrawn && a.held+n <= b.free-n && (proven || b.free-n >= b.limit*3/4), a.held == 0 && n <= smallChunk:
		b.free -= n
	case a.held == 0 && !b.overdrawn:
		a.overdrawn, b.overdrawn = true, true
	default:
		return b.freed.Next()
	}
	a.held, a.reserved = a.held+n, reserve
	return nil
}

// give returns n of an account's bytes, or all of them if n is more.
func (b *Budget) give(a *account, n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.release(a, min(n, a.held))
}

// trim returns part of a chunk's bytes, and reports whether it could: one outside the budget goes back whole.
func (b *Budget) trim(a *account, n int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.overdrawn {
		return false
	}
	b.release(a, n)
	return true
}

func (b *Budget) release(a *account, n int64) {
	if a.held -= n; a.overdrawn {
		a.overdrawn, b.overdrawn = false, false
	} else {
		b.free += n
	}
	a.reserved = false
	b.freed.Raise()
}

// scheduleRetry returns how long a stuck pipeline is to wait, which is at least
// pause, and a channel that closes if another gets through before then.
func (b *Budget) scheduleRetry(pause time.Duration) (time.Duration, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	wait := max(time.Until(b.nextRetry), 0)
	b.nextRetry = time.Now().Add(wait + retrySpacing)
	return max(wait, pause), b.recovered.Next()
}

// retryAll wakes the stuck pipelines, since their destination may be back.
func (b *Budget) retryAll() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.nextRetry = time.Time{}
	b.recovered.Raise()
}
