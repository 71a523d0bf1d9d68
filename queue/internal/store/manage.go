package store

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Cancel removes the pending messages among those wanted, and returns how many there were.
// One under a lease is [ErrInFlight].
func (tx *Tx) Cancel(ctx context.Context, wanted []*claim.Entry) (int, error) {
	return tx.cancel(ctx, wanted, false)
}

// Abort is like [Tx.Cancel], and takes messages away from their receivers.
func (tx *Tx) Abort(ctx context.Context, wanted []*claim.Entry) (int, error) {
	return tx.cancel(ctx, wanted, true)
}

func (tx *Tx) cancel(ctx context.Context, wanted []*claim.Entry, abort bool) (int, error) {
	rows, err := tx.status(ctx, wanted)
	if err != nil {
		return 0, err
	}
	var now Clock
	var cancelled []*Row
	for _, r := range rows {
		if r.State == claim.Claimed && !abort {
			if now.Read.IsZero() {
				now, err = tx.Now(ctx)
			}
			if err != nil {
				return 0, err
			} else if !r.Due(now.Read) {
				return 0, fmt.Errorf("key %q: %w", r.Key, ErrInFlight)
			}
		}
		if r.State.IsMessage() && r.State != claim.Dead {
			cancelled = append(cancelled, r)
		}
	}
	n := len(cancelled)
	if cancelled, err = tx.deferParents(ctx, cancelled); err != nil {
		return 0, err
	}
	for _, r := range cancelled {
		tx.remove(r)
	}
	return n, tx.keepCancelled(ctx, cancelled)
}

// Retry makes the delayed messages among those wanted due now, and redrives the dead letters.
func (tx *Tx) Retry(ctx context.Context, wanted []*claim.Entry) (n int, err error) {
	rows, err := tx.status(ctx, wanted)
	if err != nil {
		return 0, err
	}
	var delayed []*Row
	for _, e := range wanted {
		if r := rows[e.Key]; r != nil && r.State == claim.Dead {
			tx.Redrive(r)
			n++
		} else if r != nil && r.State == claim.Waiting {
			delayed = append(delayed, r)
		}
	}
	if err := tx.checkUnblocked(ctx, delayed); err != nil {
		return 0, err
	}
	for _, r := range delayed {
		due := *r
		due.State = claim.Ready
		tx.changed[r.Key] = &due
		tx.move(r.Key, claim.Ready, claim.Untimed, cells{})
	}
	return n + len(delayed), nil
}

// checkUnblocked returns [ErrBlocked] if a message that stays where it is comes before one of these in its group.
func (tx *Tx) checkUnblocked(ctx context.Context, delayed []*Row) error {
	asked := map[string]claim.Front{}
	for _, r := range delayed {
		if r.GroupID != "" {
			asked[r.GroupID] = claim.Front{Depth: len(delayed) + tx.earlier.left[r.GroupID]}
		}
	}
	fronts, err := tx.Latest().Fronts(ctx, asked)
	for _, r := range delayed {
		for _, e := range fronts[r.GroupID] {
			if e.Key == r.Key {
				break
			}
			if !tx.gone(e) && !slices.ContainsFunc(delayed, func(other *Row) bool { return other.Is(e) }) {
				return fmt.Errorf("key %q: %w: %q", r.Key, ErrBlocked, e.Key)
			}
		}
	}
	return err
}

// Redrive makes a dead letter due, with all its attempts and at the tail of its group.
func (tx *Tx) Redrive(r *Row) {
	revived := NewRow(r.Key, r.Group, nil, "", time.Time{})
	change := cells{"attempts": 0, "last_error": nil, "sent_at": spanner.CommitTimestamp, "seq": revived.Seq}
	revived.attributes, revived.FirstSentAt = r.attributes, cmp.Or(r.FirstSentAt, r.SentAt)
	if revived.IsRun = r.IsRun; r.IsRun {
		tx.revivedRuns = append(tx.revivedRuns, r.Key)
	}
	change["first_sent_at"] = revived.FirstSentAt
	if r.Group != "" {
		change["group_id"] = revived.GroupID
	}
	tx.changed[r.Key] = revived
	tx.move(r.Key, claim.Ready, claim.Untimed, change)
}

// Discard deletes a message, and keeps no record of it.
func (tx *Tx) Discard(r *Row) { tx.remove(r) }

// Purge deletes a dead letter. Whoever waits for it must not take it for acknowledged.
func (tx *Tx) Purge(r *Row) {
	tx.remove(r)
	tx.keepDropped(r)
}

// DeadLetters looks at the first n of the wanted messages, which is as many as one commit can change. It
// returns those that had died by a time, and are still dead, in order.
func (tx *Tx) DeadLetters(ctx context.Context, wanted []*claim.Entry, by time.Time) (dead []*Row, n int, err error) {
	rows, err := tx.get(ctx, wanted, query{columns: endColumns})
	for bytes := int64(0); n < len(wanted) && bytes < CommitBytes; n++ {
		if r := rows[wanted[n].Key]; r != nil && r.State == claim.Dead && !r.ChangedAt.After(by) {
			dead, bytes = append(dead, r), bytes+r.Size
		}
	}
	return dead, n, err
}
