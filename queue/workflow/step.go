package workflow

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/internal/store"
)

// maxFailureBytes bounds the stored text of a step's error.
const maxFailureBytes = 2 << 10

// StepError is the failure of a step whose function returned a [queue.Permanent] error, or of an [All] with a
// child that did not finish. It is stored like a result, so each pass sees the same one, and the function may go
// on to compensate. Only its text is kept, so tell failures apart by that, or return them as results.
type StepError struct {
	Step    string
	Message string
	// Children has, by the index of its input, why each failed child of an All did not finish.
	Children map[int]string
}

// Error implements the error interface.
func (e *StepError) Error() string { return fmt.Sprintf("step %s failed: %s", e.Step, e.Message) }

// Step calls f until it has once succeeded or failed for good, and from then on returns what it did. A crash can
// repeat f, so give the services that it calls the key, which is the same at each attempt and unique to the step.
//
// If f's error is [queue.Permanent], Step returns a [*StepError]. After any other the attempt has failed: no
// further step runs, and the run is tried again by the rules of its kind.
func Step[T any](
	ctx context.Context, r *Run, name string, f func(ctx context.Context, idempotencyKey string) (T, error),
) (T, error) {
	return step[T](ctx, r, name, func(ctx context.Context, s *store.Step) error {
		value, err := f(ctx, r.uniqueKey(name))
		if err != nil {
			return err
		}
		if err := succeed(r, s, value); err != nil {
			return err
		}
		return r.commit(ctx, r.ending(*s))
	})
}

// StepTx is like [Step] for writes to the queue's database. They commit with the step's result, and only while
// this worker holds the run, so they happen exactly once. As ever in Spanner, f may be called more than once.
func StepTx[T any](
	ctx context.Context, r *Run, name string, f func(context.Context, *spanner.ReadWriteTransaction) (T, error),
) (T, error) {
	return step[T](ctx, r, name, func(ctx context.Context, s *store.Step) error {
		tried := false
		return r.held.Commit(ctx, true, func(ctx context.Context, rw *spanner.ReadWriteTransaction) error {
			// The client tries again not only after an abort, but also after some errors that follow a commit.
			if tried {
				if done, err := r.reload(ctx, rw, s); done || err != nil {
					return err
				}
			}
			tried = true
			value, err := f(ctx, rw)
			if err != nil {
				return err
			}
			if err := succeed(r, s, value); err != nil {
				return err
			}
			return r.write(ctx, rw, r.ending(*s))
		})
	})
}

// reload replaces a step with the stored one if that is done, and reports whether it is.
func (r *Run) reload(ctx context.Context, rw *spanner.ReadWriteTransaction, s *store.Step) (done bool, err error) {
	err = r.held.Store.Within(ctx, rw, func(ctx context.Context, tx *store.Tx) error {
		stored, err := tx.Step(ctx, r.Key(), s.StepID)
		if done = stored != nil && stored.State == store.StepDone; done {
			*s = *stored
		}
		return err
	})
	return done, err
}

// succeed gives a step its result. One that cannot be stored ends the run, and is no failure of the
// step: its effect has happened, so the function must not act as if it had not.
func succeed[T any](r *Run, s *store.Step, value T) (err error) {
	if s.Result, err = encode("the result of step "+s.Name, value); err == nil {
		err = r.fits(s.Result)
	}
	if err != nil {
		return r.stop(queue.Permanent(err))
	}
	s.State, s.Ended = store.StepDone, r.now()
	return nil
}

// step returns what is stored under a name, after calling do to store it if need be. The
// first pass too gets the result through its JSON, so that no pass sees more than another.
func step[T any](
	ctx context.Context, r *Run, name string, do func(context.Context, *store.Step) error,
) (zero T, _ error) {
	s, err := r.enter(name, store.KindStep)
	if err != nil {
		return zero, err
	}
	if s == nil || r.retried(s) {
		s = &store.Step{StepID: store.StepID{Name: name, Item: store.OwnItem}, Kind: store.KindStep, Began: r.now()}
		if err := r.take(ctx, s, do); err != nil {
			return zero, r.stop(err)
		}
	}
	if s.State == store.StepFailed {
		return zero, &StepError{Step: name, Message: s.Failure}
	}
	return decodeStored[T](r, "the stored result of step "+name, s.Result)
}

// take does a step, and returns nil once its result or its lasting failure is stored.
func (r *Run) take(ctx context.Context, s *store.Step, do func(context.Context, *store.Step) error) error {
	ctx, cancel := r.outlastFailures(ctx)
	defer cancel()
	ctx, end := r.held.Telemetry.Step(ctx, s.Name)
	err := do(ctx, s)
	end(err != nil)
	if queue.IsPermanent(err) && !r.halted() {
		text := err.Error()
		s.State, s.Ended, s.Result = store.StepFailed, r.now(), nil
		s.Failure = strings.ToValidUTF8(text[:min(len(text), maxFailureBytes)], "?")
		err = r.commit(ctx, r.ending(*s))
	}
	if err != nil {
		return fmt.Errorf("step %s: %w", s.Name, err)
	}
	r.ended(*s)
	return nil
}

func (r *Run) halted() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.halt != nil
}

// decodeStored ends the run if a value no longer fits its type. A deploy can mend that, and a retry then goes on.
func decodeStored[T any](r *Run, what string, data []byte) (T, error) {
	value, err := decode[T](what, data)
	if err != nil {
		return value, r.stop(queue.Permanent(fmt.Errorf("%w: restore the type, or give the step a new name", err)))
	}
	return value, nil
}

// outlastFailures returns a context like the given one, that does not end for another step's failure as an
// errgroup's does. A run can compensate only once it knows how each of its steps has ended.
func (r *Run) outlastFailures(given context.Context) (context.Context, context.CancelFunc) {
	ctx, release := context.WithoutCancel(given), func() {}
	if deadline, ok := given.Deadline(); ok {
		ctx, release = context.WithDeadline(ctx, deadline)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	follow := func() {
		if cause := context.Cause(given); errors.As(cause, new(*StepError)) && r.attempt.Err() == nil {
			context.AfterFunc(r.attempt, func() { cancel(context.Cause(r.attempt)) })
		} else if errors.Is(given.Err(), context.Canceled) {
			cancel(cause)
		}
	}
	follow() // a step must not begin under a context that has ended
	stop := context.AfterFunc(given, follow)
	return ctx, func() {
		stop()
		cancel(nil)
		release()
	}
}
