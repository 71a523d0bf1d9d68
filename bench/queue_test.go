package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/bench/internal/playback"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/spezclient"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/queuetest"
)

// note is every contender's job: 200 bytes of JSON, which an empty handler is given as a struct.
type note struct{ Text string }

func (note) Kind() string { return "note" }

var (
	notes  = queue.Kind[note]{Name: note{}.Kind()}
	sample = note{Text: fmt.Sprintf("%189d", 0)}
)

func openQueue(ctx context.Context, database string) *queue.Queue {
	client := must(spanner.NewClient(ctx, database, spezclient.Options()...))
	return must(queue.New(queue.Config{Client: client, Name: "jobs"}))
}

// workSpez takes a database and the number of handlers, as receive does.
func workSpez(ctx context.Context, args []string) error {
	w := must(queue.NewWorker(queue.WorkerConfig{
		Queues:   []queue.Weighted{{Queue: openQueue(ctx, args[0])}},
		Receiver: queue.ReceiverConfig{Once: true, Concurrency: must(strconv.Atoi(args[1]))},
	}))
	queue.Handle(w, notes, queue.KindConfig{}, func(context.Context, *queue.Delivery, note) error { return nil })
	return w.Run(ctx)
}

func receive(ctx context.Context, args []string) error {
	cfg := queue.ReceiverConfig{Once: true, Concurrency: must(strconv.Atoi(args[1]))}
	return must(openQueue(ctx, args[0]).NewReceiver(cfg)).Run(ctx, func(context.Context, *queue.Delivery) error {
		return nil
	})
}

// playedQueue is a queue on a playback server with no delay.
type playedQueue struct {
	*queue.Queue
	b      *testing.B
	env    *speztest.Env
	table  *playback.Queue
	client *spanner.Client
}

func newPlayedQueue(b *testing.B) playedQueue {
	q := playedQueue{b: b, env: speztest.New(b, speztest.Config{})}
	name := queuetest.New(b, q.env, "jobs").Name()
	q.table = must(playback.NewQueue(b.Context(), q.env.Spanner, name))
	server := playback.Start(b, playback.Config{Stack: q.env, Queue: q.table})
	q.client = must(spanner.NewClient(b.Context(), q.env.Spanner.DatabaseName(), server.ClientOptions()...))
	b.Cleanup(q.client.Close)
	q.Queue = must(queue.New(queue.Config{Client: q.client, Name: name}))
	return q
}

func (q playedQueue) fill(n int, m queue.Message) {
	for batch := range slices.Chunk(slices.Repeat([]queue.Message{m}, n), 1000) {
		must(0, q.Send(q.b.Context(), batch...))
	}
}

// bySpez has a child work off jobs on the playback server.
func bySpez(b *testing.B, child string, jobs, handlers int, delay time.Duration) result {
	q := newPlayedQueue(b)
	q.fill(jobs, must(notes.Message(sample)))
	env, table := q.env, q.table
	server := playback.Start(b, playback.Config{Stack: env, Queue: table, Delay: delay})
	usage := benchkit.Run(b, server.Environ(), child, env.Spanner.DatabaseName(), fmt.Sprint(handlers))
	if sent, left := table.Counts(); sent != jobs || left > 0 {
		b.Fatalf("of %d jobs, %d were sent and %d are left", jobs, sent, left)
	}
	return result{items: jobs, calls: server.Calls.Load(), Usage: usage}
}

// A worker and River have as many handlers, and the same delay on every round trip. They work off 30,000 jobs,
// but River with ten handlers only 500, since it takes a round trip for each ten.
func BenchmarkReachFarWorker(b *testing.B) {
	const jobs = 30_000
	postgres, delay := pgtest.Start(b), benchkit.Delay()
	for _, handlers := range []int{10, 1000} {
		riverJobs := map[int]int{10: 500, 1000: jobs}[handlers]
		b.Run(fmt.Sprint(handlers, "-handlers"), func(b *testing.B) {
			r := race(b, fmt.Sprintf("Jobs, %d handlers", handlers),
				contender{"Spez", func() result { return bySpez(b, "worker", jobs, handlers, delay) }},
				contender{"River, tuned", func() result { return byRiver(b, postgres, riverJobs, handlers, delay) }})
			benchkit.Ratio(b, "cpu-µs/job", r[0].microseconds(), r[1].microseconds(), benchkit.AtMost(1))
			benchkit.Ratio(b, "trips/job", r[0].trips(), r[1].trips(), benchkit.AtMost(1.5))
		})
	}
}

// A receiver with default settings works off 300,000 messages, with a delay on every round trip and with none.
// So many are needed because its first second at a distance goes on starting, and on the growth of its claims.
func BenchmarkReachFarReceiver(b *testing.B) {
	const jobs, handlers = 300_000, 10
	near, far := bySpez(b, "receiver", jobs, handlers, 0), bySpez(b, "receiver", jobs, handlers, benchkit.Delay())
	benchkit.Ratio(b, "jobs/s", far.rate(), near.rate(), benchkit.AtLeast(0.8))
}

// The median time until the first job of a new tenant starts, behind 100,000 of another and on an empty queue.
// The receiver has ten handlers, which take about 100 ms for each of the other's jobs.
func BenchmarkReachSmallTenant(b *testing.B) {
	benchkit.OneSize(b)
	wait := func(backlog int) float64 {
		q, started := newPlayedQueue(b), make(chan time.Time, 1)
		q.fill(backlog, queue.Message{Tenant: "large"})
		ctx, stop := context.WithCancel(b.Context())
		var running sync.WaitGroup
		defer running.Wait()
		defer stop()
		running.Go(func() {
			must(0, must(q.NewReceiver(queue.ReceiverConfig{})).Run(ctx, func(_ context.Context, d *queue.Delivery) error {
				if d.Tenant == "large" {
					time.Sleep(50*time.Millisecond + rand.N(100*time.Millisecond))
				} else {
					started <- time.Now()
				}
				return nil
			}))
		})
		var all []float64
		for i := range 21 {
			// Making the mutations wakes this process's receivers, so that comes well before their commit.
			mutations := must(q.Mutations(ctx, queue.Message{Tenant: fmt.Sprint("small", i)}))
			time.Sleep(time.Second + rand.N(55*time.Millisecond))
			must(q.client.Apply(ctx, mutations))
			sent := time.Now()
			all = append(all, (<-started).Sub(sent).Seconds())
		}
		return benchkit.Median(all)
	}
	benchkit.Ratio(b, "seconds", wait(100_000), wait(0), benchkit.AtMost(2))
}
