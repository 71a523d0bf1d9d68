package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/queuetest"
)

func TestASignalOrItsTimeoutWins(t *testing.T) {
	t.Parallel()
	for _, d := range []databasepb.DatabaseDialect{googleSQL, postgreSQL} {
		t.Run(d.String(), func(t *testing.T) {
			t.Parallel()
			g, ctx := newRig(t, d), t.Context()
			signal := func(key, value string, want workflow.Fate) {
				t.Helper()
				equal(t, "the signal's fate", must(workflow.Deliver(ctx, g.q, key, "shipped", value)), want)
			}
			signal("early", "p1", workflow.Early)
			for _, key := range []string{"early", "awaited", "sql", "late", "sql-at-deadline", "early"} {
				g.start(key, 0)
			}
			for _, key := range []string{"awaited", "sql", "late", "sql-at-deadline"} {
				equal(t, "steps", g.untilAsleep(key, saga), "charge done, shipped waiting")
			}
			signal("awaited", "p2", workflow.Taken)
			signal("awaited", "another", workflow.Repeat)
			g.signalBySQL(d, "sql", "shipped", `"p\\3"`)
			g.signalBySQL(d, "sql", "shipped", `"a repeat"`)
			must(workflow.Hurry(ctx, g.q, "late"))
			equal(t, "steps", g.untilAsleep("late", saga), "charge done, shipped timed out, refund done, survey waiting")
			signal("late", "p4", workflow.Late)

			// The worker has the run, past its deadline, when a signal commits that no receiver has delivered.
			must(workflow.Hurry(ctx, g.q, "sql-at-deadline"))
			must(queuetest.Run(t, g.q, "sql-at-deadline", queue.Kind[int]{Name: flow.Name}, workflow.Handler(
				func(ctx context.Context, r *workflow.Run, in int) (string, error) {
					g.signalBySQL(d, r.Key(), "shipped", `"p5"`)
					return saga(ctx, r, in)
				})))

			for key, want := range map[string]string{
				"early": "p1", "awaited": "p2", "sql": `p\3`, "late": "refund", "sql-at-deadline": "p5",
			} {
				equal(t, key, must(g.finish(key, saga)), want)
			}
			g.start("early", 0)
			equal(t, "a finished run that is started again", must(g.q.Get(ctx, "early")).State, queue.StateFinished)
			equal(t, "effects", g.effects(),
				"awaited charge, early charge, late charge, late refund, sql charge, sql-at-deadline charge")
			equal(t, "steps", show(must(workflow.Steps(ctx, g.q, "awaited"))), "charge done, shipped done, survey done")
		})
	}
}

func TestAFailedStepIsStoredAndARetryTakesItUp(t *testing.T) {
	t.Parallel()
	g := newRig(t, googleSQL)
	var calls atomic.Int64
	var keys sync.Map
	var mended atomic.Bool
	f := func(ctx context.Context, r *workflow.Run, compensates int) (string, error) {
		_, err := workflow.StepTx(ctx, r, "charge", func(_ context.Context, tx *spanner.ReadWriteTransaction) (int, error) {
			if mended.Load() {
				return 0, nil
			}
			must(0, tx.BufferWrite([]*spanner.Mutation{spanner.Insert("effects", []string{"name", "n"}, []any{"lost", 0})}))
			return 0, queue.Permanent(errors.New("declined"))
		})
		if errors.As(err, new(*workflow.StepError)) && compensates == 1 {
			if err := workflow.Sleep(ctx, r, "think", days); err != nil {
				return "", err
			}
			_, undone := effect(ctx, r, "release")
			return "", errors.Join(err, undone)
		}
		// Each fails twice, which is more in all than the three attempts allow.
		for i := 0; i < 3 && err == nil; i++ {
			_, err = workflow.Step(ctx, r, fmt.Sprint("flaky", i), func(_ context.Context, key string) (int, error) {
				if keys.Store(key, true); calls.Add(1)%3 != 0 {
					return 0, errors.New("away")
				}
				return 0, nil
			})
		}
		return "done", err
	}
	for compensates, key := range []string{"plain", "compensates"} {
		g.start(key, compensates)
		_, err := g.finish(key, f)
		wantError(t, err, "dead letter", "step charge failed", "declined")
	}
	mended.Store(true)
	equal(t, "retried", must(g.q.Retry(t.Context(), "plain", "compensates")), 2)
	equal(t, "the result", must(g.finish("plain", f)), "done")
	_, err := g.finish("compensates", f)
	wantError(t, err, "declined")
	equal(t, "effects", g.effects(), "compensates release")
	distinct := 0
	keys.Range(func(_, _ any) bool { distinct++; return true })
	equal(t, "keys of nine calls", distinct, 3)
}

