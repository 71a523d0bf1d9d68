package workflow

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/internal/store"
)

// ErrTimeout is returned by an [Await] whose time ran out before its signal came, at that pass and every later one.
var ErrTimeout = errors.New("workflow: no signal came in time")

// enterWait returns a wait as it is stored, or else a new one that lasts for d.
func (r *Run) enterWait(name string, kind store.StepKind, d time.Duration) (store.Step, error) {
	s, err := r.enter(name, kind)
	if s != nil {
		return *s, nil
	}
	now := r.now()
	return store.Step{
		StepID: store.StepID{Name: name, Item: store.OwnItem}, Kind: kind, State: store.StepWaiting,
		Began: now, Deadline: now.Add(d),
	}, err
}

// Sleep returns nil once d has passed since the run first came here. Until then it returns an error, which the
// function must return.
func Sleep(_ context.Context, r *Run, name string, d time.Duration) error {
	wait, err := r.enterWait(name, store.KindSleep, d)
	if err != nil {
		return err
	}
	if wait.State == store.StepDone || !r.now().Before(wait.Deadline) {
		r.pass(wait, wait.Deadline)
		return nil
	}
	return r.suspend(func(_ context.Context, tx *store.Tx) (time.Time, error) {
		tx.PutStep(r.Key(), wait)
		return wait.Deadline, nil
	})
}

// Await returns the value of the run's signal of that name, or [ErrTimeout] once the timeout has passed since the
// run first came here. Until one of those, it returns an error which the function must return.
//
// Exactly one of the two wins. A signal that is committed before a worker has stored the timeout still does.
func Await[T any](ctx context.Context, r *Run, name string, timeout time.Duration) (zero T, _ error) {
	wait, err := r.enterWait(name, store.KindAwait, timeout)
	if err != nil {
		return zero, err
	}
	signalID := store.StepID{Name: name, Item: store.SignalItem}
	signal := r.stored(signalID)
	if wait.State == store.StepWaiting && signal == nil && !r.now().Before(wait.Deadline) {
		if signal, err = r.timeOut(ctx, &wait); err != nil {
			return zero, r.stop(err)
		}
	}
	switch {
	case wait.State == store.StepTimedOut:
		return zero, ErrTimeout
	case signal != nil:
		value, err := decode[T]("signal "+name, signal.Result)
		if err != nil {
			return zero, r.stop(queue.Permanent(fmt.Errorf("%w: send it again, and then retry the run", err)))
		}
		r.pass(wait, signal.Ended)
		return value, nil
	}
	return zero, r.suspend(func(ctx context.Context, tx *store.Tx) (until time.Time, _ error) {
		// A signal that came during this pass woke nobody.
		came, err := tx.Step(ctx, r.Key(), signalID)
		if came == nil {
			until = wait.Deadline
		}
		tx.PutStep(r.Key(), wait)
		return until, err
	})
}

// timeOut stores that a wait has timed out, unless its signal has been committed, which it then returns.
func (r *Run) timeOut(ctx context.Context, wait *store.Step) (signal *store.Step, err error) {
	lost := *wait
	lost.State, lost.Ended = store.StepTimedOut, r.now()
	err = r.commit(ctx, func(ctx context.Context, tx *store.Tx) error {
		// The client tries again after some errors that follow a commit, and a signal may have come late meanwhile.
		stored, err := tx.Step(ctx, r.Key(), wait.StepID)
		if signal = nil; err != nil || stored != nil && stored.State == store.StepTimedOut {
			return err
		}
		if signal, err = tx.ArrivedSignal(ctx, r.Key(), wait.Name); signal != nil || err != nil {
			return err
		}
		return r.ending(lost)(ctx, tx)
	})
	if err == nil && signal == nil {
		*wait = lost
		r.ended(lost)
	}
	return signal, err
}
