package state

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/poller/internal/problem"
)

// A feed's ties, its wanted time, its pause and each table's history are further rows of spez_feeds, under
// the feed's key and one of these. No feed's name can hold a '#'. A release passes over those that it does not know.
const (
	tiesSuffix    = "#ties"
	wantedSuffix  = "#wanted"
	pausedSuffix  = "#paused"
	historySuffix = "#table:"
)

// Store reads and writes one feed's state.
type Store struct {
	Client *spanner.Client
	// Feed is the key under which all of the feed's rows lie.
	Feed string
	// Timeout bounds each of its methods but CountRejects.
	Timeout time.Duration
}

// View reads the feed's state without taking locks.
func (s Store) View(ctx context.Context) (*View, error) { return s.view(ctx, true, false) }

// Whole is View with the replicas' health.
func (s Store) Whole(ctx context.Context) (*View, error) { return s.view(ctx, true, true) }

// Brief is View without the tables' histories, which a replica's tick has no use for.
func (s Store) Brief(ctx context.Context) (*View, error) { return s.view(ctx, false, false) }

func (s Store) view(ctx context.Context, history, health bool) (*View, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	txn := s.Client.ReadOnlyTransaction()
	defer txn.Close()
	r := reader{txn, s.Feed}
	v, err := r.feedRows(ctx, history)
	if err == nil {
		v.Replicas, err = r.replicas(ctx, r.all())
	}
	if err == nil {
		v.Units, err = r.AllUnits(ctx)
	}
	if err == nil && health {
		v.Health, err = r.health(ctx)
	}
	if err == nil {
		v.Time, err = txn.Timestamp()
	}
	if err != nil {
		return nil, s.explain(err)
	}
	return v, nil
}

// Histories returns a view with only the histories of the tables from first to last.
func (s Store) Histories(ctx context.Context, first, last string) (*View, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	keys := spanner.KeyRange{Start: spanner.Key{s.Feed + historySuffix + first}, End: spanner.Key{s.Feed + historySuffix + last}, Kind: spanner.ClosedClosed}
	v, err := reader{s.Client.Single(), s.Feed}.feedKeys(ctx, keys)
	return v, s.explain(err)
}

// Update runs f in a read-write transaction, perhaps more than once. After an
// error the transaction may have committed all the same.
func (s Store) Update(ctx context.Context, tag string, f func(context.Context, *Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	_, err := s.Client.ReadWriteTransactionWithOptions(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		tx := &Tx{reader: reader{txn, s.Feed}}
		if err := f(ctx, tx); err != nil {
			return err
		}
		return errors.Join(tx.err, txn.BufferWrite(tx.writes))
	}, spanner.TransactionOptions{TransactionTag: tag})
	return s.explain(err)
}

// Change commits what decide makes of the state. It first asks about seen, and
// takes no lock if that needs no change.
// The view that decide gets under the locks has seen's time, and no replicas.
// If the feed has gone since it was seen, nothing is written and the error is [ErrDeleted].
func (s Store) Change(ctx context.Context, tag string, seen *View, decide func(*View) (Change, error)) error {
	if c, err := decide(seen); err != nil || c.Empty() {
		return err
	}
	return s.Update(ctx, tag, func(ctx context.Context, tx *Tx) error {
		v, err := tx.feedRows(ctx, true)
		if err == nil && seen.Feed != nil && v.Feed == nil {
			return ErrDeleted
		} else if err == nil {
			v.Time = seen.Time
			v.Units, err = tx.AllUnits(ctx)
		}
		if err != nil {
			return err
		}
		c, err := decide(v)
		if c.Feed != nil {
			c.Format = v.With(c).Format
		}
		tx.Apply(c)
		return err
	})
}

// explain adds the fix to the errors that have one.
func (s Store) explain(err error) error {
	db := s.Client.DatabaseName()
	switch status.Code(err) {
	case codes.NotFound:
		return fmt.Errorf("a table that Spez needs is missing from %s: run `spez setup`: %w", db, err)
	case codes.PermissionDenied:
		return fmt.Errorf("positions cannot be kept in %s: grant roles/spanner.databaseUser on it, "+
			"or set stateDatabase to a database that this account may write: %w", db, err)
	}
	return err
}

var readOptions = &spanner.ReadOptions{RequestTag: "spez-state"}

// reader reads in either kind of transaction.
type reader struct {
	txn interface {
		ReadWithOptions(context.Context, string, spanner.KeySet, []string, *spanner.ReadOptions) *spanner.RowIterator
	}
	feed string
}

