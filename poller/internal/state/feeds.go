package state

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/problem"
)

// ErrDeleted stops a replica that was away while its feed was deleted, and would otherwise begin it anew.
var ErrDeleted = problem.Fatal("start it again only if it is to begin anew", "the feed has been deleted")

// pause is the row that marks a feed as paused.
type pause struct {
	Since time.Time `json:"since"`
}

// Keys returns the [Store.Feed] of every feed in the store's database, in order.
func (s Store) Keys(ctx context.Context) (keys []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	err = s.Client.Single().ReadWithOptions(ctx, feeds.name, spanner.AllKeys(), feeds.columns[:1], readOptions).Do(func(row *spanner.Row) error {
		if key := row.ColumnValue(0).GetStringValue(); !strings.Contains(key, "#") {
			keys = append(keys, key)
		}
		return nil
	})
	return keys, s.explain(err)
}

// existing reads the rows of a feed that must have run.
func (tx *Tx) existing(ctx context.Context) (*View, error) {
	v, err := tx.feedRows(ctx, true)
	if err == nil && (v.Feed == nil || strings.Contains(tx.feed, "#")) { // that would name one of a feed's other rows
		err = fmt.Errorf("there is no feed %s in this database: `spez feeds list` names them", tx.feed)
	}
	return v, err
}

// Paused reports whether the feed is paused. Reading it here keeps a pause from beginning until the commit.
func (tx *Tx) Paused(ctx context.Context) (paused bool, err error) {
	err = tx.read(ctx, feeds, spanner.Key{tx.feed + pausedSuffix}, func(*spanner.Row) error {
		paused = true
		return nil
	})
	return paused, err
}

// SetPaused pauses the feed as of a time, or with a zero one resumes it. A second pause keeps the first's time.
func (s Store) SetPaused(ctx context.Context, since time.Time) error {
	return s.Update(ctx, "spez-pause", func(ctx context.Context, tx *Tx) error {
		v, err := tx.existing(ctx)
		switch key := s.Feed + pausedSuffix; {
		case err != nil:
		case since.IsZero():
			tx.Write(spanner.Delete(feeds.name, spanner.Key{key}))
		case v.Paused.IsZero():
			tx.Write(spanner.InsertOrUpdate(feeds.name, feeds.columns, []any{key, int64(firstFormat), tx.text(json.Marshal(pause{since}))}))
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
		if v.Replicas, err = tx.replicas(ctx, tx.all()); err != nil {
			return err
		}
		for _, r := range v.Replicas {
			if r.LiveAt(now) {
				return fmt.Errorf("replica %s runs feed %s, and would begin it anew: stop all its replicas first", r.ID, s.Feed)
			}
		}
		rejected, err := tx.countRejects(ctx)
		gaps := 0
		for _, h := range v.History {
			gaps += len(h.Gaps)
		}
		if err == nil && !force && len(rejected)+gaps > 0 {
			err = fmt.Errorf("feed %s has rejected rows or gaps, of which no record would be left: settle them, or force the deletion", s.Feed)
		}
		tx.Write(spanner.Delete(feeds.name, spanner.Key{s.Feed}), spanner.Delete(feeds.name, withPrefix(s.Feed+"#")), spanner.Delete(feeds.name, withPrefix(healthKey(s.Feed, ""))),
			spanner.Delete(replicas.name, tx.all()), spanner.Delete(units.name, tx.all()), spanner.Delete(rejects.name, tx.all()))
		return err
	})
}
