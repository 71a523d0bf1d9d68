package workflow

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/internal/run"
	"github.com/spez/spez/queue/internal/store"
)

var (
	errAsleep    = errors.New("workflow: the run goes to sleep here: return this error")
	errSwallowed = errors.New("workflow: the function went on after the error that puts it to sleep: " +
		"return every error but a StepError or ErrTimeout")
)

// Run is one pass of a workflow's function. Steps may run on several goroutines, and a wait on none beside them.
type Run struct {
	// attempt is the handler's context.
	attempt  context.Context
	delivery *queue.Delivery
	held     run.Held
	clock    store.Clock

	mu    sync.Mutex
	steps map[store.StepID]*store.Step
	// used has the names of this pass, of which last is the latest.
	used map[string]bool
	last string
	// passed go into the next commit: the waits that this pass has found to be over, for people to read,
	// and a step that an earlier pass took for fatal.
	passed []store.Step
	// halt is the error after which no step may run. With errAsleep, the rest say what the run waits for.
	halt     error
	sleep    sleep
	children []queue.Message
}

// sleep writes a wait, and returns when the run is to wake, or zero if the wait is over.
type sleep func(context.Context, *store.Tx) (time.Time, error)

// Key returns the key that the run was started with.
func (r *Run) Key() string { return r.delivery.Key }

// Delivery returns the job that the run is, for its attempt, its tenant and its progress. Do not settle it.
func (r *Run) Delivery() *queue.Delivery { return r.delivery }

// now is Spanner's time, so that no host's clock decides a wait.
func (r *Run) now() time.Time { return r.clock.At(time.Now()) }

// resume reads a run's steps. It returns no Run if the function is not to be called.
func resume(ctx context.Context, d *queue.Delivery) (_ *Run, err error) {
	r := &Run{attempt: ctx, delivery: d, held: run.HeldBy(d), used: map[string]bool{}}
	if !r.held.Row().IsRun {
		if begun, err := r.begin(ctx); !begun {
			return nil, err
		}
	}
	r.steps, r.clock, err = r.held.Store.Steps(ctx, r.Key(), MaxRunBytes, r.ancestors()...)
	switch {
	case errors.Is(err, store.ErrHistoryTooLarge):
		return nil, queue.Permanent(errRunTooLarge)
	case err != nil:
		return nil, r.held.Store.Explain(ctx, "resume", err)
	case r.steps[store.CancelMark] != nil:
		return nil, r.cancel(ctx)
	}
	return r, nil
}

// begin makes a run of what was sent like any job. If the key's last run has finished and is still kept, the job
// is a second start, and is dropped.
func (r *Run) begin(ctx context.Context) (begun bool, err error) {
	err = r.commit(ctx, func(ctx context.Context, tx *store.Tx) error {
		// The client tries again after some errors that follow a commit, which would delete the early signals.
		if begun, err = tx.IsRun(ctx, r.Key()); begun || err != nil {
			return err
		}
		kept, err := tx.RunIsKept(ctx, r.Key())
		if begun = !kept; err != nil {
			return err
		}
		if kept {
			tx.Discard(r.held.Row())
			return nil
		}
		return tx.BeginRuns(ctx, store.Parent{}, r.Key())
	})
	switch {
	case err != nil:
		return false, err
	case begun:
		r.held.BecameRun()
	default:
		r.held.LetGo(ctx)
	}
	return begun, nil
}

var errRunTooLarge = fmt.Errorf("workflow: %w: the run's results pass %d bytes in all", queue.ErrTooLarge, MaxRunBytes)

func (r *Run) cancel(ctx context.Context) error {
	err := r.commit(ctx, func(ctx context.Context, tx *store.Tx) error {
		_, err := tx.Abort(ctx, store.Keyed(r.Key()))
		return err
	})
	if err == nil {
		r.held.LetGo(ctx)
		run.Wake(r.held.Store)
	}
	return err
}

// enter takes a name for this pass, and returns what is stored under it, or nil.
func (r *Run) enter(name string, kind store.StepKind) (*store.Step, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	stored := r.steps[store.StepID{Name: name, Item: store.OwnItem}]
	var misuse error
	switch {
	case errors.Is(r.halt, errAsleep):
		misuse = errSwallowed
	case r.halt != nil:
		return nil, r.halt
	case r.used[name]:
		misuse = fmt.Errorf("workflow: the name %q is used twice in one run: in a loop, add the turn's number", name)
	case len(r.used) == MaxSteps:
		misuse = fmt.Errorf("workflow: a run has at most %d steps: give some to children, with All", MaxSteps)
	case stored != nil && stored.Kind != kind:
		misuse = fmt.Errorf("workflow: %q is stored as a %s, and is now a %s: give it a new name", name, stored.Kind, kind)
	default:
		misuse = checkName(name)
	}
	if misuse != nil {
		r.halt = queue.Permanent(misuse)
		return nil, r.halt
	}
	r.used[name], r.last = true, name
	if stored != nil && stored.FatalFor.Equal(r.delivery.SentAt) { // its worker ended before it could bury the run
		survived := *stored
		survived.FatalFor = time.Time{}
		r.passed = append(r.passed, survived)
	}
	return stored, nil
}

// stop makes an error the outcome of this pass, whatever the function does with it, and returns it.
func (r *Run) stop(err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.halt == nil {
		r.halt = err
	}
	return r.halt
}

// suspend returns the error that puts the run to sleep, which happens once the function has returned it.
// Any children are sent in that commit.
func (r *Run) suspend(s sleep, children ...queue.Message) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.halt == nil {
		r.halt, r.sleep, r.children = errAsleep, s, children
	}
	return r.halt
}

