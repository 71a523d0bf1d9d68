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

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestRunWorksOffABacklogInBatches(t *testing.T) {
	g := plainRig(t)
	g.send("", numbered("m", 500)...)
	var mu sync.Mutex
	var got []string
	before := g.env.Count("Commit")
	g.ok(g.receiver(ReceiverConfig{Once: true, Concurrency: 50}).Run(g.ctx, func(_ context.Context, d *Delivery) error {
		mu.Lock()
		defer mu.Unlock()
		got = append(got, string(d.Payload))
		return nil
	}))
	if slices.Sort(got); !slices.Equal(got, numbered("m", 500)) {
		g.Errorf("handled %d messages, or the wrong ones", len(got))
	}
	if commits := g.env.Count("Commit") - before; commits > 50 {
		g.Errorf("%d commits", commits)
	}
	g.has(Stats{})
}

func TestEveryKindOfFailureEndsInADeadLetter(t *testing.T) {
	g := plainRig(t)
	g.send("", "error", "permanent", "panic", "goexit", "snooze", "nil", "cycle")
	var snoozes atomic.Int32
	cfg := ReceiverConfig{MaxAttempts: 3, MinBackoff: time.Millisecond}
	stop := g.run(cfg, func(_ context.Context, d *Delivery) error {
		switch d.Key {
		case "permanent":
			return fmt.Errorf("charge: %w", Permanent(errors.New("no such card")))
		case "panic":
			panic("nil map")
		case "nil":
			return (*ownError)(nil)
		case "cycle":
			cycle := map[string]any{}
			cycle["self"] = cycle
			panic(cycle)
		case "goexit":
			runtime.Goexit()
		case "snooze":
			if snoozes.Add(1) < 6 {
				return Snooze(time.Millisecond)
			}
			return Permanent(errors.New("enough"))
		}
		return fmt.Errorf("try %d after [%s] \xff", d.Attempt, d.LastError[:min(5, len(d.LastError))])
	})
	g.reaches(Stats{Dead: 7})
	stop()

	// The timeout has a receiver of its own: on a busy machine, any handler could outlast it.
	g.send("", "timeout")
	cfg.Timeout = time.Millisecond
	g.run(cfg, func(ctx context.Context, _ *Delivery) error {
		<-ctx.Done()
		return ctx.Err()
	})
	g.reaches(Stats{Dead: 8})
	want := []string{
		"error 3 try 3 after [try 2] \uFFFD", "permanent 1 charge: no such card", "panic 3 panic: nil map",
		"nil 3 the handler returned a *queue.ownError that is nil or cannot be read", "cycle 3 panic: a map[string]interface {}",
		"goexit 3 the handler ended its goroutine", "timeout 3 the handler timed out after 1ms: context deadline exceeded", "snooze 1 enough",
	}
	var got []string
	for _, d := range g.dead() {
		got = append(got, fmt.Sprintf("%s %d %s", d.Key, d.Attempts, d.LastError))
	}
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		t.Errorf("dead letters:\n%s", strings.Join(got, "\n"))
	}
}

func TestHandlerThatIgnoresItsTimeoutLosesTheMessage(t *testing.T) {
	g := plainRig(t)
	g.send("", "stuck")
	var calls atomic.Int32
	g.run(ReceiverConfig{LeaseDuration: 500 * time.Millisecond, Timeout: time.Millisecond, MaxAttempts: Unlimited}, func(context.Context, *Delivery) error {
		if calls.Add(1) == 1 {
			<-g.ctx.Done()
		}
		return nil
	})
	g.reaches(Stats{})
}

func TestSlowHandlersLeaveTheRestToOthers(t *testing.T) {
	g := plainRig(t)
	g.send("", numbered("m", 20)...)
	started := make(chan bool, 20)
	g.run(ReceiverConfig{Concurrency: 3, GracePeriod: time.Millisecond}, func(ctx context.Context, _ *Delivery) error {
		started <- true
		<-ctx.Done()
		return ctx.Err()
	})
	for range 3 {
		await(g, "a handler", started)
	}
	g.claims(g.receiver(ReceiverConfig{}), numbered("m", 20)[3:]...)
}

