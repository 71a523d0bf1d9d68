package store

import (
	"context"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/state"
)

// CountRejects counts the rejected rows of each table that has any.
func (s Store) CountRejects(ctx context.Context) (map[string]int, error) {
	counts, err := reader{s.Client.Single(), s.Feed}.countRejects(ctx)
	return counts, s.explain(err)
}

func (r reader) countRejects(ctx context.Context) (map[string]int, error) {
	counts := map[string]int{}
	return counts, r.read(ctx, rejects, r.all(), "table_name").Do(func(row *spanner.Row) error {
		counts[row.ColumnValue(0).GetStringValue()]++
		return nil
	})
}

// RejectsAfter returns up to limit of the rejected rows that follow one, by table and then by ID.
func (s Store) RejectsAfter(ctx context.Context, after state.Reject, limit int) (page []state.Reject, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	keys := spanner.KeyRange{
		Start: spanner.Key{s.Feed, after.Table, after.ID}, End: spanner.Key{s.Feed}, Kind: spanner.OpenClosed,
	}
	opts := &spanner.ReadOptions{RequestTag: readTag, Limit: limit}
	rows := s.Client.Single().ReadWithOptions(ctx, rejects.name, keys, rejects.names()[1:], opts)
	err = decodeRejects(rows, func(r state.Reject) { page = append(page, r) })
	return page, s.explain(err)
}

// EachReject passes on all rejected rows as they were at one time, which it returns.
func (s Store) EachReject(ctx context.Context, do func(state.Reject)) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	txn := s.Client.Single()
	r := reader{txn, s.Feed}
	if err := decodeRejects(r.read(ctx, rejects, r.all(), rejects.names()[1:]...), do); err != nil {
		return time.Time{}, s.explain(err)
	}
	return txn.Timestamp()
}

func decodeRejects(rows *spanner.RowIterator, do func(state.Reject)) error {
	return rows.Do(func(row *spanner.Row) error {
		var r state.Reject
		if err := row.Columns(&r.Table, &r.ID, &r.Key, &r.KeyText, &r.CommitTime, &r.Reason); err != nil {
			return err
		}
		do(r)
		return nil
	})
}

// RejectedAt returns those of one table's rejected rows that were on record at a time.
func (s Store) RejectedAt(ctx context.Context, at time.Time, rows []state.Reject) ([]state.Reject, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	txn := s.Client.Single().WithTimestampBound(spanner.ReadTimestamp(at))
	return reader{txn, s.Feed}.StillRejected(ctx, rows)
}

// StillRejected returns those of one table's rejected rows that are on record.
func (r reader) StillRejected(ctx context.Context, rows []state.Reject) ([]state.Reject, error) {
	keys, found := make([]spanner.Key, len(rows)), map[string]bool{}
	for i, rej := range rows {
		keys[i] = spanner.Key{r.feed, rej.Table, rej.ID}
	}
	err := r.read(ctx, rejects, spanner.KeySetFromKeys(keys...), "event_id").Do(func(row *spanner.Row) error {
		found[row.ColumnValue(0).GetStringValue()] = true
		return nil
	})
	return slices.DeleteFunc(slices.Clone(rows), func(rej state.Reject) bool { return !found[rej.ID] }), err
}

// PutReject records a rejected row.
func (tx *Tx) PutReject(r state.Reject) {
	// A table with no key columns has an empty key, which must not become NULL.
	tx.put(rejects, r.Table, r.ID, append([]byte{}, r.Key...), r.KeyText, r.CommitTime, r.Reason)
}

// DeleteReject forgets a rejected row.
func (tx *Tx) DeleteReject(r state.Reject) {
	tx.Write(spanner.Delete(rejects.name, spanner.Key{tx.feed, r.Table, r.ID}))
}

// Dismiss forgets some rejected rows in one commit.
func (s Store) Dismiss(ctx context.Context, rows []state.Reject) error {
	return s.Update(ctx, "spez-dismiss", func(_ context.Context, tx *Tx) error {
		for _, r := range rows {
			tx.DeleteReject(r)
		}
		return nil
	})
}

// Names returns a view that can only spell the names of the tables from first to last.
func (s Store) Names(ctx context.Context, first, last string) (*state.View, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	keys := spanner.KeyRange{Start: spanner.Key{s.Feed, first}, End: spanner.Key{s.Feed, last}, Kind: spanner.ClosedClosed}
	v := &state.View{History: map[string]state.History{}}
	return v, s.explain(reader{s.Client.Single(), s.Feed}.histories(ctx, keys, v))
}
