package queue

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/observe"
	"github.com/spez/spez/queue/internal/store"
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

// Stats counts the messages, in time proportional to their number. It takes no locks.
// For a count that recurs use [Queue.StatsUpTo], which also skips what was deleted.
func (q *Queue) Stats(ctx context.Context) (Stats, error) { return q.count(ctx, 0) }

// StatsUpTo is like [Queue.Stats], and stops each count at a limit, which bounds its time. OldestDue is exact.
func (q *Queue) StatsUpTo(ctx context.Context, limit int) (Stats, error) {
	if limit < 1 {
		return Stats{}, q.store.Wrap("stats", errors.New("the limit must be at least 1"))
	}
	return q.count(ctx, limit)
}

func (q *Queue) count(ctx context.Context, limit int) (s Stats, err error) {
	v, err := q.view(ctx, limit > 0)
	if err == nil {
		s, err = statsOf(ctx, v, limit)
	}
	return s, q.store.Explain(ctx, "stats", err)
}

// view returns the queue as of now, with its lanes.
func (q *Queue) view(ctx context.Context, floors bool) (store.View, error) {
	v, err := q.store.View(ctx, floors)
	if err != nil {
		return v, err
	}
	return v.WithLanes(ctx)
}

func statsOf(ctx context.Context, v store.View, limit int) (Stats, error) {
	// What was sent by SQL counts, though it is no message yet.
	withSQL := func(sel store.Selection) store.Selection {
		sel.States = append([]claim.State{claim.Incoming}, sel.States...)
		return sel
	}
	counts, err := v.Count(ctx, limit, withSQL(selections[StateDue]), withSQL(selections[StateDelayed]),
		selections[StateBlocked], selections[StateInFlight], selections[StateDead])
	if err != nil {
		return Stats{}, err
	}
	return Stats{
		Time: v.At, Due: counts[0].N, Delayed: counts[1].N, Blocked: counts[2].N, InFlight: counts[3].N,
		Dead:      counts[4].N,
		OldestDue: v.At.Sub(counts[0].Oldest),
		Capped:    slices.ContainsFunc(counts, func(c store.Count) bool { return c.Capped }),
	}, nil
}

// ObserveDepth reports [Queue.StatsUpTo] 10,000, and the queue's other gauges, until stop is called. It
// counts only when metrics are collected, and at most every ten seconds. While a slow count goes on, the
// gauges show the one before. A running receiver does this itself; call it in a sender to see a queue
// that has lost all its receivers.
func (q *Queue) ObserveDepth() (stop func(), err error) {
	stop, err = q.tel.Depth(q.log, q.depth)
	return stop, q.store.Wrap("observe depth", err)
}

func (q *Queue) depth(ctx context.Context) (observe.Depth, error) {
	v, err := q.view(ctx, true)
	if err != nil {
		return observe.Depth{}, err
	}
	s, countErr := statsOf(ctx, v, observe.CountLimit)
	workers, workersErr := v.Workers(ctx)
	overdue, overdueErr := v.Overdue(ctx, v.At.Add(-overdueAfter), observe.CountLimit)
	unknown, unknownErr := unknownKinds(ctx, v, workers)
	tenants := map[string]bool{"": true}
	for _, l := range v.Lanes {
		tenants[l.Tenant] = true
	}
	return observe.Depth{
		ByState: map[string]int64{
			"due": s.Due, "delayed": s.Delayed, "blocked": s.Blocked, "in_flight": s.InFlight, "dead": s.Dead,
		},
		Capped: s.Capped, OldestDue: s.OldestDue, Workers: len(workers), OverdueSchedules: overdue,
		Tenants: len(tenants) - 1, UnknownKinds: len(unknown),
	}, cmp.Or(countErr, workersErr, overdueErr, unknownErr)
}

// WorkerStatus is a receiver that has said within the last 45 seconds that it is running.
// One that only calls [Receiver.Claim], or runs Once, does not say so.
type WorkerStatus struct {
	// Name is its [ReceiverConfig.Name].
	Name string
	// Kinds are those that it has handlers for. It is nil for a [Receiver], which takes any.
	Kinds []string
	// Idle says that it had room for a job at SeenAt.
	Idle              bool
	StartedAt, SeenAt time.Time
}

// Workers returns the queue's live receivers, by name.
func (q *Queue) Workers(ctx context.Context) (all []WorkerStatus, err error) {
	workers, err := q.store.Latest().Workers(ctx)
	for _, w := range workers {
		all = append(all, WorkerStatus{w.Name, w.Kinds, w.Idle, w.StartedAt, w.SeenAt})
	}
	slices.SortStableFunc(all, func(a, b WorkerStatus) int { return strings.Compare(a.Name, b.Name) })
	return all, q.store.Explain(ctx, "list workers", err)
}
