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
	"github.com/spez/spez/internal/dialect"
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
		InFlight: s.InFlight, Dead: s.Dead, OldestDueSeconds: s.OldestDue.Seconds(), Capped: s.Capped}
}

// WithControls adds a queue's pause and limits to its counts.
func WithControls(d admin.Queue, c queue.Controls) admin.Queue {
	d.Paused = c.Paused
	d.RateLimit = float64(c.Rate) / cmp.Or(c.Per, time.Second).Seconds()
	d.InFlightLimit, d.KeepSeconds = c.InFlight, c.Keep.Seconds()
	return d
}

// cappedStats is for the console, which counts every few seconds.
func cappedStats(q *queue.Queue, ctx context.Context) (queue.Stats, error) { //nolint:revive // It stands in for the method Stats.
	return q.StatsUpTo(ctx, countCap)
}

// depths marks a queue that cannot be read, and goes on to the others.
func depths(ctx context.Context, queues []*queue.Queue, count func(*queue.Queue, context.Context) (queue.Stats, error)) []admin.Queue {
	return each(queues, func(q *queue.Queue) admin.Queue {
		stats, err := count(q, ctx)
		var c queue.Controls
		if err == nil {
			c, err = q.Controls(ctx)
		}
		if err != nil {
			return admin.Queue{Name: q.Name(), Error: err.Error()}
		}
		return WithControls(Depth(q.Name(), stats), c)
	})
}

// findQueues returns the names of a database's queues. Their tables of finished jobs have the format's column too, but not the other.
func findQueues(ctx context.Context, client *spanner.Client) (names []string, err error) {
	d, err := dialect.Of(ctx, client)
	if err != nil {
		return nil, err
	}
	stmt := d.Statement(`SELECT table_schema, table_name FROM information_schema.columns WHERE starts_with(column_name, 'spez_format_') OR column_name = 'last_claim_at'
		GROUP BY table_schema, table_name HAVING COUNT(*) > 1`)
	err = client.Single().QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-console"}).Do(func(row *spanner.Row) error {
		var schema, name string
		err := row.Columns(&schema, &name)
		if schema != d.DefaultSchema() {
			name = schema + "." + name
		}
		names = append(names, name)
		return err
	})
	return names, err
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
	found, err := findQueues(ctx, client)
	if err != nil {
		return nil, err
	}
	found = slices.DeleteFunc(found, func(name string) bool { return !slices.Contains(tied, strings.ToLower(name)) })
	queues, err := openQueues(client, append(found, tied...))
	return depths(ctx, queues, (*queue.Queue).Stats), err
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

func actOnQueue(ctx context.Context, q *queue.Queue, a admin.Action) (int, error) {
	switch some := len(a.Keys) > 0; {
	case a.Verb == "pause" || a.Verb == "resume":
		return once(q.UpdateControls(ctx, func(c *queue.Controls) { c.Paused = a.Verb == "pause" }))
	case some == a.All:
	case a.Verb == "redrive" && a.All:
		return q.RedriveAll(ctx)
	case a.Verb == "purge" && a.All:
		return q.PurgeAll(ctx)
	case a.Verb == "redrive":
		return q.Redrive(ctx, a.Keys...)
	case a.Verb == "purge":
		return q.Purge(ctx, a.Keys...)
	case a.Verb == "retry" && some:
		return q.Retry(ctx, a.Keys...)
	case a.Verb == "cancel" && some:
		return q.Abort(ctx, a.Keys...)
	}
	return 0, errNoAction
}
