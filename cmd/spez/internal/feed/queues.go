package feed

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/queue"
)

const (
	// parallelism bounds the feeds or queues that are read at once.
	parallelism = 8
	// shownBytes bounds what the page is sent of a payload.
	shownBytes   = 4 << 10
	maxSchedules = 100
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

// Depth returns a queue's counts as the commands and the console show them.
func Depth(name string, s queue.Stats) admin.Queue {
	return admin.Queue{Name: name, Due: s.Due, Delayed: s.Delayed, Blocked: s.Blocked,
		InFlight: s.InFlight, Dead: s.Dead, OldestDueSeconds: s.OldestDue.Seconds(), Capped: s.Capped, CountedAt: s.Time}
}

// WithControls adds a queue's pause and limits to its counts.
func WithControls(d admin.Queue, c queue.Controls) admin.Queue {
	d.Paused, d.PausedSince = c.Paused, c.PausedSince
	d.RateLimit = float64(c.Rate) / cmp.Or(c.Per, time.Second).Seconds()
	d.InFlightLimit, d.KeepSeconds = c.InFlight, c.Keep.Seconds()
	return d
}

// depths counts each state up to a limit, or with 0 exactly. It marks a queue that cannot be read, and goes on.
func depths(ctx context.Context, queues []*queue.Queue, limit int) []admin.Queue {
	return each(queues, func(q *queue.Queue) admin.Queue {
		controls, err := q.Controls(ctx)
		var stats queue.Stats
		if err == nil {
			stats, err = count(ctx, q, limit)
		}
		d := WithControls(Depth(q.Name(), stats), controls)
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

// Jobs returns a page of a queue's jobs, or the one with a key.
func (c *Console) Jobs(ctx context.Context, query admin.Query) (page admin.Page[admin.Job], err error) {
	q, err := c.queue(ctx, query.Queue)
	if err != nil {
		return page, err
	}
	jobs := make([]queue.Job, 1)
	if query.Key == "" {
		jobs, page.Next, err = q.List(ctx, queue.ListOptions{State: queue.State(query.State), Limit: pageSize, After: query.After})
	} else if jobs[0], err = q.Get(ctx, query.Key); errors.Is(err, queue.ErrNoJob) {
		return page, nil
	}
	for _, j := range jobs {
		page.Items = append(page.Items, jobOf(j))
	}
	return page, err
}

func jobOf(j queue.Job) admin.Job {
	shown := admin.Job{
		Key: j.Key, State: string(j.State), Kind: j.Kind, Group: j.Group, Worker: j.Worker, Attempts: j.Attempts,
		SentAt: j.SentAt, Since: j.Since, Until: j.Until, Attributes: j.Attributes, Size: len(j.Payload), Cut: len(j.Payload) > shownBytes,
	}
	start := j.Payload[:min(len(j.Payload), shownBytes)]
	if shown.Payload, shown.Binary = strings.ToValidUTF8(string(start), ""), !utf8.Valid(j.Payload); shown.Binary {
		shown.Payload = hex.EncodeToString(start)
	}
	for _, f := range j.Errors {
		shown.Errors = append(shown.Errors, admin.Failure(f))
	}
	return shown
}

// Schedules returns the schedules of a queue that tick next. If there are more, Next counts them.
func (c *Console) Schedules(ctx context.Context, query admin.Query) (page admin.Page[admin.Schedule], err error) {
	q, err := c.queue(ctx, query.Queue)
	if err != nil {
		return page, err
	}
	all, err := q.Schedules(ctx)
	slices.SortStableFunc(all, func(a, b queue.Schedule) int { return a.Next.Compare(b.Next) })
	if len(all) > maxSchedules {
		all, page.Next = all[:maxSchedules], fmt.Sprint(len(all)-maxSchedules)
	}
	for _, s := range all {
		page.Items = append(page.Items, admin.Schedule{Key: s.Key, Cron: s.Cron, TimeZone: s.TimeZone, Next: s.Next})
	}
	return page, err
}
