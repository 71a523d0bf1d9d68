package store

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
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

// FenceLeases is [Tx.Fence] for renewals. It reads when each lease ends, so two renewals of one take turns.
func (tx *Tx) FenceLeases(ctx context.Context, wanted []*claim.Entry) (map[string]*Row, error) {
	return tx.get(ctx, wanted, query{columns: leaseColumns, tag: "fence"})
}

// Holder is who claims, and until when.
type Holder struct {
	Token int64
	// Worker is a name after the token, as [Row.Worker] reads it.
	Worker string
	Until  time.Time
}

// NewHolder returns a Holder with a new token.
func NewHolder(name string, until time.Time) Holder {
	token := rand.Int64() | 1
	return Holder{Token: token, Worker: fmt.Sprint(token, " ", name), Until: until}
}

// Expire records in r that nobody settled its last attempt. [Tx.Claim] stores that.
func (r *Row) Expire(reason string, now time.Time) {
	r.errorList = r.failed(reason, now)["errors"].(string)
	r.LastError = reason
}

// Claim gives a locked message to a holder, with the attempts that r has. leads says that
// nothing is ahead of it in its group.
func (tx *Tx) Claim(r *Row, h Holder, leads bool) {
	change := cells{"claim": h.Token, "worker": h.Worker, "attempts": r.Attempts}
	if r.State == claim.Claimed {
		change["last_error"], change["errors"] = r.LastError, r.errorList
	}
	if r.Progress != "" {
		change["progress"] = nil
	}
	r.Claim, r.IsHead = h.Token, leads && r.GroupID != ""
	if r.IsHead {
		change["is_head"] = true
		tx.raiseGroupFloor(&r.Entry)
	}
	tx.move(r.Key, claim.Claimed, h.Until, r.leaveLane(change))
}

// Renew makes a lease that [Tx.FenceLeases] has read last at least until a time.
func (tx *Tx) Renew(r *Row, until time.Time) {
	tx.update(r.Key, cells{"due_at": later(until, r.DueAt)})
}

// Report stores how far a handler has got.
func (tx *Tx) Report(r *Row, progress string) { tx.update(r.Key, cells{"progress": progress}) }

// Outcome is how a job in the table of finished ones ended. It is empty after an acknowledgement.
type Outcome string

const (
	// Cancelled is a job that was cancelled while finished ones were kept.
	Cancelled Outcome = "cancelled"
	// Dropped is one that was purged, or cancelled while they were not. It is there only to tell whoever waits for it.
	Dropped     Outcome = "dropped"
	droppedKeep         = time.Hour
	// resultKeep is how long a job with a result is kept, unless the controls say.
	resultKeep = 24 * time.Hour
)

// Finish says what stays of an acknowledged message.
type Finish struct {
	Now    time.Time
	Worker string
	Result []byte
	// Keep is how long it is kept as a finished job, and UniqueFor how long its key stays taken.
	Keep, UniqueFor time.Duration
}

// keep stores a job that has ended, in place of any earlier one with its key.
func (tx *Tx) keep(r *Row, outcome Outcome, f Finish) {
	tx.writeRow(replace, tx.finished, cells{
		"key_hash": keyHash(r.Key), "message_key": r.Key, "payload": r.Payload, "attributes": r.attributes,
		"size": r.Size + int64(len(f.Result)), "group_key": r.Group, "sent_at": r.SentAt,
		"changed_at": spanner.CommitTimestamp, "attempts": r.Attempts, "errors": r.errorList, "worker": "0 " + f.Worker,
		"result": f.Result, "outcome": string(outcome), expiry.name: f.Now.Add(f.Keep), senderColumn: true,
	})
}

// keepCancelled keeps cancelled messages as finished ones are kept, as many as a commit has room for.
func (tx *Tx) keepCancelled(ctx context.Context, rows []*Row) error {
	rows = slices.DeleteFunc(rows, func(r *Row) bool { return r.SentAt.IsZero() }) // nobody has seen those
	if len(rows) == 0 {
		return nil
	}
	c, err := tx.Latest().Controls(ctx)
	var whole map[string]*Row
	keepFor := func(r *Row) time.Duration {
		if r.IsRun { // as one that finishes is, for its result
			return cmp.Or(c.Keep, resultKeep)
		}
		return c.Keep
	}
	entries := Entries(slices.DeleteFunc(slices.Clone(rows), func(r *Row) bool { return keepFor(r) == 0 }))
	if err == nil && len(entries) > 0 {
		whole, err = tx.Lock(ctx, entries[:claim.Fitting(entries, len(entries), CommitBytes)])
	}
	for _, r := range rows {
		if f := (Finish{Now: time.Now(), Keep: keepFor(r)}); f.Keep > 0 {
			tx.keep(cmp.Or(whole[r.Key], r), Cancelled, f)
			tx.endRunAs(r, runEnd{failure: "it was cancelled", keepUntil: f.Now.Add(f.Keep)})
		} else {
			tx.keepDropped(r)
		}
	}
	return err
}

func (tx *Tx) keepDropped(r *Row) {
	tx.keep(&Row{Entry: r.Entry}, Dropped, Finish{Now: time.Now(), Keep: droppedKeep})
}

// Ack removes a claimed message.
func (tx *Tx) Ack(r *Row, f Finish) {
	if f.Result != nil {
		f.Keep = cmp.Or(f.Keep, resultKeep)
	}
	if f.Keep > 0 {
		tx.keep(r, "", f)
	}
	switch {
	case tx.gone(&r.Entry):
	case f.UniqueFor > 0:
		kept := &Row{Entry: claim.Entry{Key: r.Key, State: claim.KeptKey, DueAt: f.Now.Add(f.UniqueFor)}}
		tx.put(primaryKey(r.Key), claim.KeptKey, kept.DueAt, cells{
			"sent_at": spanner.CommitTimestamp, "shard": keyHash(r.Key) & (shards - 1),
		})
		tx.leave(r, kept)
	default:
		tx.deleteMessage(r.Key)
		tx.leave(r, nil)
	}
	tx.endRunAs(r, runEnd{result: f.Result, keepUntil: f.Now.Add(f.Keep)})
}

// Bury makes a dead letter of a message.
func (tx *Tx) Bury(r *Row, reason string, now time.Time) {
	change := r.failed(reason, now)
	if r.Dying { // that failure is on record
		change = cells{"dying": nil}
	}
	change["group_id"], change["is_head"] = nil, false
	sentAt := r.SentAt
	if sentAt.IsZero() { // this transaction has inserted it
		sentAt = now
	}
	tx.move(r.Key, claim.Dead, sentAt, r.leaveLane(change))
	dead := &Row{Group: r.Group, IsRun: r.IsRun, attributes: r.attributes, FirstSentAt: cmp.Or(r.FirstSentAt, r.SentAt)}
	dead.Key, dead.State = r.Key, claim.Dead
	tx.leave(r, dead)
	tx.endRunAs(r, runEnd{failure: cmp.Or(reason, "it died"), dead: true})
}

// Reprieve puts off the death of a message whose kind's hook has failed. It will not be handled again.
func (tx *Tx) Reprieve(r *Row, reason string, now time.Time, pause time.Duration) {
	change := cells{}
	if !r.Dying {
		change = r.failed(reason, now)
	}
	change["dying"] = true
	tx.move(r.Key, claim.Waiting, now.Add(pause), change)
}

// GiveBack ends a claim, and makes the message due after a pause. The attempt counts only if it failed.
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
