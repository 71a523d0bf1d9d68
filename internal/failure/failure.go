// Package failure holds what the poller, the queue and the consumer agree on about
// a failed attempt, so that an error keeps its meaning as it passes between them.
package failure

import (
	"errors"
	"math/rand/v2"
	"time"
)

// Permanent marks err as one that no retry can mend. Nil stays nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return permanentError{err}
}

// IsPermanent reports whether err, or an error that it wraps, is marked [Permanent].
func IsPermanent(err error) bool { return errors.As(err, new(permanentError)) }

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// Backoff returns the pause after an attempt, counted from 1. It doubles from least
// to most, and adds up to a quarter so that what failed together does not return
// together. The count is stored with a message, so there is no state to keep here.
func Backoff(attempt int, least, most time.Duration) time.Duration {
	d := least
	for ; attempt > 1 && d < most; attempt-- {
		d += min(d, most-d)
	}
	return max(d, d+rand.N(d/4+1)) // the sum may overflow
}
