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
		got, err := r.claim(ctx, b, false)
		if errors.Is(err, pace.ErrTimedOut) && len(all) == 0 && time.Since(began) < store.CallTimeout {
			continue
		} else if err != nil && len(all) == 0 {
			return nil, err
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

// claimed is the result of one claim.
type claimed struct {
	leases []*Lease // in the order sent
	more   bool     // another claim right now may find something
	full   bool     // a due message did not fit into the bytes allowed
	capped bool     // it is as much as one commit takes, and less than was asked for
	// wait is set if a limit holds due messages back, and is about for how long.
	wait time.Duration
}

// claim finds candidates, plans, and takes what it has planned. With a budget of no messages it only looks.
// backToBack says that the claim before has only just ended.
func (r *Receiver) claim(ctx context.Context, asked claim.Budget, backToBack bool) (got claimed, err error) {
	r.claiming.Lock()
	defer r.claiming.Unlock()
	f, b := r.finder, asked
	defer func() { err = f.Store.Explain(ctx, "claim", err) }()
	b.Messages, b.Bytes = min(b.Messages, r.settler.size.Get()), min(b.Bytes, store.CommitBytes)
	candidates, backlog, err := f.candidates(ctx, b.Messages, backToBack)
	v := f.latest.Load()
	if err == nil && len(candidates) > 0 && b.Messages > 0 && v.limited() {
		err = f.reads.Try(ctx, func(ctx context.Context) (err error) {
			b.Messages, got.wait, err = room(ctx, f.Store, v, min(b.Messages, len(candidates)*b.PerGroup))
			return err
		})
	}
	if got.more = f.maintained; err != nil || b.Messages == 0 {
		return got, err
	}
	p, err := f.plan(ctx, candidates, b)
	if err != nil {
		return got, err
	} else if backlog {
		p = f.skipBlockers(ctx, p, candidates, b)
	}
	f.parked = len(p.Parkings)
	got.full, got.more = p.Full && b.Bytes == asked.Bytes, got.more || p.Stale
	if len(p.Runs) == 0 && len(p.Parkings) == 0 {
		return got, nil
	}
	var prefetching sync.WaitGroup
	if backToBack && backlog && len(p.Runs) >= min(len(candidates), b.Messages) && b.Messages >= minScan &&
		!r.taker.contended && !v.limited() {
		prefetching.Go(func() { f.prefetch(ctx, p, b.Messages) })
	}
	got.leases, err = r.taker.take(ctx, p, v)
	if prefetching.Wait(); err != nil || r.taker.contended {
		f.prefetched = nil
		f.scanner.MoveAway()
	}
	if errors.Is(err, errNoRoom) {
		return claimed{wait: claim.GrantPeriod / 2}, nil
	}
	n := len(got.leases)
	got.more = got.more || r.taker.contended || backlog || len(candidates) > n || n == b.Messages
	got.capped = n == b.Messages && n < asked.Messages || p.Full && !got.full
	return got, err
}

// room returns how many of the wanted messages the controls would allow, or else when to ask again. It takes no
// locks, so that receivers for which there is no room do not hold up the one for which there is.
func room(ctx context.Context, s *store.Store, v *view, wanted int) (n int, wait time.Duration, err error) {
	c := v.controls
	if !c.PausedAt.IsZero() {
		return 0, 0, nil
	}
	if c.Rate > 0 {
		if c, err = s.Latest().Controls(ctx); err != nil {
			return 0, 0, err
		}
	}
	held, err := s.Held(ctx, v.clock.Read, int(c.InFlight))
	n, wait = c.Room(wanted, held, v.clock.Read)
	return n, wait, err
}
