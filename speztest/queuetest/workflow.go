package queuetest

import (
	"context"
	"testing"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
)

// UntilAsleep runs a worker until a workflow's run, and its children, have each ended or gone to sleep, and
// returns its steps. A step that fails is tried again at once.
func UntilAsleep(t testing.TB, q *queue.Queue, w *queue.Worker, key string) []workflow.StepStatus {
	t.Helper()
	work(t, w, func(ctx context.Context) bool {
		asleep, ended := sleepers(ctx, t, q, key)
		return ended || asleep != nil
	})
	steps, err := workflow.Steps(t.Context(), q, key)
	must(t, err)
	return steps
}

// Finish runs a worker until a workflow's run has ended, and returns its result. No time need pass: each
// Sleep ends at once, and each Await times out unless its signal has been sent.
func Finish[In, Out any](
	t testing.TB, q *queue.Queue, w *queue.Worker, kind workflow.Kind[In, Out], key string,
) (Out, error) {
	t.Helper()
	work(t, w, func(ctx context.Context) bool {
		asleep, ended := sleepers(ctx, t, q, key)
		for _, run := range asleep {
			_, err := workflow.Hurry(ctx, q, run)
			must(t, err)
		}
		return ended
	})
	return kind.Result(t.Context(), q, key)
}

// work runs a worker until done is true.
func work(t testing.TB, w *queue.Worker, done func(context.Context) bool) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- w.Run(ctx) }()
	defer func() {
		stop()
		must(t, <-stopped)
	}()
	for len(stopped) == 0 && !done(ctx) {
		must(t, gax.Sleep(ctx, 20*time.Millisecond))
	}
}

// sleepers returns the runs at whose deadlines a run would go on: itself, or some of its descendants.
// It returns none while any of them is at work.
func sleepers(ctx context.Context, t testing.TB, q *queue.Queue, key string) (asleep []string, ended bool) {
	t.Helper()
	job, err := q.Get(ctx, key)
	must(t, err)
	switch {
	case job.State == queue.StateFinished, job.State == queue.StateCancelled, job.State == queue.StateDead:
		return nil, true
	case job.State != queue.StateDelayed:
		return nil, false
	case job.Attempts > 0:
		_, err := q.Retry(ctx, key)
		must(t, err)
		return nil, false
	}
	steps, err := workflow.Steps(ctx, q, key)
	must(t, err)
	for _, step := range steps {
		if step.State == "waiting" && step.Kind != "all" {
			asleep = append(asleep, key)
		}
		for _, child := range step.Children {
			if child.State != "waiting" {
				continue
			}
			theirs, _ := sleepers(ctx, t, q, child.Key)
			if theirs == nil {
				return nil, false
			}
			asleep = append(asleep, theirs...)
		}
	}
	return asleep, false
}
