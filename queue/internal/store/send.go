package store

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/queue/internal/claim"
)

// Outgoing is a message to send, and what to do if its key is taken.
type Outgoing struct {
	*Row
	// Check reads the key first. Without it, a key that is taken fails the commit.
	Check, Skip, Replace bool
}

// Sent is what became of a message.
type Sent struct {
	Key           string
	New, Replaced bool
}

// Send adds messages, as far as their keys allow. It makes no call unless one has Check.
func (tx *Tx) Send(ctx context.Context, msgs []Outgoing) ([]Sent, error) {
	var checked []*claim.Entry
	for _, m := range msgs {
		if m.Check {
			checked = append(checked, &m.Entry)
		}
	}
	stored, err := tx.status(ctx, checked)
	if err != nil {
		return nil, err
	}
	results, groups := make([]Sent, len(msgs)), map[string]bool{}
	for i, m := range msgs {
		old, written := tx.written(m.Key)
		if !written {
			old = stored[m.Key]
		}
		kept := old != nil && old.State == claim.KeptKey
		results[i] = Sent{Key: m.Key, New: !m.Check || old == nil || kept && old.Due(time.Now())}
		switch {
		case results[i].New:
		case m.Skip, m.Replace && kept:
			continue
		case m.Replace:
			results[i].Replaced = true
		default:
			return nil, fmt.Errorf("key %q: %w", m.Key, ErrDuplicate)
		}
		if m.Check && old != nil {
			tx.remove(old)
		}
		r := *m.Row // the transaction may be tried again
		// One that follows another of its group in the same commit is parked at once, which spares a receiver the
		// write.
		if r.GroupID != "" && groups[r.GroupID] && r.State != claim.Waiting {
			r.State = claim.Parked
		}
		// By SQL a bell could not be rewritten after this insert, so a receiver is left to move it to its lane.
		if tx.sqlTx != nil && r.State == claim.InLane {
			r.State = claim.Ready
		}
		groups[r.GroupID] = true
		tx.insert(&r)
	}
	return results, nil
}

func (tx *Tx) insert(r *Row) {
	tx.writes = append(tx.writes, tx.insertion(r))
	if r.State == claim.InLane {
		tx.ring(claim.LaneName{Tenant: r.Tenant})
	}
	noted := *r
	noted.Payload = nil // a journal outlives its transaction until the next collection
	tx.changed[r.Key] = &noted
}

var insertColumns = slices.Concat(
	strings.Fields("key_hash message_key payload attributes size sent_at seq state shard due_at changed_at"),
	[]string{senderColumn, formatColumn})

func (t Tables) insertion(r *Row) write {
	hash := keyHash(r.Key)
	shard := hash & (shards - 1)
	if r.State == claim.InLane {
		shard = LaneID(claim.LaneName{Tenant: r.Tenant})
	}
	w := write{verb: insert, table: t.messages, columns: slices.Clip(insertColumns), values: []any{
		hash, r.Key, r.Payload, r.attributes, r.Size, spanner.CommitTimestamp, r.Seq,
		string(r.State), shard, r.DueAt, spanner.CommitTimestamp, true, true,
	}}
	if r.GroupID != "" {
		w.columns, w.values = append(w.columns, "group_key", "group_id"), append(w.values, r.Group, r.GroupID)
	}
	if r.Tenant != "" {
		w.columns, w.values = append(w.columns, "tenant"), append(w.values, r.Tenant)
	}
	return w
}

// Inserts returns the mutations that add messages, for a commit that the caller makes.
func (t Tables) Inserts(rows ...*Row) []*spanner.Mutation {
	var writes []write
	rung := map[string]bool{}
	for _, r := range rows {
		writes = append(writes, t.insertion(r))
		if r.State == claim.InLane && !rung[r.Tenant] {
			rung[r.Tenant] = true
			writes = append(writes, t.bell(claim.LaneName{Tenant: r.Tenant}))
		}
	}
	return mutations(writes)
}

// SendBytes returns how many bytes of messages one commit takes: 64 MiB, or half of that if a change stream
// records a copy of each. It asks Spanner only if these rows need more than the half.
func (s *Store) SendBytes(ctx context.Context, rows []*claim.Entry) (int64, error) {
	const most = 64 << 20
	if claim.Fitting(rows, len(rows), most/2) == len(rows) {
		return most / 2, nil
	}
	d, err := s.Dialect(ctx)
	if err != nil {
		return 0, err
	}
	named, err := s.catalog(ctx, "change_stream_name", "change_stream_tables", s.messages)
	if err != nil {
		return 0, err
	}
	all, err := s.texts(ctx, d.Statement(
		"SELECT change_stream_name FROM information_schema.change_streams AS s WHERE "+
			d.Pick("s.`ALL`", `s."all" = 'YES'`)))
	if len(named)+len(all) > 0 {
		return most / 2, err
	}
	return most, err
}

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

// Purge deletes a message, and keeps no record of it.
func (tx *Tx) Purge(r *Row) { tx.remove(r) }

// DeadLetters returns those of the wanted messages that had died by a time, and are still dead, in order.
func (tx *Tx) DeadLetters(ctx context.Context, wanted []*claim.Entry, by time.Time) (dead []*Row, err error) {
	rows, err := tx.get(ctx, wanted, query{columns: endColumns})
	for _, e := range wanted {
		if r := rows[e.Key]; r != nil && r.State == claim.Dead && !r.ChangedAt.After(by) {
			dead = append(dead, r)
		}
	}
	return dead, err
}

func isNotFound(err error) bool { return spanner.ErrCode(err) == codes.NotFound }
