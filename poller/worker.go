package poller

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/state"
)

// ReleaseReason says why a replica gave up a unit.
type ReleaseReason string

// The reasons for giving up a unit.
const (
	Stopped    ReleaseReason = "stopped"    // Run is ending
	Rebalanced ReleaseReason = "rebalanced" // another replica has too little
	Finished   ReleaseReason = "finished"   // the unit ended, or was split or merged
	Fenced     ReleaseReason = "fenced"     // a rewind, or a takeover after the lease lapsed
)

var (
	// errAgain tells the worker to take another step at once.
	errAgain = errors.New("read again")
	// errFenced reports that the unit's token is no longer the worker's.
	errFenced = errors.New("the unit has a new token")
)

// reader is one kind of unit's way of reading.
type reader interface {
	// step reads on from the emitter's position, and returns how long to pause.
	// After an error it is called again, so it may stop anywhere.
	step(ctx context.Context) (pause time.Duration, err error)
}

// worker runs one unit for as long as this replica holds its token.
type worker struct {
	*replica
	unit       state.Unit // as it was taken
	table      *table     // nil for a stream's units
	log        *slog.Logger
	out        emitter
	readOutage *outage.Tracker
	sendOutage *outage.Tracker
	turn       turnState

	// A stop has two stages: reading ends, and later sending does.
	stopReading, stopSending context.CancelFunc
	stopping                 sync.Once
	reason                   ReleaseReason // set once, by stopping
	grace                    *time.Timer   // likewise
	finishing                atomic.Bool   // the worker itself is voiding its token
	done                     chan struct{}

	saved int64 // the seq last stored; belongs to the replica's loop
}

// start starts a worker on a unit that this replica has just taken.
func (r *replica) start(ctx context.Context, u state.Unit) *worker {
	w := &worker{replica: r, unit: u, table: r.byID[u.Table], done: make(chan struct{})}
	w.log = r.log.With("unit", r.unitOf(u.UnitID).String())
	w.readOutage, w.sendOutage = outage.New(w.log, "read"), outage.New(w.log, "send")

	pipe := &pipeline{budget: &r.budget, deliver: w.deliver, advanced: w.advanced, lanes: map[laneID]*lane{}, confirmed: mark{pos: u.Position}}
	w.out = emitter{pipe: pipe, database: r.cfg.Source.DatabaseName(), chunkRows: maxBatchSize, patience: r.cfg.turn(), pos: u.Position}
	for _, t := range w.tablesOf(u.UnitID) {
		if w.out.chunkRows = min(w.out.chunkRows, t.BatchSize); t.transactional() {
			pipe.deliver, pipe.serial = w.deliverTx, w.out.chunkRows
		}
	}
	pipe.ctx, w.stopSending = context.WithCancel(ctx)
	ctx, w.stopReading = context.WithCancel(pipe.ctx)
	go w.run(ctx)
	return w
}

func (w *worker) run(ctx context.Context) {
	unit := w.unitOf(w.unit.UnitID)
	w.log.DebugContext(ctx, "took a unit")
	if w.cfg.OnTake != nil {
		w.cfg.OnTake(unit)
	}
	w.read(ctx)
	w.stop(Stopped)
	_ = w.out.pipe.drain(w.out.pipe.ctx) // if it is cut short, the position stays before what is left
	w.grace.Stop()
	w.stopSending()
	w.out.pipe.close()
	w.log.DebugContext(ctx, "gave up a unit", "reason", string(w.reason))
	if w.cfg.OnRelease != nil {
		w.cfg.OnRelease(unit, w.reason)
	}
	close(w.done)
	w.nudge()
}

// read takes steps until the worker is stopped.
func (w *worker) read(ctx context.Context) {
	source := w.newReader()
	for ctx.Err() == nil {
		pause, err := source.step(ctx)
		w.out.drop()
		switch {
		case ctx.Err() != nil, errors.Is(err, errAgain):
		case errors.Is(err, errStalled):
			_ = w.out.pipe.drain(ctx) // fails only when the loop is about to end
		case isFatal(err):
			w.failed(ctx, w.table, err)
			<-ctx.Done() // the run is ending
		case err != nil:
			w.failed(ctx, w.table, err)
			_ = w.readOutage.Wait(ctx, err) // likewise
		default:
			w.readOutage.Succeeded(ctx)
			_ = gax.Sleep(ctx, pause) // likewise
		}
	}
}

