package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

// Cancel removes the pending messages with these keys, at most 1,000, and returns
// how many there were. Dead letters and unknown keys are ignored. If one of them
// is under a lease, Cancel removes none and returns [ErrInFlight].
func (q *Queue) Cancel(ctx context.Context, keys ...string) (int, error) {
	return onKeys(ctx, q.commit, "cancel", keys, (*store.Tx).Cancel)
}

// CancelTx is like [Queue.Cancel], and takes effect if tx commits. A later
// [Queue.SendTx] in tx may reuse the keys, which reschedules the messages.
func (q *Queue) CancelTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	return onKeys(ctx, q.within(tx), "cancel", keys, (*store.Tx).Cancel)
}

// Abort is like [Queue.Cancel], and also removes messages that receivers hold. Their claims are
// lost at once, so an AckTx fails. A handler's context ends when its receiver next looks at the
// queue, and at the latest after half a lease.
func (q *Queue) Abort(ctx context.Context, keys ...string) (int, error) {
	return onKeys(ctx, q.commit, "cancel", keys, (*store.Tx).Abort)
}

// AbortTx is like [Queue.Abort], and takes effect if tx commits.
func (q *Queue) AbortTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	return onKeys(ctx, q.within(tx), "cancel", keys, (*store.Tx).Abort)
}

// Retry makes the delayed messages with these keys due now, and redrives the dead letters among them.
// It takes at most 1,000 keys, and returns how many it changed. If another message comes before
// a delayed one in its group, Retry changes none and returns [ErrBlocked].
func (q *Queue) Retry(ctx context.Context, keys ...string) (int, error) {
	return onKeys(ctx, q.commit, "retry", keys, (*store.Tx).Retry)
}

// RetryTx is like [Queue.Retry], and takes effect if tx commits.
func (q *Queue) RetryTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	return onKeys(ctx, q.within(tx), "retry", keys, (*store.Tx).Retry)
}

// onKeys acts on some keys in one transaction, and returns how many it has changed.
func onKeys(
	ctx context.Context, transact transactor, what string, keys []string,
	act func(*store.Tx, context.Context, []*claim.Entry) (int, error),
) (n int, err error) {
	err = transact(ctx, what, func(ctx context.Context, tx *store.Tx) (err error) {
		if len(keys) > claim.MaxBatch {
			return fmt.Errorf("%d keys, and one transaction takes at most %d", len(keys), claim.MaxBatch)
		}
		n, err = act(tx, ctx, store.Keyed(keys...))
		return err
	})
	if err != nil {
		return 0, err
	}
	return n, nil
}

// Controls hold for all of a queue's receivers together, from their next look at it.
// A message that they hold back loses no attempt. The zero value sets none.
type Controls struct {
	// Paused stops claims. Sends and schedules go on.
	Paused bool
	// PausedSince is when the pause began. The queue sets it.
	PausedSince time.Time
	// Rate is the most messages that are claimed in each Per, which is a second by default. Claims are
	// spread evenly, except that a fifth of a second's worth may go at once.
	Rate int
	Per  time.Duration
	// InFlight is the most messages that are held at one time, up to 10,000.
	InFlight int
	// Keep is how long a message that was acknowledged or cancelled is kept as a [Job], at least.
	Keep time.Duration
	// PerTenant holds for each tenant by itself, unless [Queue.SetTenantLimit] has given it another.
	PerTenant Limit
}

func controlsOf(scopes store.Scopes) Controls {
	c := scopes[""]
	return Controls{
		Paused: !c.PausedAt.IsZero(), PausedSince: c.PausedAt, Keep: c.Keep,
		Rate: int(c.Rate), Per: c.Per, InFlight: int(c.InFlight), PerTenant: limitOf(scopes[store.EachTenant].Limit),
	}
}

// Controls returns the queue's controls.
func (q *Queue) Controls(ctx context.Context) (Controls, error) {
	scopes, err := q.scopes(ctx)
	return controlsOf(scopes), err
}

func (q *Queue) scopes(ctx context.Context) (scopes store.Scopes, err error) {
	v, err := q.store.View(ctx, false)
	if err == nil {
		scopes, err = v.AllControls(ctx)
	}
	return scopes, q.store.Explain(ctx, "read controls", err)
}

// UpdateControls changes the queue's controls. edit may be called more than once.
func (q *Queue) UpdateControls(ctx context.Context, edit func(*Controls)) error {
	return q.commit(ctx, "control", editControls(edit))
}

// UpdateControlsTx is like [Queue.UpdateControls], and takes effect if tx commits.
func (q *Queue) UpdateControlsTx(ctx context.Context, tx *spanner.ReadWriteTransaction, edit func(*Controls)) error {
	return q.within(tx)(ctx, "control", editControls(edit))
}

func editControls(edit func(*Controls)) store.Func {
	return func(ctx context.Context, tx *store.Tx) error {
		scopes, err := tx.LockControls(ctx, "", store.EachTenant)
		if err != nil {
			return err
		}
		stored, c := scopes[""], controlsOf(scopes)
		edit(&c)
		whole := Limit{c.Rate, c.Per, c.InFlight}
		if err := cmp.Or(whole.check(), c.PerTenant.check()); err != nil || c.Keep < 0 {
			return cmp.Or(err, errors.New("no control may be negative"))
		}
		tx.PutControls(store.Controls{Scope: store.EachTenant, Limit: c.PerTenant.stored(time.Time{})})
		stored.Limit, stored.Keep = whole.stored(stored.Spent), c.Keep
		if !c.Paused {
			stored.PausedAt = time.Time{}
		} else if stored.PausedAt.IsZero() {
			stored.PausedAt = time.Now()
		}
		tx.PutControls(stored)
		return nil
	}
}
