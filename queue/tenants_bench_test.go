package queue

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
)

var tiny = flag.Bool("queue.tiny", false, "run the benchmarks of starts and tenants at a size that only shows that they work")

func sized[T ~int | ~int64](full T) T {
	if *tiny {
		return full / 50
	}
	return full
}

// printDelays prints, for each message, the nanoseconds since its commit, by Spanner's clock.
func printDelays(ctx context.Context, q *Queue) error {
	return must(q.NewReceiver(ReceiverConfig{})).Run(ctx, func(ctx context.Context, d *Delivery) error {
		started := time.Now()
		clock, err := q.store.Now(ctx)
		fmt.Println(int64(clock.At(started).Sub(d.SentAt)))
		return err
	})
}

// The receiver is another process, idle for a minute at first, and for long enough between messages to be back at its usual pace.
func BenchmarkReachIdleStart(b *testing.B) {
	benchkit.OneSize(b)
	g, n := plainRig(b), sized(200)
	worker := g.spawn("timer")
	worker.Await("connected")
	time.Sleep(sized(time.Minute))
	for range n {
		g.ok(g.Send(g.ctx, Message{}))
		time.Sleep(400*time.Millisecond + rand.N(100*time.Millisecond))
	}
	proctest.Eventually(b, "all the messages", func() bool { return len(strings.Fields(worker.Stdout())) == n })
	var delays []float64
	for _, text := range strings.Fields(worker.Stdout()) {
		delays = append(delays, must(strconv.ParseFloat(text, 64))/1e6)
	}
	slices.Sort(delays)
	benchkit.Figure(b, "median-ms", delays[n/2], benchkit.AtMost(75))
	benchkit.Figure(b, "99%-ms", delays[n*99/100-1], benchkit.AtMost(250))
}

// The calls a second to an idle queue, with one receiver and with 50.
func BenchmarkReachIdleCalls(b *testing.B) {
	benchkit.OneSize(b)
	for _, n := range []int{1, 50} {
		g := plainRig(b)
		var stops []func()
		for range n {
			r := must(g.NewReceiver(ReceiverConfig{}))
			stops = append(stops, g.start(func(ctx context.Context) error { return r.Run(ctx, nothing) }))
		}
		time.Sleep(sized(20 * time.Second)) // until heartbeats have their usual period
		before, span := g.calls(), sized(30*time.Second)
		time.Sleep(span)
		benchkit.Figure(b, fmt.Sprint("calls/s-of-", n), float64(g.calls()-before)/span.Seconds(), benchkit.AtMost(30))
		for _, stop := range stops {
			stop()
		}
	}
}

func (g *rig) fillTenants(n, tenants int) {
	for keys := range slices.Chunk(numbered("m", n), 100) {
		var msgs []Message
		for _, key := range keys {
			msgs = append(msgs, Message{Key: key, Tenant: fmt.Sprint("t", must(strconv.Atoi(key[1:]))%tenants)})
		}
		g.ok(g.Send(g.ctx, msgs...))
	}
}

// The calls for each message with 10,000 tenants, beside 10.
func BenchmarkReachManyTenants(b *testing.B) {
	benchkit.OneSize(b)
	n := sized(20_000)
	callsEach := func(tenants int) float64 {
		g := plainRig(b)
		g.fillTenants(n, tenants)
		before := g.calls()
		g.ok(runAll(g, must(g.NewReceiver(ReceiverConfig{Once: true}))))
		calls := g.calls() - before
		g.has(Stats{})
		return float64(calls) / float64(n)
	}
	benchkit.Ratio(b, "calls/message", callsEach(n/2), callsEach(10), benchkit.AtMost(1.5))
}
