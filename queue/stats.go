package queue

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"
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
		case parked:
			s.Blocked, due = all, 0
		case dead:
			s.Dead, due = all, 0
		case waiting:
			s.Delayed = all - due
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
