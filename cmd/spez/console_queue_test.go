package main

import (
	"context"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/cmd/spez/internal/browsertest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest/queuetest"
)

// makeSchedulesOverdue moves the next ticks of a queue's schedules two minutes into the past.
func (s *shop) makeSchedulesOverdue(name string) {
	s.t.Helper()
	_, err := s.stack.Spanner.PartitionedUpdate(s.t.Context(), spanner.Statement{
		SQL:    "UPDATE " + name + " SET next_tick = @at, due_at = @at WHERE cron IS NOT NULL",
		Params: map[string]any{"at": time.Now().Add(-2 * time.Minute)},
	})
	check(s.t, err)
}

func TestLongTheConsoleShowsWorkersTenantsAndRuns(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	d, ctx := &desk{shop: newShop(t), t: t}, t.Context()
	d.jobs = queuetest.New(t, d.stack, "jobs")
	unserved := queuetest.New(t, d.stack, "unserved")
	check(t, unserved.Schedule(ctx, queue.Schedule{Key: "nightly", Cron: "@yearly"}))
	d.makeSchedulesOverdue("unserved")
	check(t, d.jobs.SetTenantLimit(ctx, "s3cret-co", &queue.Limit{InFlight: 2}))
	check(t, d.jobs.Send(ctx, queue.Message{Key: "stray", Kind: "s3cret-kind", Tenant: "s3cret-co"}))
	later := make([]queue.Message, 25)
	for i := range later {
		later[i] = queue.Message{Key: "later-" + string(rune('a'+i)), Delay: time.Hour}
	}
	check(t, d.jobs.Send(ctx, later...))
	d.startWorker()

	d.console = d.with("SPEZ_TABLE_NAME=", "SPEZ_ADMIN_TOKEN="+adminToken).
		start("console", "--admin-address", "127.0.0.1:0")
	url := d.console.adminURL()
	d.Tab = browsertest.Open(t, url)
	d.Shows("unknown kind Queue jobs", "overdue schedule Queue unserved")
	d.Use("jobs")
	wantNone(t, d.Shows("packer", "export, order")+fetch(t, url+"status.json"), "s3cret")

	d.Go(url + "#queue=jobs&token=" + adminToken)
	d.Shows("Kinds that no worker knows", "s3cret-kind", "at most 2 in flight", "half way")
	looksRight(t, d.Tab, "workers")
	d.Use("s3cret-co")
	wantNone(t, d.Shows("tenant s3cret-co ×", "stray"), "later-")
	d.Go(url + "#queue=jobs&key=later-")
	d.press("This list has 25 messages.", "Count exactly")

	d.Go(url + "#queue=jobs&key=order-7")
	d.Shows("charge done", "1999", "shipped waiting for a signal, until")
	looksRight(t, d.Tab, "run")
	d.after("The run has the signal.", func() {
		d.Use("Signal")
		d.Eval(`document.querySelector("dialog input").select()`)
		d.Type(`"parcel-1"` + "\r")
	})
	d.Shows("order-7 finished", `Result "parcel-1"`)

	d.Go(url + "#queue=unserved")
	d.Shows("nightly", "never", "None runs")
	d.press("The schedule's message is sent.", "Fire now", "Fire")
	d.Shows("Due 1")
	wantNone(t, d.console.stop().stderr.String(), "parcel-1")
}

// startWorker leaves an export half done, and the run order-7 waiting for a signal.
func (d *desk) startWorker() {
	w, err := queue.NewWorker(queue.WorkerConfig{
		Queues:   []queue.Weighted{{Queue: d.jobs}},
		Receiver: queue.ReceiverConfig{Name: "packer", GracePeriod: time.Millisecond},
	})
	check(d.t, err)
	export, order := queue.Kind[int]{Name: "export"}, workflow.Kind[int, string]{Name: "order"}
	queue.Handle(w, export, queue.KindConfig{}, func(ctx context.Context, job *queue.Delivery, _ int) error {
		if err := job.SetProgress(ctx, "half way"); err != nil {
			return err
		}
		<-ctx.Done()
		return ctx.Err()
	})
	workflow.Handle(w, order, queue.KindConfig{}, func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
		charge := func(context.Context, string) (int, error) { return 1999, nil }
		if _, err := workflow.Step(ctx, r, "charge", charge); err != nil {
			return "", err
		}
		return workflow.Await[string](ctx, r, "shipped", time.Hour)
	})
	check(d.t, export.Send(d.t.Context(), d.jobs, 1))
	check(d.t, order.Start(d.t.Context(), d.jobs, "order-7", 0))
	runUntilCleanup(d.t, w.Run)
}
