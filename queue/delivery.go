package queue

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/queue/internal/run"
)

// Delivery is a claimed message: one attempt at handling it.
type Delivery struct {
	Envelope
	// Attempt counts from 1. Snoozes and releases do not raise it.
	Attempt int
	// LastError is why the latest failed attempt failed.
	LastError string

	receiver *Receiver
	lease    *run.Lease
}

func (r *Receiver) deliveries(leases []*run.Lease) (ds []*Delivery) {
	for _, l := range leases {
		ds = append(ds, &Delivery{envelopeWith(l.Row, l.Attributes), int(l.Row.Attempts), l.Row.LastError, r, l})
	}
	return ds
}

func leasesOf(ds []*Delivery) []*run.Lease {
	leases := make([]*run.Lease, len(ds))
	for i, d := range ds {
		leases[i] = d.lease
	}
	return leases
}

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
func (d *Delivery) Fail(err error) { d.lease.Fail(err) }

// Permanent marks a failure that no retry can mend. The message becomes a dead
// letter at once.
func Permanent(err error) error { return failure.Permanent(err) }

// Snooze returns an error that asks for the message again after d. It does not
// count as an attempt.
func Snooze(d time.Duration) error { return run.Snooze(d) }
