package run

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

func TestBackoffGrowsWithJitter(t *testing.T) {
	rule := Config{MinBackoff: time.Second, MaxBackoff: time.Minute}.Rule()
	for try, least := range map[int64]time.Duration{1: time.Second, 2: 2 * time.Second, 6: 32 * time.Second, 1 << 30: time.Minute} {
		l, seen := &Lease{Rule: rule, Row: &store.Row{Entry: claim.Entry{Attempts: try}}}, map[time.Duration]bool{}
		for range 20 {
			v := l.judge(errors.New("no"))
			if seen[v.after] = true; v.action != retry || v.after < least || v.after > least+least/4 {
				t.Fatalf("attempt %d: %+v", try, v)
			}
		}
		if len(seen) == 1 {
			t.Errorf("attempt %d has no jitter", try)
		}
	}
}

// renewing keeps one lease of 30s, and returns the times of its renewals. commit stands for Spanner.
func renewing(t *testing.T, l *Lease, span time.Duration, commit func(context.Context) error) (times []time.Duration) {
	cfg, _ := Config{}.Checked()
	limit, began := New(Queue{}, cfg, Rules{}, nil).settler.renewals, time.Now()
	l.claimedAt, l.current.until = began, began.Add(cfg.LeaseDuration)
	r := &renewer{lease: cfg.LeaseDuration, held: map[*Lease]bool{l: true}}
	ctx, cancel := context.WithTimeout(t.Context(), span)
	defer cancel()
	r.run(ctx, func(ctx context.Context, vs verdicts) error {
		if len(vs) == 0 {
			return nil
		}
		until := time.Now().Add(vs[l].after)
		err := limit.Try(ctx, commit)
		if time.Until(l.current.until) < cfg.LeaseDuration/16 {
			t.Errorf("after %v the handler would have been cancelled", time.Since(began))
		} else if err == nil {
			l.current.until, times = until, append(times, time.Since(began))
		}
		return err
	}, outage.New(slog.New(slog.DiscardHandler), "renew"), func() {})
	return times
}

func TestHungRenewalsCancelNoHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tries := 0
		times := renewing(t, &Lease{}, 2*time.Minute, func(ctx context.Context) error {
			if tries++; tries <= 2 {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		if len(times) < 5 {
			t.Errorf("renewed at %v", times)
		}
	})
}

func TestRenewalsLeaveALongTransactionRoomToAcknowledge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		times := renewing(t, &Lease{current: status{mayAck: true}}, 10*time.Minute, func(context.Context) error { return nil })
		if len(times) < 3 || times[2]-times[1] < time.Minute {
			t.Errorf("renewed at %v", times)
		}
	})
}

func TestQueuesAreServedByWeight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 400*time.Millisecond)
		defer cancel()
		var starts [2]int
		var callers sync.WaitGroup
		slots := &Slots{}
		for i, gate := range slices.Repeat(NewGates(1, []int{3, 1}), 2) {
			callers.Go(func() {
				for ctx.Err() == nil {
					if leave, err := gate.enter(ctx, slots, func() {}); err == nil {
						starts[i%2]++
						time.Sleep(time.Millisecond)
						leave()
					}
				}
			})
		}
		if callers.Wait(); starts[1] < 98 || starts[1] > 103 || starts[0] < 297 {
			t.Errorf("weights of 3 and 1 gave %v", starts)
		}
	})
}

func of(tenant string) *Lease { return &Lease{Row: &store.Row{Tenant: tenant}} }

func TestASmallTenantPassesWhatWasClaimedAheadForALargeOne(t *testing.T) {
	p := &pool{}
	for _, tenant := range strings.Fields("large large large small small") {
		p.submit(t.Context(), []*Lease{of(tenant)})
	}
	var order []string
	for _, c := range p.waiting {
		order = append(order, c.leases[0].Row.Tenant)
	}
	if got := strings.Join(order, " "); got != "large small large small large" {
		t.Errorf("they wait as %s", got)
	}
}

func TestAClosedPoolGivesBackWhatHasNotStarted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		finish := make(chan struct{})
		p := &pool{size: 1, running: map[*call]bool{}, results: verdicts{}}
		p.handle = func(*call) error { <-finish; return nil }
		running, waiting, late := of(""), of(""), of("")
		p.submit(t.Context(), []*Lease{running})
		p.submit(t.Context(), []*Lease{waiting})
		synctest.Wait()
		p.close()
		p.submit(t.Context(), []*Lease{late})
		close(finish)
		synctest.Wait()
		if vs, _ := p.collect(); vs[running].action != ack || vs[waiting].action != release || vs[late].action != release {
			t.Errorf("%v", vs)
		}
	})
}

func TestAWakeDuringAPollIsNotLost(t *testing.T) {
	now, p := time.Now(), polls{pause: time.Hour, next: store.Never}
	if p.plan(claimed{}, time.Hour, 0, now); p.next.Sub(now) < 45*time.Minute {
		t.Errorf("an idle receiver looks again in %v", p.next.Sub(now))
	}
	p.soon()
	if p.plan(claimed{}, time.Hour, 0, now); p.next != now || p.pause != firstPause {
		t.Errorf("%+v", p)
	}
}

func TestIdleReceiversShareTheLooksEvenly(t *testing.T) {
	for _, n := range []int{1, 2, 50} {
		workers := []store.Worker{{ID: -1, Shares: true}, {ID: -2, Idle: true}} // one is busy, and one keeps its own time
		for id := range int64(n) {
			workers = append(workers, store.Worker{ID: id, Idle: true, Shares: true})
		}
		began := time.Unix(1.8e9, 12345)
		var looks []time.Time
		for _, w := range workers[2:] {
			p, mine := polls{pause: time.Second, next: began}, turnOf(w.ID, workers)
			for p.plan(claimed{}, time.Second, mine.wait(began), began); p.next.Sub(began) < 10*time.Second; {
				looks = append(looks, p.next)
				ended := p.next.Add(5 * time.Millisecond)
				p.plan(claimed{}, time.Second, mine.wait(ended), ended)
			}
		}
		slices.SortFunc(looks, time.Time.Compare)
		for i := range looks[1:] {
			if gap := looks[i+1].Sub(looks[i]); gap != lookPeriod {
				t.Fatalf("%d receivers left a gap of %v", n, gap)
			}
		}
	}
}

func TestThePoolRunsAsManyCallsAsItsSizeWhateverHandlersDo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, calls = 5, 20
		p := &pool{size: size, running: map[*call]bool{}, results: verdicts{}}
		p.handle = func(c *call) error {
			if time.Sleep(time.Second); c.leases[0].Row.Seq < 2*size {
				runtime.Goexit()
			}
			return nil
		}
		for i := range int64(calls) {
			p.submit(t.Context(), []*Lease{{Rule: &Rule{}, Row: &store.Row{Entry: claim.Entry{Seq: i}}}})
		}
		for left := calls; left > 0; left -= size {
			synctest.Wait()
			p.mu.Lock()
			running, ended := len(p.running), len(p.results)
			p.mu.Unlock()
			if running != size || ended != calls-left {
				t.Fatalf("with %d calls left, %d run and %d have ended", left, running, ended)
			}
			time.Sleep(time.Second)
		}
	})
}
