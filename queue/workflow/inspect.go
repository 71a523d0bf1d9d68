package workflow

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/internal/store"
)

// StepStatus is how one of a run's steps stands.
type StepStatus struct {
	Name string `json:"name"`
	// Kind is "step", "sleep", "await" or "all", or "signal" for one that no wait has taken.
	Kind string `json:"kind"`
	// State is "waiting", "done", "failed" or "timed out".
	State string    `json:"state"`
	Began time.Time `json:"began,omitzero"`
	Ended time.Time `json:"ended,omitzero"`
	// Deadline is when a sleep ends, or a wait for a signal times out.
	Deadline time.Time `json:"deadline,omitzero"`
	// Result is a step's result or a signal's value. Like Error, it is the application's data.
	Result   json.RawMessage `json:"result,omitempty"`
	Error    string          `json:"error,omitempty"`
	Children []Child         `json:"children,omitempty"`
}

// Child is a run that an [All] has started.
type Child struct {
	Key string `json:"key"`
	// State is "waiting" until it has ended, and then "done" or "failed".
	State string `json:"state"`
	Error string `json:"error,omitempty"`
}

// Steps returns a run's steps in the order in which they began. A job that is no run has none.
func Steps(ctx context.Context, q *queue.Queue, key string) ([]StepStatus, error) {
	stored, clock, err := store.Of(q).Steps(ctx, key, math.MaxInt)
	if err != nil {
		return nil, store.Of(q).Explain(ctx, "read steps", err)
	}
	var all []StepStatus
	for id, s := range stored {
		wait := stored[store.StepID{Name: id.Name, Item: store.OwnItem}]
		switch {
		case id.Item == store.OwnItem:
			all = append(all, statusOf(key, s, stored, clock.Read))
		case id.Item == store.SignalItem && (wait == nil || wait.Kind != store.KindAwait || wait.State == store.StepTimedOut):
			all = append(all, StepStatus{
				Name: id.Name, Kind: "signal", State: string(s.State), Began: s.Ended, Ended: s.Ended, Result: shown(s.Result),
			})
		}
	}
	slices.SortFunc(all, func(a, b StepStatus) int {
		return cmp.Or(a.Began.Compare(b.Began), cmp.Compare(a.Name, b.Name))
	})
	return all, nil
}

// statusOf shows a wait as over as soon as it is, which the run itself stores only with its next commit.
func statusOf(run string, s *store.Step, stored map[store.StepID]*store.Step, now time.Time) StepStatus {
	status := StepStatus{
		Name: s.Name, Kind: string(s.Kind), State: string(s.State), Began: s.Began, Ended: s.Ended,
		Deadline: s.Deadline, Result: s.Result, Error: s.Failure,
	}
	signal := stored[store.StepID{Name: s.Name, Item: store.SignalItem}]
	switch {
	case s.Kind == store.KindAwait && s.State != store.StepTimedOut && signal != nil:
		status.State, status.Ended, status.Result = string(store.StepDone), signal.Ended, shown(signal.Result)
	case s.Kind == store.KindSleep && !now.Before(s.Deadline):
		status.State, status.Ended = string(store.StepDone), s.Deadline
	}
	for item := range s.Children {
		end := cmp.Or(stored[store.StepID{Name: s.Name, Item: item}], &store.Step{State: store.StepWaiting})
		status.Children = append(status.Children, Child{store.ChildKey(run, s, item), string(end.State), end.Failure})
		if end.State == store.StepFailed && s.Pending == 0 {
			status.State = string(store.StepFailed)
		}
	}
	return status
}

// shown returns a signal's value as JSON. One from SQL may be any text, and is then quoted.
func shown(value []byte) json.RawMessage {
	if !json.Valid(value) {
		value, _ = json.Marshal(string(value)) // any string can be
	}
	return value
}

// Hurry moves the deadline of a run's present wait to now, so that a [Sleep] ends and an [Await] times out.
// It reports whether the run was in such a wait.
func Hurry(ctx context.Context, q *queue.Queue, key string) (hurried bool, err error) {
	s := store.Of(q)
	stored, clock, err := s.Steps(ctx, key, math.MaxInt)
	if err != nil {
		return false, s.Explain(ctx, "read steps", err)
	}
	hurry := func(ctx context.Context, tx *store.Tx) error {
		hurried = false
		for id, seen := range stored {
			if seen.State != store.StepWaiting || !seen.Deadline.After(clock.Read) {
				continue
			}
			wait, err := tx.Step(ctx, key, id)
			if err != nil {
				return err
			}
			if wait != nil && wait.State == store.StepWaiting {
				wait.Deadline, hurried = clock.Read, true
				tx.PutStep(key, *wait)
			}
		}
		return tx.WakeRuns(ctx, key)
	}
	err = transact(ctx, q, func(ctx context.Context, rw *spanner.ReadWriteTransaction) error {
		return s.Within(ctx, rw, hurry)
	})
	return hurried, err
}