func (w *worker) newReader() reader {
	switch w.unit.Kind {
	case state.Partition:
		return &partitionReader{worker: w}
	case state.Snapshot:
		return &snapshotReader{worker: w}
	}
	return &scanReader{worker: w}
}

// stop ends reading, and gives the sink the grace period to confirm the rest.
func (w *worker) stop(reason ReleaseReason) {
	w.stopping.Do(func() {
		w.reason, w.grace = reason, time.AfterFunc(w.cfg.GracePeriod, w.stopSending)
		w.stopReading()
	})
}

// abort stops at once, because the unit's token has changed.
func (w *worker) abort() {
	if w.finishing.Load() {
		w.stop(Finished)
	}
	w.stop(Fenced)
	w.stopSending()
}

func (w *worker) ended() bool {
	select {
	case <-w.done:
		return true
	default:
		return false
	}
}

// advanced hurries the checkpoint of a position that someone is waiting for.
func (w *worker) advanced(before, after state.Position) {
	barrier := barrierOf(w.view.Load())
	crossed := func(t time.Time) bool { return before.Time.Before(t) && !after.Time.Before(t) }
	if w.cfg.Once && crossed(w.began) || crossed(barrier) || !after.Barrier.Equal(before.Barrier) {
		w.nudge()
	}
}

// retry calls f until it succeeds or fails for good, or ctx ends.
func (w *worker) retry(ctx context.Context, tracker *outage.Tracker, t *table, f func(context.Context) error) error {
	for {
		err := f(ctx)
		if err == nil {
			tracker.Succeeded(ctx)
		}
		if err == nil || IsPermanent(err) || errors.Is(err, errFenced) || ctx.Err() != nil {
			return err
		}
		if w.failed(ctx, t, err) && w.quitting.Load() {
			w.stopSending() // waiting out the grace period cannot help
		}
		w.telemetry.retried(ctx, t)
		if err := tracker.Wait(ctx, err); err != nil {
			return err
		}
	}
}

// commit runs f in a transaction that first checks the worker's token, until it
// commits. If the token has changed, it aborts the worker.
func (w *worker) commit(ctx context.Context, tag string, f func(context.Context, *state.Tx, state.Unit) error) error {
	err := w.retry(ctx, w.sendOutage, w.table, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, w.cfg.sendTimeout())
		defer cancel()
		return w.store.Update(ctx, tag, func(ctx context.Context, tx *state.Tx) error {
			stored, err := tx.Units(ctx, w.unit.UnitID)
			if err != nil {
				return err
			}
			if u, ok := stored[w.unit.UnitID]; ok && u.Token == w.unit.Token {
				return f(ctx, tx, u)
			}
			return errFenced
		})
	})
	if errors.Is(err, errFenced) {
		w.abort()
	}
	return err
}

// restructure waits until the sink has confirmed all that was read, and then
// commits f, which must delete or reset the unit. That ends the worker.
func (w *worker) restructure(ctx context.Context, f func(context.Context, *state.Tx, state.Unit) error) error {
	if err := w.out.pipe.drain(ctx); err != nil {
		return err
	}
	w.finishing.Store(true)
	err := w.commit(ctx, "spez-restructure", f)
	w.abort()
	return err
}

// finish deletes the unit and, in the same commit, strikes it off the parents of
// its successors, storing those that no other parent has stored yet.
func (w *worker) finish(ctx context.Context, successors ...state.Unit) error {
	ids := make([]state.UnitID, len(successors))
	for i, u := range successors {
		ids[i] = u.UnitID
	}
	return w.restructure(ctx, func(ctx context.Context, tx *state.Tx, _ state.Unit) error {
		stored, err := tx.Units(ctx, ids...)
		if err != nil {
			return err
		}
		tx.DeleteUnit(w.unit.UnitID)
		for _, u := range successors {
			if known, ok := stored[u.UnitID]; ok {
				u = known
			}
			u.Position.Parents = without(u.Position.Parents, w.unit.UnitID)
			tx.ResetUnit(u)
		}
		return nil
	})
}

// without returns a copy of list that lacks the given elements.
func without[T comparable](list []T, unwanted ...T) []T {
	return slices.DeleteFunc(slices.Clone(list), func(e T) bool { return slices.Contains(unwanted, e) })
}
