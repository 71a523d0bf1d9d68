package workflow

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/internal/store"
)

// The limits. A run that passes one fails for good, with an error that names it.
const (
	// MaxSteps bounds the steps and waits of one run.
	MaxSteps = 1000
	// MaxChildren bounds the inputs of one [All].
	MaxChildren = 1000
	// MaxValueBytes bounds the JSON of an input, a result or a signal.
	MaxValueBytes = 256 << 10
	// MaxRunBytes bounds all of one run's results together, and the inputs of one [All].
	MaxRunBytes = 16 << 20
)

// The ways in which a run ends without a result.
var (
	ErrDead      = errors.New("workflow: the run is a dead letter")
	ErrCancelled = errors.New("workflow: the run was cancelled")
)

// Kind is a kind of workflow, which takes an In and gives an Out. Both are stored as JSON.
type Kind[In, Out any] struct {
	Name string
}

// Option changes how a run is started.
type Option func(*queue.Message)

// Tenant makes a run, and its children, jobs of a tenant.
func Tenant(name string) Option { return func(m *queue.Message) { m.Tenant = name } }

// Handle gives a worker the function of a kind. The config's attempts count from the last step that ended,
// and its timeout holds for the time between two waits.
func Handle[In, Out any](
	w *queue.Worker, k Kind[In, Out], cfg queue.KindConfig, f func(context.Context, *Run, In) (Out, error),
) {
	queue.Handle(w, queue.Kind[In]{Name: k.Name}, cfg, Handler(f))
}

// Handler returns a workflow's function as the handler of a job, for middleware and tests.
func Handler[In, Out any](
	f func(context.Context, *Run, In) (Out, error),
) func(context.Context, *queue.Delivery, In) error {
	return func(ctx context.Context, d *queue.Delivery, in In) error {
		r, err := resume(ctx, d)
		if r == nil {
			return err
		}
		out, err := f(ctx, r, in)
		if done, err := r.finish(ctx, err); !done {
			return err
		}
		result, err := encode("the run's result", out)
		if err != nil {
			return queue.Permanent(err)
		}
		return d.SetResult(result)
	}
}

// Start starts a run, unless the key has one that is under way, dead, or finished and still kept.
func (k Kind[In, Out]) Start(ctx context.Context, q *queue.Queue, key string, in In, opts ...Option) error {
	return transact(ctx, q, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return k.StartTx(ctx, tx, q, key, in, opts...)
	})
}

// StartTx is [Kind.Start] in a transaction, so that the run exists if and only if that commits.
func (k Kind[In, Out]) StartTx(
	ctx context.Context, tx *spanner.ReadWriteTransaction, q *queue.Queue, key string, in In, opts ...Option,
) error {
	m, err := k.message(key, in)
	if err != nil {
		return err
	}
	m.IfExists = queue.IfExistsSkip
	for _, opt := range opts {
		opt(&m)
	}
	var kept bool
	err = store.Of(q).Within(ctx, tx, func(ctx context.Context, tx *store.Tx) (err error) {
		kept, err = tx.RunIsKept(ctx, key)
		return err
	})
	if err != nil || kept {
		return store.Of(q).Wrap("start", err)
	}
	sent, err := q.EnqueueTx(ctx, tx, m)
	if err != nil || !sent[0].New {
		return err
	}
	return store.Of(q).Within(ctx, tx, func(ctx context.Context, tx *store.Tx) error {
		return tx.BeginRuns(ctx, store.Parent{}, key)
	})
}

func (k Kind[In, Out]) message(key string, in In) (queue.Message, error) {
	payload, err := encode("the input", in)
	return queue.Message{Key: key, Kind: k.Name, Payload: payload}, err
}

