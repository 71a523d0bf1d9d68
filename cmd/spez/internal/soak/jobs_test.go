package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue"
)

// Two queues share a worker. The first has limits that bind, a pause, unique keys, tenants,
// results, deaths and sends by SQL. The second has a schedule.
const (
	tasks, clockwork = "tasks", "clockwork"
	// These books have what was sent to tasks, what was handled there, and the ticks.
	tasksSent, tasksDone, ticksDone = "tasks_sent", "tasks_done", "ticks_done"
	tasksDied                       = "tasks_died"
	taskRate, tasksInFlight         = 2, 2
)

var (
	task = queue.Kind[string]{Name: "task"}
	tick = queue.Kind[struct{}]{Name: "tick"}
)

// tenantOf gives most tasks to one tenant, and dies says which fail for good.
func tenantOf(key string) string {
	if strings.HasSuffix(key, "1") || strings.HasSuffix(key, "2") || strings.HasSuffix(key, "3") {
		return "small"
	}
	return "large"
}

func dies(key string) bool { return strings.HasSuffix(key, "7") }

func tickPeriod() time.Duration { return max(lease/3*2, time.Second).Truncate(time.Second) }

func open(db *spanner.Client, name string) *queue.Queue {
	q, _ := queue.New(queue.Config{Client: db, Name: name}) // the names are valid
	return q
}

// jobSystem is what the soak has told the two queues, and when by Spanner's clock.
type jobSystem struct {
	firstTick, lastTick                       time.Time
	limitedAt, pausedAt, resumedAt, limitsEnd time.Time
}

func (s *soak) startJobSystem() {
	ctx := s.t.Context()
	s.must(errors.Join(queue.Create(ctx, s.Admin, s.Spanner, tasks), queue.Create(ctx, s.Admin, s.Spanner, clockwork)))
	s.jobs.limitedAt = s.control(func(c *queue.Controls) {
		*c = queue.Controls{Rate: taskRate, InFlight: tasksInFlight, Keep: time.Hour, PerTenant: queue.Limit{InFlight: 1}}
	})
	s.must(open(s.Spanner, clockwork).Schedule(ctx, queue.Schedule{Key: "beat", Cron: fmt.Sprint("@every ", tickPeriod()), Missed: queue.MissedAll, Kind: tick.Name, Payload: []byte("{}")}))
	s.jobs.firstTick = s.nextTick()
}

func (s *soak) nextTick() time.Time {
	all, err := open(s.Spanner, clockwork).Schedules(s.t.Context())
	s.must(err)
	return all[0].Next
}

// control changes the controls of tasks, and returns when that committed.
func (s *soak) control(edit func(*queue.Controls)) time.Time {
	at, err := s.Spanner.ReadWriteTransaction(s.t.Context(), func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return open(s.Spanner, tasks).UpdateControlsTx(ctx, tx, edit)
	})
	s.must(err)
	return at
}

// pauseOrResume pauses at its first call, and resumes at its second.
func (s *soak) pauseOrResume() {
	if s.jobs.pausedAt.IsZero() {
		s.jobs.pausedAt = s.control(func(c *queue.Controls) { c.Paused = true })
	} else if s.jobs.resumedAt.IsZero() {
		s.jobs.resumedAt = s.control(func(c *queue.Controls) { c.Paused = false })
	}
}

// sendTask sends one task, by SQL or under a key that may be taken, and notes it if it is new.
func (w *writer) sendTask(ctx context.Context, tx *spanner.ReadWriteTransaction, d dialect.Dialect) error {
	keys := []int{2, 200}[w.random.IntN(2)] // so that even a short run sends some again after their acks
	key := fmt.Sprint("unique ", w.random.IntN(keys))
	if w.random.IntN(2) == 0 {
		key = fmt.Sprint("sql ", rand.Int64())
	}
	m, err := task.Message(key)
	if strings.HasPrefix(key, "sql") {
		stmt := spanner.Statement{Params: map[string]any{
			d.Pick("key", "p1"): key, d.Pick("payload", "p2"): m.Payload,
			d.Pick("attributes", "p3"): fmt.Sprintf(`{"spez_kind": "task", "spez_tenant": %q}`, tenantOf(key)),
		}}
		stmt.SQL, _ = queue.SQL(databasepb.DatabaseDialect(d), tasks, queue.SQLOptions{Attributes: true})
		_, err = tx.Update(ctx, stmt)
	} else {
		m.Tenant = tenantOf(key)
		m.Key, m.IfExists, m.UniqueFor = key, queue.IfExistsSkip, 24*time.Hour
		if sent, err := open(w.db, tasks).EnqueueTx(ctx, tx, m); err != nil || !sent[0].New {
			return err
		}
	}
	return errors.Join(err, tx.BufferWrite([]*spanner.Mutation{note(tasksSent, 0, change{ID: key})}))
}

