// Package problem describes the faults of a set-up that waiting will not cure.
package problem

import (
	"errors"
	"fmt"

	"github.com/spez/spez/internal/failure"
)

// Error is a fault with its remedy.
type Error struct {
	What, Fix string
	// Fatal marks a fault that stops the feed, since to go on could lose data.
	Fatal bool
}

func (e *Error) Error() string { return e.What + ": " + e.Fix }

// New returns a fault that holds up only what it concerns.
func New(fix, format string, args ...any) error {
	return &Error{What: fmt.Sprintf(format, args...), Fix: fix}
}

// Fatal returns a fault that stops the feed.
func Fatal(fix, format string, args ...any) error {
	return &Error{What: fmt.Sprintf(format, args...), Fix: fix, Fatal: true}
}

// Is reports whether err wraps an [Error].
func Is(err error) bool { return errors.As(err, new(*Error)) }

// IsFatal reports whether err wraps an [Error] that stops the feed.
func IsFatal(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Fatal
}

// IsLasting reports whether an error of Spez's or Spanner's will come back until
// someone mends its cause. A sink judges its own errors.
func IsLasting(err error) bool { return Is(err) || failure.IsLasting(err) }
