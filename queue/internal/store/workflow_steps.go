package store

import (
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/dialect"
)

// A workflow's run is a message with is_run set, and a row in the table of runs, in which its steps are
// interleaved. That row can exist without the message: before it, to hold a signal that came early, and after
// it, while the finished job is kept. It then has an expiry, and Spanner deletes the steps with it.

var (
	runColumns = []column{
		{"key_hash", "INT64 NOT NULL"}, {"message_key", "STRING(1024) NOT NULL"},
		{"started", "BOOL"},      // NULL while it only holds signals
		{"has_children", "BOOL"}, // spares most cancellations a read of the steps
		{"parent_key", "STRING(1024)"}, {"parent_step", "STRING(MAX)"}, {"parent_item", "INT64"},
		{"family", "STRING(MAX)"},
		expiry, {formatColumn, "BOOL"},
	}
	stepColumns = []column{
		{"key_hash", "INT64 NOT NULL"}, {"message_key", "STRING(1024) NOT NULL"},
		{"step_name", "STRING(MAX) NOT NULL"}, {"item", "INT64 NOT NULL"},
		{"kind", "STRING(16)"}, {"state", "STRING(16)"}, {"result", "BYTES(MAX)"}, {"failure", "STRING(MAX)"},
		{"began_at", "TIMESTAMP"}, {"ended_at", "TIMESTAMP"}, {"deadline", "TIMESTAMP"},
		{"family", "STRING(MAX)"}, {"children", "INT64"}, {"pending", "INT64"}, {"fatal_for", "TIMESTAMP"},
		{formatColumn, "BOOL"},
	}
)

func interleavedIn(d dialect.Dialect, parent string) string {
	return d.Pick(",", "") + " INTERLEAVE IN PARENT " + d.Quote(parent) + " ON DELETE CASCADE"
}

// StepID names a row among a run's steps.
type StepID struct {
	Name string
	// Item is a child's number, or one of the constants.
	Item int64
}

// The items that are no child's.
const (
	OwnItem    = -1 // the step itself
	SignalItem = -2
	// cancelItem marks a run that is to cancel itself: it was dead when its parent was cancelled, or that commit had
	// no room for its children.
	cancelItem = -3
)

// CancelMark is the row that asks a run to cancel itself.
var CancelMark = StepID{Item: cancelItem}

// StepKind says what made a step.
type StepKind string

// The kinds of step.
const (
	KindStep  StepKind = "step"
	KindSleep StepKind = "sleep"
	KindAwait StepKind = "await"
	KindAll   StepKind = "all"
)

// StepState says how a step stands.
type StepState string

// The states of a step.
const (
	StepWaiting  StepState = "waiting"
	StepDone     StepState = "done"
	StepFailed   StepState = "failed"
	StepTimedOut StepState = "timed out"
)

// Step is a step, a signal, or the end of a child.
type Step struct {
	StepID
	Kind    StepKind
	State   StepState
	Result  []byte
	Failure string

	Began, Ended time.Time
	// Deadline ends a sleep or the wait for a signal.
	Deadline time.Time
	// Family is a random tag in the keys of this step's children, which tells them from those of an earlier
	// run with the same key. Of the Children, Pending have yet to end.
	Family            string
	Children, Pending int64
	// FatalFor is set if the run died of this step's failure, to the run's SentAt. A redrive changes SentAt,
	// which is how the run knows to try the step again.
	FatalFor time.Time
}

// runStep is a step of some run.
type runStep struct {
	run string
	StepID
}

func (s runStep) key() spanner.Key { return append(primaryKey(s.run), s.Name, s.Item) }

// readSteps calls f with each step and the key of its run.
func (r Reader) readSteps(ctx context.Context, keys spanner.KeySet, f func(string, *Step) error) (Clock, error) {
	q := query{table: r.steps, keys: keys, columns: namesOf(stepColumns[1 : len(stepColumns)-1]), tag: "steps"}
	return r.each(ctx, q, func(row *spanner.Row) error {
		var run string
		var s Step
		var began, ended, deadline, fatal spanner.NullTime
		err := row.Columns(&run, &s.Name, &s.Item, (*string)(&s.Kind), (*string)(&s.State), &s.Result, &s.Failure,
			&began, &ended, &deadline, &s.Family, &s.Children, &s.Pending, &fatal)
		if err != nil {
			return err
		}
		s.Began, s.Ended, s.Deadline, s.FatalFor = began.Time, ended.Time, deadline.Time, fatal.Time
		return f(run, &s)
	})
}

// ErrHistoryTooLarge says that a run's results pass the limit given to [Store.Steps].
var ErrHistoryTooLarge = errors.New("the run's results are too large")

// Steps reads all of a run's steps, signals and children in one call, without locks. The [CancelMark]
// of one of its ancestors counts as its own.
func (s *Store) Steps(
	ctx context.Context, run string, maxBytes int, ancestors ...string,
) (map[StepID]*Step, Clock, error) {
	steps, keys := map[StepID]*Step{}, []spanner.KeySet{primaryKey(run).AsPrefix()}
	for _, ancestor := range ancestors {
		keys = append(keys, runStep{ancestor, CancelMark}.key())
	}
	clock, err := s.Latest().readSteps(ctx, spanner.KeySets(keys...), func(_ string, step *Step) error {
		steps[step.StepID] = step
		if maxBytes -= len(step.Result); maxBytes < 0 {
			return ErrHistoryTooLarge
		}
		return nil
	})
	return steps, clock, err
}

// Step returns a copy of one of a run's steps, or nil.
func (tx *Tx) Step(ctx context.Context, run string, id StepID) (*Step, error) {
	found, err := tx.stepsAt(ctx, runStep{run, id})
	return found[runStep{run, id}], err
}

// stepsAt returns copies of the wanted steps as the transaction's own writes leave them.
func (tx *Tx) stepsAt(ctx context.Context, wanted ...runStep) (map[runStep]*Step, error) {
	found := make(map[runStep]*Step, len(wanted))
	var keys []spanner.Key
	for _, id := range wanted {
		written, ok := tx.newSteps[id]
		if !ok {
			written, ok = tx.earlier.newSteps[id]
		}
		if ok {
			found[id] = &written
		} else if !tx.wasReset(id.run) {
			keys = append(keys, id.key())
		}
	}
	if len(keys) == 0 {
		return found, nil
	}
	_, err := tx.readSteps(ctx, spanner.KeySetFromKeys(keys...), func(run string, s *Step) error {
		found[runStep{run, s.StepID}] = s
		return nil
	})
	return found, err
}

// PutStep stores one of a run's steps.
func (tx *Tx) PutStep(run string, s Step) {
	null := func(t time.Time) spanner.NullTime { return spanner.NullTime{Time: t, Valid: !t.IsZero()} }
	tx.write(spanner.InsertOrUpdate(tx.steps, namesOf(stepColumns), []any{
		keyHash(run), run, s.Name, s.Item, string(s.Kind), string(s.State), s.Result, s.Failure,
		null(s.Began), null(s.Ended), null(s.Deadline), s.Family, s.Children, s.Pending, null(s.FatalFor), true,
	}))
	tx.newSteps[runStep{run, s.StepID}] = s
}
