package replica

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/spez/spez/internal/cond"
)

var errLapsed = errors.New("the lease lapsed")

// lease is a replica's own view of its lease. Others count the lease from the
// commit of its renewal, by Spanner's clock. The replica counts from before it
// asked, by its monotonic clock, and so always gives up first.
type lease struct {
	mu       sync.Mutex
	deadline time.Time
	timer    *time.Timer
	// term ends when the lease lapses; a renewal after that starts another.
	term    context.Context
	endTerm context.CancelFunc
	renewed cond.Signal
}

// extend moves the deadline. The caller has already stopped the tasks whose
// units were taken meanwhile.
func (l *lease) extend(deadline time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.deadline = deadline
	if l.timer == nil || !l.timer.Stop() {
		l.term, l.endTerm = context.WithCancel(context.Background())
	}
	l.timer = time.AfterFunc(time.Until(deadline), l.endTerm)
	l.renewed.Raise()
}

// end ends the lease now.
func (l *lease) end() { l.extend(time.Time{}) }

// remaining returns how long the lease still holds.
func (l *lease) remaining() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Until(l.deadline)
}

// do waits until the lease holds, then calls f with a context that ends if it
// lapses. It reads the clock, since a process that was frozen may get here
// before its timers fire.
func (l *lease) do(ctx context.Context, f func(context.Context) error) error {
	for ctx.Err() == nil {
		l.mu.Lock()
		term, held, renewed := l.term, time.Now().Before(l.deadline), l.renewed.Next()
		l.mu.Unlock()
		// A task that lost its unit is stopped before the lease is extended, so
		// ctx is checked after the lease.
		if held && ctx.Err() == nil {
			ctx, cancel := context.WithCancelCause(ctx)
			defer cancel(nil)
			defer context.AfterFunc(term, func() { cancel(errLapsed) })()
			return f(ctx)
		}
		select {
		case <-renewed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
