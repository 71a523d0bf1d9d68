package run

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

var (
	// ErrClaimLost is exported and described by package queue.
	ErrClaimLost = errors.New("the claim on the message was lost")
	// ErrLeaseExpired is the error of an attempt that nobody settled.
	ErrLeaseExpired = errors.New("the lease ran out: the receiver crashed, hung or could not reach Spanner")
)

// Snooze is the error that asks for a message again after a time, at no cost in attempts.
type Snooze time.Duration

func (e Snooze) Error() string { return fmt.Sprintf("snoozed for %v", time.Duration(e)) }

// Lease is a claimed message: one attempt at handling it.
type Lease struct {
	// Row is the message as claimed.
	Row        *store.Row
	Attributes map[string]string
	Rule       *Rule

	queue string // its address
	// run is the consecutive messages of its group that one claim took, itself included.
	run       *[]*Lease
	view      *view // as of the claim
	claimedAt time.Time
	uniqueFor time.Duration
	// doom is set if it was claimed only to be made a dead letter. No handler gets it.
	doom *verdict
	// suspect says that it may have crashed a receiver.
	suspect bool
	// woken says that it has waited behind another, so its group may be busy. behind is what was seen right behind it.
	woken  bool
	behind []*claim.Entry

	mu      sync.Mutex
	current status
}

// status is the part of a lease that changes.
type status struct {
	until    time.Time // when it ends, on the host's clock
	result   action    // empty while the claim is held
	mayAck   bool      // an ack went into a commit whose outcome we may not know
	deferred bool      // the gate had no room for it
	failure  error     // set by Fail
	value    []byte    // set by SetResult
	// handlerErr is the Err of the handler's context, until the handler returns in time.
	handlerErr func() error
}

func (l *Lease) doomed() bool { return l.doom != nil }

func (l *Lease) status() status {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.current
}

func (l *Lease) change(f func(*status)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f(&l.current)
}

// Fail gives the message an outcome of its own, in place of the one that its handler returns.
func (l *Lease) Fail(err error) { l.change(func(s *status) { s.failure = attempt.Safe(err) }) }

// SetResult sets what is stored with the job if this attempt is acknowledged.
func (l *Lease) SetResult(result []byte) { l.change(func(s *status) { s.value = result }) }

// checkClaim fails a transaction with [ErrClaimLost] unless the claim holds.
func (l *Lease) checkClaim(ctx context.Context, tx *store.Tx) error {
	rows, err := tx.Fence(ctx, []*claim.Entry{&l.Row.Entry})
	if r := rows[l.Row.Key]; err == nil && (r == nil || r.Claim != l.Row.Claim) {
		return ErrClaimLost
	}
	return err
}

// displaced reports whether the lease had run out by a time, under a limit on those in flight.
// Its place may then have gone to another.
func (l *Lease) displaced(at time.Time) bool {
	counted := l.view.controls.InFlight > 0 || l.view.scopes.Tenant(l.Row.Tenant).InFlight > 0
	return counted && l.status().until.Before(at)
}

func sendOrder(a, b *Lease) int { return claim.SendOrder(&a.Row.Entry, &b.Row.Entry) }

// action is something done to a claimed message. The values label metrics.
type action string

const (
	ack        action = "acked"
	retry      action = "retried"
	snooze     action = "snoozed"
	release    action = "released"
	deadLetter action = "dead"
	reprieve   action = "reprieved" // a death whose hook has failed
	extend     action = "extended"
	lose       action = "lost" // only ever a result
)

// verdict is what a receiver wants done with a message.
type verdict struct {
	action action
	after  time.Duration // for retry, snooze and extend
	reason string        // for retry and deadLetter
}

type verdicts map[*Lease]verdict

func each(leases []*Lease, v verdict) verdicts {
	vs := make(verdicts, len(leases))
	for _, l := range leases {
		vs[l] = v
	}
	return vs
}

// judge returns the verdict on an attempt that ended with err.
func (l *Lease) judge(err error) verdict {
	const maxReasonBytes = 4 << 10
	if err == nil {
		return verdict{action: ack}
	}
	if d, ok := errors.AsType[Snooze](err); ok {
		return verdict{action: snooze, after: time.Duration(d)}
	}
	reason := err.Error()
	reason = strings.ToValidUTF8(reason[:min(len(reason), maxReasonBytes)], "\uFFFD")
	if l.Rule.Final(int(l.Row.Attempts), err) {
		return verdict{action: deadLetter, reason: reason}
	}
	return verdict{action: retry, after: l.Rule.Backoff(int(l.Row.Attempts)), reason: reason}
}

// Rule says how a message is handled.
type Rule struct {
	attempt.Policy
	Timeout time.Duration
	// Slots are its places at the gate, if there is one.
	Slots *Slots
	// OnDead, if set, is called in the transaction that makes a dead letter of the message.
	OnDead func(ctx context.Context, tx *spanner.ReadWriteTransaction, l *Lease, reason string) error
}

// Rules gives each message its rule.
type Rules struct {
	// For returns nil for a kind that this receiver does not know.
	For func(kind string) *Rule
	// Kinds are those that it has a rule for, or nil if it has one for all.
	Kinds []string
	// Strictest and Laxest allow the fewest and the most attempts of all rules.
	Strictest, Laxest attempt.Policy
}

// suspect reports whether e may be what kills its receivers. A crash costs an attempt of every message that the
// process held, so once those have used half their attempts they are taken one at a time, and only the guilty one dies.
func (r Rules) suspect(e *claim.Entry) bool {
	return e.State == claim.Claimed && r.Strictest.Exhausted(2*int(e.Attempts)) && !r.Laxest.Exhausted(int(e.Attempts))
}
