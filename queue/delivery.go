package queue

import (
	"context"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
)

// Delivery is a claimed message: one attempt at handling it.
type Delivery struct {
	Envelope
	// Attempt counts from 1. Snoozes and releases do not raise it.
	Attempt int
	// LastError is why the latest failed attempt failed.
	LastError string

	// These never change, and do not depend on the fields that a handler can.
	receiver     *Receiver
	row          *row
	run          *run
	clock        clock
	crashSuspect bool
	unfit        bool // claimed only to be made a dead letter, so it ends its run
	uniqueFor    time.Duration
	kind         *kind     // nil outside a Worker
	controls     *controls // as of the claim
	woken        bool      // it has waited behind another, so its group may be busy
	behind       []*row    // the messages that were seen right behind it, in order

	mu      sync.Mutex
	current status
}

// run is the messages of one group that one claim took, in order. Each is held
// only for as long as those ahead of it are held or gone. An ungrouped message
// is a run of one.
type run struct{ deliveries []*Delivery }

// AckTx acknowledges the message in tx, so that the message leaves the queue if
// and only if tx commits. If the claim was lost it returns [ErrClaimLost], which
// the transaction's function must return: then its writes happen exactly once,
// however often the message is delivered.
func (d *Delivery) AckTx(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
	return d.receiver.AckTx(ctx, tx, d)
}

// Fail gives one message of a batch an outcome of its own, in place of the one
// that the handler returns. The error may be [Permanent] or a [Snooze]. If the
// message is to come again, so are those behind it in its group. Fail has no
// effect outside a handler; use [Receiver.Nack] there.
func (d *Delivery) Fail(err error) { d.change(func(s *status) { s.failure = err }) }

// status is the part of a delivery that changes.
type status struct {
	until   time.Time // when the lease ends, on the host's clock
	result  action    // empty while the claim is held
	mayAck  bool      // an ack went into a commit whose outcome we may not know
	putOff  bool      // its worker had no room for it
	failure error     // set by Fail
}

func (d *Delivery) status() status {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.current
}

func (d *Delivery) change(f func(*status)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f(&d.current)
}
