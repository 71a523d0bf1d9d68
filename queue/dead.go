package queue

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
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

// pageBytes bounds the payloads that a listing holds at one time.
const pageBytes = 16 << 20

// DeadLetters yields the dead letters as of the call, oldest send first. An
// error ends the sequence.
func (q *Queue) DeadLetters(ctx context.Context) iter.Seq2[DeadLetter, error] {
	return func(yield func(DeadLetter, error) bool) {
		errBreak := errors.New("the caller has seen enough")
		err := q.eachDeadPage(ctx, func(tx reader, page []*row) error {
			rows, err := q.table.get(ctx, tx, page, messageColumns, spanner.ReadOptions{})
			if err != nil {
				return err
			}
			for _, entry := range page {
				r := rows[entry.key]
				e, _ := r.envelope() // if the attributes are unreadable, LastError says so
				if !yield(DeadLetter{Envelope: e, Attempts: int(r.attempts), LastError: r.lastError, DiedAt: entry.changedAt}, nil) {
					return errBreak
				}
			}
			return nil
		})
		if err != nil && !errors.Is(err, errBreak) {
			yield(DeadLetter{}, q.explain(ctx, "list dead letters", err))
		}
	}
}

// Redrive makes the dead letters with these keys due again, with all their
// attempts, at the tail of their groups and in the order given. It ignores other
// keys. It returns how many it redrove, also when it fails part way.
func (q *Queue) Redrive(ctx context.Context, keys ...string) (int, error) {
	n, err := q.changeDead(ctx, rowsWithKeys(keys), q.table.revive)
	q.wakeReceivers()
	return n, q.explain(ctx, "redrive", err)
}

// RedriveAll redrives all that [Queue.DeadLetters] would yield, in that order.
func (q *Queue) RedriveAll(ctx context.Context) (int, error) {
	n, err := q.changeAllDead(ctx, q.table.revive)
	q.wakeReceivers()
	return n, q.explain(ctx, "redrive", err)
}

// Purge deletes the dead letters with these keys, and ignores other keys. It
// returns how many it deleted, also when it fails part way.
func (q *Queue) Purge(ctx context.Context, keys ...string) (int, error) {
	n, err := q.changeDead(ctx, rowsWithKeys(keys), q.table.discard)
	return n, q.explain(ctx, "purge", err)
}

// PurgeAll deletes all that [Queue.DeadLetters] would yield.
func (q *Queue) PurgeAll(ctx context.Context) (int, error) {
	n, err := q.changeAllDead(ctx, q.table.discard)
	return n, q.explain(ctx, "purge", err)
}

func (t table) revive(r *row) *spanner.Mutation {
	change := cells{"attempts": 0, "last_error": nil, "sent_at": spanner.CommitTimestamp, "seq": reserveSeq(1)}
	if r.group != "" {
		change["group_id"] = groupID(r.group)
	}
	return t.move(r.key, ready, untimed, change)
}

func (t table) discard(r *row) *spanner.Mutation { return t.remove(r.key) }

func (q *Queue) changeAllDead(ctx context.Context, change func(*row) *spanner.Mutation) (total int, err error) {
	err = q.eachDeadPage(ctx, func(_ reader, page []*row) error {
		n, err := q.changeDead(ctx, page, change)
		total += n
		return err
	})
	return total, err
}

// changeDead applies change to those of rows that are dead letters.
func (q *Queue) changeDead(ctx context.Context, rows []*row, change func(*row) *spanner.Mutation) (total int, err error) {
	for batch := range slices.Chunk(rows, maxBatch) {
		var ms []*spanner.Mutation
		err := q.transact(ctx, "dead", func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			current, err := q.table.get(ctx, tx, batch, []string{"message_key", "state", "group_key", formatColumn}, spanner.ReadOptions{})
			if err != nil {
				return err
			}
			ms = nil
			for _, wanted := range batch {
				if r := current[wanted.key]; r != nil && r.state == dead {
					ms = append(ms, change(r))
				}
			}
			return tx.BufferWrite(ms)
		})
		if err != nil {
			return total, err
		}
		total += len(ms)
	}
	return total, nil
}

// eachDeadPage merges the shards' dead letters from one snapshot, and calls f
// with their index entries a page at a time.
func (q *Queue) eachDeadPage(ctx context.Context, f func(tx reader, page []*row) error) error {
	if _, err := q.now(ctx); err != nil { // the index alone does not show the format
		return err
	}
	tx := q.client.ReadOnlyTransaction()
	defer tx.Close()
	var streams []*deadStream
	for shard := range shards {
		s := &deadStream{table: q.table, tx: tx, shard: shard}
		if err := s.fill(ctx); err != nil {
			return err
		}
		streams = append(streams, s)
	}
	var page []*row
	var bytes int64
	for {
		streams = slices.DeleteFunc(streams, func(s *deadStream) bool { return len(s.rows) == 0 })
		if len(page) > 0 && (len(streams) == 0 || len(page) == maxBatch || bytes >= pageBytes) {
			if err := f(tx, page); err != nil {
				return err
			}
			page, bytes = nil, 0
		}
		if len(streams) == 0 {
			return nil
		}
		s := slices.MinFunc(streams, func(a, b *deadStream) int { return deadOrder(a.rows[0], b.rows[0]) })
		page, bytes, s.rows = append(page, s.rows[0]), bytes+s.rows[0].size, s.rows[1:]
		if err := s.fill(ctx); err != nil {
			return err
		}
	}
}

// deadOrder is the index's order. A group's messages die in the order sent, so it
// keeps that order also among those of one commit.
func deadOrder(a, b *row) int {
	return cmp.Or(a.dueAt.Compare(b.dueAt), a.changedAt.Compare(b.changedAt), cmp.Compare(a.seq, b.seq))
}

// deadStream pages through one shard's dead letters.
type deadStream struct {
	table table
	tx    reader
	shard int
	rows  []*row
	last  *row
	done  bool
}

// fill reads the next page if the current one is used up.
func (s *deadStream) fill(ctx context.Context) (err error) {
	if len(s.rows) > 0 || s.done {
		return nil
	}
	keys := spanner.Key{dead, s.shard}.AsPrefix()
	if l := s.last; l != nil {
		keys.Start, keys.Kind = spanner.Key{dead, s.shard, l.dueAt, l.changedAt, l.seq}, spanner.OpenClosed
	}
	const limit = maxBatch / 8
	s.rows, err = s.table.read(ctx, s.tx, keys, stateIndexColumns, spanner.ReadOptions{Index: s.table.byState, Limit: limit})
	if s.done = len(s.rows) < limit; !s.done {
		s.last = s.rows[limit-1]
	}
	return err
}
