package queue

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
)

var (
	email  = Kind[string]{Name: "email"}
	charge = Kind[int]{Name: "charge"}
)

func keyed[T any](k Kind[T], key string, value T) Message {
	m := must(k.Message(value))
	m.Key = key
	return m
}

func (g *rig) worker(cfg WorkerConfig) *Worker {
	if cfg.Queues == nil {
		cfg.Queues = []Weighted{{Queue: g.Queue}}
	}
	cfg.Receiver.PollInterval, cfg.Receiver.LeaseDuration, cfg.Receiver.GracePeriod = 50*time.Millisecond, time.Hour, time.Millisecond
	return must(NewWorker(cfg))
}

func TestEachKindHasItsOwnRules(t *testing.T) {
	g := plainRig(t)
	var mu sync.Mutex
	var trail []string
	note := func(name string) func(Handler) Handler {
		return func(next Handler) Handler {
			return func(ctx context.Context, d *Delivery) error {
				if mu.Lock(); d.Key == "a" {
					trail = append(trail, name)
				}
				mu.Unlock()
				return next(ctx, d)
			}
		}
	}
	g.ok(g.Send(g.ctx, keyed(email, "a", "hello"), keyed(email, "b", "hang"), keyed(charge, "c", 5), Message{Key: "d", Kind: "charge", Payload: []byte("five")}, Message{Key: "e", Kind: "newer"}))
	w := g.worker(WorkerConfig{Middleware: []func(Handler) Handler{note("outer"), note("inner")}, Receiver: ReceiverConfig{MaxAttempts: 1, MinBackoff: time.Hour}})
	Handle(w, email, KindConfig{Timeout: 50 * time.Millisecond}, func(ctx context.Context, _ *Delivery, text string) error {
		if text == "hello" {
			return nil
		}
		<-ctx.Done()
		return ctx.Err()
	})
	Handle(w, charge, KindConfig{MaxAttempts: 3, MinBackoff: time.Millisecond}, func(_ context.Context, _ *Delivery, n int) error { return fmt.Errorf("no %d", n) })
	stop := g.start(w.Run)
	g.reaches(Stats{Dead: 3, Due: 1})
	if unknown := must(g.UnknownKinds(g.ctx)); len(unknown) != 1 || unknown[0].Name != "newer" || unknown[0].OldestDue <= 0 {
		g.Errorf("unknown kinds: %+v", unknown)
	}
	if d := must(g.depth(g.ctx)); d.UnknownKinds != 1 || d.Tenants != 0 {
		g.Errorf("the gauges show %+v", d)
	}
	stop()
	for key, want := range map[string]string{"b": "1 the handler timed out", "c": "3 no 5", "d": "1 decode"} {
		if j := g.job(key); !strings.HasPrefix(fmt.Sprint(j.Attempts, " ", j.Errors[0].Error), want) {
			g.Errorf("%+v", j)
		}
	}
	if !slices.Equal(trail, []string{"outer", "inner"}) {
		g.Errorf("the middleware ran as %v", trail)
	}

	newer, attempts := g.worker(WorkerConfig{}), make(chan int, 1)
	Handle(newer, Kind[[]byte]{Name: "newer", Codec: rawCodec{}}, KindConfig{}, func(_ context.Context, d *Delivery, _ []byte) error {
		attempts <- d.Attempt
		return nil
	})
	if g.start(newer.Run); await(g, "the unknown kind", attempts) != 1 {
		g.Error("waiting for a newer worker cost an attempt")
	}
}

type rawCodec struct{}

func (rawCodec) Marshal(b []byte) ([]byte, error)   { return b, nil }
func (rawCodec) Unmarshal(b []byte) ([]byte, error) { return b, nil }

