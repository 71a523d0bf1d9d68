package queue

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"cloud.google.com/go/spanner"
)

// Cancel removes the pending messages with these keys, at most 1,000, and returns
// how many there were. Dead letters and unknown keys are ignored. If a receiver
// has claimed one of them, Cancel removes none and returns [ErrInFlight].
func (q *Queue) Cancel(ctx context.Context, keys ...string) (n int, err error) {
	return q.change(ctx, "cancel", keys, q.CancelTx)
}

// change runs the Tx form of a method in a transaction of its own.
func (q *Queue) change(ctx context.Context, what string, keys []string, f func(context.Context, *spanner.ReadWriteTransaction, ...string) (int, error)) (n int, err error) {
	err = q.transact(ctx, what, func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
		n, err = f(ctx, tx, keys...)
		return err
	})
	if err != nil {
		return 0, q.diagnose(ctx, err)
	}
	q.wakeReceivers()
	return n, nil
}

// CancelTx is like [Queue.Cancel], and takes effect if tx commits. A later
// [Queue.SendTx] in tx may reuse the keys, which reschedules the messages.
func (q *Queue) CancelTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	n, err := q.cancel(ctx, tx, keys, false)
	return n, q.wrap("cancel", err)
}

// Abort is like [Queue.Cancel], and also removes messages that receivers hold. Their claims are
// lost at once, so an AckTx fails. A handler's context ends when its receiver next looks at the
// queue, and at the latest after half a lease.
func (q *Queue) Abort(ctx context.Context, keys ...string) (int, error) {
	return q.change(ctx, "cancel", keys, q.AbortTx)
}

// AbortTx is like [Queue.Abort], and takes effect if tx commits.
func (q *Queue) AbortTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	n, err := q.cancel(ctx, tx, keys, true)
	return n, q.wrap("cancel", err)
}

// Retry makes the delayed messages with these keys due now, and redrives the dead
// letters among them. It takes at most 1,000 keys, and returns how many it changed.
func (q *Queue) Retry(ctx context.Context, keys ...string) (int, error) {
	return q.change(ctx, "retry", keys, q.RetryTx)
}

// RetryTx is like [Queue.Retry], and takes effect if tx commits.
func (q *Queue) RetryTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	wanted := rowsWithKeys(keys)
	current, err := q.table.current(ctx, tx, wanted, []string{"message_key", "state", "group_key", formatColumn})
	if err = cmp.Or(checkBatch(keys), err); err != nil {
		return 0, q.wrap("retry", err)
	}
	var ms []*spanner.Mutation
	for _, w := range wanted {
		if r := cmp.Or(current[w.key], w); r.state == dead {
			ms = append(ms, q.table.revive(r))
		} else if r.state == waiting {
			ms = append(ms, q.table.move(r.key, ready, untimed, cells{}))
		}
	}
	return len(ms), q.wrap("retry", tx.BufferWrite(ms))
}

func checkBatch(keys []string) error {
	if len(keys) > maxBatch {
		return fmt.Errorf("%d keys, and one transaction takes at most %d", len(keys), maxBatch)
	}
	return nil
}

func (q *Queue) cancel(ctx context.Context, tx *spanner.ReadWriteTransaction, keys []string, held bool) (int, error) {
	if err := checkBatch(keys); err != nil {
		return 0, err
	}
	current, err := q.table.current(ctx, tx, rowsWithKeys(keys), append([]string{formatColumn}, controlColumns...))
	if err != nil {
		return 0, err
	}
	var leaving []*row
	var removals []*spanner.Mutation
	for _, r := range current {
		switch {
		case r.state == claimed && !held:
			return 0, fmt.Errorf("key %q: %w", r.key, ErrInFlight)
		case r.state == dead, !r.isMessage():
		default:
			leaving, removals = append(leaving, r), append(removals, q.table.remove(r.key))
		}
	}
	wakes, err := q.table.wakeNext(ctx, tx, leaving)
	if err != nil {
		return 0, err
	}
	for _, r := range leaving {
		q.table.changes(tx).put(r.key, r, nil)
	}
	return len(leaving), tx.BufferWrite(slices.Concat(removals, wakes, q.table.nudgeHolders(leaving)))
}

// nudgeHolders returns the write, if one is needed, by which receivers soon learn that these messages were taken from them.
func (t table) nudgeHolders(removed []*row) []*spanner.Mutation {
	if !slices.ContainsFunc(removed, func(r *row) bool { return r.state == claimed }) {
		return nil
	}
	return []*spanner.Mutation{t.nudge()}
}