func (r reader) all() spanner.KeySet { return spanner.Key{r.feed}.AsPrefix() }

// read passes on the rows of t without their first column, the feed.
func (r reader) read(ctx context.Context, t table, keys spanner.KeySet, each func(*spanner.Row) error) error {
	return r.txn.ReadWithOptions(ctx, t.name, keys, t.columns[1:], readOptions).Do(each)
}

// feedRows reads the feed's rows of spez_feeds.
func (r reader) feedRows(ctx context.Context, history bool) (*View, error) {
	keys := spanner.KeySetFromKeys(spanner.Key{r.feed}, spanner.Key{r.feed + tiesSuffix}, spanner.Key{r.feed + wantedSuffix}, spanner.Key{r.feed + pausedSuffix})
	if history {
		keys = spanner.KeySets(spanner.Key{r.feed}, withPrefix(r.feed+"#"))
	}
	return r.feedKeys(ctx, keys)
}

func (r reader) feedKeys(ctx context.Context, keys spanner.KeySet) (*View, error) {
	v := &View{History: map[string]History{}}
	return v, r.txn.ReadWithOptions(ctx, feeds.name, keys, feeds.columns, readOptions).Do(func(row *spanner.Row) error {
		var key, text string
		var version int64
		if err := row.Columns(&key, &version, &text); err != nil {
			return err
		}
		if version > rangeFormat {
			return problem.Fatal("upgrade this one", "a newer Spez wrote this feed's state in format %d, and this release reads up to %d", version, rangeFormat)
		}
		suffix := key[len(r.feed):]
		switch table, isHistory := strings.CutPrefix(suffix, historySuffix); {
		case suffix == "":
			v.Format = version
			return json.Unmarshal([]byte(text), &v.Feed)
		case suffix == tiesSuffix:
			return json.Unmarshal([]byte(text), &v.Ties)
		case suffix == wantedSuffix:
			return json.Unmarshal([]byte(text), &v.Wanted)
		case suffix == pausedSuffix:
			var p pause
			err := json.Unmarshal([]byte(text), &p)
			v.Paused = p.Since
			return err
		case isHistory:
			var h History
			err := json.Unmarshal([]byte(text), &h)
			v.History[table] = h
			return err
		}
		return nil
	})
}

// Replicas returns those of the named replicas that exist.
func (r reader) Replicas(ctx context.Context, ids ...string) ([]Replica, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	keys := make([]spanner.Key, len(ids))
	for i, id := range ids {
		keys[i] = spanner.Key{r.feed, id}
	}
	return r.replicas(ctx, spanner.KeySetFromKeys(keys...))
}

func (r reader) replicas(ctx context.Context, keys spanner.KeySet) ([]Replica, error) {
	var found []Replica
	err := r.read(ctx, replicas, keys, func(row *spanner.Row) error {
		var rep Replica
		var millis int64
		err := row.Columns(&rep.ID, &rep.Scope, &rep.Renewed, &millis)
		rep.Lease = time.Duration(millis) * time.Millisecond
		found = append(found, rep)
		return err
	})
	return found, err
}

// AllUnits returns the feed's units in key order.
func (r reader) AllUnits(ctx context.Context) ([]Unit, error) { return r.units(ctx, r.all()) }

// Units returns those of the named units that exist.
func (r reader) Units(ctx context.Context, ids ...UnitID) (map[UnitID]Unit, error) {
	byID := make(map[UnitID]Unit, len(ids))
	if len(ids) == 0 {
		return byID, nil
	}
	keys := make([]spanner.Key, len(ids))
	for i, id := range ids {
		keys[i] = r.unitKey(id)
	}
	found, err := r.units(ctx, spanner.KeySetFromKeys(keys...))
	for _, u := range found {
		byID[u.UnitID] = u
	}
	return byID, err
}

func (r reader) unitKey(id UnitID) spanner.Key {
	return spanner.Key{r.feed, string(id.Kind), id.Table, id.Part}
}

func (r reader) units(ctx context.Context, keys spanner.KeySet) ([]Unit, error) {
	var found []Unit
	err := r.read(ctx, units, keys, func(row *spanner.Row) error {
		var u Unit
		var position string
		if err := row.Columns((*string)(&u.Kind), &u.Table, &u.Part, &u.Owner, &u.Token, &u.Seq, &position); err != nil {
			return err
		}
		if err := json.Unmarshal([]byte(position), &u.Position); err != nil {
			return fmt.Errorf("the stored position of %s %s is damaged: %w", u.Kind, u.Table, err)
		}
		found = append(found, u)
		return nil
	})
	return found, err
}