func TestADeployMayAddDropAndMoveSteps(t *testing.T) {
	t.Parallel()
	g := newRig(t, googleSQL)
	version := func(names ...string) body {
		return func(ctx context.Context, r *workflow.Run, _ int) (all string, err error) {
			for _, name := range names {
				got := ""
				if strings.HasPrefix(name, "wait") {
					err = workflow.Sleep(ctx, r, name, days)
				} else {
					got, err = effect(ctx, r, name)
				}
				if all += got; err != nil {
					return "", err
				}
			}
			return all, nil
		}
	}
	// A job that is sent like any other becomes a run too.
	must(0, queue.Kind[int]{Name: flow.Name}.Send(t.Context(), g.q, 0, queue.Message{Key: "k"}))
	g.untilAsleep("k", version("a", "b", "c", "wait1", "d"))
	equal(t, "the result", must(g.finish("k", version("new", "c", "wait2", "a", "d"))), "newcad")
	equal(t, "effects", g.effects(), "k a, k b, k c, k d, k new")
}

func TestLongMisuseFailsClearly(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	g := newRig(t, googleSQL)
	text := func(n int) func(context.Context, string) (string, error) {
		return func(context.Context, string) (string, error) { return strings.Repeat("x", n), nil }
	}
	cases := []struct {
		want string
		f    func(context.Context, *workflow.Run)
	}{
		{"used twice", func(ctx context.Context, r *workflow.Run) {
			_, _ = workflow.Step(ctx, r, "a", text(1))
			_, _ = workflow.Step(ctx, r, "a", text(1))
		}},
		{"does not decode as int", func(ctx context.Context, r *workflow.Run) {
			_, _ = workflow.Step(ctx, r, "before", func(context.Context, string) (int, error) { return 1, nil })
		}},
		{"stored as a step, and is now a sleep", func(ctx context.Context, r *workflow.Run) {
			_ = workflow.Sleep(ctx, r, "before", 0)
		}},
		{"went on after the error", func(ctx context.Context, r *workflow.Run) { _ = workflow.Sleep(ctx, r, "a", days) }},
		{"went on after the error", func(ctx context.Context, r *workflow.Run) {
			_, _ = workflow.Await[int](ctx, r, "a", days)
			_, _ = effect(ctx, r, "too soon")
		}},
		{"step a: away", func(ctx context.Context, r *workflow.Run) {
			_, _ = workflow.Step(ctx, r, "a", func(context.Context, string) (int, error) { return 0, errors.New("away") })
			_, _ = effect(ctx, r, "compensates for what may yet succeed")
		}},
		{"limit is 262144", func(ctx context.Context, r *workflow.Run) {
			_, _ = workflow.Step(ctx, r, "a", text(workflow.MaxValueBytes))
		}},
		{"at most 1000 steps", func(ctx context.Context, r *workflow.Run) {
			for i := range workflow.MaxSteps + 1 {
				_ = workflow.Sleep(ctx, r, fmt.Sprint(i), 0)
			}
		}},
		{"limit is 1000", func(ctx context.Context, r *workflow.Run) {
			_, _ = workflow.All(ctx, r, "a", child, make([]int, workflow.MaxChildren+1))
		}},
	}
	for i := range cases {
		g.start(fmt.Sprint(i), i)
	}
	for i := range cases {
		g.untilAsleep(fmt.Sprint(i), func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
			must(workflow.Step(ctx, r, "before", text(1)))
			return "", workflow.Sleep(ctx, r, "deploy", days)
		})
	}
	for i, c := range cases {
		_, err := g.finish(fmt.Sprint(i), func(ctx context.Context, r *workflow.Run, i int) (string, error) {
			cases[i].f(ctx, r)
			return "wrong", nil
		})
		wantError(t, err, c.want)
	}
	equal(t, "effects", g.effects(), "")
}

func TestASignalThatKilledItsRunCanBeSentAgain(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	g.start("k", 0)
	must(0, workflow.Signal(ctx, g.q, "k", "shipped", 7))
	_, err := g.finish("k", saga)
	wantError(t, err, "signal shipped does not decode as string")
	equal(t, "the fate", must(workflow.Deliver(ctx, g.q, "k", "shipped", "p7")), workflow.Taken)
	must(g.q.Retry(ctx, "k"))
	equal(t, "the result", must(g.finish("k", saga)), "p7")
}

func TestAPlainJobStartsNoSecondRunOfAKey(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	pay := func(ctx context.Context, r *workflow.Run, _ int) (string, error) { return effect(ctx, r, "charge") }
	for range 2 {
		must(0, g.q.Send(ctx, queue.Message{Key: "k", Kind: flow.Name, Payload: []byte("0")}))
		equal(t, "the result", must(g.finish("k", pay)), "charge")
	}
	equal(t, "effects", g.effects(), "k charge")
}

