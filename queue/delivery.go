package queue

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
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
	// LastAttempt says that the message becomes a dead letter if this attempt fails.
	LastAttempt bool
	// LastError is why the latest failed attempt failed.
	LastError string

	claimHold
	receiver *Receiver
	lease    *run.Lease
}

func (r *Receiver) deliveries(leases []*run.Lease) (ds []*Delivery) {
	for _, l := range leases {
		attempt := int(l.Row.Attempts)
		ds = append(ds, &Delivery{
			Envelope: envelopeWith(l.Row, l.Attributes), Attempt: attempt, LastAttempt: l.Rule.Exhausted(attempt),
			LastError: l.Row.LastError, claimHold: r.run.HoldOn(l), receiver: r, lease: l,
		})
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

// Queue returns the queue that the message came from.
func (d *Delivery) Queue() *Queue { return d.receiver.q }

// IdempotencyKey returns 32 hexadecimal digits to give to a service outside Spanner, so that it can drop a repeat.
// They are the same at every attempt, also after a redrive, and differ for the next job under the same Key.
func (d *Delivery) IdempotencyKey() string {
	r := d.lease.Row
	id := fmt.Appendf(nil, "%s %d %s", strings.ToLower(d.receiver.q.name),
		cmp.Or(r.FirstSentAt, r.SentAt).UnixNano(), r.Key)
	return fmt.Sprintf("%.16x", sha256.Sum256(id))
}

// SetResult sets the job's [Job.Result], of at most 1 MiB. It is stored with the acknowledgement, so call it
// before [Delivery.AckTx]. A job with a result is kept for a day, unless [Controls.Keep] says otherwise.
func (d *Delivery) SetResult(result []byte) error {
	if err := checkSize("result", len(result), maxResultBytes); err != nil {
		return Permanent(err)
	}
	d.lease.SetResult(append([]byte{}, result...))
	return nil
}

// SetProgress stores up to 1 KiB of text as the job's [Job.Progress], until the next attempt. Each call is a commit.
func (d *Delivery) SetProgress(ctx context.Context, progress string) error {
	if err := checkSize("progress", len(progress), maxProgressBytes); err != nil {
		return err
	}
	return d.receiver.run.Report(ctx, d.lease, strings.ToValidUTF8(progress, "\uFFFD"))
}

// IsPermanent reports whether err is or wraps one from [Permanent].
func IsPermanent(err error) bool { return failure.IsPermanent(err) }

// Permanent marks a failure that no retry can mend. The message becomes a dead
// letter at once.
func Permanent(err error) error { return failure.Permanent(err) }

// Snooze returns an error that asks for the message again after d. It does not
// count as an attempt.
func Snooze(d time.Duration) error { return run.Snooze(d) }
