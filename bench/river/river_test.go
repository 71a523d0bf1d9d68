package river

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/queuetest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{"river": benchkit.Measured(workRiver), "spez": benchkit.Measured(workSpez)})
}

// note is the job of both: 200 bytes of JSON, which an empty handler is given as a struct.
type note struct{ Text string }

func (note) Kind() string { return "note" }

var (
	notes  = queue.Kind[note]{Name: note{}.Kind()}
	sample = note{Text: fmt.Sprintf("%189d", 0)}
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// workRiver takes a URL, the number of jobs, MaxWorkers and FetchCooldown.
func workRiver(ctx context.Context, args []string) error {
	pool := must(pgxpool.New(ctx, args[0]))
	defer pool.Close()
	var left atomic.Int64
	left.Store(int64(must(strconv.Atoi(args[1]))))
	workers, done := river.NewWorkers(), make(chan struct{})
	river.AddWorker(workers, river.WorkFunc(func(context.Context, *river.Job[note]) error {
		if left.Add(-1) == 0 {
			close(done)
		}
		return nil
	}))
	client := must(river.NewClient(riverpgxv5.New(pool), &river.Config{
		Workers: workers, Logger: slog.New(slog.DiscardHandler), FetchCooldown: must(time.ParseDuration(args[3])),
		Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: must(strconv.Atoi(args[2]))}},
	}))
	if err := client.Start(ctx); err != nil {
		return err
	}
	<-done
	return client.Stop(ctx) // it stores the last results
}

func workSpez(ctx context.Context, args []string) error {
	client := must(spanner.NewClient(ctx, args[0]))
	defer client.Close()
	q := must(queue.New(queue.Config{Client: client, Name: "jobs"}))
	w := must(queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: q}}, Receiver: queue.ReceiverConfig{Once: true}}))
	queue.Handle(w, notes, queue.KindConfig{}, func(context.Context, *queue.Delivery, note) error { return nil })
	return w.Run(ctx)
}

// relay passes connections on to PostgreSQL. A client that speaks after the server has spoken begins a round trip, which it counts and delays.
func relay(b *testing.B, to string, delay time.Duration, trips *atomic.Int64) (address string) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	b.Cleanup(func() { listener.Close() })
	pass := func(from, to net.Conn, before func()) {
		defer to.Close()
		_, _ = io.Copy(writerFunc(func(p []byte) (int, error) { before(); return to.Write(p) }), from)
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			var asked atomic.Bool
			server := must(net.Dial("tcp", to))
			go pass(server, client, func() { asked.Store(false) })
			go pass(client, server, func() {
				if !asked.Swap(true) {
					trips.Add(1)
					time.Sleep(delay)
				}
			})
		}
	}()
	return listener.Addr().String()
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func report(b *testing.B, name string, jobs int, trips int64, u benchkit.Usage) {
	b.Logf("reach: %s: %.0f jobs/s, and for each job %.4f round trips and %.0f µs of CPU",
		name, float64(jobs)/u.Wall.Seconds(), float64(trips)/float64(jobs), float64(u.CPU.Microseconds())/float64(jobs))
}

func BenchmarkReachFarBesideRiver(b *testing.B) {
	const jobs = 10_000
	postgres, ctx := pgtest.Start(b), b.Context()
	for _, delay := range []time.Duration{0, benchkit.Delay()} {
		// River fetches no more jobs than it has idle workers, and by default at most ten times a second.
		for _, c := range []struct{ jobs, workers, cooldown int }{{jobs / 10, 10, 100}, {jobs, 1000, 1}} {
			address := must(url.Parse(postgres.NewDatabase(b)))
			driver := riverpgxv5.New(pgtest.Open(b, address.String()))
			must(must(rivermigrate.New(driver, &rivermigrate.Config{Logger: slog.New(slog.DiscardHandler)})).Migrate(ctx, rivermigrate.DirectionUp, nil))
			must(must(river.NewClient(driver, &river.Config{})).InsertMany(ctx, slices.Repeat([]river.InsertManyParams{{Args: sample}}, c.jobs)))
			var trips atomic.Int64
			address.Host = relay(b, address.Host, delay, &trips)
			usage := benchkit.Run(b, nil, "river", address.String(), fmt.Sprint(c.jobs), fmt.Sprint(c.workers), fmt.Sprint(c.cooldown, "ms"))
			report(b, fmt.Sprintf("River with %d workers at %v", c.workers, delay), c.jobs, trips.Load(), usage)
		}

		env := speztest.New(b, speztest.Config{})
		q := queuetest.New(b, env, "jobs")
		for range jobs / 100 {
			must(0, q.Send(ctx, slices.Repeat([]queue.Message{must(notes.Message(sample))}, 100)...))
		}
		var trips atomic.Int64
		env.Inject(speztest.Fault{Caller: "worker", Delay: delay, Match: func(speztest.Call) bool { return trips.Add(1) > 0 }})
		usage := benchkit.Run(b, env.EnvironFor("worker"), "spez", env.Spanner.DatabaseName())
		if left := must(q.Stats(ctx)).Pending(); left > 0 {
			b.Fatalf("%d jobs are left", left)
		}
		report(b, fmt.Sprintf("Spez with 10 handlers at %v", delay), jobs, trips.Load(), usage)
	}
}
