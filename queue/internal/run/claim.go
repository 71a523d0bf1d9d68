package run

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

// Claim takes up to n due messages, in as many transactions as that needs, and returns them in the order sent.
func (r *Receiver) Claim(ctx context.Context, n int) (all []*Lease, err error) {
	r.finder.raiseFloors(ctx)
	b := claim.Budget{Messages: n, PerGroup: r.cfg.MaxPerGroup, Suspects: 1}
	b.Bytes, b.FirstBytes = int64(r.cfg.MaxBufferBytes), math.MaxInt64
	for began := time.Now(); ; {
		got, err := r.claim(ctx, b, false, func([]*Lease) {})
		if errors.Is(err, pace.ErrTimedOut) && len(all) == 0 && time.Since(began) < store.CallTimeout {
			continue
		} else if err != nil && len(all) == 0 {
			return nil, err
		}
		if slices.ContainsFunc(got.leases, (*Lease).doomed) {
			got.leases, got.more = r.buryDoomed(ctx, got.leases), true // the next in a group may then be due
		}
		for _, l := range got.leases {
			b.Messages--
			b.Bytes, b.FirstBytes = b.Bytes-l.Row.Size, 0
			if l.suspect {
				b.Suspects--
			}
		}
		all = append(all, got.leases...)
		// An error must not cost the caller the claims already made. If it lasts, the next call reports it.
		if err != nil || !got.more || got.full || b.Messages == 0 {
			slices.SortFunc(all, sendOrder)
			return all, nil
		}
	}
}

// buryDoomed makes dead letters of the messages that were claimed for that, and returns the others.
func (r *Receiver) buryDoomed(ctx context.Context, leases []*Lease) []*Lease {
	vs := verdicts{}
	for _, l := range leases {
		if l.doomed() {
			vs[l] = *l.doom
		}
	}
	if err := r.settler.settle(ctx, r.settler.commits, vs); err != nil { // a later claim does it
		r.queue.Log.WarnContext(ctx, "could not make dead letters of messages that are out of attempts", "error", err)
	}
	return slices.DeleteFunc(leases, (*Lease).doomed)
}

// claimSize returns the most messages for one claim. Under a limit, or with tenants, that is one transaction, since
// there claims take turns. It is at least as much as a rate allows at once: what a claim leaves of that is soon lost.
func (r *Receiver) claimSize() int {
	size, v := r.settler.size.Get(), r.finder.latest.Load()
	if v.controls.Rate > 0 && size >= r.settler.size.Least {
		size = max(size, v.controls.Burst())
	}
	if v.limited() || r.finder.servingLanes.Load() {
		size = min(size, claim.MaxBatch)
	}
	return size
}

// claimed is the result of one claim.
type claimed struct {
	leases []*Lease // in the order sent
	more   bool     // another claim right now may find something
	full   bool     // a due message did not fit into the bytes allowed
	capped bool     // it is as much as one claim takes, and less than was asked for
	// wait is set if a limit holds due messages back, and is about for how long.
	wait time.Duration
}

