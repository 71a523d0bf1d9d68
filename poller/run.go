package poller

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/state"
)

// replica is one call of Run.
type replica struct {
	*Poller
	self    state.Replica
	started time.Time // by this process's clock
	began   time.Time // by Spanner's
	lease   lease
	budget  budget
	turns   *turns

	nudges   chan struct{}
	fail     context.CancelCauseFunc // ends the run with an error
	quitting atomic.Bool

	view atomic.Pointer[state.View] // the last that the loop has seen

	mu      sync.Mutex
	viewed  signal
	viewAt  time.Time                // when, by this process's clock
	workers map[state.UnitID]*worker // written by the loop alone
	fitness map[*table]error         // nil for a table that is fit to read; absent until known
}

// Run captures changes until ctx ends, or with [Config.Once] until it has caught
// up. It then lets the sink confirm what has been read, stores the positions,
// hands back its units, and returns nil.
//
// Run waits out an outage of any length. It returns an error for a fault that
// waiting cannot cure and that stops the whole feed: missing state tables, no
// table fit to read, or a change stream that can no longer be followed exactly.
func (p *Poller) Run(ctx context.Context) error {
	if err := p.requireSinks(); err != nil {
		return err
	}
	r := p.newReplica()
	runCtx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	r.fail = fail
	if !p.running.CompareAndSwap(nil, r) {
		return errors.New("poller: Run is already running")
	}
	defer p.running.Store(nil)
	stopObserving, err := p.telemetry.observe(p.Progress)
	if err != nil {
		return err
	}
	defer stopObserving()

	if err = r.prepare(runCtx); err == nil {
		var surveyor sync.WaitGroup
		surveyor.Go(func() { r.keepSurveying(runCtx) })
		err = r.loop(runCtx)
		fail(nil)
		surveyor.Wait()
		r.leave(context.WithoutCancel(ctx))
	}
	switch {
	case ctx.Err() != nil:
		return nil
	case err != nil:
		return err
	}
	return r.verdict(ctx)
}

func (p *Poller) newReplica() *replica {
	work := []string{strings.ToLower(p.cfg.ChangeStream)}
	for _, t := range p.tables {
		work = append(work, t.id)
	}
	slices.Sort(work[1:])
	return &replica{
		Poller: p,
		self: state.Replica{
			ID:    p.cfg.Replica + "-" + strings.ToLower(rand.Text()[:8]),
			Scope: fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(work, ",")))),
			Lease: p.cfg.LeaseDuration,
		},
		budget:  budget{free: int64(p.cfg.MaxBufferBytes)},
		turns:   newTurns(),
		nudges:  make(chan struct{}, 1),
		workers: map[state.UnitID]*worker{},
		fitness: map[*table]error{},
		started: time.Now(),
	}
}

// prepare waits until Spanner answers, and makes sure that there is work to do.
func (r *replica) prepare(ctx context.Context) error {
	tracker := outage.New(r.log, "start")
	for {
		err := r.survey(ctx)
		if err == nil {
			err = r.anyFit()
		}
		if err == nil {
			r.began, err = r.now(ctx)
		}
		if err == nil {
			tracker.Succeeded(ctx)
			r.log.InfoContext(ctx, "started", "replica", r.self.ID, "tables", len(r.tables))
			return nil
		}
		if !isOutage(err) {
			return err
		}
		r.failed(ctx, nil, err)
		if err := tracker.Wait(ctx, err); err != nil {
			return err
		}
	}
}

// loop keeps the lease and the share of units until the run is to end.
func (r *replica) loop(ctx context.Context) error {
	tracker := outage.New(r.log, "checkpoint")
	for settled := false; ; {
		began := time.Now()
		// A tick is never cut short, so that a stop finds no commit in doubt.
		err := r.tick(context.WithoutCancel(ctx))
		pause := r.cfg.CheckpointInterval - time.Since(began)
		switch {
		case isFatal(err), isLasting(err) && (!settled || r.cfg.Once):
			return err
		case err != nil:
			r.failed(ctx, nil, err)
			pause = min(tracker.Failed(ctx, err), r.cfg.CheckpointInterval)
		case r.cfg.Once && r.caughtUp():
			return nil
		default:
			settled = true
			tracker.Succeeded(ctx)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-r.nudges:
		case <-time.After(pause):
		}
	}
}

// nudge asks for a tick now.
func (r *replica) nudge() {
	select {
	case r.nudges <- struct{}{}:
	default:
	}
}

// leave stops the workers, keeping the lease while they drain, and hands back
// their units. If Spanner is away, the lease is left to lapse.
func (r *replica) leave(ctx context.Context) {
	r.quitting.Store(true)
	for _, w := range r.workers {
		w.stop(Stopped)
	}
	busy := func() bool {
		for _, w := range r.workers {
			if !w.ended() {
				return true
			}
		}
		return false
	}
	for busy() {
		select {
		case <-r.nudges:
		case <-time.After(r.cfg.CheckpointInterval):
			_ = r.tick(ctx) // a failure shows below, or as the end of the grace period
		}
	}
	r.lease.end()
	if r.view.Load() == nil {
		return
	}
	if err := r.handBack(ctx); err != nil {
		r.log.WarnContext(ctx, "could not hand back the units; another replica takes them when the lease lapses", "error", err)
	}
	r.log.InfoContext(ctx, "stopped", "replica", r.self.ID)
}

// caughtUp reports whether every position has passed the start of the run.
func (r *replica) caughtUp() bool {
	view := r.view.Load()
	if view.Feed == nil {
		return false
	}
	for _, t := range r.tables {
		if err := r.unfit(t); isLasting(err) {
			continue
		} else if _, exists := view.Unit(scanID(t)); !exists && !r.streaming() {
			return false
		}
		for _, u := range view.Units {
			if r.covers(u.UnitID, t) && (u.Position.Time.Before(r.began) || u.Kind == state.Snapshot) {
				return false
			}
		}
	}
	return true
}

// verdict returns what a run that has caught up left undone.
func (r *replica) verdict(ctx context.Context) error {
	var errs []error
	for _, t := range r.tables {
		errs = append(errs, r.unfit(t))
	}
	ctx, cancel := context.WithTimeout(ctx, r.cfg.sendTimeout())
	defer cancel()
	return errors.Join(append(errs, r.store.Rejects(ctx, func(rej state.Reject) error {
		if r.byID[rej.Table] != nil {
			return ErrRejected
		}
		return nil
	}))...)
}

// failed notes an error of a table, or of all tables if t is nil, and reports
// whether it is a lasting one.
func (r *replica) failed(ctx context.Context, t *table, err error) (lasting bool) {
	r.telemetry.failed(ctx, t, err)
	for _, each := range r.tables {
		if t == nil || t == each {
			each.setError(err)
		}
	}
	switch lasting = isLasting(err); {
	case isFatal(err), lasting && r.cfg.Once && r.streaming():
		r.fail(err)
	case lasting && r.cfg.Once && t != nil:
		r.setFitness(t, fmt.Errorf("table %s: %w", t.Name, err))
		r.nudge()
	}
	return lasting
}

// now returns the source's time.
func (p *Poller) now(ctx context.Context) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
	defer cancel()
	cat, err := p.catalog(ctx)
	if err != nil {
		return time.Time{}, err
	}
	return cat.Now(ctx)
}
