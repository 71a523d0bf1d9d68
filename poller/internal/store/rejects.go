package store

import (
	"context"
	"slices"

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
	err = rows.Do(func(row *spanner.Row) error {
		var rej state.Reject
		err := row.Columns(&rej.Table, &rej.ID, &rej.Key, &rej.KeyText, &rej.CommitTime, &rej.Reason)
		page = append(page, rej)
		return err
	})
	return page, s.explain(err)
}

// StillRejected returns those of one table's rejected rows that are still on record.
func (tx *Tx) StillRejected(ctx context.Context, rows []state.Reject) ([]state.Reject, error) {
	keys, found := make([]spanner.Key, len(rows)), map[string]bool{}
	for i, r := range rows {
		keys[i] = spanner.Key{tx.feed, r.Table, r.ID}
	}
	err := tx.read(ctx, rejects, spanner.KeySetFromKeys(keys...), "event_id").Do(func(row *spanner.Row) error {
		found[row.ColumnValue(0).GetStringValue()] = true
		return nil
	})
	return slices.DeleteFunc(slices.Clone(rows), func(r state.Reject) bool { return !found[r.ID] }), err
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

// Names returns a view that can only spell the names of the tables from first to last.
func (s Store) Names(ctx context.Context, first, last string) (*state.View, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	keys := spanner.KeyRange{Start: spanner.Key{s.Feed, first}, End: spanner.Key{s.Feed, last}, Kind: spanner.ClosedClosed}
	v := &state.View{History: map[string]state.History{}}
	return v, s.explain(reader{s.Client.Single(), s.Feed}.histories(ctx, keys, v))
}