func TestReceiverBoundsItsBytes(t *testing.T) {
	g := plainRig(t)
	for i := range 12 {
		g.ok(g.Send(g.ctx, Message{Payload: make([]byte, []int{1000, 1000, 1000, 5000}[i%4])}))
	}
	var handled atomic.Int32
	g.ok(g.receiver(ReceiverConfig{MaxBufferBytes: 2500, Once: true}).Run(g.ctx, func(_ context.Context, d *Delivery) error {
		handled.Add(1)
		if held := g.counts().InFlight; held > 2 || held > 1 && len(d.Payload) == 5000 {
			t.Errorf("%d messages are held along with one of %d bytes", held, len(d.Payload))
		}
		return nil
	}))
	if handled.Load() != 12 {
		t.Errorf("handled %d", handled.Load())
	}
}

func TestRunWaitsOutAnOutage(t *testing.T) {
	g := plainRig(t)
	g.send("", "a", "b")
	denied := grpcstatus.Error(codes.PermissionDenied, "for now")
	g.env.Inject(speztest.Fault{Method: "StreamingRead", Times: 2, Err: denied})
	g.env.Inject(speztest.Fault{Match: commitsOf("claim"), Times: 1, DropReply: true})
	g.env.Inject(speztest.Fault{Match: commitsOf("settle"), Times: 3, DropReply: true})
	var handled atomic.Int32
	g.ok(g.receiver(ReceiverConfig{Once: true, MaxAttempts: 1}).Run(g.ctx, func(context.Context, *Delivery) error { handled.Add(1); return nil }))
	if handled.Load() != 2 {
		t.Errorf("handled %d", handled.Load())
	}
	g.has(Stats{})
}

// batches runs a batch receiver until the queue has nothing due.
func (g *rig) batches(cfg ReceiverConfig, h BatchHandler) (got []string) {
	cfg.Once, cfg.Concurrency = true, 1
	g.ok(g.receiver(cfg).RunBatch(g.ctx, func(ctx context.Context, ds []*Delivery) error {
		got = append(got, strings.Join(keysOf(ds), ""))
		return h(ctx, ds)
	}))
	return got
}

func TestBatchesAreCutByCountAndBytes(t *testing.T) {
	g := plainRig(t)
	for want, cfg := range map[string]ReceiverConfig{"abc de": {BatchSize: 3}, "ab cd e": {BatchBytes: 5}, "a b c d e": {BatchBytes: 1}} {
		g.send("", "a", "b", "c", "d", "e")
		if got := g.batches(cfg, func(context.Context, []*Delivery) error { return nil }); strings.Join(got, " ") != want {
			t.Errorf("batches %q, want %q", got, want)
		}
	}
}

func TestBatchWaitsToFill(t *testing.T) {
	g := plainRig(t)
	batches := make(chan []string, 2)
	r := g.receiver(ReceiverConfig{BatchSize: 2, BatchWait: time.Hour})
	stop := g.start(func(ctx context.Context) error {
		return r.RunBatch(ctx, func(_ context.Context, ds []*Delivery) error { batches <- keysOf(ds); return nil })
	})
	g.send("", "a")
	g.reaches(Stats{InFlight: 1})
	g.send("", "b", "c")
	if got := await(g, "a batch", batches); !slices.Equal(got, []string{"a", "b"}) {
		t.Errorf("got %q", got)
	}
	g.reaches(Stats{InFlight: 1})
	stop()
	g.has(Stats{Due: 1})
}

func TestBadMessageDoesNotSinkItsBatch(t *testing.T) {
	g := plainRig(t)
	g.send("", "a", "poison", "b")
	r := g.receiver(ReceiverConfig{MaxAttempts: 2, MinBackoff: time.Millisecond})
	g.start(func(ctx context.Context) error {
		return r.RunBatch(ctx, func(_ context.Context, ds []*Delivery) error {
			if slices.Contains(keysOf(ds), "poison") {
				return errors.New("no")
			}
			return nil
		})
	})
	g.reaches(Stats{Dead: 1})
}

