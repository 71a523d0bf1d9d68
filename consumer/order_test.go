package consumer_test

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestOrderPerRowThroughFailuresAndRestarts(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		const rows, versions = 12, 12
		l := newLedger(t)
		var busy [rows]atomic.Int32
		var failed sync.Map
		handle := func(ctx context.Context, events []*consumer.Event) error {
			held := make(map[int64]bool)
			for _, e := range events {
				if id := rowOf(e).ID; !held[id] {
					if held[id] = true; busy[id].Add(1) > 1 {
						t.Errorf("row %d is in two calls at once", id)
					}
					defer busy[id].Add(-1)
				}
			}
			runtime.Gosched()
			for _, e := range events {
				if o := rowOf(e); (o.ID+o.Version)%5 == 0 {
					if _, again := failed.Load(o); !again {
						if len(events) == 1 {
							failed.Store(o, true)
						}
						return errors.New("not yet")
					}
				}
			}
			for _, e := range events {
				_ = l.handle(ctx, e)
			}
			return nil
		}
		single := func(ctx context.Context, e *consumer.Event) error { return handle(ctx, []*consumer.Event{e}) }
		f.cfg.BatchSize = 8
		all := changes(rows, versions)
		if strings.HasSuffix(t.Name(), "google") {
			// No restarts here. Once a stream has closed, this emulator often gives the
			// next one nothing of an ordering key, even with the bare client.
			f.send(all...)
			f.run(single)
			l.await(len(all))
			return
		}
		for round := range 4 {
			f.send(all[round*len(all)/4:][:len(all)/4]...)
			var r *running
			if round%2 == 0 {
				r = f.run(single)
			} else {
				r = f.runBatch(handle)
			}
			l.await((round+1)*len(all)/4 - (3-round)*6) // all but the last round stop with work left
			must(0, r.stop())
		}
	}, "google")
}

func TestAStuckRowHoldsUpNoOther(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.send(changes(20, 2)...) // on Pub/Sub, several rows share the stuck one's lane
		l, release := newLedger(t), make(chan struct{})
		defer close(release)
		f.run(func(ctx context.Context, e *consumer.Event) error {
			if rowOf(e) == (order{0, 1}) {
				<-release
			}
			return l.handle(ctx, e)
		})
		l.await(38)
		release <- struct{}{}
		l.await(40)
	})
}

func TestSchemaChangeMidStream(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		next := must(avro.NewSchema("", "orders", append(columns[:2:2], avro.Column{Name: "Paid", Type: "BOOL"}, avro.Column{Name: "Unknown", Type: "DATE", Nullable: true})))
		type row struct {
			Version int
			Note    string
			Paid    bool
		}
		got := make(chan row, 3)
		f.send(change(schema, 1, 1, structpb.NewStringValue("old")))
		f.run(consumer.Typed(func(_ context.Context, _ *consumer.Event, r row) error { got <- r; return nil }))
		for i, want := range []row{{1, "old", false}, {2, "", true}, {3, "late", false}} {
			if r := receive(t, "a row", got); r != want {
				t.Errorf("got %v, want %v", r, want)
			}
			if i == 0 {
				must(0, f.schemas.Put(t.Context(), next))
				f.send(change(next, 1, 2, structpb.NewBoolValue(true)), change(schema, 1, 3, structpb.NewStringValue("late")))
			}
		}
		if f.queue == nil && f.env.Count("GetSchema") != 2 {
			t.Errorf("%d fetches of 2 schemas", f.env.Count("GetSchema"))
		}
	})
}

func TestTwoInstancesShareAGroup(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		l := newLedger(t)
		var counts [2]atomic.Int64
		for i := range counts {
			f.run(func(ctx context.Context, e *consumer.Event) error { counts[i].Add(1); return l.handle(ctx, e) })
		}
		// Which instance gets a lane or a claim is chance, so send until both have had some.
		sent := 0
		for v := 1; v <= 2 || counts[0].Load() == 0 || counts[1].Load() == 0; v++ {
			if v > 500 {
				t.Fatal("one instance got everything")
			}
			var msgs []message
			for id := range 30 {
				msgs = append(msgs, change(schema, id, v))
			}
			f.send(msgs...)
			sent += len(msgs)
			l.await(sent)
		}
		if n := counts[0].Load() + counts[1].Load(); n != int64(sent) {
			t.Errorf("%d calls for %d events", n, sent)
		}
	})
}

