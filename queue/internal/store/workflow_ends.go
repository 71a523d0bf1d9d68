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
	var wanted []runStep
	for _, e := range ended {
		if row := rows[e.key]; row != nil && row.parent.Key != "" {
			p := row.parent
			wanted = append(wanted, runStep{p.Key, p.StepID}, runStep{p.Key, StepID{p.Name, OwnItem}})
		}
	}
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
		if all == nil || all.Family != p.Family || all.Pending == 0 && all.KilledSend.IsZero() {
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

// cancelChildren cancels the children that a run waits for. One that has children of its own is asked to
// cancel itself, which bounds the commit.
func (tx *Tx) cancelChildren(ctx context.Context, run string) error {
	// The run's message is locked, so it can start no more, and the steps need no locks.
	steps, _, err := tx.Steps(ctx, run, math.MaxInt)
	if err != nil {
		return err
	}
	var keys []string
	for id, s := range steps {
		for item := range s.Children {
			if child := steps[StepID{id.Name, item}]; child == nil || child.State == StepWaiting {
				keys = append(keys, ChildKey(run, s, item))
			}
		}
	}
	rows, err := tx.runRows(ctx, keys...)
	if err != nil {
		return err
	}
	var leaves, parents []string
	for key, row := range rows {
		if row != nil && row.hasChildren {
			parents = append(parents, key)
		} else {
			leaves = append(leaves, key)
		}
	}
	messages, err := tx.status(ctx, Keyed(parents...))
	if err != nil {
		return err
	}
	for _, r := range messages {
		if r.State.IsMessage() && r.State != claim.Dead {
			tx.PutStep(r.Key, Step{StepID: CancelMark})
			tx.makeDue(r)
		}
	}
	_, err = tx.Abort(ctx, Keyed(leaves...))
	return err
}

// ReviveChildren redrives those of a step's children that are dead, and returns the items that are under way.
func (tx *Tx) ReviveChildren(ctx context.Context, run string, all *Step, items []int64) (underWay []int64, err error) {
	keys := make([]string, len(items))
	for i, item := range items {
		keys[i] = ChildKey(run, all, item)
	}
	rows, err := tx.status(ctx, Keyed(keys...))
	for i, key := range keys {
		if r := rows[key]; r != nil && r.State.IsMessage() {
			if r.State == claim.Dead {
				tx.Redrive(r)
			}
			underWay = append(underWay, items[i])
		}
	}
	return underWay, err
}
