package state

import (
	"context"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
)

// Reject records a change that the sink can never take.
type Reject struct {
	// Table is the table's folded name, and ID the event's.
	Table, ID string
	// Key is the row's key as package rowkey encodes it, and KeyText for people.
	Key        []byte
	KeyText    string
	CommitTime time.Time
	Reason     string
}

// CountRejects counts the rejected rows of each table that has any.
func (s Store) CountRejects(ctx context.Context) (map[string]int, error) {
	counts, err := reader{s.Client.Single(), s.Feed}.countRejects(ctx)
	return counts, s.explain(err)
}

func (r reader) countRejects(ctx context.Context) (map[string]int, error) {
	counts := map[string]int{}
	return counts, r.txn.ReadWithOptions(ctx, rejects.name, r.all(), rejects.columns[1:2], readOptions).Do(func(row *spanner.Row) error {
		counts[row.ColumnValue(0).GetStringValue()]++
		return nil
	})
}

// RejectsAfter returns up to limit of the rejected rows that follow one, by table and then by ID.
func (s Store) RejectsAfter(ctx context.Context, after Reject, limit int) (page []Reject, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	keys := spanner.KeyRange{Start: spanner.Key{s.Feed, after.Table, after.ID}, End: spanner.Key{s.Feed}, Kind: spanner.OpenClosed}
	rows := s.Client.Single().ReadWithOptions(ctx, rejects.name, keys, rejects.columns[1:], &spanner.ReadOptions{RequestTag: "spez-state", Limit: limit})
	err = rows.Do(func(row *spanner.Row) error {
		var rej Reject
		err := row.Columns(&rej.Table, &rej.ID, &rej.Key, &rej.KeyText, &rej.CommitTime, &rej.Reason)
		page = append(page, rej)
		return err
	})
	return page, s.explain(err)
}

// StillRejected returns those of one table's rejected rows that are still on record.
func (tx *Tx) StillRejected(ctx context.Context, rows []Reject) ([]Reject, error) {
	keys, found := make([]spanner.Key, len(rows)), map[string]bool{}
	for i, r := range rows {
		keys[i] = spanner.Key{tx.feed, r.Table, r.ID}
	}
	err := tx.read(ctx, rejects, spanner.KeySetFromKeys(keys...), func(row *spanner.Row) error {
		found[row.ColumnValue(1).GetStringValue()] = true
		return nil
	})
	return slices.DeleteFunc(slices.Clone(rows), func(r Reject) bool { return !found[r.ID] }), err
}

// PutReject records a rejected row.
func (tx *Tx) PutReject(r Reject) {
	// A table with no key columns has an empty key, which must not become NULL.
	tx.put(rejects, r.Table, r.ID, append([]byte{}, r.Key...), r.KeyText, r.CommitTime, r.Reason)
}

// DeleteReject forgets a rejected row.
func (tx *Tx) DeleteReject(r Reject) {
	tx.Write(spanner.Delete(rejects.name, spanner.Key{tx.feed, r.Table, r.ID}))
}
