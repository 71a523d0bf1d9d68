package workflow_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest"
)

// work runs a worker until the benchmark ends.
func (g rig) work(w *queue.Worker) {
	stopped := make(chan error, 1)
	go func() { stopped <- w.Run(g.t.Context()) }()
	g.t.Cleanup(func() { must(0, <-stopped) })
}

// calls counts the calls to Spanner, or those of one method.
func (g rig) calls(method string) *atomic.Int64 {
	n := new(atomic.Int64)
	g.Inject(speztest.Fault{Method: method, Match: func(speztest.Call) bool { return n.Add(1) < 0 }})
	return n
}

var plain = queue.Kind[int]{Name: "plain"}

func TestMain(m *testing.M) { proctest.Main(m, proctest.Children{"worker": timingWorker}) }

// timingWorker prints the time at which each plain job starts, and each run's step after its signal.
func timingWorker(ctx context.Context, args []string) error {
	q := must(queue.New(queue.Config{Client: must(spanner.NewClient(ctx, args[0])), Name: "jobs"}))
	w := must(queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: q}}}))
	report := func(key string) (int, error) { return fmt.Println(key, time.Now().UnixMicro()) }
	queue.Handle(w, plain, queue.KindConfig{}, func(_ context.Context, d *queue.Delivery, _ int) error {
		_, err := report(d.Key)
		return err
	})
	workflow.Handle(w, flow, queue.KindConfig{}, func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
		_, err := workflow.Await[int](ctx, r, "go", days)
		if err == nil {
			_, err = workflow.Step(ctx, r, "next", func(context.Context, string) (int, error) { return report(r.Key()) })
		}
		return "", err
	})
	return w.Run(ctx)
}

// The median time from a signal's commit to the run's next step, beside that from a job's commit to its handler.
// The worker is another process, and idle.
func BenchmarkReachSignal(b *testing.B) {
	benchkit.OneSize(b)
	const rounds = 41
	g, ctx := newRig(b, googleSQL), b.Context()
	worker := proctest.StartChild(b, g.Environ(), "worker", g.Spanner.DatabaseName())
	for i := range rounds {
		g.start(fmt.Sprint("run", i), 0)
	}
	proctest.Eventually(b, "all sleep", func() bool { return must(g.q.Stats(ctx)).Delayed == rounds })
	millis := func(key string, send func() error) float64 {
		time.Sleep(300*time.Millisecond + rand.N(100*time.Millisecond))
		must(0, send())
		sent := time.Now()
		var started int64
		worker.Await(key + " ")
		_, line, _ := strings.Cut(worker.Stdout(), key+" ")
		must(fmt.Sscan(line, &started))
		return float64(started-sent.UnixMicro()) / 1000
	}
	var signals, jobs []float64
	for i := range rounds {
		run, job := fmt.Sprint("run", i), fmt.Sprint("job", i)
		signals = append(signals, millis(run, func() error { return workflow.Signal(ctx, g.q, run, "go", 0) }))
		jobs = append(jobs, millis(job, func() error { return plain.Send(ctx, g.q, 0, queue.Message{Key: job}) }))
	}
	benchkit.Ratio(b, "ms", benchkit.Median(signals), benchkit.Median(jobs), benchkit.AtMost(1.5))
}

// An idle worker's calls in ten seconds, beside runs that sleep until tomorrow and beside none. A sleeping run
// is a delayed message, so they are sent as that.
func BenchmarkReachSleepingRuns(b *testing.B) {
	benchkit.OneSize(b)
	idle := func(runs int) float64 {
		g := newRig(b, googleSQL)
		asleep := queue.Message{Kind: flow.Name, Payload: []byte("0"), Delay: days}
		for range runs / 500 {
			must(0, g.q.Send(b.Context(), slices.Repeat([]queue.Message{asleep}, 500)...))
		}
		g.work(g.worker(saga))
		time.Sleep(3 * time.Second)
		calls := g.calls("")
		time.Sleep(10 * time.Second)
		return float64(calls.Load()) / 10
	}
	benchkit.Ratio(b, "calls/s", idle(100_000), idle(0), benchkit.AtMost(1.05))
}

// A parent with 1,000 children of one step each, beside one with 100: commits and time for each child.
func BenchmarkReachChildren(b *testing.B) {
	benchkit.OneSize(b)
	fan := func(n int) (commits, millis, passes float64) {
		g := newRig(b, googleSQL)
		var parents atomic.Int64
		g.work(g.worker(func(ctx context.Context, r *workflow.Run, n int) (string, error) {
			parents.Add(1)
			return fanOut(ctx, r, n)
		}, func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
			return workflow.Step(ctx, r, "a", func(context.Context, string) (string, error) { return "", nil })
		}))
		counted, began := g.calls("Commit"), time.Now()
		g.start("k", n)
		must(flow.Result(b.Context(), g.q, "k"))
		return float64(counted.Load()) / float64(n), float64(time.Since(began).Milliseconds()) / float64(n), float64(parents.Load())
	}
	fewCommits, fewMillis, _ := fan(100)
	commits, millis, passes := fan(1000)
	benchkit.Ratio(b, "commits/child", commits, fewCommits, benchkit.AtMost(1))
	benchkit.Ratio(b, "ms/child", millis, fewMillis, benchkit.AtMost(1))
	benchkit.Figure(b, "wakes", passes-1, benchkit.AtMost(1))
}