func TestAFurtherSubscriptionSeesEverything(t *testing.T) {
	t.Parallel()
	f := newFeed(t, "pubsub", speztest.Config{})
	must(0, consumer.CreateSubscription(t.Context(), f.env.PubSub, consumer.SubscriptionConfig{Name: "audit", Topic: "orders"}))
	f.send(changes(10, 2)...)
	for _, name := range []string{"orders", "audit"} {
		l := newLedger(t)
		f.cfg.Source = consumer.Subscription(f.env.PubSub, name)
		f.run(l.handle)
		l.await(20)
	}
}

func TestBatchesAreFull(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.cfg.BatchSize, f.cfg.BatchWait, f.cfg.Concurrency = 50, time.Hour, 1
		f.send(changes(200, 1)...)
		sizes := make(chan int, 200)
		r := f.runBatch(func(_ context.Context, events []*consumer.Event) error { sizes <- len(events); return nil })
		for range 4 {
			if n := receive(t, "a batch", sizes); n != 50 {
				t.Fatalf("a batch of %d", n)
			}
		}
		must(0, r.stop())

		// A batch also ends at its bytes, and when it has waited.
		f.cfg.BatchBytes, f.cfg.BatchWait = 35_000, 20*time.Millisecond
		var large []message
		for id := range 7 {
			large = append(large, change(schema, id, 2, structpb.NewStringValue(strings.Repeat("x", 10_000))))
		}
		f.send(large...)
		f.runBatch(func(_ context.Context, events []*consumer.Event) error { sizes <- len(events); return nil })
		for total := 0; total < len(large); {
			n := receive(t, "a batch", sizes)
			if total += n; n > 3 {
				t.Errorf("%d events of 10 KB in a batch of 35 KB", n)
			}
		}
	})
}

func TestHeldBytesAreBounded(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.cfg.MaxBufferBytes, f.cfg.Concurrency = 55_000, 40
		var msgs []message
		for id := range 20 {
			msgs = append(msgs, change(schema, id, 1, structpb.NewStringValue(strings.Repeat("x", 10_000))))
		}
		f.send(append(msgs, change(schema, 99, 1, structpb.NewStringValue(strings.Repeat("x", 100_000))))...)
		l, gate := newLedger(t), make(chan struct{})
		defer close(gate)
		var held atomic.Int64
		f.run(func(ctx context.Context, e *consumer.Event) error {
			if n := held.Add(1); n > 5 {
				t.Errorf("%d events of 10 KB in a buffer of 55 KB", n)
			}
			<-gate
			held.Add(-1)
			return l.handle(ctx, e)
		})
		for range 21 {
			proctest.Eventually(t, "a call", func() bool { return held.Load() > 0 })
			gate <- struct{}{}
		}
		l.await(21)
	})
}

func TestStopWithHandlersInFlight(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.send(change(schema, 0, 1))
		l, entered, finish := newLedger(t), make(chan context.Context, 1), make(chan struct{})
		var hooks []string
		f.cfg.OnStart = func() { hooks = append(hooks, "start") }
		f.cfg.OnStop = func(reason error) { hooks = append(hooks, reason.Error()) }
		r := f.run(func(ctx context.Context, e *consumer.Event) error {
			entered <- ctx
			<-finish
			return errors.Join(ctx.Err(), l.handle(ctx, e))
		})
		receive(t, "the handler", entered)
		f.send(change(schema, 0, 2))
		r.cancel()
		close(finish)
		must(0, r.stop())
		if got := strings.Join(hooks, ", "); got != "start, context canceled" || l.size() != 1 {
			t.Errorf("hooks: %s; %d events handled, want the one in flight", got, l.size())
		}

		// A handler that outlasts the grace period is cancelled, at no cost to its event.
		f.cfg.GracePeriod, f.cfg.MaxAttempts = time.Millisecond, 1
		r = f.run(func(ctx context.Context, e *consumer.Event) error {
			if o := rowOf(e); o.Version != 2 {
				t.Errorf("%v came again, though its handler had succeeded", o)
			}
			entered <- ctx
			<-ctx.Done()
			return ctx.Err()
		})
		receive(t, "the handler", entered)
		must(0, r.stop())
		f.run(l.handle)
		l.await(2)
		f.deadLetters(0)
	})
}
