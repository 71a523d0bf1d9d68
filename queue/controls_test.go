package queue

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestPauseAndLimitsHoldOverAllReceivers(t *testing.T) {
	g := plainRig(t)
	a, b := g.receiver(ReceiverConfig{}), g.receiver(ReceiverConfig{})
	g.claims(a)
	g.control(Controls{Paused: true})
	g.send("", "1", "2", "3", "4", "5")
	g.claims(a)
	g.claims(b)

	since := must(g.Controls(g.ctx)).PausedSince
	g.ok(g.UpdateControls(g.ctx, func(c *Controls) { c.Keep, c.PausedSince = time.Hour, time.Time{} }))
	if c := must(g.Controls(g.ctx)); since.IsZero() || !c.PausedSince.Equal(since) {
		g.Errorf("paused since %v, and then %+v", since, c)
	}

	g.control(Controls{InFlight: 2})
	ds := g.claims(a, "1", "2")
	g.claims(b)
	g.ok(a.Ack(g.ctx, ds[0]))
	g.claims(b, "3")

	g.control(Controls{Rate: 1, Per: time.Hour})
	g.claims(a, "4")
	g.claims(b)
	g.control(Controls{})
	if d := g.claims(b, "5")[0]; d.Attempt != 1 {
		g.Errorf("waiting cost %d attempts", d.Attempt-1)
	}

	if err := g.UpdateControls(g.ctx, func(c *Controls) { c.Rate = -1 }); err == nil {
		g.Error("a negative rate was taken")
	}
	errUndone := errors.New("undone")
	err := g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return errors.Join(g.UpdateControlsTx(ctx, tx, func(c *Controls) { c.Paused = true }), errUndone)
	})
	if !errors.Is(err, errUndone) || must(g.Controls(g.ctx)).Paused {
		g.Errorf("a pause outlived its transaction: %v", err)
	}
}

func TestRivalsKeepTheLimitInFlight(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{InFlight: 3})
	g.send("", numbered("m", 30)...)
	var mu sync.Mutex
	var most int64
	for range 4 {
		g.run(ReceiverConfig{}, func(ctx context.Context, _ *Delivery) error {
			s, err := g.Stats(ctx)
			mu.Lock()
			defer mu.Unlock()
			most = max(most, s.InFlight)
			return err
		})
	}
	g.reaches(Stats{})
	mu.Lock()
	defer mu.Unlock()
	if most != 3 {
		t.Errorf("at most %d were in flight", most)
	}
}

func TestAPauseStopsABusyGroup(t *testing.T) {
	g := plainRig(t)
	g.send("g", numbered("m", 500)...)
	r := g.receiver(ReceiverConfig{})
	g.start(func(ctx context.Context) error {
		return r.Run(ctx, func(ctx context.Context, d *Delivery) error {
			if d.Key != "m000005" {
				return nil
			}
			return g.UpdateControls(ctx, func(c *Controls) { c.Paused = true })
		})
	})
	proctest.Eventually(t, "the pause to hold", func() bool {
		s := g.counts()
		return s.InFlight == 0 && s.Pending() < 495
	})
	if s := g.counts(); s.Pending() == 0 {
		t.Error("the group ran to its end")
	}
}

func TestALeaseThatRanOutDoesNotComeBackOverTheLimit(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{InFlight: 1})
	g.send("", "a")
	r := g.receiver(ReceiverConfig{LeaseDuration: 100 * time.Millisecond})
	ds := must(r.Claim(g.ctx, 1))
	g.reaches(Stats{Due: 1})
	if err := r.Extend(g.ctx, time.Hour, ds...); !errors.Is(err, ErrClaimLost) {
		t.Errorf("Extend: %v", err)
	}
	g.has(Stats{Due: 1})
}

func TestALeaseThatRunsOutDuringItsRenewalDoesNotPassTheLimit(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{InFlight: 1})
	g.send("", "a")
	g.send("", "b")
	r := g.receiver(ReceiverConfig{LeaseDuration: time.Second})
	ds := must(r.Claim(g.ctx, 1))
	release, extended := g.env.Inject(speztest.Fault{Stall: true, Match: callsOf("settle")}), make(chan error)
	go func() { extended <- r.Extend(g.ctx, time.Hour, ds...) }()
	g.reaches(Stats{Due: 2})
	g.claims(g.receiver(ReceiverConfig{}), map[string]string{"a": "b", "b": "a"}[ds[0].Key])
	release()
	if err := await(g, "the renewal", extended); !errors.Is(err, ErrClaimLost) {
		t.Errorf("Extend: %v", err)
	}
	g.has(Stats{Due: 1, InFlight: 1})
}

func TestARenewalThatLandsUnheardOfHoldsNoPlaceUnderTheLimit(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{InFlight: 1})
	g.send("", "a")
	r := g.receiver(ReceiverConfig{LeaseDuration: time.Second})
	ds := must(r.Claim(g.ctx, 1))
	lost := status.Error(codes.Unknown, "lost")
	mend := g.env.Inject(speztest.Fault{Match: commitsOf("settle"), DropReply: true, Err: lost})
	until := g.job("a").Until
	_ = r.Extend(g.ctx, time.Hour, ds...)
	mend()
	proctest.Eventually(t, "the lease that it knows of ends", func() bool { return must(g.Stats(g.ctx)).Time.After(until) })
	if err := r.Extend(g.ctx, time.Hour, ds...); !errors.Is(err, ErrClaimLost) {
		t.Errorf("Extend: %v", err)
	}
	g.has(Stats{Due: 1})
}