func TestBatchKeepsAGroupInOrderAroundAFailure(t *testing.T) {
	g := plainRig(t)
	g.send("g", "a", "b", "c", "d", "e")
	failures := map[string]error{"b": Permanent(errors.New("no")), "d": Snooze(0)}
	got := g.batches(ReceiverConfig{MaxPerGroup: 100}, func(_ context.Context, ds []*Delivery) error {
		for _, d := range ds {
			d.Fail(failures[d.Key])
			delete(failures, d.Key)
		}
		return nil
	})
	if !slices.Equal(got, []string{"abcde", "de"}) {
		t.Errorf("batches %q", got)
	}
	g.has(Stats{Dead: 1})
}

func TestReceiverConfigNamesTheField(t *testing.T) {
	for field, cfg := range map[string]ReceiverConfig{
		"Concurrency": {Concurrency: -1}, "LeaseDuration": {LeaseDuration: 30}, "MaxAttempts": {MaxAttempts: -2},
		"MaxPerGroup": {MaxPerGroup: 1001}, "MaxBackoff": {MinBackoff: time.Hour, MaxBackoff: time.Second},
	} {
		if _, err := new(Queue).NewReceiver(cfg); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: %v", field, err)
		}
	}
}

type ownError struct{ cause error }

func (e *ownError) Error() string { return e.cause.Error() }
func (e *ownError) Unwrap() error { return e.cause }

func TestLeasesAreRenewedWhileAHandlerWorks(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	started, finish := make(chan bool, 1), make(chan bool)
	g.run(ReceiverConfig{LeaseDuration: 9 * time.Second}, func(ctx context.Context, _ *Delivery) error {
		started <- true
		<-finish
		return ctx.Err()
	})
	defer close(finish)
	await(g, "the handler", started)
	first := g.job("a").Until
	proctest.Eventually(t, "a renewal", func() bool { return g.job("a").Until.After(first) })
	if j := g.job("a"); j.Attempts != 1 {
		t.Errorf("%+v", j)
	}
}

func TestHandlerIsCancelledWhenItsLeaseCannotBeKept(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	cause := make(chan error, 100)
	g.run(ReceiverConfig{LeaseDuration: time.Second, MaxAttempts: Unlimited, GracePeriod: time.Millisecond}, func(ctx context.Context, _ *Delivery) error {
		defer g.env.Inject(speztest.Fault{Match: requestsOf("fence"), Stall: true})()
		<-ctx.Done()
		cause <- context.Cause(ctx)
		return nil
	})
	if err := await(g, "the handler's end", cause); !errors.Is(err, ErrClaimLost) {
		t.Errorf("cause: %v", err)
	}
}

func TestStopHasTwoStagesAndAnEnd(t *testing.T) {
	g := plainRig(t)
	g.send("", "finishes", "is cancelled", "ignores it", "unstarted")
	started, finish, stuck := make(chan string, 4), make(chan struct{}), make(chan struct{})
	defer close(stuck)
	ctx, stop := context.WithCancel(g.ctx)
	r := g.receiver(ReceiverConfig{Concurrency: 3, GracePeriod: 500 * time.Millisecond})
	wait := g.start(func(context.Context) error {
		return r.Run(ctx, func(ctx context.Context, d *Delivery) error {
			switch started <- d.Key; d.Key {
			case "finishes":
				<-finish
				return nil
			case "ignores it":
				<-stuck
			}
			<-ctx.Done()
			return ctx.Err()
		})
	})
	for range 3 {
		await(g, "a handler", started)
	}
	stop()
	close(finish)
	wait()
	for _, d := range g.claims(g.receiver(ReceiverConfig{}), "is cancelled", "unstarted") {
		if d.Attempt != 1 {
			t.Errorf("the stop cost %q an attempt", d.Key)
		}
	}
	if g.has(Stats{InFlight: 3}); len(started) > 0 {
		t.Errorf("%q started after the stop", <-started)
	}
}