// claim finds candidates, plans, and takes what it has planned. With a budget of no messages it only looks.
// backToBack says that the claim before has only just ended. hold is for [taker.take].
func (r *Receiver) claim(
	ctx context.Context, asked claim.Budget, backToBack bool, hold func([]*Lease),
) (got claimed, err error) {
	r.claiming.Lock()
	defer r.claiming.Unlock()
	f, b := r.finder, asked
	defer func() { err = f.Store.Explain(ctx, "claim", err) }()
	b.Messages, b.Bytes = min(b.Messages, r.claimSize()), min(b.Bytes, store.CommitBytes)
	c, err := f.choose(ctx, b, backToBack, r.taker.contended)
	got = claimed{more: f.maintained || c.Stale, full: c.Full && b.Bytes == asked.Bytes, wait: c.wait}
	if err != nil || len(c.Runs)+len(c.Parkings)+len(c.Promotions) == 0 {
		return got, err
	}
	v := f.latest.Load()
	var prefetching sync.WaitGroup
	if backToBack && c.backlog && len(c.Runs) >= min(c.candidates, b.Messages) && b.Messages >= minScan &&
		!r.taker.contended && !v.limited() && !f.lanes.Used() {
		prefetching.Go(func() { f.prefetch(ctx, c.Plan, b.Messages) })
	}
	leases, denied, err := r.taker.take(ctx, c.Plan, v, hold)
	if prefetching.Wait(); err != nil || r.taker.contended {
		f.prefetched = nil
		f.scanner.MoveAway()
	}
	if errors.Is(err, errNoRoom) {
		return claimed{wait: claim.GrantPeriod / 2}, nil
	} else if err != nil {
		return claimed{}, err
	}
	for id, q := range denied {
		f.lanes.Deny(id, time.Now(), q.wait, q.full)
	}
	n := len(leases)
	got.leases = leases
	got.more = got.more || r.taker.contended || c.backlog || c.candidates > n || n == c.messages || f.lanes.Used()
	got.capped = n == c.messages && n < asked.Messages || c.Full && !got.full
	return got, nil
}

// choice is a plan, and what it was made from.
type choice struct {
	claim.Plan
	// messages is how many it could have taken, and candidates how many it chose among.
	messages, candidates int
	// backlog says that more are due than were looked at.
	backlog bool
	wait    time.Duration
}

// choose looks at the queue, and plans a claim within a budget and the queue's limits.
func (f *finder) choose(ctx context.Context, b claim.Budget, backToBack, contended bool) (c choice, err error) {
	var t turns
	t.candidates, c.backlog, err = f.candidates(ctx, b.Messages, backToBack)
	if f.lanes.Active() > 0 {
		b.Messages = min(b.Messages, max(turnSize, b.PerGroup))
	}
	if v := f.latest.Load(); err == nil && len(t.candidates)+f.lanes.Active() > 0 && b.Messages > 0 && v.limited() {
		wanted := min(b.Messages, len(t.candidates)*b.PerGroup+f.lanes.Active()*turnSize)
		err = f.reads.Try(ctx, func(ctx context.Context) (err error) {
			b.Messages, c.wait, err = room(ctx, f.Store.Latest(), v.controls, wanted, v.clock.Read)
			return err
		})
	}
	if err != nil || b.Messages == 0 {
		return c, err
	}
	if f.lanes.Used() {
		err = f.reads.Try(ctx, func(ctx context.Context) (err error) {
			t, err = f.interleaveLanes(ctx, t.candidates, b.Messages, contended)
			return err
		})
		if err != nil {
			return c, err
		}
		f.saveLanes(ctx)
	}
	if c.Plan, err = f.plan(ctx, t.candidates, b); err == nil && c.backlog {
		c.Plan = f.skipBlockers(ctx, c.Plan, t.candidates, b)
	}
	c.Promote(t.promotions)
	c.messages, c.candidates, c.wait = b.Messages, len(t.candidates), t.wait
	f.parked = len(c.Parkings) + len(c.Promotions)
	return c, err
}

// room returns how many of the wanted messages the controls allow, or else when to ask again. Before a claim it is
// asked without locks, so that receivers for which there is no room do not hold up the one for which there is.
func room(
	ctx context.Context, r store.Reader, c store.Controls, wanted int, now time.Time,
) (n int, wait time.Duration, err error) {
	if !c.PausedAt.IsZero() {
		return 0, 0, nil
	}
	if c.Rate > 0 {
		if c, err = r.Controls(ctx); err != nil {
			return 0, 0, err
		}
	}
	return roomUnder(ctx, r.Store, c.Limit, wanted, now)
}

// roomUnder is [claim.Limit.Room], after counting the messages in flight if the limit needs that.
func roomUnder(
	ctx context.Context, s *store.Store, l claim.Limit, wanted int, now time.Time,
) (int, time.Duration, error) {
	var held []*claim.Entry
	var err error
	if l.InFlight > 0 {
		held, err = s.Held(ctx, now, int(l.InFlight))
	}
	n, wait := l.Room(wanted, len(held), now)
	return n, wait, err
}
