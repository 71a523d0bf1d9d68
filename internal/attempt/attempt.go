// Package attempt is one call of a user's handler, and the rule for how many there
// are. The queue and the consumer share it.
package attempt

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/spez/spez/internal/failure"
)

// Policy decides what follows a failed attempt. Attempts count from 1.
type Policy struct {
	// MaxAttempts is no limit unless it is positive.
	MaxAttempts            int
	MinBackoff, MaxBackoff time.Duration
}

// Exhausted reports whether no attempt is left after so many.
func (p Policy) Exhausted(attempts int) bool { return p.MaxAttempts > 0 && attempts >= p.MaxAttempts }

// Final reports whether an attempt that failed with err is the last.
func (p Policy) Final(attempt int, err error) bool {
	return failure.IsPermanent(err) || p.Exhausted(attempt)
}

// Backoff returns the pause after a failed attempt.
func (p Policy) Backoff(attempt int) time.Duration {
	return failure.Backoff(attempt, p.MinBackoff, p.MaxBackoff)
}

// The kinds of failure, as they label metrics.
const (
	Error   = "error"
	Panic   = "panic"
	Timeout = "timeout"
)

// ErrExited is the result of a handler that called [runtime.Goexit], as t.Fatal does.
var ErrExited = errors.New("the handler ended its goroutine")

var errTimeout = fmt.Errorf("the handler timed out: %w", context.DeadlineExceeded)

// Result is how a call ended.
type Result struct {
	Err error
	// Kind is empty after a success. Stack is set after a panic.
	Kind, Stack string
}

// Call calls a handler, within a timeout if that is positive, and turns a panic or
// the timeout into its error. It calls done even if the handler ends its goroutine.
func Call(ctx context.Context, timeout time.Duration, handler func(context.Context) error, done func(Result)) (err error) {
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, timeout, errTimeout)
		defer cancel()
	}
	returned := false
	defer func() {
		var r Result
		v := recover()
		err = Safe(err)
		switch {
		case v != nil:
			r = Result{Err: fmt.Errorf("panic: %s", describe(v)), Kind: Panic, Stack: string(debug.Stack())}
		case !returned:
			r = Result{Err: ErrExited, Kind: Panic}
		case err != nil && errors.Is(context.Cause(ctx), errTimeout):
			r = Result{Err: fmt.Errorf("the handler timed out after %v: %w", timeout, err), Kind: Timeout}
		case err != nil:
			r = Result{Err: err, Kind: Error}
		}
		err = r.Err
		done(r)
	}()
	err = handler(ctx)
	returned = true
	return err
}
