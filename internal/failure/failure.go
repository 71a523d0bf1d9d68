// Package failure holds what the poller, the queue and the consumer agree on about
// a failed attempt, so that an error keeps its meaning as it passes between them.
package failure

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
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

// Unsendable marks err as [Permanent] because of the data alone. A service's refusal is not that:
// a broken service refuses sound data too. Nil stays nil.
func Unsendable(err error) error {
	if err == nil {
		return nil
	}
	return unsendableError{Permanent(err)}
}

// IsUnsendable reports whether err, or an error that it wraps, is marked [Unsendable].
func IsUnsendable(err error) bool { return errors.As(err, new(unsendableError)) }

type unsendableError struct{ error }

func (e unsendableError) Unwrap() error { return e.error }

// IsLasting reports whether an error from one of Google's services will come back
// until a person mends its cause, as with a missing topic or role. Unlike a
// [Permanent] error, it is no fault of the data that was sent.
func IsLasting(err error) bool {
	switch status.Code(err) {
	case codes.NotFound, codes.PermissionDenied, codes.Unauthenticated, codes.InvalidArgument, codes.Unimplemented:
		return !IsTransactionLost(err)
	}
	return false
}

// IsSessionLost reports whether Spanner no longer has a client's session. Google's client keeps
// to its one session for days, so each later call fails alike.
func IsSessionLost(err error) bool { return isNotFound(err, "Session not found") }

// IsTransactionLost reports whether Spanner has forgotten a transaction. Another will do.
func IsTransactionLost(err error) bool { return isNotFound(err, "Transaction not found") }

// isNotFound goes by the words, since Spanner gives a missing table the same code, and details only sometimes.
func isNotFound(err error, words string) bool {
	return status.Code(err) == codes.NotFound && strings.Contains(err.Error(), words)
}

// Refuse returns a sink's own lasting error: a fault of the set-up, such as a table of
// another shape, that only a person can mend. It hides any mark of an error that it quotes.
func Refuse(format string, args ...any) error { return refusal{fmt.Errorf(format, args...)} }

// IsRefusal reports whether err, or an error that it wraps, comes from [Refuse].
func IsRefusal(err error) bool { return errors.As(err, new(refusal)) }

type refusal struct{ error }

// NoRetry makes a call to one of Google's services try once. That leaves retries to
// the caller, who knows whether its lease still holds.
var NoRetry = gax.WithRetry(func() gax.Retryer { return nil })

// Outage marks an error of another service as saying only that it is away or busy.
func Outage(err error) error { return outageError{err} }

type outageError struct{ error }

func (e outageError) Unwrap() error { return e.error }

// IsOutage reports whether an error is marked so, or is from one of Google's services and says only that it is away or busy.
func IsOutage(err error) bool {
	if errors.As(err, new(outageError)) || IsTransactionLost(err) {
		return true
	}
	s, isStatus := status.FromError(err)
	switch s.Code() {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.ResourceExhausted, codes.Internal:
		return true
	case codes.Unknown:
		return isStatus || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
	}
	return false
}

// Bisect finds the items at fault in a batch that fails as a whole. It calls try
// with items, and whenever try asks to split, with each half of that part, in
// order. A part of one item is never split. The first error ends the search.
func Bisect[T any](items []T, try func(part []T) (split bool, err error)) error {
	split, err := try(items)
	if err != nil || !split || len(items) < 2 {
		return err
	}
	half := len(items) / 2
	if err := Bisect(items[:half:half], try); err != nil {
		return err
	}
	return Bisect(items[half:], try)
}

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
