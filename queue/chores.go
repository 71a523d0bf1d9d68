package queue

import (
	"cmp"
	"context"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
)

// Whichever receiver sees a schedule that is due, a message sent by SQL or a key whose time is up
// deals with it. The transaction reads the row again, so two that try do it once.

// These bound one transaction.
const (
	maxChores  = maxBatch / 2
	choreBytes = 16 << 20
)

func (r *Receiver) doChores(ctx context.Context) error {
	chores, t, now := r.scanner.chores, r.q.table, r.scanner.clock.spanner
	if len(chores) == 0 {
		return nil
	}
	var keys []spanner.Key
	for _, c := range chores[:fitting(chores, min(maxChores, r.size.get()), choreBytes)] {
		keys = append(keys, spanner.Key{c.hash, c.key})
	}
	var results []Sent
	err := r.transact(ctx, &r.commits, "chores", func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		rows, err := t.read(ctx, tx, spanner.KeySetFromKeys(keys...), append([]string{"key_hash", "changed_at"}, messageColumns...), spanner.ReadOptions{LockHint: sppb.ReadRequest_LOCK_HINT_EXCLUSIVE})
		if err != nil {
			return err
		}
		slices.SortStableFunc(rows, func(a, b *row) int { return a.changedAt.Compare(b.changedAt) })
		var ms []*spanner.Mutation
		var sends []*row
		for _, c := range rows {
			switch due := !c.dueAt.After(now); {
			case c.state == incoming, c.misplaced():
				ms, sends = append(ms, spanner.Delete(t.name, spanner.Key{c.hash, c.key})), append(sends, adopt(c, now))
			case c.state == taken && due:
				ms = append(ms, t.remove(c.key))
			case c.state == scheduled && due:
				next, ticks := r.fire(ctx, c, now, min(maxBatch-len(sends), int(choreBytes/(c.size+1)))/len(rows)+1)
				ms, sends = append(ms, next), append(sends, ticks...)
			}
		}
		msgs, seq := make([]Message, len(sends)), reserveSeq(len(sends))
		for i, s := range sends {
			msgs[i], s.seq = Message{Key: s.key, IfExists: IfExistsSkip}, seq+int64(i)
		}
		if err := tx.BufferWrite(ms); err != nil {
			return err
		}
		if results, err = t.send(ctx, tx, msgs, sends); err != nil {
			return err
		}
		// It dies in this very commit, so that no watcher meets it.
		for i, s := range sends {
			if _, unreadable := s.envelope(); unreadable != nil && results[i].New {
				err = cmp.Or(err, tx.BufferWrite([]*spanner.Mutation{t.insertDead(s, unreadable.Error())}))
			}
		}
		return err
	})
	r.size.record(len(keys), err)
	for _, s := range results {
		if !s.New && err == nil {
			r.log.WarnContext(ctx, "a message from SQL or a schedule was skipped, since its key was taken", "key", s.Key)
		}
	}
	return err
}

// insertDead returns the write that makes a dead letter of a message which the same commit inserts.
func (t table) insertDead(m *row, reason string) *spanner.Mutation {
	return t.move(m.key, dead, untimed, cells{"group_id": nil, "last_error": reason})
}

// adopt returns the message that a row from SQL stands for.
func adopt(in *row, now time.Time) *row {
	m := &row{key: cmp.Or(in.key, randomKey()), payload: in.payload, attributes: in.attributes, group: in.group, state: ready, dueAt: untimed}
	if in.dueAt.After(now) {
		m.state, m.dueAt = waiting, in.dueAt
	}
	if m.size = int64(len(m.key) + len(m.group) + len(m.payload) + len(m.attributes)); m.group != "" {
		m.groupID = groupID(m.group)
	}
	return m
}