// Result waits for a run to finish, and returns what its function did. If the run is dead or was cancelled, the
// error is [ErrDead] or [ErrCancelled], and if there is none it is [queue.ErrNoJob].
func (k Kind[In, Out]) Result(ctx context.Context, q *queue.Queue, key string) (out Out, err error) {
	job, err := q.Wait(ctx, key)
	if err == nil && job.State == queue.StateFinished && job.Result == nil && job.Kind == k.Name {
		job, err = q.Get(ctx, key) // that was a second start, which has been dropped
	}
	if err != nil {
		return out, err
	}
	switch {
	case job.State == queue.StateCancelled:
		return out, ErrCancelled
	case job.Kind != k.Name:
		return out, fmt.Errorf("workflow: job %q is of kind %q, not %q", key, job.Kind, k.Name)
	case job.State == queue.StateDead && len(job.Errors) > 0:
		return out, fmt.Errorf("%w: %s", ErrDead, job.Errors[len(job.Errors)-1].Error)
	case job.State == queue.StateDead:
		return out, ErrDead
	}
	return decode[Out]("the run's result", job.Result)
}

// Signal gives a run a value for its [Await] of that name. It may come before the wait does, and up to seven
// days before the run starts. A signal that comes after the timeout, the run's end, or another of its name
// changes nothing, and is no error.
func Signal[T any](ctx context.Context, q *queue.Queue, key, name string, value T) error {
	_, err := Deliver(ctx, q, key, name, value)
	return err
}

// SignalTx is [Signal] in a transaction, so that the run gets it if and only if that commits.
func SignalTx[T any](
	ctx context.Context, tx *spanner.ReadWriteTransaction, q *queue.Queue, key, name string, value T,
) error {
	_, err := signal(ctx, tx, q, key, name, value)
	return err
}

// Fate says what has become of a signal.
type Fate string

// The fates.
const (
	Taken  = Fate(store.SignalTaken)   // the run has it
	Early  = Fate(store.SignalEarly)   // no run has the key, and it is kept for one
	Late   = Fate(store.SignalLate)    // the wait has timed out, or the run has ended
	Repeat = Fate(store.SignalRepeats) // the run has one of that name
)

// Deliver is [Signal], and says what has become of it.
func Deliver[T any](ctx context.Context, q *queue.Queue, key, name string, value T) (fate Fate, err error) {
	err = transact(ctx, q, func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
		fate, err = signal(ctx, tx, q, key, name, value)
		return err
	})
	return fate, err
}

func signal[T any](
	ctx context.Context, rw *spanner.ReadWriteTransaction, q *queue.Queue, key, name string, value T,
) (Fate, error) {
	payload, err := encode("the signal", value)
	if err = errors.Join(err, checkName(name)); err != nil {
		return "", err
	}
	if len(store.Keyed(key)) == 0 {
		return "", errors.New("workflow: a signal needs the key of a run")
	}
	var fate store.SignalFate
	err = store.Of(q).Within(ctx, rw, func(ctx context.Context, tx *store.Tx) (err error) {
		fate, err = tx.Signal(ctx, key, name, payload, time.Now())
		return err
	})
	wake(q)
	return Fate(fate), store.Of(q).Wrap("signal", err)
}

// SignalSQL returns an INSERT by which a program in any language sends a signal in its own transaction. Its
// parameters are @key, @signal and @payload, which is JSON as text, or in the PostgreSQL dialect $1 to $3.
func SignalSQL(d databasepb.DatabaseDialect, queueName string) (string, error) {
	tables, err := store.TablesOf(queueName)
	if err != nil {
		return "", err
	}
	return tables.SignalSQL(dialect.Dialect(d)), nil
}

var validName = regexp.MustCompile(`^[^:\x00-\x1f\x{fffd}]{1,128}$`)

func checkName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("workflow: the name %.150q must be 1 to 128 characters, with no colon", name)
	}
	return nil
}

func encode[T any](what string, value T) ([]byte, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, fmt.Errorf("workflow: %s, a %T, cannot be stored as JSON", what, value)
	}
	if len(data) > MaxValueBytes {
		return nil, fmt.Errorf("workflow: %w: %s has %d bytes, and the limit is %d: store it elsewhere, and pass its name",
			queue.ErrTooLarge, what, len(data), MaxValueBytes)
	}
	return data, nil
}

// decode leaves out the decoder's error, which may quote the value.
func decode[T any](what string, data []byte) (value T, err error) {
	if json.Unmarshal(data, &value) != nil {
		var zero T
		return zero, fmt.Errorf("workflow: %s does not decode as %T", what, value)
	}
	return value, nil
}
