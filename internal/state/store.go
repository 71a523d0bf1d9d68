package state

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrNewerVersion reports state that a later release has written.
var ErrNewerVersion = errors.New("a newer Spez wrote this feed's state: upgrade this one")

// Store reads and writes one feed's state.
type Store struct {
	Client *spanner.Client
	// Feed is the key under which all of the feed's rows lie.
	Feed string
}

// View reads the feed's state without taking locks.
func (s Store) View(ctx context.Context) (*View, error) {
	txn := s.Client.ReadOnlyTransaction()
	defer txn.Close()
	r := reader{txn, s.Feed}
	var v View
	var err error
	if v.Feed, err = r.Feed(ctx); err == nil {
		v.Replicas, err = r.replicas(ctx, r.all())
	}
	if err == nil {
		v.Units, err = r.AllUnits(ctx)
	}
	if err == nil {
		v.Time, err = txn.Timestamp()
	}
	if err != nil {
		return nil, s.explain(err)
	}
	return &v, nil
}

// Update runs f in a read-write transaction, perhaps more than once. After an
// error the transaction may have committed all the same.
func (s Store) Update(ctx context.Context, tag string, f func(context.Context, *Tx) error) error {
	_, err := s.Client.ReadWriteTransactionWithOptions(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		tx := &Tx{reader: reader{txn, s.Feed}}
		if err := f(ctx, tx); err != nil {
			return err
		}
		return errors.Join(tx.err, txn.BufferWrite(tx.writes))
	}, spanner.TransactionOptions{TransactionTag: tag})
	return s.explain(err)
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
	return r.txn.ReadWithOptions(ctx, t.name, keys, t.columns[1:], &spanner.ReadOptions{RequestTag: "spez-state"}).Do(each)
}

// Feed returns the feed's row, or nil.
func (r reader) Feed(ctx context.Context) (*Feed, error) {
	var feed *Feed
	err := r.read(ctx, feeds, spanner.Key{r.feed}, func(row *spanner.Row) error {
		var version int64
		var source string
		if err := row.Columns(&version, &source); err != nil {
			return err
		}
		if version > Version {
			return fmt.Errorf("format %d, and this release reads up to %d: %w", version, Version, ErrNewerVersion)
		}
		return json.Unmarshal([]byte(source), &feed)
	})
	return feed, err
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

// Tx is a read-write transaction on a feed's state. Its reads do not see its
// own writes, and a later write to a row replaces an earlier one.
type Tx struct {
	reader
	writes []*spanner.Mutation
	err    error
}

// Write adds mutations of the caller's to the commit.
func (tx *Tx) Write(mutations ...*spanner.Mutation) { tx.writes = append(tx.writes, mutations...) }

func (tx *Tx) put(t table, values ...any) {
	tx.Write(spanner.InsertOrUpdate(t.name, t.columns, append([]any{tx.feed}, values...)))
}

func (tx *Tx) text(data []byte, err error) string {
	tx.err = errors.Join(tx.err, err)
	return string(data)
}

// PutFeed writes the feed's row.
func (tx *Tx) PutFeed(f Feed) { tx.put(feeds, int64(Version), tx.text(json.Marshal(f))) }

// Renew starts a replica's lease anew at the commit's time.
func (tx *Tx) Renew(r Replica) {
	// Rounding up keeps the stored lease no shorter than its owner believes.
	tx.put(replicas, r.ID, r.Scope, spanner.CommitTimestamp, (r.Lease + time.Millisecond - 1).Milliseconds())
}

// DeleteReplica ends a lease.
func (tx *Tx) DeleteReplica(id string) {
	tx.Write(spanner.Delete(replicas.name, spanner.Key{tx.feed, id}))
}

// PutUnit writes a unit.
func (tx *Tx) PutUnit(u Unit) {
	tx.put(units, string(u.Kind), u.Table, u.Part, u.Owner, u.Token, u.Seq, tx.text(json.Marshal(u.Position)))
}

// ResetUnit writes a unit under a new token, which stops whoever works on it.
func (tx *Tx) ResetUnit(u Unit) {
	u.Fence()
	tx.PutUnit(u)
}

// DeleteUnit removes a unit.
func (tx *Tx) DeleteUnit(id UnitID) { tx.Write(spanner.Delete(units.name, tx.unitKey(id))) }
