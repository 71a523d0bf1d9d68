package store

import (
	"context"
	"math"
	"time"

	"github.com/spez/spez/queue/internal/claim"
)

// runEnd is how a run has left the queue, or died.
type runEnd struct {
	key string
	// result is set if it has succeeded, and failure if not.
	result  []byte
	failure string
	// dead leaves its steps as they are. Otherwise they are kept until a time, or deleted if that is zero.
	dead      bool
	keepUntil time.Time
}

// endRunAs says how a run has ended that has just left. Any other way is a cancellation that leaves no trace.
func (tx *Tx) endRunAs(r *Row, how runEnd) {
	if !r.IsRun {
		return
	}
	how.key = r.Key
	for _, e := range tx.endedRuns {
		if e.key == r.Key {
			*e = how
		}
	}
}

// endRuns does what follows from the runs that have ended in this call, in the same commit.
func (tx *Tx) endRuns(ctx context.Context) error {
	if err := tx.reopenChildren(ctx); err != nil {
		return err
	}
	for len(tx.endedRuns) > 0 { // a cancellation adds its children
		ended := tx.endedRuns
		tx.endedRuns = nil
		keys := make([]string, len(ended))
		for i, e := range ended {
			keys[i] = e.key
		}
		rows, err := tx.runRows(ctx, keys...)
		if err != nil {
			return err
		}
		if err := tx.tellParents(ctx, ended, rows); err != nil {
			return err
		}
		for _, e := range ended {
			if err := tx.endRun(ctx, e, rows[e.key]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (tx *Tx) endRun(ctx context.Context, e *runEnd, row *runRow) error {
	if row == nil || e.dead {
		return nil
	}
	if row.hasChildren && e.failure != "" {
		if err := tx.cancelChildren(ctx, e.key); err != nil {
			return err
		}
	}
	if e.keepUntil.IsZero() {
		tx.deleteRun(e.key)
		return nil
	}
	kept := *row
	kept.expires = e.keepUntil
	tx.putRun(e.key, kept)
	return nil
}

// tellParents stores each child's end among its parent's steps, and wakes a parent after its last.
func (tx *Tx) tellParents(ctx context.Context, ended []*runEnd, rows map[string]*runRow) error {
	wanted := parentSteps(rows)
	steps, err := tx.stepsAt(ctx, wanted...)
	if err != nil || len(wanted) == 0 {
		return err
	}
	now, counted := time.Now(), map[runStep]*Step{}
	for _, e := range ended {
		if rows[e.key] == nil {
			continue
		}
		p := rows[e.key].parent
		id := runStep{p.Key, StepID{p.Name, OwnItem}}
		all, earlier := steps[id], steps[runStep{p.Key, p.StepID}]
		// Once the parent has seen how its children ended, that stands, unless it has died of it.
		if all == nil || all.Family != p.Family || all.Pending == 0 && all.FatalFor.IsZero() {
			continue
		}
		child := Step{StepID: p.StepID, State: StepDone, Result: e.result, Failure: e.failure, Ended: now}
		if e.failure != "" {
			child.State = StepFailed
		}
		tx.PutStep(p.Key, child)
		if earlier == nil || earlier.State == StepWaiting {
			all.Pending--
			counted[id] = all
		}
	}
	var complete []string
	for id, all := range counted {
		if all.Pending == 0 {
			all.State, all.Ended = StepDone, now
			complete = append(complete, id.run)
		}
		tx.PutStep(id.run, *all)
	}
	return tx.WakeRuns(ctx, complete...)
}

// reopenChildren makes a parent that still waits wait for its redriven children too.
func (tx *Tx) reopenChildren(ctx context.Context) error {
	rows, err := tx.runRows(ctx, tx.revivedRuns...)
	if err != nil {
		return err
	}
	steps, err := tx.stepsAt(ctx, parentSteps(rows)...)
	for _, row := range rows {
		p := row.parent
		all, end := steps[runStep{p.Key, StepID{p.Name, OwnItem}}], steps[runStep{p.Key, p.StepID}]
		if all != nil && all.Family == p.Family && all.Pending > 0 && end != nil && end.State == StepFailed {
			all.Pending++
			tx.PutStep(p.Key, *all)
			tx.PutStep(p.Key, Step{StepID: p.StepID, State: StepWaiting})
		}
	}
	return err
}

// parentSteps names, for each run that is a child, the step that started it and the one that has its end.
func parentSteps(rows map[string]*runRow) (steps []runStep) {
	for _, row := range rows {
		if p := row.parent; p.Key != "" {
			steps = append(steps, runStep{p.Key, p.StepID}, runStep{p.Key, StepID{p.Name, OwnItem}})
		}
	}
	return steps
}

// deferParents returns the messages that can be cancelled at once. A commit has room for the children of one
// run, so any other that has some is asked to cancel itself.
func (tx *Tx) deferParents(ctx context.Context, messages []*Row) (rest []*Row, _ error) {
	var keys []string
	for _, r := range messages {
		if r.IsRun {
			keys = append(keys, r.Key)
		}
	}
	rows, err := tx.runRows(ctx, keys...)
	for _, r := range messages {
		isParent := rows[r.Key] != nil && rows[r.Key].hasChildren
		if isParent && tx.cancelsChildren {
			tx.PutStep(r.Key, Step{StepID: CancelMark})
			tx.makeDue(r)
			continue
		}
		rest, tx.cancelsChildren = append(rest, r), tx.cancelsChildren || isParent
	}
	return rest, err
}

// cancelChildren cancels a run's children, and sees to it that no dead one runs if it is redriven.
func (tx *Tx) cancelChildren(ctx context.Context, run string) error {
	// The run's message is locked, so it can start no more, and the steps need no locks.
	steps, _, err := tx.Steps(ctx, run, math.MaxInt)
	if err != nil {
		return err
	}
	var keys []string
	for id, s := range steps {
		for item := range s.Children {
			if child := steps[StepID{id.Name, item}]; child == nil || child.State != StepDone {
				keys = append(keys, ChildKey(run, s, item))
			}
		}
	}
	// A child may have died or been redriven with no change to those steps, so its own message decides.
	rows, err := tx.status(ctx, Keyed(keys...))
	if err != nil {
		return err
	}
	var alive []string
	for _, key := range keys {
		switch r := rows[key]; {
		case r == nil || !r.IsRun:
		case r.State == claim.Dead:
			tx.PutStep(key, Step{StepID: CancelMark})
			tx.update(key, cells{"state": string(r.State)}) // under repeatable read only a write conflicts with a redrive
		default:
			alive = append(alive, key)
		}
	}
	tx.cancelsChildren = true
	_, err = tx.Abort(ctx, Keyed(alive...))
	return err
}

// ReviveChildren redrives those of a step's failed children that are dead, and returns the items that are under way.
// It stores the result of any that was redriven and has finished while its parent was not waiting.
func (tx *Tx) ReviveChildren(ctx context.Context, run string, all *Step, items []int64) (underWay []int64, err error) {
	keys := make([]string, len(items))
	for i, item := range items {
		keys[i] = ChildKey(run, all, item)
	}
	rows, err := tx.status(ctx, Keyed(keys...))
	if err != nil {
		return nil, err
	}
	q := query{table: tx.finished, columns: []string{"message_key", "changed_at", "result", "outcome"}}
	finished, err := tx.get(ctx, Keyed(keys...), q)
	for i, key := range keys {
		switch r, f := rows[key], finished[key]; {
		case r != nil && r.State.IsMessage():
			if r.State == claim.Dead {
				tx.Redrive(r)
			}
			underWay = append(underWay, items[i])
		case f != nil && f.Outcome == "":
			tx.PutStep(run, Step{StepID: StepID{all.Name, items[i]}, State: StepDone, Result: f.Result, Ended: f.ChangedAt})
		}
	}
	return underWay, err
}
