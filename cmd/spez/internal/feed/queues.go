package feed

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/queue"
)

const (
	// parallelism bounds the feeds or queues that are read at once.
	parallelism = 8
	// countCap is where the console stops counting. The page knows it too.
	countCap = 1000
)

// each returns what read makes of each element, several at once.
func each[E, R any](all []E, read func(E) R) []R {
	var group errgroup.Group
	group.SetLimit(parallelism)
	results := make([]R, len(all))
	for i, e := range all {
		group.Go(func() error { results[i] = read(e); return nil })
	}
	_ = group.Wait() // nothing returns an error
	return results
}

// Depth returns a queue's counts, pause and limits as the commands and the console show them.
func Depth(name string, s queue.Stats, c queue.Controls) admin.Queue {
	return admin.Queue{
		Name: name, Due: s.Due, Delayed: s.Delayed, Blocked: s.Blocked, InFlight: s.InFlight, Dead: s.Dead,
		OldestDueSeconds: s.OldestDue.Seconds(), Capped: s.Capped, CountedAt: s.Time,
		Paused: c.Paused, PausedSince: c.PausedSince, KeepSeconds: c.Keep.Seconds(),
		RateLimit: perSecond(c.Rate, c.Per), InFlightLimit: c.InFlight,
		TenantRateLimit: perSecond(c.PerTenant.Rate, c.PerTenant.Per), TenantInFlightLimit: c.PerTenant.InFlight,
	}
}

func perSecond(n int, per time.Duration) float64 {
	return float64(n) / cmp.Or(per, time.Second).Seconds()
}

// addWorkers counts a queue's workers, and the kinds and schedules that lack one.
func addWorkers(ctx context.Context, q *queue.Queue, d *admin.Queue) error {
	workers, workersErr := q.Workers(ctx)
	unknown, kindsErr := q.UnknownKinds(ctx)
	schedules, schedulesErr := schedulesOf(ctx, q)
	d.Workers, d.UnknownKinds = len(workers), len(unknown)
	if len(unknown) > 0 {
		d.UnknownSince = d.CountedAt.Add(-unknown[0].OldestDue).Truncate(time.Second)
	}
	for _, s := range schedules {
		if s.Overdue {
			d.OverdueSchedules++
			d.OverdueSince = schedules[0].Next
		}
	}
	return cmp.Or(workersErr, kindsErr, schedulesErr)
}

// depths counts each state up to a limit, or with 0 exactly. It marks a queue that cannot be read, and goes on.
func depths(ctx context.Context, queues []*queue.Queue, limit int) []admin.Queue {
	return each(queues, func(q *queue.Queue) admin.Queue {
		controls, err := q.Controls(ctx)
		var stats queue.Stats
		if err == nil {
			stats, err = count(ctx, q, limit)
		}
		d := Depth(q.Name(), stats, controls)
		if err == nil {
			err = addWorkers(ctx, q, &d)
		}
		if err != nil {
			d.Error = err.Error()
		}
		return d
	})
}

func count(ctx context.Context, q *queue.Queue, limit int) (queue.Stats, error) {
	if limit == 0 {
		return q.Stats(ctx)
	}
	return q.StatsUpTo(ctx, limit)
}

// destinationQueues returns the queues that tables are tied to, in lower case. A table whose rows name their queue has no one queue.
func destinationQueues(tables []admin.SharedTable, database string) (names []string) {
	for _, t := range tables {
		if name, ok := strings.CutPrefix(t.Destination, database+"/queues/"); ok && !strings.HasPrefix(name, "{") && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// openQueues returns a handle for each name, in order and once whatever its case. An earlier spelling wins.
func openQueues(client *spanner.Client, names []string) (queues []*queue.Queue, err error) {
	slices.SortStableFunc(names, func(a, b string) int { return strings.Compare(strings.ToLower(a), strings.ToLower(b)) })
	for _, name := range slices.CompactFunc(names, strings.EqualFold) {
		q, err := queue.New(queue.Config{Client: client, Name: name})
		if err != nil {
			return nil, err
		}
		queues = append(queues, q)
	}
	return queues, nil
}

// StoredDepths reads the queues that tables are tied to.
func StoredDepths(ctx context.Context, client *spanner.Client, tables []admin.SharedTable) ([]admin.Queue, error) {
	tied := destinationQueues(tables, client.DatabaseName())
	if len(tied) == 0 {
		return []admin.Queue{}, nil
	}
	found, err := queue.Names(ctx, client)
	if err != nil {
		return nil, err
	}
	found = slices.DeleteFunc(found, func(name string) bool { return !slices.Contains(tied, strings.ToLower(name)) })
	queues, err := openQueues(client, append(found, tied...))
	return depths(ctx, queues, 0), err
}
