package queue

import (
	"context"
	"fmt"

	"cloud.google.com/go/spanner"
)

// Cancel removes the pending messages with these keys, at most 1,000, and returns
// how many there were. Dead letters and unknown keys are ignored. If a receiver
// has claimed one of them, Cancel removes none and returns [ErrInFlight].
func (q *Queue) Cancel(ctx context.Context, keys ...string) (n int, err error) {
	err = q.transact(ctx, "cancel", func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
		n, err = q.cancel(ctx, tx, keys)
		return err
	})
	if err != nil {
		return 0, q.explain(ctx, "cancel", err)
	}
	q.wakeReceivers()
	return n, nil
}

// CancelTx is like [Queue.Cancel], and takes effect if tx commits. A later
// [Queue.SendTx] in tx may reuse the keys, which reschedules the messages. Cancel
// the messages of one group in one call.
func (q *Queue) CancelTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	n, err := q.cancel(ctx, tx, keys)
	return n, q.wrap("cancel", err)
}

func (q *Queue) cancel(ctx context.Context, tx *spanner.ReadWriteTransaction, keys []string) (int, error) {
	if len(keys) > maxBatch {
		return 0, fmt.Errorf("%d keys, and one transaction takes at most %d", len(keys), maxBatch)
	}
	current, err := q.table.get(ctx, tx, rowsWithKeys(keys), append([]string{formatColumn}, controlColumns...), spanner.ReadOptions{})
	if err != nil {
		return 0, err
	}
	var leaving []*row
	var removals []*spanner.Mutation
	for _, r := range current {
		switch r.state {
		case claimed:
			return 0, fmt.Errorf("key %q: %w", r.key, ErrInFlight)
		case dead:
		default:
			leaving, removals = append(leaving, r), append(removals, q.table.remove(r.key))
		}
	}
	wakes, err := q.table.wakeNext(ctx, tx, leaving)
	if err != nil {
		return 0, err
	}
	return len(leaving), tx.BufferWrite(append(removals, wakes...))
}