// After this error the client calls a transaction's function again, though it has committed.
func TestACommitThatTheClientRepeatsTakesEffectOnce(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	var commits atomic.Int32
	g.Inject(speztest.Fault{
		DropReply: true, Err: status.Error(codes.Internal, "stream terminated by RST_STREAM"),
		Match: func(c speztest.Call) bool { // the run's beginning, and its first step
			req, _ := c.Request.(*spannerpb.CommitRequest)
			return req.GetRequestOptions().GetTransactionTag() == "spez-queue-step" && slices.Contains([]int32{1, 3}, commits.Add(1))
		},
	})
	must(0, workflow.Signal(ctx, g.q, "k", "shipped", "early"))
	must(0, g.q.Send(ctx, queue.Message{Key: "k", Kind: flow.Name, Payload: []byte("0")}))
	equal(t, "the result", must(g.finish("k", saga)), "early")
	equal(t, "effects", g.effects(), "k charge")
}

func TestATimeoutThatTheClientRepeatsStandsAgainstALateSignal(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	g.start("k", 0)
	g.untilAsleep("k", saga)
	var dropped, signalled atomic.Bool
	g.Inject(speztest.Fault{
		Method: "Commit", DropReply: true, Err: status.Error(codes.Internal, "stream terminated by RST_STREAM"),
		Match: func(c speztest.Call) bool {
			tag := c.Request.(*spannerpb.CommitRequest).GetRequestOptions().GetTransactionTag()
			return tag == "spez-queue-step" && !dropped.Swap(true)
		},
	})
	fate := make(chan workflow.Fate, 1)
	g.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		req, _ := c.Request.(interface {
			GetRequestOptions() *spannerpb.RequestOptions
		})
		again := req != nil && req.GetRequestOptions().GetTransactionTag() == "spez-queue-step" && c.Method != "Commit"
		if again && dropped.Load() && !signalled.Swap(true) {
			fate <- must(workflow.Deliver(ctx, g.q, "k", "shipped", "parcel"))
		}
		return false
	}})
	equal(t, "the result", must(g.finish("k", saga)), "refund")
	equal(t, "the signal's fate", <-fate, workflow.Late)
}

func TestASignalBySQLIsNotOvertaken(t *testing.T) {
	t.Parallel()
	for _, d := range []databasepb.DatabaseDialect{googleSQL, postgreSQL} {
		g := newRig(t, d)
		g.start("k", 0)
		g.untilAsleep("k", saga)
		g.signalBySQL(d, "k", "shipped", `"first"`)
		equal(t, "the fate", must(workflow.Deliver(t.Context(), g.q, "k", "shipped", "second")), workflow.Repeat)
		equal(t, "the result", must(g.finish("k", saga)), "first")
	}
}

func declined(context.Context, string) (int, error) {
	return 0, queue.Permanent(errors.New("declined"))
}

func TestStepsInAnErrgroupCanCompensate(t *testing.T) {
	t.Parallel()
	g := newRig(t, googleSQL)
	g.start("k", 0)
	result, err := g.finish("k", func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
		group, both := errgroup.WithContext(ctx)
		group.Go(func() error {
			_, err := workflow.Step(both, r, "charge", declined)
			return err
		})
		group.Go(func() error {
			<-both.Done()
			_, err := effect(both, r, "reserve")
			return err
		})
		if err := group.Wait(); !errors.As(err, new(*workflow.StepError)) {
			return "", err
		}
		return effect(ctx, r, "release")
	})
	equal(t, "the result", must(result, err), "release")
	equal(t, "effects", g.effects(), "k release, k reserve")
}

func TestAStepsContextEndsForAnyOtherCause(t *testing.T) {
	t.Parallel()
	g := newRig(t, googleSQL)
	for in, want := range []string{context.Canceled.Error(), context.DeadlineExceeded.Error()} {
		g.start(want, in)
		_, err := g.finish(want, func(ctx context.Context, r *workflow.Run, in int) (string, error) {
			ctx, cancel := context.WithTimeout(ctx, []time.Duration{time.Hour, time.Millisecond}[in])
			defer cancel()
			return workflow.Step(ctx, r, "a", func(ctx context.Context, _ string) (string, error) {
				if in == 0 {
					cancel()
				}
				<-ctx.Done()
				return "", ctx.Err()
			})
		})
		wantError(t, err, want)
	}
}

