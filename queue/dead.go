package queue

import (
	"context"
	"errors"
	"iter"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

// DeadLetter is a message that failed for good. It keeps its key, and no longer
// holds up its group.
type DeadLetter struct {
	Envelope
	// Attempts is how many were made.
	Attempts int
	// LastError is why the last one failed.
	LastError string
	// DiedAt is when the message became a dead letter.
	DiedAt time.Time
}

// DeadLetters yields the dead letters as of the call, oldest send first. An
// error ends the sequence.
func (q *Queue) DeadLetters(ctx context.Context) iter.Seq2[DeadLetter, error] {
	return func(yield func(DeadLetter, error) bool) {
		errEnough := errors.New("the caller has seen enough")
		err := q.eachDeadPage(ctx, func(v store.View, page []*claim.Entry) error {
			rows, err := v.Messages(ctx, page, false)
			for _, r := range rows {
				if err == nil && !yield(DeadLetter{envelopeOf(r), int(r.Attempts), r.LastError, r.ChangedAt}, nil) {
					return errEnough
				}
			}
			return err
		})
		if err != nil && !errors.Is(err, errEnough) {
			yield(DeadLetter{}, q.store.Explain(ctx, "list dead letters", err))
		}
	}
}

// Redrive makes the dead letters with these keys due again, with all their
// attempts, at the tail of their groups and in the order given. It ignores other
// keys. It returns how many it redrove, also when it fails part way.
func (q *Queue) Redrive(ctx context.Context, keys ...string) (int, error) {
	return q.changeDead(ctx, store.Keyed(keys...), store.Never, (*store.Tx).Redrive)
}

// RedriveAll redrives all that [Queue.DeadLetters] would yield, in that order.
func (q *Queue) RedriveAll(ctx context.Context) (int, error) { return q.RedriveUpTo(ctx, store.Never) }

// RedriveUpTo is like [Queue.RedriveAll] for those that had died by t, such as the Time of some [Stats].
func (q *Queue) RedriveUpTo(ctx context.Context, t time.Time) (int, error) {
	return q.changeAllDead(ctx, t, (*store.Tx).Redrive)
}

// Purge deletes the dead letters with these keys, and ignores other keys. It
// returns how many it deleted, also when it fails part way.
func (q *Queue) Purge(ctx context.Context, keys ...string) (int, error) {
	return q.changeDead(ctx, store.Keyed(keys...), store.Never, (*store.Tx).Purge)
}

// PurgeAll deletes all that [Queue.DeadLetters] would yield.
func (q *Queue) PurgeAll(ctx context.Context) (int, error) { return q.PurgeUpTo(ctx, store.Never) }

// PurgeUpTo is like [Queue.PurgeAll] for those that had died by t, such as the Time of some [Stats].
func (q *Queue) PurgeUpTo(ctx context.Context, t time.Time) (int, error) {
	return q.changeAllDead(ctx, t, (*store.Tx).Purge)
}

func (q *Queue) eachDeadPage(ctx context.Context, f func(store.View, []*claim.Entry) error) error {
	v, err := q.store.View(ctx, false)
	var after *claim.Entry
	for more := true; more && err == nil; {
		var page []*claim.Entry
		page, more, err = store.Page(v.Entries(ctx, selections[StateDead], after, claim.MaxBatch), claim.MaxBatch)
		if err == nil && len(page) > 0 {
			after = page[len(page)-1]
			err = f(v, page)
		}
	}
	return err
}

func (q *Queue) changeAllDead(
	ctx context.Context, by time.Time, act func(*store.Tx, *store.Row),
) (total int, err error) {
	err = q.eachDeadPage(ctx, func(v store.View, page []*claim.Entry) error {
		if v.At.Before(by) { // a key that was listed may have died again since
			by = v.At
		}
		n, err := q.changeDead(ctx, page, by, act)
		total += n
		return err
	})
	return total, q.store.Explain(ctx, "dead letters", err)
}

// changeDead acts on those of the wanted messages that had died by a time.
func (q *Queue) changeDead(
	ctx context.Context, wanted []*claim.Entry, by time.Time, act func(*store.Tx, *store.Row),
) (total int, err error) {
	for most := claim.MaxBatch; len(wanted) > 0; {
		var dead []*store.Row
		var n int
		err := q.commit(ctx, "dead", func(ctx context.Context, tx *store.Tx) (err error) {
			dead, n, err = tx.DeadLetters(ctx, wanted[:min(len(wanted), most)], by)
			for _, r := range dead {
				act(tx, r)
			}
			return err
		})
		if spanner.ErrCode(err) == codes.InvalidArgument && n > 1 { // a run's children can make the commit too large
			most = n / 2
			continue
		} else if err != nil {
			return total, err
		}
		total, wanted = total+len(dead), wanted[n:]
	}
	return total, nil
}
