package store

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Parent says which step a child's end is for. It is zero for a run that is no child.
type Parent struct {
	Key string
	StepID
	Family string
}

// runRow is a row of the table of runs.
type runRow struct {
	started, hasChildren bool
	parent               Parent
	expires              time.Time
	// reset is set in a journal if the transaction has deleted the steps that were stored under the key.
	reset bool
}

// kept reports whether the row is that of a finished run which is still kept.
func (r *runRow) kept(now time.Time) bool { return r != nil && r.started && r.expires.After(now) }

// early reports whether the row only holds signals, for a run that is yet to start.
func (r *runRow) early(now time.Time) bool { return r != nil && !r.started && r.expires.After(now) }

func (tx *Tx) writtenRun(key string) (*runRow, bool) {
	r, ok := tx.newRuns[key]
	if !ok {
		r, ok = tx.earlier.newRuns[key]
	}
	return r, ok
}

func (tx *Tx) wasReset(key string) bool {
	r, written := tx.writtenRun(key)
	return written && (r == nil || r.reset)
}

// runRows returns the rows of some keys as the transaction's own writes leave them.
func (tx *Tx) runRows(ctx context.Context, runs ...string) (map[string]*runRow, error) {
	found := make(map[string]*runRow, len(runs))
	var keys []spanner.Key
	for _, key := range runs {
		if r, written := tx.writtenRun(key); !written {
			keys = append(keys, primaryKey(key))
		} else if r != nil {
			found[key] = r
		}
	}
	if len(keys) == 0 {
		return found, nil
	}
	columns := namesOf(runColumns[1 : len(runColumns)-1])
	q := query{table: tx.runs, keys: spanner.KeySetFromKeys(keys...), columns: columns, tag: "runs"}
	_, err := tx.each(ctx, q, func(row *spanner.Row) error {
		var key string
		var r runRow
		var expires spanner.NullTime
		err := row.Columns(&key, &r.started, &r.hasChildren,
			&r.parent.Key, &r.parent.Name, &r.parent.Item, &r.parent.Family, &expires)
		r.expires, found[key] = expires.Time, &r
		return err
	})
	return found, err
}

func (tx *Tx) putRun(key string, r runRow) {
	r.reset = tx.wasReset(key)
	tx.write(spanner.InsertOrUpdate(tx.runs, namesOf(runColumns), []any{
		keyHash(key), key, r.started, r.hasChildren, r.parent.Key, r.parent.Name, r.parent.Item, r.parent.Family,
		spanner.NullTime{Time: r.expires, Valid: !r.expires.IsZero()}, true,
	}))
	tx.newRuns[key] = &r
}

// deleteRun deletes a run's row, and so its steps.
func (tx *Tx) deleteRun(key string) {
	tx.write(spanner.Delete(tx.runs, primaryKey(key)))
	tx.newRuns[key] = nil
	for _, written := range []map[runStep]Step{tx.newSteps, tx.earlier.newSteps} {
		maps.DeleteFunc(written, func(id runStep, _ Step) bool { return id.run == key })
	}
}

// RunIsKept reports whether a finished run still holds a key.
func (tx *Tx) RunIsKept(ctx context.Context, key string) (bool, error) {
	rows, err := tx.runRows(ctx, key)
	return rows[key].kept(time.Now()), err
}

// IsRun reports whether the message with a key has been made a run.
func (tx *Tx) IsRun(ctx context.Context, key string) (bool, error) {
	rows, err := tx.status(ctx, Keyed(key))
	return rows[key] != nil && rows[key].IsRun, err
}

// BeginRuns makes runs of messages that exist, as the parent's items from 0 on. Of what is stored under
// their keys, only early signals stay.
func (tx *Tx) BeginRuns(ctx context.Context, parent Parent, keys ...string) error {
	rows, err := tx.runRows(ctx, keys...)
	if err != nil {
		return err
	}
	for i, key := range keys {
		if old := rows[key]; old != nil && !old.early(time.Now()) {
			tx.deleteRun(key)
		}
		if parent.Key == "" { // Spanner may take days to delete the result of an earlier run that has expired
			tx.write(spanner.Delete(tx.finished, primaryKey(key)))
		}
		parent.Item = int64(i)
		tx.putRun(key, runRow{started: true, parent: parent})
		tx.update(key, cells{"is_run": true})
		if r, _ := tx.written(key); r != nil {
			marked := *r
			marked.IsRun = true
			tx.changed[key] = &marked
		}
	}
	return nil
}

// NoteChildren records that a run has started children.
func (tx *Tx) NoteChildren(key string) {
	tx.write(spanner.Update(tx.runs, []string{"key_hash", "message_key", "has_children"}, []any{keyHash(key), key, true}))
}

// ChildKey returns the key of a step's child.
func ChildKey(parent string, step *Step, item int64) string {
	key := fmt.Sprintf("%s/%s/%d@%s", parent, step.Name, item, step.Family)
	if len(key) > MaxKeyBytes {
		key = fmt.Sprintf("%.16x/%s/%d@%s", sha256.Sum256([]byte(parent)), step.Name, item, step.Family)
	}
	return key
}

// Progressed gives a claimed run all its attempts again, of which the present one is the first.
func (tx *Tx) Progressed(key string) { tx.update(key, cells{"attempts": 1}) }

// Suspend ends a run's claim, and makes it due at a time, or at once if that is zero.
func (tx *Tx) Suspend(key string, until time.Time) {
	change := cells{"attempts": 0, "last_error": nil}
	if until.IsZero() {
		tx.move(key, claim.Ready, claim.Untimed, change)
	} else {
		tx.move(key, claim.Waiting, until, change)
	}
}

// WakeRuns makes those of the runs due that are asleep.
func (tx *Tx) WakeRuns(ctx context.Context, keys ...string) error {
	rows, err := tx.status(ctx, Keyed(keys...))
	for _, r := range rows {
		tx.wakeRun(r)
	}
	return err
}

// wakeRun leaves a run that is awake as it is, since that looks again before it sleeps. Its state is written all
// the same: under repeatable read only a write conflicts with a commit that has put it to sleep meanwhile.
func (tx *Tx) wakeRun(r *Row) {
	switch {
	case !r.IsRun:
	case r.State == claim.Waiting:
		tx.makeDue(r)
	default:
		tx.update(r.Key, cells{"state": string(r.State)})
	}
}

func (tx *Tx) makeDue(r *Row) {
	due := *r
	due.State, due.Claim = claim.Ready, 0
	tx.changed[r.Key] = &due
	tx.notify = tx.notify || r.State == claim.Claimed
	tx.move(r.Key, claim.Ready, claim.Untimed, r.leaveLane(cells{}))
}

// Handle lets package workflow reach the Store of a public type. Embedding it adds no exported name to that type.
type Handle struct{ s *Store }

// HandleOn returns the Handle of a Store.
func HandleOn(s *Store) Handle { return Handle{s} }

func (h Handle) handled() *Store { return h.s }

// Of returns the Store of something that embeds a [Handle].
func Of(h interface{ handled() *Store }) *Store { return h.handled() }
