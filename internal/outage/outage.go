// Package outage waits out failures, and logs a run of them as one outage: its
// start, a reminder now and then, and its end.
package outage

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"
)

const remindEvery = 30 * time.Second

// Tracker follows one activity. Goroutines that share the activity share the
// Tracker, so that they log one outage between them.
type Tracker struct {
	log      *slog.Logger
	activity string

	mu       sync.Mutex
	since    time.Time // zero while all is well
	reminded time.Time
	failures int
	backoff  gax.Backoff
}

// New returns a Tracker for an activity such as "publish".
func New(log *slog.Logger, activity string) *Tracker {
	return &Tracker{log: log, activity: activity}
}

// Failed records a failure and returns how long to pause before trying again.
// The error is logged, so it must hold no row data.
func (t *Tracker) Failed(ctx context.Context, err error) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.failures++
	switch {
	case t.since.IsZero():
		t.since, t.reminded = now, now
		t.backoff = gax.Backoff{Initial: 50 * time.Millisecond, Max: 5 * time.Second, Multiplier: 1.5}
		t.log.WarnContext(ctx, "outage began; retrying", "activity", t.activity, "error", err)
	case now.Sub(t.reminded) >= remindEvery:
		t.reminded = now
		t.log.ErrorContext(ctx, "outage continues", "activity", t.activity, "error", err,
			"lasted", now.Sub(t.since).Round(time.Second).String(), "failures", t.failures)
	}
	return t.backoff.Pause()
}

// Wait records a failure and pauses. It returns an error only if ctx ends, and
// does not count a failure that the end of ctx caused.
func (t *Tracker) Wait(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return gax.Sleep(ctx, t.Failed(ctx, err))
}

// Succeeded records a success, and reports whether that ended an outage.
func (t *Tracker) Succeeded(ctx context.Context) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.since.IsZero() {
		return false
	}
	t.log.InfoContext(ctx, "outage ended", "activity", t.activity,
		"lasted", time.Since(t.since).Round(time.Millisecond).String(), "failures", t.failures)
	t.since, t.failures = time.Time{}, 0
	return true
}
