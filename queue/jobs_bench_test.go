package queue

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/queue/internal/observe"
	"github.com/spez/spez/speztest"
)

func nothing(context.Context, *Delivery) error { return nil }

// fill sends n messages of 200 bytes, in commits of 100.
func (g *rig) fill(n int, group func(key string) string) {
	for keys := range slices.Chunk(numbered("m", n), 100) {
		var msgs []Message
		for _, key := range keys {
			msgs = append(msgs, Message{Key: key, Payload: make([]byte, 200), Group: group(key)})
		}
		g.ok(g.Send(g.ctx, msgs...))
	}
}

func noGroup(string) string { return "" }

// Ten receivers share a limit of 1,000 messages a second.
func BenchmarkReachRateLimit(b *testing.B) {
	benchkit.OneSize(b)
	const rate, span = 1000, 10 * time.Second
	g := plainRig(b)
	g.fill(15*rate, noGroup)
	g.control(Controls{Rate: rate})
	var mu sync.Mutex
	handled := 0
	count := func() (int, int, time.Time) {
		mu.Lock()
		defer mu.Unlock()
		return handled, g.env.Count("Commit"), time.Now()
	}
	for range 10 {
		r := must(g.NewReceiver(ReceiverConfig{}))
		defer g.start(func(ctx context.Context) error {
			return r.Run(ctx, func(context.Context, *Delivery) error {
				mu.Lock()
				defer mu.Unlock()
				handled++
				return nil
			})
		})()
	}
	time.Sleep(2 * time.Second) // the receivers start with small claims
	n, commits, began := count()
	time.Sleep(span)
	m, more, ended := count()
	g.control(Controls{Paused: true})
	off := float64(m-n)/ended.Sub(began).Seconds()/rate - 1
	b.Logf("reach: %d messages in %v", m-n, ended.Sub(began).Round(time.Millisecond))
	benchkit.Figure(b, "share-off-the-limit", max(off, -off), benchkit.AtMost(0.05))
	benchkit.Figure(b, "commits/message", float64(more-commits)/float64(m-n), benchkit.AtMost(0.05))
}

// The calls of 50 looks at a queue with 1,000 schedules, beside one.
func BenchmarkReachIdleSchedules(b *testing.B) {
	idleCalls := func(schedules int) float64 {
		g := plainRig(b)
		for keys := range slices.Chunk(numbered("s", schedules), 250) {
			g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
				for _, key := range keys {
					g.ok(g.ScheduleTx(ctx, tx, Schedule{Key: key, Cron: "@every 1000h"}))
				}
				return nil
			}))
		}
		r, before := must(g.NewReceiver(ReceiverConfig{})), g.calls()
		for range 50 {
			must(r.Claim(g.ctx, 1))
		}
		return float64(g.calls() - before)
	}
	benchkit.Ratio(b, "calls-in-50-looks", idleCalls(1000*benchkit.Scale()), idleCalls(1), benchkit.AtMost(1))
}

// atDistance works off a queue with no delay and with one added to every call.
func atDistance(b *testing.B, name string, n int, group func(string) string, target benchkit.Target, work func(*rig, *Receiver) error) {
	var calls [2]float64
	var near, far time.Duration
	for i, took := range []*time.Duration{&near, &far} {
		g := plainRig(b)
		g.fill(n, group)
		remove := g.env.Inject(speztest.Fault{Delay: time.Duration(i) * benchkit.Delay()})
		before := g.calls()
		*took = benchkit.Measure(func() { g.ok(work(g, must(g.NewReceiver(ReceiverConfig{Once: true})))) }).Wall
		calls[i] = float64(g.calls()-before) / float64(n)
		remove()
		g.has(Stats{})
	}
	benchkit.Ratio(b, name+"-messages/s", float64(n)/far.Seconds(), float64(n)/near.Seconds(), target)
	benchkit.Ratio(b, name+"-calls/message", calls[1], calls[0], benchkit.Target{})
}

func runAll(g *rig, r *Receiver) error { return r.Run(g.ctx, nothing) }

func runBatches(g *rig, r *Receiver) error {
	return r.RunBatch(g.ctx, func(context.Context, []*Delivery) error { return nil })
}

// Each message has its own group. The emulator runs one read-write transaction at a time, so commits cannot overlap.
func BenchmarkReachFarGroups(b *testing.B) {
	own := func(key string) string { return key }
	atDistance(b, "Run", 4000, own, benchkit.AtLeast(0.5), runAll)
	atDistance(b, "RunBatch", 4000, own, benchkit.AtLeast(0.5), runBatches)
}

// The figure is the median of all calls between one message and the next, so no more were serial.
func BenchmarkReachFarBusyGroup(b *testing.B) {
	var between []int
	atDistance(b, "Run", 200, func(string) string { return "busy" }, benchkit.Target{}, func(g *rig, r *Receiver) error {
		between = nil
		before := g.calls()
		return r.Run(g.ctx, func(context.Context, *Delivery) error {
			now := g.calls()
			between, before = append(between, now-before), now
			return nil
		})
	})
	benchkit.Figure(b, "serial-trips/message", float64(benchkit.Median(between)), benchkit.AtMost(2))
}

// 20 plain messages behind 5,000 of one group whose handler hangs, beside none ahead. The query that looks past the
// group takes the emulator through all of them.
func BenchmarkReachBehindALongGroup(b *testing.B) {
	benchkit.OneSize(b)
	wait := func(ahead int) float64 {
		var all []float64
		for range 3 {
			g := plainRig(b)
			g.sendLongGroup(ahead)
			g.send("", numbered("plain", 20)...)
			r, handled, began := must(g.NewReceiver(ReceiverConfig{GracePeriod: time.Millisecond})), make(chan bool, 20), time.Now()
			stop := g.start(func(ctx context.Context) error {
				return r.Run(ctx, func(ctx context.Context, d *Delivery) error {
					if d.Group != "" {
						<-ctx.Done()
					}
					handled <- true
					return nil
				})
			})
			for range 20 {
				<-handled
			}
			all = append(all, time.Since(began).Seconds())
			stop()
		}
		return slices.Sorted(slices.Values(all))[1]
	}
	benchkit.Ratio(b, "seconds", wait(5000), wait(0), benchkit.AtMost(2))
}

// StatsUpTo on 120,000 messages, beside 12,000. The emulator's time grows with the table, though the rows do not.
func BenchmarkReachBoundedStats(b *testing.B) {
	benchkit.OneSize(b)
	var rows, seconds, exact []float64
	for _, n := range []int{12_000, 120_000} {
		g := plainRig(b)
		g.fill(n, noGroup)
		before := g.env.Rows()
		seconds = append(seconds, benchkit.Measure(func() { must(g.StatsUpTo(g.ctx, observe.CountLimit)) }).Wall.Seconds())
		rows = append(rows, float64(g.env.Rows()-before))
		exact = append(exact, benchkit.Measure(func() { must(g.Stats(g.ctx)) }).Wall.Seconds())
	}
	benchkit.Ratio(b, "rows-read", rows[1], rows[0], benchkit.AtMost(1))
	benchkit.Ratio(b, "seconds", seconds[1], seconds[0], benchkit.Target{})
	benchkit.Ratio(b, "exact-seconds", exact[1], exact[0], benchkit.Target{})
}
