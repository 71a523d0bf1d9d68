package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestAJobShowsItsWorkerAndErrors(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{Keep: time.Hour})
	g.send("g", "a")
	r := g.receiver(ReceiverConfig{Name: "till 3", MinBackoff: time.Hour})
	for i := range 6 {
		g.ok(r.Nack(g.ctx, fmt.Errorf("failure %d", i+1), g.claims(r, "a")...))
		if j := g.job("a"); j.State != StateDelayed || j.Worker != "" || !j.Until.After(j.Since) || must(g.Retry(g.ctx, "a", "unknown")) != 1 {
			g.Fatalf("%+v", j)
		}
	}
	ds := g.claims(r, "a")
	if j := g.job("a"); j.State != StateInFlight || j.Worker != "till 3" {
		g.Errorf("%+v", j)
	}
	g.ok(r.Ack(g.ctx, ds...))
	j := g.job("a")
	if j.State != StateFinished || j.Attempts != 7 || j.Worker != "till 3" || j.Group != "g" || string(j.Payload) != "a" || len(j.Errors) != 5 ||
		j.Errors[0].Error != "failure 2" || j.Errors[4].Attempt != 6 || !j.Errors[4].Time.After(j.Errors[0].Time) {
		g.Errorf("%+v", j)
	}
	g.has(Stats{})
}

func TestListPagesThroughEachState(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{Keep: time.Hour})
	g.ok(g.Schedule(g.ctx, Schedule{Key: "no job", Cron: "@yearly"}))
	r, want := g.receiver(ReceiverConfig{MinBackoff: time.Hour}), map[State][]string{}
	for _, state := range []State{StateFinished, StateDead, StateDelayed, StateInFlight} {
		want[state] = numbered(string(state), 20)
		g.send("", want[state]...)
		switch ds := g.claims(r, want[state]...); state {
		case StateFinished:
			g.ok(r.Ack(g.ctx, ds...))
		case StateDead:
			g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), ds...))
		case StateDelayed:
			g.ok(r.Nack(g.ctx, errors.New("no"), ds...))
		}
	}
	g.elapse(want[StateDelayed][0], want[StateInFlight][0])
	group := numbered("group", 20)
	g.send("g", group...)
	want[""] = slices.Concat(want[StateDead], want[StateDelayed], group, want[StateInFlight])
	want[StateDue], want[StateBlocked] = []string{want[StateDelayed][0], group[0], want[StateInFlight][0]}, group[1:]
	want[StateDelayed], want[StateInFlight] = want[StateDelayed][1:], want[StateInFlight][1:]
	for state, keys := range want {
		var got []string
		var last time.Time
		for opts := (ListOptions{State: state, Limit: 7}); ; {
			page, next, err := g.List(g.ctx, opts)
			g.ok(err)
			for _, j := range page {
				if since := dueSince(j); state != StateFinished && since.Before(last) {
					g.Errorf("%s is due from %v, and follows one from %v", j.Key, since, last)
				}
				last = dueSince(j)
				if got = append(got, j.Key); state != "" && j.State != state || len(page) > 7 {
					g.Errorf("among %d that are %s: %+v", len(page), state, j)
				}
			}
			if opts.After = next; next == "" {
				break
			}
		}
		if slices.Sort(got); !slices.Equal(got, keys) {
			g.Errorf("%q: %v", state, got)
		}
	}
	for _, bad := range []ListOptions{{State: "asleep"}, {After: "nonsense"}, {Limit: -1}} {
		if _, _, err := g.List(g.ctx, bad); err == nil {
			g.Errorf("%+v was taken", bad)
		}
	}

	exact, capped := must(g.Stats(g.ctx)), must(g.StatsUpTo(g.ctx, 2))
	if !capped.Capped || capped.Due != 2 || capped.Dead != 2 || (capped.OldestDue-exact.OldestDue-capped.Time.Sub(exact.Time)).Abs() > time.Microsecond || must(g.StatsUpTo(g.ctx, 20)).Capped {
		g.Errorf("%+v beside %+v", capped, exact)
	}
}

// The lease is an hour, so it is no renewal that tells the handler.
func TestAbortEndsARunningHandler(t *testing.T) {
	g := plainRig(t)
	g.send("g", "hung", "next")
	started, ended := make(chan string, 2), make(chan error, 1)
	g.run(ReceiverConfig{}, func(ctx context.Context, d *Delivery) error {
		if started <- d.Key; d.Key == "hung" {
			<-ctx.Done()
			ended <- errors.Join(context.Cause(ctx), g.inTx(d.AckTx))
		}
		return ctx.Err()
	})
	await(g, "the handler", started)
	if n := must(g.Abort(g.ctx, "hung")); n != 1 {
		g.Errorf("aborted %d", n)
	}
	if err := await(g, "its end", ended); !errors.Is(err, ErrClaimLost) || await(g, "the next", started) != "next" {
		g.Errorf("it ended with %v", err)
	}
	g.reaches(Stats{})
}

func dueSince(j Job) time.Time {
	if j.State == StateDead {
		return j.SentAt
	}
	return cmp.Or(j.Until, j.Since)
}
