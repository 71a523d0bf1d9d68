package feed

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
)

const (
	// shownBytes bounds what the page is sent of a payload or a result, and shownStepBytes of each step's.
	shownBytes     = 4 << 10
	shownStepBytes = 512
	// maxListed bounds the lists that have no further pages.
	maxListed = 100
)

// Jobs returns the job with a whole key, or else a page of those that match. A key that ends in * is a beginning.
func (c *Console) Jobs(ctx context.Context, query admin.Query) (page admin.Page[admin.Job], err error) {
	q, err := c.queue(ctx, query.Queue)
	if err != nil {
		return page, err
	}
	opts := queue.ListOptions{
		State: queue.State(query.State), Limit: pageSize, After: query.After,
		KeyPrefix: strings.TrimSuffix(query.Key, "*"), Kind: query.Kind, Group: query.Group, Tenant: query.Tenant,
	}
	if query.Count {
		n, err := q.Count(ctx, opts)
		return admin.Page[admin.Job]{Total: int(n)}, err
	}
	if query.Key != "" {
		if job, err := wholeJob(ctx, q, query.Key); !errors.Is(err, queue.ErrNoJob) {
			return admin.Page[admin.Job]{Items: []admin.Job{job}}, err
		}
	}
	jobs, next, err := q.List(ctx, opts)
	for _, j := range jobs {
		page.Items = append(page.Items, jobOf(j))
	}
	page.Next = next
	return page, err
}

func wholeJob(ctx context.Context, q *queue.Queue, key string) (admin.Job, error) {
	found, err := q.Get(ctx, key)
	if err != nil {
		return admin.Job{}, err
	}
	job := jobOf(found)
	steps, err := workflow.Steps(ctx, q, key)
	for _, s := range steps {
		job.Steps = append(job.Steps, stepOf(s))
	}
	return job, err
}

func jobOf(j queue.Job) admin.Job {
	shown := admin.Job{
		Key: j.Key, State: string(j.State), Kind: j.Kind, Group: j.Group, Tenant: j.Tenant, Worker: j.Worker,
		Attempts: j.Attempts, SentAt: j.SentAt, Since: j.Since, Until: j.Until, Attributes: j.Attributes,
		Progress: j.Progress, Payload: excerpt(j.Payload, shownBytes), Result: excerpt(j.Result, shownBytes),
	}
	for _, f := range j.Errors {
		shown.Errors = append(shown.Errors, admin.Failure(f))
	}
	return shown
}

func stepOf(s workflow.StepStatus) admin.Step {
	shown := admin.Step{
		Name: s.Name, Kind: s.Kind, State: s.State, Began: s.Began, Ended: s.Ended, Deadline: s.Deadline,
		Result: excerpt(s.Result, shownStepBytes), Error: s.Error, MoreChildren: max(len(s.Children)-pageSize, 0),
	}
	rank := func(c workflow.Child) int { return slices.Index([]string{"failed", "waiting", "done"}, c.State) }
	slices.SortStableFunc(s.Children, func(a, b workflow.Child) int { return rank(a) - rank(b) })
	for _, child := range s.Children[:len(s.Children)-shown.MoreChildren] {
		shown.Children = append(shown.Children, admin.Child(child))
	}
	return shown
}

func excerpt(value []byte, limit int) admin.Excerpt {
	start := value[:min(len(value), limit)]
	e := admin.Excerpt{Size: len(value), Cut: len(value) > limit, Binary: !utf8.Valid(value)}
	if e.Binary {
		e.Text = hex.EncodeToString(start)
	} else {
		e.Text = strings.ToValidUTF8(string(start), "")
	}
	return e
}

// firstOf returns the first items of one of a queue's lists, and counts them all.
func firstOf[T any](
	ctx context.Context, c *Console, query admin.Query, read func(context.Context, *queue.Queue) ([]T, error),
) (admin.Page[T], error) {
	q, err := c.queue(ctx, query.Queue)
	if err != nil {
		return admin.Page[T]{}, err
	}
	all, err := read(ctx, q)
	return admin.Page[T]{Items: all[:min(len(all), maxListed)], Total: len(all)}, err
}

// Schedules returns the schedules of a queue that tick next.
func (c *Console) Schedules(ctx context.Context, query admin.Query) (admin.Page[admin.Schedule], error) {
	return firstOf(ctx, c, query, schedulesOf)
}

func schedulesOf(ctx context.Context, q *queue.Queue) (shown []admin.Schedule, err error) {
	all, err := q.Schedules(ctx)
	slices.SortStableFunc(all, func(a, b queue.Schedule) int { return a.Next.Compare(b.Next) })
	for _, s := range all {
		shown = append(shown, admin.Schedule{
			Key: s.Key, Cron: s.Cron, TimeZone: s.TimeZone, Next: s.Next, LastFired: s.LastFired, Overdue: s.Overdue,
		})
	}
	return shown, err
}

// Workers returns a queue's live receivers.
func (c *Console) Workers(ctx context.Context, query admin.Query) (admin.Page[admin.Worker], error) {
	return firstOf(ctx, c, query, func(ctx context.Context, q *queue.Queue) (shown []admin.Worker, err error) {
		all, err := q.Workers(ctx)
		for _, w := range all {
			shown = append(shown, admin.Worker{Name: w.Name, Kinds: w.Kinds, Idle: w.Idle, StartedAt: w.StartedAt})
		}
		return shown, err
	})
}

// UnknownKinds returns the kinds that are due, and that no live worker knows.
func (c *Console) UnknownKinds(ctx context.Context, query admin.Query) (admin.Page[admin.Backlog], error) {
	return firstOf(ctx, c, query, func(ctx context.Context, q *queue.Queue) (shown []admin.Backlog, err error) {
		all, err := q.UnknownKinds(ctx)
		for _, b := range all {
			shown = append(shown, admin.Backlog{Name: b.Name, OldestDueSeconds: b.OldestDue.Seconds()})
		}
		return shown, err
	})
}

// Tenants returns the tenants that have waited longest, and then the others with limits of their own.
func (c *Console) Tenants(ctx context.Context, query admin.Query) (admin.Page[admin.Backlog], error) {
	return firstOf(ctx, c, query, func(ctx context.Context, q *queue.Queue) (shown []admin.Backlog, err error) {
		waiting, err := q.Tenants(ctx)
		limits, limitsErr := q.TenantLimits(ctx)
		add := func(b queue.Backlog) {
			limit, limited := limits[b.Name]
			delete(limits, b.Name)
			shown = append(shown, admin.Backlog{
				Name: b.Name, OldestDueSeconds: b.OldestDue.Seconds(),
				Limited: limited, RateLimit: perSecond(limit.Rate, limit.Per), InFlightLimit: limit.InFlight,
			})
		}
		for _, b := range waiting {
			add(b)
		}
		for _, name := range slices.Sorted(maps.Keys(limits)) {
			add(queue.Backlog{Name: name})
		}
		return shown, cmp.Or(err, limitsErr)
	})
}
