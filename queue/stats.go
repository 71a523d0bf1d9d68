package queue

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"
)

// Stats counts a queue's messages at one moment.
type Stats struct {
	// Time is that moment, by Spanner's clock.
	Time time.Time
	// Due messages wait only for a receiver. They include those whose lease has run
	// out, and blocked ones that no receiver has looked at yet.
	Due int64
	// Delayed messages wait for their delivery time, a backoff or a snooze.
	Delayed int64
	// Blocked messages wait for an earlier one of their group.
	Blocked int64
	// InFlight messages are held by a receiver.
	InFlight int64
	// Dead counts the dead letters.
	Dead int64
	// OldestDue is how long the longest-waiting due message has been due.
	OldestDue time.Duration
	// Capped says that [Queue.StatsUpTo] stopped counting. Each count that equals its limit may be higher.
	Capped bool
}

// Pending returns the number of messages that are not dead letters.
func (s Stats) Pending() int64 { return s.Due + s.Delayed + s.Blocked + s.InFlight }

// Stats counts the messages, in time proportional to their number. It takes no
// locks.
func (q *Queue) Stats(ctx context.Context) (Stats, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	s, err := q.stats(ctx)
	return s, q.explain(ctx, "stats", err)
}

func (q *Queue) stats(ctx context.Context) (Stats, error) {
	d, err := q.dialect(ctx)
	if err != nil {
		return Stats{}, err
	}
	now, err := q.now(ctx)
	if err != nil {
		return Stats{}, err
	}
	stmt := d.Statement(`SELECT m.state, COUNT(*), COUNT(CASE WHEN m.due_at <= @p1 THEN 1 END), MIN(m.due_at), MIN(m.changed_at)
		FROM `+d.Quote(q.table.name)+` AS m WHERE m.state IS NOT NULL GROUP BY m.state`, now.spanner)
	s := Stats{Time: now.spanner}
	tx := q.client.Single().WithTimestampBound(spanner.ReadTimestamp(s.Time))
	err = tx.QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-queue-stats"}).Do(func(src *spanner.Row) error {
		var oldest row
		var all, due int64
		if err := src.Columns(&oldest.state, &all, &due, &oldest.dueAt, &oldest.changedAt); err != nil {
			return err
		}
		switch oldest.state {
		case controlling, scheduled, taken:
			due = 0
		case incoming:
			s.Delayed += all - due
		case parked:
			s.Blocked, due = all, 0
		case dead:
			s.Dead, due = all, 0
		case waiting:
			s.Delayed += all - due
		case claimed:
			s.InFlight = all - due
		}
		if due > 0 {
			s.Due, s.OldestDue = s.Due+due, max(s.OldestDue, s.Time.Sub(oldest.dueSince()))
		}
		return nil
	})
	return s, err
}

// StatsUpTo is like [Queue.Stats], and stops each count at a limit, which bounds its time. OldestDue is exact.
func (q *Queue) StatsUpTo(ctx context.Context, limit int) (Stats, error) {
	if limit < 1 {
		return Stats{}, q.wrap("stats", errors.New("the limit must be at least 1"))
	}
	s, err := q.statsUpTo(ctx, limit)
	return s, q.explain(ctx, "stats", err)
}

func (q *Queue) statsUpTo(ctx context.Context, limit int) (Stats, error) {
	now, err := q.now(ctx)
	if err != nil {
		return Stats{}, err
	}
	s, tx := Stats{Time: now.spanner}, snapshot{q.client, now.spanner}
	var mu sync.Mutex
	read := func(ranges []spanner.KeySet, limit int, timed bool) (int, error) {
		columns := []string{"shard"}
		if timed {
			columns = []string{"state", "due_at", "changed_at"}
		}
		rows, err := q.table.read(ctx, tx, spanner.KeySets(ranges...), columns, spanner.ReadOptions{Index: q.table.byState, Limit: limit, RequestTag: "spez-queue-stats"})
		mu.Lock()
		defer mu.Unlock()
		for i := 0; timed && i < len(rows); i++ {
			s.OldestDue = max(s.OldestDue, s.Time.Sub(rows[i].dueSince()))
		}
		s.Capped = s.Capped || len(rows) == limit
		return len(rows), err
	}
	var reads errgroup.Group
	reads.SetLimit(shards)
	for state, count := range map[State]*int64{StateDue: &s.Due, StateDelayed: &s.Delayed, StateBlocked: &s.Blocked, StateInFlight: &s.InFlight, StateDead: &s.Dead} {
		reads.Go(func() error {
			n, err := read(counted(state, s.Time), limit+1, state == StateDue)
			*count = int64(min(n, limit))
			return err
		})
	}
	if err := reads.Wait(); err != nil || s.Due < int64(limit) || !s.Capped {
		return s, err
	}
	// Each range has its oldest first.
	for keys := range slices.Chunk(counted(StateDue, s.Time), 1) {
		reads.Go(func() error {
			_, err := read(keys, 1, true)
			return err
		})
	}
	return s, reads.Wait()
}

// counted returns the ranges of the state index that count as a state. They include what was sent by SQL, and is no message yet.
func counted(state State, now time.Time) (ranges []spanner.KeySet) {
	stored := storedAs[state]
	if state == StateDue || state == StateDelayed {
		stored = append([]string{incoming}, stored...)
	}
	for _, stored := range stored {
		for shard := range int64(shards) {
			ranges = append(ranges, stateRange(state, stored, shard, now))
		}
	}
	return ranges
}