func TestAFullKindKeepsNoOtherWaiting(t *testing.T) {
	g := plainRig(t)
	for i := range 30 {
		g.ok(g.Send(g.ctx, keyed(charge, fmt.Sprint("c", i), i)))
	}
	g.ok(g.Send(g.ctx, keyed(email, "e", "")))
	w, charges, emails := g.worker(WorkerConfig{Receiver: ReceiverConfig{Concurrency: 4}}), make(chan bool, 30), make(chan bool, 1)
	Handle(w, charge, KindConfig{Concurrency: 2}, func(ctx context.Context, _ *Delivery, _ int) error {
		charges <- true
		<-ctx.Done()
		return ctx.Err()
	})
	Handle(w, email, KindConfig{}, func(context.Context, *Delivery, string) error { emails <- true; return nil })
	stop := g.start(w.Run)
	if await(g, "the other kind", emails); len(charges) != 2 {
		t.Errorf("%d of the full kind started", len(charges))
	}
	stop()
	jobs, _, err := g.List(g.ctx, ListOptions{})
	if g.ok(err); len(jobs) != 30 || slices.ContainsFunc(jobs, func(j Job) bool { return j.Attempts > 0 }) {
		t.Errorf("waiting cost a job or an attempt: %+v", jobs)
	}
}

func TestAWorkerServesAllItsQueuesWithOneConcurrency(t *testing.T) {
	g := plainRig(t)
	g.ok(g.env.ApplyDDL(g.ctx, must(DDL(googleSQL, "bulk"))...))
	bulk := must(New(Config{Client: g.store.Client, Name: "bulk", Logger: quiet}))
	for _, q := range []*Queue{g.Queue, bulk} {
		g.ok(q.Send(g.ctx, slices.Repeat([]Message{must(email.Message(q.name))}, 20)...))
	}
	w := g.worker(WorkerConfig{Queues: []Weighted{{g.Queue, 3}, {Queue: bulk}}, Receiver: ReceiverConfig{Concurrency: 1, Once: true}})
	var running, handled atomic.Int32
	Handle(w, email, KindConfig{}, func(context.Context, *Delivery, string) error {
		if running.Add(1) > 1 {
			t.Error("two handlers ran at once")
		}
		runtime.Gosched()
		running.Add(-1)
		handled.Add(1)
		return nil
	})
	if g.ok(w.Run(g.ctx)); handled.Load() != 40 {
		t.Errorf("handled %d", handled.Load())
	}
}

func TestWorkerNamesMistakes(t *testing.T) {
	q := &Queue{name: "jobs"}
	for text, cfg := range map[string]WorkerConfig{"needs a queue": {}, "twice": {Queues: []Weighted{{q, 1}, {q, 2}}}, "Concurrency": {Queues: []Weighted{{q, 1}}, Receiver: ReceiverConfig{Concurrency: -1}}} {
		if _, err := NewWorker(cfg); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%s: %v", text, err)
		}
	}
	w, fail := must(NewWorker(WorkerConfig{Queues: []Weighted{{q, 1}}})), func(context.Context, *Delivery, string) error { return errors.New("no") }
	Handle(w, email, KindConfig{}, fail)
	Handle(w, email, KindConfig{}, fail)
	if err := w.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "two handlers") {
		t.Error(err)
	}
}

func TestOnceWaitsForJobsThatFoundNoRoom(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, slices.Repeat([]Message{must(charge.Message(1))}, 4)...))
	w := g.worker(WorkerConfig{Receiver: ReceiverConfig{Once: true}})
	var first sync.Once
	Handle(w, charge, KindConfig{Concurrency: 1}, func(context.Context, *Delivery, int) error {
		first.Do(func() { proctest.Eventually(t, "a job to be put off", func() bool { return g.counts().Delayed > 0 }) })
		return nil
	})
	g.ok(w.Run(g.ctx))
	g.has(Stats{})
}

func TestAKindsOwnAttemptsMakeASuspect(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, keyed(charge, "a", 1), keyed(charge, "b", 1)))
	g.claims(g.receiver(ReceiverConfig{}), "a", "b")
	g.elapse("a", "b")
	w := g.worker(WorkerConfig{Receiver: ReceiverConfig{Once: true}})
	Handle(w, charge, KindConfig{MaxAttempts: 2}, func(context.Context, *Delivery, int) error {
		if s := g.counts(); s.InFlight != 1 {
			t.Errorf("after a crash, the last attempt ran beside %+v", s)
		}
		return nil
	})
	g.ok(w.Run(g.ctx))
	g.has(Stats{})
}
