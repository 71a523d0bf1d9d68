package queue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
)

// IfExists is a choice for [Message.IfExists].
type IfExists string

// The choices. A key that UniqueFor still keeps is never replaced.
const (
	IfExistsFail    IfExists = "fail"    // the default: the whole transaction fails
	IfExistsSkip    IfExists = "skip"    // the message is not sent
	IfExistsReplace IfExists = "replace" // it takes the place of the other, which is cancelled even if it is running
)

// Sent is what became of a message.
type Sent struct {
	// Key is the sender's key, or the generated one.
	Key string
	// New is false if the key was taken. Then the message was not sent, unless it Replaced the other.
	New, Replaced bool
}

func (m Message) reads() bool {
	return m.IfExists == IfExistsSkip || m.IfExists == IfExistsReplace || m.UniqueFor > 0
}

func (m Message) checkUniqueness() error {
	switch {
	case !slices.Contains([]IfExists{"", IfExistsFail, IfExistsSkip, IfExistsReplace}, m.IfExists):
		return fmt.Errorf("if a key exists, a message can fail, skip or replace, and not %.40q", m.IfExists)
	case m.UniqueFor < 0:
		return errors.New("the time for which the key is unique is negative")
	case m.reads() && m.Key == "":
		return errors.New("uniqueness goes by the key: give one")
	}
	return nil
}

// commitMessages returns how many of the messages fit one commit. One that replaces another also removes it and wakes a third.
func commitMessages(msgs []Message) int {
	if slices.ContainsFunc(msgs, func(m Message) bool { return m.IfExists == IfExistsReplace }) {
		return maxBatch
	}
	return maxCommitMessages
}

// send adds the messages' rows to tx, as far as their keys allow.
func (t table) send(ctx context.Context, tx *spanner.ReadWriteTransaction, msgs []Message, rows []*row) ([]Sent, error) {
	var asked []*row
	for i, m := range msgs {
		if m.reads() {
			asked = append(asked, rows[i])
		}
	}
	if len(asked) == 0 {
		results, copies := make([]Sent, len(rows)), make([]*row, len(rows))
		for i, r := range rows {
			results[i], copies[i] = Sent{Key: r.key, New: true}, new(*r) // the transaction may be tried again
		}
		return results, tx.BufferWrite(t.inserts(parkFollowers(copies)))
	}
	stored, err := t.current(ctx, tx, asked, controlColumns)
	if err != nil {
		return nil, err
	}
	var ms []*spanner.Mutation
	var inserts, leaving []*row
	results, here := make([]Sent, len(msgs)), map[string]bool{}
	for i, m := range msgs {
		r, old := rows[i], stored[m.Key]
		lapsed := old != nil && old.state == taken && old.dueAt.Before(time.Now())
		switch results[i] = (Sent{Key: r.key, New: !m.reads() || !here[r.key] && (old == nil || lapsed)}); {
		case results[i].New:
		case m.IfExists == IfExistsSkip, m.IfExists == IfExistsReplace && !here[r.key] && old.state == taken:
			continue
		case m.IfExists == IfExistsReplace:
			results[i].Replaced = true
			inserts = slices.DeleteFunc(inserts, func(earlier *row) bool { return earlier.key == r.key })
		default:
			return nil, fmt.Errorf("key %q: %w", r.key, ErrDuplicate)
		}
		if m.reads() && old != nil && !here[r.key] {
			ms, leaving = append(ms, t.remove(r.key)), append(leaving, old)
		}
		inserts, here[r.key] = append(inserts, r), true
	}
	wakes, err := t.wakeNext(ctx, tx, leaving)
	if err != nil {
		return nil, err
	}
	// None is parked, since a later call may take away the one ahead of it.
	changes := t.changes(tx)
	for _, r := range inserts {
		changes.put(r.key, stored[r.key], r)
	}
	return results, tx.BufferWrite(slices.Concat(ms, wakes, t.nudgeHolders(leaving), t.inserts(inserts)))
}

// keptKey returns what takes the place of an acknowledged message, or nil if its key is free at once.
func (d *Delivery) keptKey(now time.Time) *row {
	if d.uniqueFor <= 0 {
		return nil
	}
	return &row{key: d.row.key, state: taken, dueAt: d.clock.at(now.Add(d.uniqueFor))}
}

func (t table) keepKey(r *row) *spanner.Mutation {
	hash := keyHash(r.key)
	return spanner.ReplaceMap(t.name, cells{
		"key_hash": hash, "message_key": r.key, "state": r.state, "shard": hash & (shards - 1), "due_at": r.dueAt,
		"sent_at": spanner.CommitTimestamp, "changed_at": spanner.CommitTimestamp, "seq": 0, formatColumn: true,
	})
}
