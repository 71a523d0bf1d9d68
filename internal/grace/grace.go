// Package grace is the two-stage stop: when a component's context ends it takes
// no more work, and the work that it has taken gets a grace period to finish.
package grace

import (
	"context"
	"time"
)

// Context returns the context for work already taken. It has intake's values, and
// ends with the given cause one period after intake ends, or when cancel is called.
// A nil cause is [context.Canceled].
func Context(intake context.Context, period time.Duration, cause error) (work context.Context, cancel context.CancelFunc) {
	work, end := context.WithCancelCause(context.WithoutCancel(intake))
	stop := context.AfterFunc(intake, func() {
		timer := time.AfterFunc(period, func() { end(cause) })
		context.AfterFunc(work, func() { timer.Stop() })
	})
	return work, func() { stop(); end(cause) }
}