func (r *Run) stored(id store.StepID) *store.Step {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.steps[id]
}

// pass notes that a wait is over.
func (r *Run) pass(wait store.Step, ended time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if wait.State == store.StepWaiting {
		wait.State, wait.Ended = store.StepDone, ended
		r.passed = append(r.passed, wait)
	}
}

// retried reports whether the run died of a step's failure, and an operator has retried it since.
func (r *Run) retried(s *store.Step) bool {
	return !s.FatalFor.IsZero() && !s.FatalFor.Equal(r.delivery.SentAt)
}

// uniqueKey is the same at each pass, and differs between steps and between runs.
func (r *Run) uniqueKey(name string) string {
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(r.delivery.IdempotencyKey()+":"+name)))
}

// commit makes a change under the run's claim.
func (r *Run) commit(ctx context.Context, change store.Func) error {
	return r.held.Commit(ctx, false, func(ctx context.Context, rw *spanner.ReadWriteTransaction) error {
		return r.write(ctx, rw, change)
	})
}

// write adds a change to a transaction, with the steps that have passed.
func (r *Run) write(ctx context.Context, rw *spanner.ReadWriteTransaction, change store.Func) error {
	return r.held.Store.Within(ctx, rw, func(ctx context.Context, tx *store.Tx) error {
		r.mu.Lock()
		for _, passed := range r.passed {
			tx.PutStep(r.Key(), passed)
		}
		r.mu.Unlock()
		return change(ctx, tx)
	})
}

// ending returns the change that stores a step which has ended.
func (r *Run) ending(s store.Step) store.Func {
	return func(_ context.Context, tx *store.Tx) error {
		tx.PutStep(r.Key(), s)
		tx.Progressed(r.Key())
		return nil
	}
}

// ended notes a step whose end has committed.
func (r *Run) ended(s store.Step) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.steps[s.StepID] = &s
	r.delivery.Attempt, r.delivery.LastAttempt = 1, r.held.Progressed()
}

// fits returns a lasting error if the run has no room for another result.
func (r *Run) fits(result []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	size := len(result)
	for _, s := range r.steps {
		size += len(s.Result)
	}
	if size > MaxRunBytes {
		return errRunTooLarge
	}
	return nil
}

// finish acts on what the function has returned, and reports whether that is the run's result.
func (r *Run) finish(ctx context.Context, returned error) (done bool, err error) {
	r.mu.Lock()
	halt, last := r.halt, r.last
	r.halt = errors.New("workflow: the function has returned, and can take no more steps")
	r.mu.Unlock()
	failure, failed := errors.AsType[*StepError](returned)
	switch {
	case errors.Is(halt, errAsleep) && errors.Is(returned, errAsleep):
		return false, r.goToSleep(ctx)
	case errors.Is(halt, errAsleep):
		return false, queue.Permanent(errSwallowed)
	case halt != nil:
		return false, halt
	case failed && failure.Step == last:
		return false, r.noteFatalStep(ctx, last, returned)
	case failed, errors.Is(returned, ErrTimeout): // another attempt would see the same
		return false, queue.Permanent(returned)
	}
	return returned == nil, returned
}

// noteFatalStep marks the step whose failure ends the run, so that a retry of the run tries it again. That is
// only for a run's last step: one that has gone on to compensate must not be taken up from before that.
func (r *Run) noteFatalStep(ctx context.Context, name string, failure error) error {
	err := r.commit(ctx, func(ctx context.Context, tx *store.Tx) error {
		s, err := tx.Step(ctx, r.Key(), store.StepID{Name: name, Item: store.OwnItem})
		if s != nil {
			s.FatalFor = r.delivery.SentAt
			tx.PutStep(r.Key(), *s)
		}
		return err
	})
	if err != nil {
		return err
	}
	return queue.Permanent(failure)
}

func (r *Run) goToSleep(ctx context.Context) error {
	var until time.Time
	err := r.held.Commit(ctx, false, func(ctx context.Context, rw *spanner.ReadWriteTransaction) error {
		if len(r.children) > 0 {
			if err := r.delivery.Queue().SendTx(ctx, rw, r.children...); err != nil {
				return err
			}
		}
		return r.write(ctx, rw, func(ctx context.Context, tx *store.Tx) (err error) {
			until, err = r.sleep(ctx, tx)
			tx.Suspend(r.Key(), until)
			return err
		})
	})
	if err != nil {
		return err
	}
	r.held.LetGo(ctx)
	if until.Before(r.now().Add(time.Minute)) { // receivers learn of a later time from their sweeps
		run.Wake(r.held.Store)
	}
	return nil
}

// transact runs f in a transaction that only the queue writes in.
func transact(ctx context.Context, q *queue.Queue, f func(context.Context, *spanner.ReadWriteTransaction) error) error {
	ctx, cancel := context.WithTimeout(ctx, store.CallTimeout)
	defer cancel()
	s := store.Of(q)
	_, err := s.Client.ReadWriteTransactionWithOptions(ctx, f, spanner.TransactionOptions{
		TransactionTag:              "spez-queue-workflow",
		IsolationLevel:              spannerpb.TransactionOptions_SERIALIZABLE,
		ExcludeTxnFromChangeStreams: true,
	})
	if cause := s.Explain(ctx, "workflow", err); store.Unusable(cause) {
		return cause
	}
	wake(q)
	return err
}

func wake(q *queue.Queue) { run.Wake(store.Of(q)) }
