package replica

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/spez/spez/internal/grace"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
)

// Reason says why a replica gave up a unit.
type Reason string

// The reasons for giving up a unit.
const (
	Stopped    Reason = "stopped"
	Rebalanced Reason = "rebalanced"
	Finished   Reason = "finished"
	Fenced     Reason = "fenced"
	Paused     Reason = "paused"
	Disputed   Reason = "disputed"
)

var errFenced = errors.New("the unit has a new token")

// Task is a unit for as long as this replica holds its token.
type Task struct {
	// Unit is as it was taken.
	Unit state.Unit
	// Reading ends when the task is to take on no more. Sending ends a grace period
	// later, or at once if the unit has a new token.
	Reading, Sending context.Context

	replica                  *Replica
	stopReading, stopSending context.CancelFunc

	mu        sync.Mutex
	status    report
	reason    Reason
	finishing bool // the task itself is voiding its token
}

// report is where a task stands.
type report struct {
	task     *Task
	seq      int64
	position state.Position
	saved    int64 // the last seq known to be stored
	// selfFenced is set if all that the task sends commits under its token.
	selfFenced bool
	ended      bool
}

// start starts a task on a unit that this replica has just taken.
func (r *Replica) start(ctx context.Context, u state.Unit) *Task {
	t := &Task{Unit: u, replica: r}
	t.status = report{task: t, position: u.Position}
	t.Reading, t.stopReading = context.WithCancel(ctx)
	t.Sending, t.stopSending = grace.Context(t.Reading, r.cfg.GracePeriod, nil)
	go func() {
		r.cfg.Work(t)
		t.abort()
		t.update(func(s *report) { s.ended = true })
		r.Wake()
	}()
	return t
}

func (t *Task) update(f func(*report)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f(&t.status)
}

func (t *Task) report() report {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.status
}

// Reason returns why Reading has ended.
func (t *Task) Reason() Reason {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.reason
}

func (t *Task) stop(reason Reason) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if reason == Fenced && t.finishing {
		reason = Finished
	}
	if t.reason == "" {
		t.reason = reason
	}
	t.stopReading()
}

// abort stops the task at once, because the unit's token has changed.
func (t *Task) abort() {
	t.stop(Fenced)
	t.stopSending()
}

// SelfFenced declares that the task sends only through [Task.Commit]. A tick then
// need not check its token, and so takes no lock that those commits would wait for.
func (t *Task) SelfFenced() { t.update(func(s *report) { s.selfFenced = true }) }

// Confirm notes a position for the next tick to store. Each has a higher seq than the last.
func (t *Task) Confirm(seq int64, position state.Position) {
	t.update(func(s *report) { s.seq, s.position = seq, position })
}

// Saved notes that the task has itself stored the position with this seq.
func (t *Task) Saved(seq int64) { t.update(func(s *report) { s.saved = max(s.saved, seq) }) }

// WhileLeased waits until the lease holds, and calls f with a context that ends if it lapses.
func (t *Task) WhileLeased(ctx context.Context, f func(context.Context) error) error {
	return t.replica.lease.do(ctx, f)
}

// AwaitLease waits until the lease holds.
func (t *Task) AwaitLease(ctx context.Context) error {
	return t.WhileLeased(ctx, func(context.Context) error { return nil })
}

// Commit runs f in a transaction that first checks the task's token. If the token has changed, it ends
// Sending. With watched set, change streams record the commit: see [store.Store.UpdateWatched].
func (t *Task) Commit(
	ctx context.Context, tag string, watched bool, f func(context.Context, *store.Tx, state.Unit) error,
) error {
	update := t.replica.cfg.Store.Update
	if watched {
		update = t.replica.cfg.Store.UpdateWatched
	}
	err := update(ctx, tag, func(ctx context.Context, tx *store.Tx) error {
		stored, err := tx.Units(ctx, t.Unit.UnitID)
		if err != nil {
			return err
		}
		if u, ok := stored[t.Unit.UnitID]; ok && u.Token == t.Unit.Token {
			return f(ctx, tx, u)
		}
		return errFenced
	})
	if errors.Is(err, errFenced) {
		t.abort()
	}
	return err
}

// HandOver makes one attempt to commit a handover, which ends the task.
func (t *Task) HandOver(ctx context.Context, h state.Handover) error {
	t.mu.Lock()
	t.finishing = true
	t.mu.Unlock()
	err := t.Commit(ctx, "spez-restructure", false, func(ctx context.Context, tx *store.Tx, self state.Unit) error {
		byID, err := tx.Units(ctx, h.Reads...)
		others := slices.Collect(maps.Values(byID))
		if h.All {
			others, err = tx.AllUnits(ctx)
		}
		if err == nil {
			tx.Apply(h.Decide(self, others))
		}
		return err
	})
	if err == nil {
		t.abort()
	}
	return err
}
