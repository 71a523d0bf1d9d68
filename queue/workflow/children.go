package workflow

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/internal/store"
)

// childrenDeadline is when a run that waits for children is due although none has woken it. It then sleeps again.
const childrenDeadline = 30 * 24 * time.Hour

// All starts a run of a kind for each input, in the same queue and for the same tenant, and returns their results
// in order once each has finished, died or been cancelled. Until then it returns an error which the function must
// return. If any did not finish, the error is a [*StepError], and the others' results are there all the same.
func All[In, Out any](_ context.Context, r *Run, name string, kind Kind[In, Out], inputs []In) ([]Out, error) {
	all, err := r.enter(name, store.KindAll)
	switch {
	case err != nil:
		return nil, err
	case all == nil && len(inputs) == 0:
		return []Out{}, nil
	case all == nil:
		return nil, startChildren(r, name, kind, inputs)
	case all.Children != int64(len(inputs)):
		return nil, r.stop(queue.Permanent(fmt.Errorf(
			"workflow: %q has started %d children, and now has %d inputs: get the inputs from a step",
			name, all.Children, len(inputs))))
	case r.retried(all):
		return nil, r.suspend(r.reviveChildren(*all))
	case all.Pending > 0:
		return nil, r.suspend(r.awaitChildren(all.StepID))
	}
	results, failures := make([]Out, len(inputs)), map[int]string{}
	for i := range results {
		child := r.stored(store.StepID{Name: name, Item: int64(i)})
		if child.State == store.StepFailed {
			failures[i] = child.Failure
			continue
		}
		what := fmt.Sprintf("the result of child %d of %s", i, name)
		if results[i], err = decodeStored[Out](r, what, child.Result); err != nil {
			return nil, err
		}
	}
	if len(failures) == 0 {
		return results, nil
	}
	first := slices.Min(slices.Collect(maps.Keys(failures)))
	message := fmt.Sprintf("%d of %d children did not finish, such as number %d: %s",
		len(failures), len(inputs), first, failures[first])
	return results, &StepError{Step: name, Message: message, Children: failures}
}

// startChildren has the children sent in the commit that puts their parent to sleep.
func startChildren[In, Out any](r *Run, name string, kind Kind[In, Out], inputs []In) error {
	if len(inputs) > MaxChildren {
		return r.stop(queue.Permanent(fmt.Errorf(
			"workflow: %q has %d inputs, and the limit is %d: let each child take several, or start children of its own",
			name, len(inputs), MaxChildren)))
	}
	all := store.Step{
		StepID: store.StepID{Name: name, Item: store.OwnItem}, Kind: store.KindAll, State: store.StepWaiting,
		Began: r.now(), Family: r.uniqueKey(name)[:8], Children: int64(len(inputs)), Pending: int64(len(inputs)),
	}
	messages, keys, size := make([]queue.Message, len(inputs)), make([]string, len(inputs)), 0
	attributes := r.childAttributes()
	for i, in := range inputs {
		keys[i] = store.ChildKey(r.Key(), &all, int64(i))
		m, err := kind.message(keys[i], in)
		if size += len(m.Payload); err == nil && size > MaxRunBytes {
			err = fmt.Errorf("workflow: %w: the inputs of %q pass %d bytes in all", queue.ErrTooLarge, name, MaxRunBytes)
		}
		if err != nil {
			return r.stop(queue.Permanent(err))
		}
		m.Tenant, m.Attributes = r.delivery.Tenant, attributes
		messages[i] = m
	}
	parent := store.Parent{Key: r.Key(), StepID: store.StepID{Name: name}, Family: all.Family}
	return r.suspend(func(ctx context.Context, tx *store.Tx) (time.Time, error) {
		tx.PutStep(r.Key(), all)
		tx.NoteChildren(r.Key())
		return r.now().Add(childrenDeadline), tx.BeginRuns(ctx, parent, keys...)
	}, messages...)
}

// A child carries the keys of its nearest ancestors, as a JSON array of about so many bytes at most. By them it
// learns of a cancellation that has yet to reach it, in the read of its own steps.
const (
	attrAncestors     = "spez_ancestors"
	maxAncestorsBytes = 2 << 10
)

func (r *Run) ancestors() (keys []string) {
	_ = json.Unmarshal([]byte(r.delivery.Attributes[attrAncestors]), &keys) // a run that is no child has none
	return keys
}

func (r *Run) childAttributes() map[string]string {
	keys, size := []string{r.Key()}, len(r.Key())
	for _, key := range r.ancestors() {
		if size += len(key); size <= maxAncestorsBytes {
			keys = append(keys, key)
		}
	}
	text, _ := json.Marshal(keys) // they are strings
	return map[string]string{attrAncestors: string(text)}
}

// awaitChildren sleeps on, unless the last child has ended during this pass, and so woke nobody.
func (r *Run) awaitChildren(id store.StepID) sleep {
	return func(ctx context.Context, tx *store.Tx) (until time.Time, _ error) {
		all, err := tx.Step(ctx, r.Key(), id)
		if all != nil && all.Pending > 0 {
			until = r.now().Add(childrenDeadline)
		}
		return until, err
	}
}

// reviveChildren retries the dead children of a run that has died of them, and been retried itself.
func (r *Run) reviveChildren(all store.Step) sleep {
	var failed []int64
	for item := range all.Children {
		if r.stored(store.StepID{Name: all.Name, Item: item}).State == store.StepFailed {
			failed = append(failed, item)
		}
	}
	return func(ctx context.Context, tx *store.Tx) (until time.Time, _ error) {
		all := all // the transaction may be tried again
		underWay, err := tx.ReviveChildren(ctx, r.Key(), &all, failed)
		for _, item := range underWay {
			tx.PutStep(r.Key(), store.Step{StepID: store.StepID{Name: all.Name, Item: item}, State: store.StepWaiting})
		}
		all.FatalFor, all.Pending = time.Time{}, int64(len(underWay))
		if all.Pending > 0 {
			all.State, all.Ended, until = store.StepWaiting, time.Time{}, r.now().Add(childrenDeadline)
		}
		tx.PutStep(r.Key(), all)
		return until, err
	}
}
