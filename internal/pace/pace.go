// Package pace sets the time limit of the calls on which a lease depends. One that
// hangs must be given up on soon enough to try again within the lease, and yet calls
// that are merely slow must get through. It also sizes commits by their times.
package pace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// ErrTimedOut marks the error of a call that ran out of its time. The next gets more.
var ErrTimedOut = errors.New("no answer")

// Pace follows one kind of call. It is safe for concurrent use.
type Pace struct {
	// Least and Most bound the limit.
	Least, Most time.Duration

	mu           sync.Mutex
	last, before time.Duration // the last two calls that succeeded or ran out of time
	quickest     time.Duration
}

// Try calls f with twice the time that the last call took.
func (p *Pace) Try(ctx context.Context, f func(context.Context) error) error {
	p.mu.Lock()
	began, limit := time.Now(), min(max(p.Least, 2*p.last), p.Most)
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err := f(ctx)
	took := time.Since(began)
	// The server may notice the deadline a moment before this process does.
	timedOut := err != nil && took >= limit-limit/50
	if timedOut || err == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.last, p.before, p.quickest = min(took, limit), p.last, min(took, cmp.Or(p.quickest, took))
	}
	if timedOut {
		return fmt.Errorf("%w after %v: %w", ErrTimedOut, limit.Round(time.Millisecond), err)
	}
	return err
}

// Usual returns how long calls take. A single slow one does not raise it.
func (p *Pace) Usual() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return min(p.last, p.before)
}

// Quickest returns the least time that a call has taken, or zero before the first.
func (p *Pace) Quickest() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.quickest
}
