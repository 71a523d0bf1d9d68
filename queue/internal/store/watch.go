package store

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// markerKey is the primary key of one of the rows that claims stamp. No message has the empty key.
func markerKey(i int) spanner.Key { return spanner.Key{int64(i) << 60, ""} }

// MarkClaim stamps a claim's commit time for [Store.Watch]. It is a blind write to a column that no index
// holds, so claims that pick the same row do not conflict.
func (tx *Tx) MarkClaim() {
	values := append(markerKey(rand.N(shards)), spanner.CommitTimestamp)
	tx.write(spanner.InsertOrUpdate(tx.messages, []string{"key_hash", "message_key", "last_claim_at"}, values))
}

// sighting is a message's index entry, and a time at which the message existed.
type sighting struct {
	*claim.Entry
	at time.Time
}

// Watch calls f with the messages that were sent after since and up to until, in order.
//
// A message that is acknowledged leaves no trace. But a read from just before a claim's stamp shows what that
// claim took, and the stamp before. So following the stamps back visits every message that was ever claimed.
func (s *Store) Watch(ctx context.Context, since, until time.Time, f func(*Row) error) error {
	seen, err := s.sentBetween(ctx, since, until)
	for err == nil && len(seen) > 0 {
		var page []*claim.Entry
		for i := 0; i < len(seen) && seen[i].at.Equal(seen[0].at); i++ {
			page = append(page, seen[i].Entry)
		}
		page = page[:claim.Fitting(page, claim.MaxBatch, pageBytes)]
		var rows []*Row
		rows, err = Reader{Store: s, At: seen[0].at}.Messages(ctx, page, false)
		for i := 0; i < len(rows) && err == nil; i++ {
			err = f(rows[i])
		}
		seen = seen[len(page):]
	}
	return err
}

func (s *Store) sentBetween(ctx context.Context, since, until time.Time) ([]sighting, error) {
	var markers []spanner.KeySet
	for i := range shards {
		markers = append(markers, markerKey(i))
	}
	type identity struct {
		key    string
		sentAt int64
	}
	seen := map[identity]sighting{}
	for at := until; at.After(since); {
		r := Reader{Store: s, At: at}
		q := query{keys: spanner.KeySets(markers...), columns: []string{"last_claim_at"}, tag: "watch"}
		stamps, _, err := r.rows(ctx, q)
		if err != nil {
			return nil, err
		}
		unclaimed, err := r.changedSince(ctx, since, sectionsOf(claim.Bell, claim.Parked, claim.Ready))
		if err != nil {
			return nil, err
		}
		for _, e := range unclaimed {
			if e.SentAt.After(since) {
				seen[identity{e.Key, e.SentAt.UnixNano()}] = sighting{e, at}
			}
		}
		at = since
		for _, stamp := range stamps {
			at = later(at, stamp.ChangedAt.Add(-time.Microsecond))
		}
	}
	order := func(a, b sighting) int { return claim.SendOrder(a.Entry, b.Entry) }
	return slices.SortedFunc(maps.Values(seen), order), nil
}

// changedSince returns what has come into sections since a time, and into the lanes of any bells among that.
func (r Reader) changedSince(ctx context.Context, since time.Time, sections []Section) ([]*claim.Entry, error) {
	ranges := make([]spanner.KeySet, len(sections))
	for i, s := range sections {
		ranges[i] = s.between(since, Never)
	}
	q := query{index: r.byState, keys: spanner.KeySets(ranges...), columns: stateIndexColumns, tag: "watch"}
	rows, _, err := r.rows(ctx, q)
	entries, lanes := Entries(rows), []Section(nil)
	for ; len(entries) > 0 && entries[0].State == claim.Bell; entries = entries[1:] {
		lanes = append(lanes, laneSection(laneOf(entries[0]).ID))
	}
	if err != nil || len(lanes) == 0 {
		return entries, err
	}
	queued, err := r.changedSince(ctx, since, lanes)
	return append(entries, queued...), err
}
