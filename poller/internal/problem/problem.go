// Package problem has the one type for what keeps rows from flowing, from the part that finds
// it, through the stored health, to the operator's page.
package problem

import (
	"errors"
	"fmt"
	"time"

	"github.com/spez/spez/internal/failure"
)

// Problem is a fault with its remedy. Its words are Spez's own and hold no row data. The part
// that finds it says What and Fix, and returns it as an error. The replica's health adds the rest.
type Problem struct {
	What string `json:"what"`
	Fix  string `json:"fix,omitempty"`
	// Fatal marks a fault that stops the feed, since to go on could lose data.
	Fatal bool `json:"-"`

	// Table is spelled as in the settings, or is empty for all tables.
	Table    string   `json:"table,omitempty"`
	Activity Activity `json:"activity,omitempty"`
	// Since is when Replica first met it, by that replica's clock.
	Since   time.Time `json:"since,omitzero"`
	Replica string    `json:"replica,omitempty"`
	// Stalled marks a call that has neither failed nor ended.
	Stalled bool `json:"stalled,omitempty"`
	// Holds is set if the other tables of a change stream wait for this one.
	Holds bool `json:"holds,omitempty"`
}

// Activity is what a replica was doing when it met a [Problem].
type Activity string

// The activities.
const (
	Planning      Activity = "plan"
	Reading       Activity = "read"
	Sending       Activity = "send"
	Checkpointing Activity = "checkpoint"
)

func (p *Problem) Error() string { return p.What + ": " + p.Fix }

// New returns a fault that holds up only what it concerns.
func New(fix, format string, args ...any) error {
	return &Problem{What: fmt.Sprintf(format, args...), Fix: fix}
}

// Fatal returns a fault that stops the feed.
func Fatal(fix, format string, args ...any) error {
	return &Problem{What: fmt.Sprintf(format, args...), Fix: fix, Fatal: true}
}

// Is reports whether err wraps a [Problem].
func Is(err error) bool { return errors.As(err, new(*Problem)) }

// IsFatal reports whether err wraps a [Problem] that stops the feed.
func IsFatal(err error) bool {
	p, ok := errors.AsType[*Problem](err)
	return ok && p.Fatal
}

// IsLasting reports whether an error of Spez's or Spanner's will come back until
// someone mends its cause. A sink judges its own errors.
func IsLasting(err error) bool { return Is(err) || failure.IsLasting(err) }
