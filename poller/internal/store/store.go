// Package store keeps a feed's state in Spanner. It uses key reads and mutations only, so one
// code path serves both dialects. What to write is decided in package state.
package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
)

// format is the version of the tables and of the JSON in them. Each feed's row records one.
const format = 3

// Store reads and writes one feed's state.
type Store struct {
	Client *spanner.Client
	// Feed is the key under which all of the feed's rows lie.
	Feed string
	// Timeout bounds each of its methods but CountRejects.
	Timeout time.Duration
}

// detail says how much of a feed's state to read.
type detail int

const (
	brief detail = iota
	withHistory
	withHealth
)

// Brief reads what a replica's tick needs of the feed's state, without taking locks.
func (s Store) Brief(ctx context.Context) (*state.View, error) { return s.view(ctx, brief) }

// View is Brief with the tables' histories.
func (s Store) View(ctx context.Context) (*state.View, error) { return s.view(ctx, withHistory) }

// Whole is View with the replicas' health.
func (s Store) Whole(ctx context.Context) (*state.View, error) { return s.view(ctx, withHealth) }

func (s Store) view(ctx context.Context, d detail) (*state.View, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	txn := s.Client.ReadOnlyTransaction()
	defer txn.Close()
	r := reader{txn, s.Feed}
	v, _, err := r.feedRow(ctx, d >= withHistory)
	if err == nil {
		v.Replicas, err = r.replicas(ctx, r.all(), d >= withHealth)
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
	return v, nil
}

// Update runs f in a read-write transaction, perhaps more than once. After an
// error the transaction may have committed all the same. A change stream that allows it does not record the commit.
func (s Store) Update(ctx context.Context, tag string, f func(context.Context, *Tx) error) error {
	return s.update(ctx, spanner.TransactionOptions{TransactionTag: tag, ExcludeTxnFromChangeStreams: true}, f)
}

// UpdateWatched is Update for a commit that also writes a user's tables, which their change streams must see.
func (s Store) UpdateWatched(ctx context.Context, tag string, f func(context.Context, *Tx) error) error {
	return s.update(ctx, spanner.TransactionOptions{TransactionTag: tag}, f)
}

func (s Store) update(ctx context.Context, opts spanner.TransactionOptions, f func(context.Context, *Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	// A token or a lease that was read must still hold at the commit, whatever the client's defaults are.
	opts.IsolationLevel = spannerpb.TransactionOptions_SERIALIZABLE
	opts.ReadLockMode = spannerpb.TransactionOptions_ReadWrite_PESSIMISTIC
	attempt := func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		tx := &Tx{reader: reader{txn, s.Feed}}
		if err := f(ctx, tx); err != nil {
			return err
		}
		return errors.Join(tx.err, txn.BufferWrite(tx.writes))
	}
	_, err := s.Client.ReadWriteTransactionWithOptions(ctx, attempt, opts)
	return s.explain(err)
}

// Change commits what decide makes of the state. It first asks about seen, and takes no lock if that
// needs no change. If the feed has gone since it was seen, nothing is written and the error is [state.ErrDeleted].
//
// The view that decide gets under the locks has its time from after they were taken, and so a later one
// than every change before: no snapshot's barrier falls behind a resync that began meanwhile.
func (s Store) Change(
	ctx context.Context, tag string, seen *state.View, decide func(*state.View) (state.Change, error),
) error {
	if c, err := decide(seen); err != nil || c.Empty() {
		return err
	}
	return s.Update(ctx, tag, func(locked context.Context, tx *Tx) error {
		v, err := tx.open(locked, true)
		if err != nil {
			return err
		}
		if seen.Feed != nil && v.Feed == nil {
			return state.ErrDeleted
		}
		if v.Units, err = tx.AllUnits(locked); err != nil {
			return err
		}
		if v.Replicas, v.Time, err = s.leases(ctx); err != nil {
			return err
		}
		c, err := decide(v)
		tx.Apply(c)
		return err
	})
}

// leases returns the replicas, and the time of the read, which is after every commit so far. It takes no
// lock, and so may run beside a read-write transaction, though the client refuses that transaction's context.
func (s Store) leases(ctx context.Context) ([]state.Replica, time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	txn := s.Client.Single()
	r := reader{txn, s.Feed}
	replicas, err := r.replicas(ctx, r.all(), false)
	if err != nil {
		return nil, time.Time{}, err
	}
	now, err := txn.Timestamp()
	return replicas, now, err
}

// explain adds the fix to the errors that have one.
func (s Store) explain(err error) error {
	db := s.Client.DatabaseName()
	switch {
	case failure.IsSessionLost(err):
		return problem.Fatal("make a new client: Google's keeps to its session",
			"Spanner no longer has this client's session on %s", db)
	case failure.IsOutage(err):
	case status.Code(err) == codes.NotFound:
		return fmt.Errorf("a table or a column that Spez needs is missing from %s: run `spez setup`: %w", db, err)
	case status.Code(err) == codes.PermissionDenied:
		return fmt.Errorf("positions cannot be kept in %s: grant roles/spanner.databaseUser on it, "+
			"or set stateDatabase to a database that this account may write: %w", db, err)
	}
	return err
}
