package run

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/queue/internal/store"
)

// Hold lets a workflow commit under the claim of its delivery. Embedding it adds no exported name to that type.
type Hold struct{ held Held }

// HoldOn returns the Hold of a lease.
func (r *Receiver) HoldOn(l *Lease) Hold { return Hold{Held{r.queue, l}} }

func (h Hold) hold() Held { return h.held }

// HeldBy returns the claim of something that embeds a [Hold].
func HeldBy(h interface{ hold() Held }) Held { return h.hold() }

// Held is a claimed message of a queue.
type Held struct {
	Queue
	lease *Lease
}

// Row returns the message as claimed.
func (h Held) Row() *store.Row { return h.lease.Row }

// Commit runs f in a transaction that first checks the claim, and fails with [ErrClaimLost] if that
// is gone. Unless watched, it stays out of the change streams that allow it.
func (h Held) Commit(
	ctx context.Context, watched bool, f func(context.Context, *spanner.ReadWriteTransaction) error,
) error {
	began := time.Now()
	fenced := func(ctx context.Context, rw *spanner.ReadWriteTransaction) error {
		if err := h.Store.Within(ctx, rw, h.lease.checkClaim); err != nil {
			return err
		}
		return f(ctx, rw)
	}
	_, err := h.Store.Client.ReadWriteTransactionWithOptions(ctx, fenced, spanner.TransactionOptions{
		TransactionTag:              "spez-queue-step",
		IsolationLevel:              spannerpb.TransactionOptions_SERIALIZABLE,
		ExcludeTxnFromChangeStreams: !watched,
	})
	h.Telemetry.Committed(ctx, "step", began, err)
	return err
}

// LetGo notes that a commit has ended the claim, so that the receiver has nothing to settle.
func (h Held) LetGo(ctx context.Context) {
	h.lease.change(func(s *status) { s.result = snooze })
	h.Telemetry.Settled(ctx, map[string]int64{string(snooze): 1})
}

// BecameRun notes that a commit has made a workflow's run of the message.
func (h Held) BecameRun() { h.lease.Row.IsRun = true }

// Progressed notes that a commit has made this attempt the first, and reports whether it is also the last.
func (h Held) Progressed() (last bool) {
	h.lease.Row.Attempts = 1
	return h.lease.Rule.Exhausted(1)
}