// The first worker has noted that the run dies of the step, and ends before it buries the run. The next has new code.
func TestARetryDoesNotTakeUpAStepThatWasCompensatedAfterAll(t *testing.T) {
	t.Parallel()
	g := newRig(t, googleSQL)
	var charges atomic.Int64
	charge := func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
		_, err := workflow.Step(ctx, r, "charge", func(ctx context.Context, key string) (int, error) {
			charges.Add(1)
			return declined(ctx, key)
		})
		return "", err
	}
	g.start("k", 0)
	_, _ = queuetest.Run(t, g.q, "k", queue.Kind[int]{Name: flow.Name}, func(ctx context.Context, d *queue.Delivery, in int) error {
		_ = workflow.Handler(charge)(ctx, d, in)
		return queue.Snooze(0)
	})
	compensate := func(ctx context.Context, r *workflow.Run, in int) (string, error) {
		_, failure := charge(ctx, r, in)
		_, err := effect(ctx, r, "release")
		return "", errors.Join(failure, err)
	}
	for range 2 {
		_, err := g.finish("k", compensate)
		wantError(t, err, "declined")
		must(g.q.Retry(t.Context(), "k"))
	}
	equal(t, "charges", charges.Load(), 1)
}

func TestARunsStepsGoWhenItDoes(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	f := func(ctx context.Context, r *workflow.Run, in int) (string, error) {
		got, err := workflow.Step(ctx, r, "a", func(context.Context, string) (int, error) { return in, nil })
		if err == nil && in == 0 {
			err = queue.Permanent(errors.New("no"))
		}
		return fmt.Sprint(got), err
	}
	g.start("k", 0)
	_, err := g.finish("k", f)
	wantError(t, err, "dead letter")
	must(g.q.Purge(ctx, "k"))
	equal(t, "steps after a purge", len(g.column("jobs_spez_steps", "step_name")), 0)

	g.start("k", 1)
	equal(t, "the result", must(g.finish("k", f)), "1")
	equal(t, "when the steps go", g.column("jobs_spez_runs", "expires_at")[0], g.column("jobs_spez_finished", "expires_at")[0])

	// Spanner deletes what has expired only within days.
	must(g.Spanner.PartitionedUpdate(ctx, spanner.NewStatement("UPDATE jobs_spez_runs SET expires_at = '2020-01-01' WHERE TRUE")))
	g.start("k", 2)
	equal(t, "the next run's result", must(g.finish("k", f)), "2")

	must(g.Spanner.PartitionedUpdate(ctx, spanner.NewStatement("UPDATE jobs_spez_runs SET expires_at = '2020-01-01' WHERE TRUE")))
	g.start("k", 0)
	_, err = g.finish("k", f)
	wantError(t, err, "dead letter")
	must(g.q.Purge(ctx, "k"))
	_, err = flow.Result(ctx, g.q, "k")
	wantError(t, err, queue.ErrNoJob.Error())
}

func TestAStepIsOneCommitAndASpanOfTheRunsTrace(t *testing.T) {
	t.Parallel()
	g, spans := newRig(t, googleSQL), tracetest.NewSpanRecorder()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	g.q = must(queue.New(queue.Config{Client: g.Spanner, Name: "jobs", TracerProvider: tracers}))
	var resumes, commits atomic.Int64
	g.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		switch req := c.Request.(type) {
		case *spannerpb.ReadRequest:
			if req.Table == "jobs_spez_steps" {
				resumes.Add(1)
			}
		case *spannerpb.CommitRequest:
			if req.RequestOptions.GetTransactionTag() == "spez-queue-step" {
				commits.Add(1)
			}
		}
		return false
	}})
	g.start("k", 0)
	for _, upTo := range []int{20, 21} {
		must(queuetest.Run(t, g.q, "k", queue.Kind[int]{Name: flow.Name}, workflow.Handler(
			func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
				for i := range upTo {
					must(workflow.Step(ctx, r, fmt.Sprint(i), func(context.Context, string) (int, error) { return i, nil }))
				}
				return "", workflow.Sleep(ctx, r, fmt.Sprint("after ", upTo), days)
			})))
	}
	equal(t, "commits of 21 steps and two sleeps", commits.Load(), 23)
	equal(t, "reads of two passes", resumes.Load(), 2)

	spans.Reset()
	g.start("traced", 2)
	must(g.finish("traced", fanOut, saga))
	traces, steps := map[string]bool{}, 0
	proctest.Eventually(t, "the spans end", func() bool { return len(spans.Ended()) == len(spans.Started()) })
	for _, s := range spans.Ended() {
		if traces[s.SpanContext().TraceID().String()] = true; strings.HasPrefix(s.Name(), "step ") {
			steps++
		}
	}
	equal(t, "traces and spans of steps", fmt.Sprint(len(traces), steps), "1 4")
}
