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

// Rejects calls each for every rejected row of the feed, by table and then by ID.
func (s Store) Rejects(ctx context.Context, each func(Reject) error) error {
	return s.rejects(ctx, spanner.Key{s.Feed}.AsPrefix(), 0, each)
}

// RejectsAfter returns up to limit of the rejected rows that follow one.
func (s Store) RejectsAfter(ctx context.Context, after Reject, limit int) (page []Reject, err error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	keys := spanner.KeyRange{Start: spanner.Key{s.Feed, after.Table, after.ID}, End: spanner.Key{s.Feed}, Kind: spanner.OpenClosed}
	err = s.rejects(ctx, keys, limit, func(r Reject) error {
		page = append(page, r)
		return nil
	})
	return page, err
}

func (s Store) rejects(ctx context.Context, keys spanner.KeySet, limit int, each func(Reject) error) error {
	rows := s.Client.Single().ReadWithOptions(ctx, rejects.name, keys, rejects.columns[1:], &spanner.ReadOptions{RequestTag: "spez-state", Limit: limit})
	return s.explain(rows.Do(func(row *spanner.Row) error {
		var rej Reject
		if err := row.Columns(&rej.Table, &rej.ID, &rej.Key, &rej.KeyText, &rej.CommitTime, &rej.Reason); err != nil {
			return err
		}
		return each(rej)
	}))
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
