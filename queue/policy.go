package queue

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/internal/failure"
)

// Permanent marks a failure that no retry can mend. The message becomes a dead
// letter at once.
func Permanent(err error) error { return failure.Permanent(err) }

// Snooze returns an error that asks for the message again after d. It does not
// count as an attempt.
func Snooze(d time.Duration) error { return snoozeError(d) }

type snoozeError time.Duration

func (e snoozeError) Error() string { return fmt.Sprintf("snoozed for %v", time.Duration(e)) }

// errLeaseExpired is the last error of an attempt that nobody settled.
var errLeaseExpired = errors.New("the lease ran out: the receiver crashed, hung or could not reach Spanner")

// action is something done to a claimed message. The values label metrics.
type action string

const (
	ack        action = "acked"
	retry      action = "retried"
	snooze     action = "snoozed"
	release    action = "released"
	deadLetter action = "dead"
	extend     action = "extended"
	lose       action = "lost" // only ever a result
)

// verdict is what a receiver wants done with a delivery.
type verdict struct {
	action action
	after  time.Duration // for retry, snooze and extend
	reason string        // for retry and deadLetter
}

// policy decides what follows a failure.
type policy struct {
	attempt.Policy
	// fewest and most are the least and the greatest MaxAttempts of a worker's kinds. The index does not show a message's kind.
	fewest, most int
}

const maxReasonBytes = 4 << 10

// judge returns the verdict on an attempt that ended with err.
func (p policy) judge(attempts int, err error) verdict {
	if err == nil {
		return verdict{action: ack}
	}
	if d, ok := errors.AsType[snoozeError](err); ok {
		return verdict{action: snooze, after: time.Duration(d)}
	}
	reason := err.Error()
	reason = strings.ToValidUTF8(reason[:min(len(reason), maxReasonBytes)], "\uFFFD")
	if p.Final(attempts, err) {
		return verdict{action: deadLetter, reason: reason}
	}
	return verdict{action: retry, after: p.Backoff(attempts), reason: reason}
}

// pastHalfway reports whether a message has used up half its attempts.
func (p policy) pastHalfway(attempts int) bool { return p.Exhausted(2 * attempts) }

// crashSuspect reports whether r may be what kills its receivers. A crash costs every
// message that the process held an attempt, so a receiver holds one suspect at a
// time: the guilty one then ends as a dead letter, and its neighbours do not.
func (p policy) crashSuspect(r *row) bool {
	exhausts := func(maxAttempts, attempts int) bool {
		return attempt.Policy{MaxAttempts: cmp.Or(maxAttempts, p.MaxAttempts)}.Exhausted(attempts)
	}
	return r.state == claimed && exhausts(p.fewest, 2*int(r.attempts)) && !exhausts(p.most, int(r.attempts))
}
