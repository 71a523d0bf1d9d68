package store

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Outgoing is a message to send, and what to do if its key is taken.
type Outgoing struct {
	*Row
	// ReadKey looks whether the key is taken. Without it, one that is fails the commit.
	ReadKey, Skip, Replace bool
}

// Sent is what became of a message.
type Sent struct {
	Key           string
	New, Replaced bool
}

// Send adds messages, as far as their keys allow. It makes no call unless one has ReadKey.
func (tx *Tx) Send(ctx context.Context, msgs []Outgoing) ([]Sent, error) {
	var checked []*claim.Entry
	for _, m := range msgs {
		if m.ReadKey {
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
		results[i] = Sent{Key: m.Key, New: !m.ReadKey || old == nil || kept && old.Due(time.Now())}
		switch {
		case results[i].New:
		case m.Skip, m.Replace && kept:
			continue
		case m.Replace:
			results[i].Replaced = true
		default:
			return nil, fmt.Errorf("key %q: %w", m.Key, ErrDuplicate)
		}
		if m.ReadKey && old != nil {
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