func (p *process) handleTasks(ctx context.Context) error {
	limited := open(p.spanner, tasks)
	w, err := queue.NewWorker(queue.WorkerConfig{
		Queues: []queue.Weighted{{Queue: limited, Weight: 3}, {Queue: open(p.spanner, clockwork)}},
		Receiver: queue.ReceiverConfig{
			Concurrency: 3, LeaseDuration: lease, PollInterval: pollInterval(), GracePeriod: gracePeriod(),
			MaxAttempts: queue.Unlimited, MinBackoff: 100 * time.Millisecond, MaxBackoff: time.Second,
		},
	})
	if err != nil {
		return err
	}
	finish := func(ctx context.Context, d *queue.Delivery, book string, c change) error {
		_, err := p.spanner.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			if err := d.AckTx(ctx, tx); err != nil {
				return err
			}
			return finishHandling(tx, []*spanner.Mutation{note(book, 0, c)})
		})
		return err
	}
	onDead := func(_ context.Context, tx *spanner.ReadWriteTransaction, d queue.DeadLetter) error {
		return tx.BufferWrite([]*spanner.Mutation{note(tasksDied, 0, change{ID: d.Key})})
	}
	// A task notes when it was claimed, in Row how many were in flight while it ran, and in Digest which others of its tenant.
	queue.Handle(w, task, queue.KindConfig{OnDead: onDead}, func(ctx context.Context, d *queue.Delivery, key string) error {
		time.Sleep(rand.N(lease / 2))
		held, _, err := limited.List(ctx, queue.ListOptions{State: queue.StateInFlight})
		i := slices.IndexFunc(held, func(j queue.Job) bool { return j.Key == key })
		if i < 0 {
			return errors.Join(err, errors.New("the lease has run out"))
		}
		if dies(key) {
			return queue.Permanent(errors.New("as planned"))
		}
		c := change{ID: key, At: held[i].Since, Row: int64(len(held))}
		for _, j := range held {
			if j.Tenant == d.Tenant && j.Key != key {
				c.Digest += j.Key
			}
		}
		return cmp.Or(d.SetResult([]byte(key)), finish(ctx, d, tasksDone, c))
	})
	queue.Handle(w, tick, queue.KindConfig{Concurrency: 1}, func(ctx context.Context, d *queue.Delivery, _ struct{}) error {
		at, err := time.Parse(time.RFC3339, d.Attributes[queue.AttrScheduledAt])
		if err != nil {
			return err
		}
		return finish(ctx, d, ticksDone, change{At: at})
	})
	return w.Run(ctx)
}

// endJobSystem lifts the limits and the schedule, and waits for what is left.
func (s *soak) endJobSystem(c *chaos) {
	s.jobs.limitsEnd = s.control(func(c *queue.Controls) { c.Rate, c.InFlight, c.PerTenant = 0, 0, queue.Limit{} })
	s.await(c, "the schedule", func() int { return int(s.jobs.limitsEnd.Sub(s.nextTick()) / time.Second) })
	s.jobs.lastTick = s.nextTick().Add(-tickPeriod())
	_, err := open(s.Spanner, clockwork).Unschedule(s.t.Context(), "beat")
	s.must(err)
	s.awaitEmpty(c, tasks)
	s.awaitEmpty(c, clockwork)
}

func (s *soak) checkJobSystem() {
	j, ticks := s.jobs, map[int64]int{}
	for _, c := range s.book(ticksDone) {
		ticks[c.At.Unix()]++
	}
	for at := j.firstTick; !at.After(j.lastTick); at = at.Add(tickPeriod()) {
		if n := ticks[at.Unix()]; n != 1 {
			s.t.Errorf("schedule: the tick of %v was handled %d times", at, n)
		}
	}
	sent, done, limited := map[string]int{}, map[string]int{}, 0
	for _, c := range s.book(tasksSent) {
		sent[c.ID]++
	}
	for _, c := range s.book(tasksDied) {
		done[c.ID]++
	}
	served := map[string]bool{} // under the limits
	for _, c := range s.book(tasksDone) {
		served[tenantOf(c.ID)] = served[tenantOf(c.ID)] || c.At.Before(j.limitsEnd)
		if c.Digest != "" && c.At.Before(j.limitsEnd.Add(-4*lease)) {
			s.t.Errorf("tenants: %s ran beside %s", c.ID, c.Digest)
		}
		if job, err := open(s.Spanner, tasks).Get(s.t.Context(), c.ID); err != nil || string(job.Result) != c.ID {
			s.t.Errorf("tasks: %s has the result %q: %v", c.ID, job.Result, err)
		}
		if done[c.ID]++; c.At.After(j.pausedAt) && c.At.Before(j.resumedAt) {
			s.t.Errorf("limits: task %s was claimed during the pause", c.ID)
		} else if c.At.Before(j.limitsEnd) {
			limited++
		}
		// Once the limit is lifted, those that were claimed under it may see more.
		if c.Row > tasksInFlight && c.At.Before(j.limitsEnd.Add(-4*lease)) {
			s.t.Errorf("limits: %d tasks were in flight at %v", c.Row, c.At)
		}
	}
	for tenant, ok := range served {
		if !ok && limited >= 10 {
			s.t.Errorf("tenants: %s had none of the %d turns under the limits", tenant, limited)
		}
	}
	for key, n := range sent {
		if n != 1 || done[key] != 1 {
			s.t.Errorf("tasks: %s was taken for new %d times, and handled %d", key, n, done[key])
		}
	}
	if allowed := 1 + int(taskRate*j.limitsEnd.Sub(j.limitedAt).Seconds()); limited > allowed || limited == 0 || len(done) != len(sent) {
		s.t.Errorf("limits: %d tasks were claimed where %d were allowed; %d were sent, and %d handled", limited, allowed, len(sent), len(done))
	}
	s.t.Logf("%d ticks, and %d tasks, %d of them under the limits", len(ticks), len(done), limited)
}
