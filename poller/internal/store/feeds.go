package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
)

// Keys returns the [Store.Feed] of every feed in the store's database, in order.
func (s Store) Keys(ctx context.Context) (keys []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	err = reader{txn: s.Client.Single()}.read(ctx, feeds, spanner.AllKeys(), "feed").Do(func(row *spanner.Row) error {
		if key := row.ColumnValue(0).GetStringValue(); !isFurtherRow(key) {
			keys = append(keys, key)
		}
		return nil
	})
	return keys, s.explain(err)
}

// existing opens a feed that must have run.
func (tx *Tx) existing(ctx context.Context) (*state.View, error) {
	errNone := fmt.Errorf("there is no feed %s in this database: `spez feeds list` names them", tx.feed)
	if isFurtherRow(tx.feed) {
		return nil, errNone
	}
	v, err := tx.open(ctx, true)
	if err == nil && v.Feed == nil {
		return nil, errNone
	}
	return v, err
}

// Paused reports whether the feed is paused. Reading it here keeps a pause from beginning until the commit.
func (tx *Tx) Paused(ctx context.Context) (bool, error) {
	var since spanner.NullTime
	err := tx.read(ctx, feeds, spanner.Key{tx.feed}, "paused_at").Do(func(row *spanner.Row) error {
		return row.Column(0, &since)
	})
	return since.Valid, err
}

// SetPaused pauses the feed as of a time, or with a zero one resumes it. A second pause keeps the first's time.
func (s Store) SetPaused(ctx context.Context, since time.Time) error {
	return s.Update(ctx, "spez-pause", func(ctx context.Context, tx *Tx) error {
		v, err := tx.existing(ctx)
		if err == nil && (since.IsZero() || v.Paused.IsZero()) {
			tx.set("paused_at", nullTime(since))
		}
		return err
	})
}

// SetExit stores the fault that has stopped a replica, or with a zero one forgets it.
// It stores nothing for a feed that does not exist.
func (s Store) SetExit(ctx context.Context, exit problem.Problem) error {
	return s.Update(ctx, "spez-exit", func(ctx context.Context, tx *Tx) error {
		v, older, err := tx.feedRow(ctx, false)
		if err == nil && v.Feed != nil && !older {
			tx.putExit(exit)
		}
		return err
	})
}

func (tx *Tx) putExit(exit problem.Problem) {
	tx.set("last_exit", spanner.NullString{StringVal: tx.text(json.Marshal(exit)), Valid: exit.What != ""})
}

// PutCopied stores [state.View.Copied] for a feed that has run, unless that is no longer as it was seen.
// It reads nothing that a tick writes, and so waits for none.
func (s Store) PutCopied(ctx context.Context, seen, copied map[string]state.Copied) error {
	return s.Update(ctx, "spez-copied", func(ctx context.Context, tx *Tx) error {
		var stored map[string]state.Copied
		err := tx.read(ctx, feeds, spanner.Key{tx.feed}, "copied").Do(func(row *spanner.Row) error {
			var text spanner.NullString
			return errors.Join(row.Column(0, &text), decode(text, &stored))
		})
		if err == nil && maps.EqualFunc(stored, seen, state.Copied.Equal) {
			tx.set("copied", tx.text(json.Marshal(copied)))
		}
		return err
	})
}

// Delete deletes all of a feed's rows, unless a lease holds at now, which is Spanner's time from before
// the call. Without force it also refuses a feed that has rejected rows or gaps on record.
func (s Store) Delete(ctx context.Context, now time.Time, force bool) error {
	return s.Update(ctx, "spez-delete", func(ctx context.Context, tx *Tx) error {
		v, err := tx.existing(ctx)
		if err != nil {
			return err
		}
		// Reading the leases here keeps one from being taken or renewed until the commit.
		leases, err := tx.replicas(ctx, tx.all(), false)
		if err != nil {
			return err
		}
		for _, r := range leases {
			if r.LiveAt(now) {
				return fmt.Errorf("replica %s runs feed %s, and would begin it anew: stop all its replicas first",
					r.ID, s.Feed)
			}
		}
		rejected, err := tx.countRejects(ctx)
		if err != nil {
			return err
		}
		unsettled := len(rejected)
		for _, h := range v.History {
			unsettled += len(h.Gaps)
		}
		if unsettled > 0 && !force {
			return fmt.Errorf("feed %s has rejected rows or gaps, of which no record would be left: "+
				"settle them, or force the deletion", s.Feed)
		}
		for _, t := range tables {
			tx.Write(spanner.Delete(t.name, tx.all()))
		}
		return nil
	})
}
