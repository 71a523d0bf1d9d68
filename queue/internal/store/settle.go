package store

import (
	"context"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Lock reads whole messages that are about to be claimed.
func (tx *Tx) Lock(ctx context.Context, wanted []*claim.Entry) (map[string]*Row, error) {
	return tx.get(ctx, wanted, query{columns: messageColumns, exclusive: true})
}

// Fence reads the claims on messages. Doing so in the transaction that acts on them is what fences a lost claim out.
func (tx *Tx) Fence(ctx context.Context, wanted []*claim.Entry) (map[string]*Row, error) {
	return tx.get(ctx, wanted, query{columns: fenceColumns, tag: "fence"})
}

// Holder is who claims, and until when.
type Holder struct {
	Token int64
	Name  string
	Until time.Time
}

// Expire records in r that nobody settled its last attempt. [Tx.Claim] stores that.
func (r *Row) Expire(reason string, now time.Time) {
	r.errorList = r.failed(reason, now)["errors"].(string)
	r.LastError = reason
}

// Claim gives a locked message to a holder, with the attempts that r has.
func (tx *Tx) Claim(r *Row, h Holder, leads bool) {
	change := cells{"claim": h.Token, "worker": fmt.Sprint(h.Token, " ", h.Name), "attempts": r.Attempts}
	if r.State == claim.Claimed {
		change["last_error"], change["errors"] = r.LastError, r.errorList
	}
	r.Claim, r.IsHead = h.Token, leads && r.GroupID != ""
	if r.IsHead {
		change["is_head"] = true
		tx.raiseGroupFloor(&r.Entry)
	}
	tx.move(r.Key, claim.Claimed, h.Until, change)
}

// Renew makes a lease last until a time.
func (tx *Tx) Renew(r *Row, until time.Time) { tx.update(r.Key, cells{"due_at": until}) }

// Finish says what stays of an acknowledged message.
type Finish struct {
	Now    time.Time
	Worker string
	// Keep is how long it is kept as a finished job, and UniqueFor how long its key stays taken.
	Keep, UniqueFor time.Duration
}

// Ack removes a claimed message.
func (tx *Tx) Ack(r *Row, f Finish) {
	if f.Keep > 0 {
		tx.write(spanner.InsertOrUpdate(tx.finished, append([]string{expiry.name}, finishedColumns...), []any{
			f.Now.Add(f.Keep), keyHash(r.Key), r.Key, r.Payload, r.attributes, r.Size, r.Group, r.SentAt,
			spanner.CommitTimestamp, r.Attempts, r.errorList, "0 " + f.Worker, true,
		}))
	}
	switch {
	case tx.gone(&r.Entry):
	case f.UniqueFor > 0:
		kept := &Row{Entry: claim.Entry{Key: r.Key, State: claim.Taken, DueAt: f.Now.Add(f.UniqueFor)}}
		tx.put(primaryKey(r.Key), claim.Taken, kept.DueAt, cells{"sent_at": spanner.CommitTimestamp})
		tx.leave(r, kept)
	default:
		tx.acked = append(tx.acked, primaryKey(r.Key))
		tx.leave(r, nil)
	}
}

// Bury makes a dead letter of a message.
func (tx *Tx) Bury(r *Row, reason string, now time.Time) {
	change := r.failed(reason, now)
	change["group_id"], change["is_head"] = nil, false
	sentAt := r.SentAt
	if sentAt.IsZero() { // this transaction has inserted it
		sentAt = now
	}
	tx.move(r.Key, claim.Dead, sentAt, change)
	tx.leave(r, &Row{Entry: claim.Entry{Key: r.Key, State: claim.Dead}, Group: r.Group})
}

// GiveBack ends a claim, and makes the message due after a pause. The attempt counts if it has a reason to have failed.
func (tx *Tx) GiveBack(r *Row, failed bool, reason string, now time.Time, pause time.Duration) {
	change := cells{"attempts": r.Attempts - 1}
	if failed {
		change = r.failed(reason, now)
	}
	if pause > 0 {
		tx.move(r.Key, claim.Waiting, now.Add(pause), change)
	} else {
		tx.move(r.Key, claim.Ready, claim.Untimed, change)
	}
}
