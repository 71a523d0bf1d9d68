package queue

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/googleapis/gax-go/v2"
)

// A message that is acknowledged leaves no trace, so a watcher that only sampled
// the table would miss those that come and go between two looks. Therefore each
// claim stamps its commit time on a marker row. A read from just before that time
// shows what the claim took, and also the stamp of the claim before. Following the
// stamps back visits every message that was ever claimed.

// markerKey is the key of one of the marker rows. No message has the empty key.
func markerKey(i int) spanner.Key { return spanner.Key{int64(i) << 60, ""} }

// markClaim is a blind write to a column that no index holds, so claims that pick
// the same row do not conflict.
func (t table) markClaim() *spanner.Mutation {
	return spanner.InsertOrUpdate(t.name, []string{"key_hash", "message_key", "last_claim_at"},
		append(markerKey(rand.N(shards)), spanner.CommitTimestamp))
}

const (
	watchPause = 100 * time.Millisecond
	// watchWindow bounds memory: a watcher holds the keys sent in this much time.
	watchWindow = time.Second
)

// Watch calls f with each message that is sent or redriven after since, in commit
// order, until ctx ends or a call fails. A zero since means now; an earlier one
// must lie within the database's version retention, an hour by default.
//
// Watch only reads. It sees a message however quickly a receiver acknowledges it,
// but may miss one that is sent with a delay or is cancelled.
func (q *Queue) Watch(ctx context.Context, since time.Time, f func(Envelope) error) error {
	for {
		now, err := q.now(ctx)
		if since.IsZero() {
			since = now.spanner
		}
		for err == nil && since.Before(now.spanner) {
			until := since.Add(min(watchWindow, now.spanner.Sub(since)))
			var seen []sighting
			if seen, err = q.sentBetween(ctx, since, until); err != nil {
				break
			}
			if err := q.show(ctx, seen, f); err != nil && ctx.Err() == nil {
				return err
			}
			since = until
		}
		if err != nil && ctx.Err() == nil {
			return q.explain(ctx, "watch", err)
		}
		if gax.Sleep(ctx, watchPause) != nil {
			return nil
		}
	}
}

// sighting is a message's index entry, and a time at which the message existed.
type sighting struct {
	*row
	at time.Time
}

// snapshot reads the table as it was at a time.
type snapshot struct {
	client *spanner.Client
	at     time.Time
}

func (s snapshot) ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator {
	return s.client.Single().WithTimestampBound(spanner.ReadTimestamp(s.at)).ReadWithOptions(ctx, table, keys, columns, opts)
}

// sentBetween returns the messages sent after since and up to until, in order.
func (q *Queue) sentBetween(ctx context.Context, since, until time.Time) ([]sighting, error) {
	var unclaimed, markers []spanner.KeySet
	for shard := range shards {
		unclaimed = append(unclaimed, changedSince(ready, shard, since), changedSince(parked, shard, since))
		markers = append(markers, markerKey(shard))
	}
	type identity struct {
		key    string
		sentAt int64
	}
	seen := map[identity]sighting{}
	for at := until; at.After(since); {
		tx, opts := snapshot{q.client, at}, spanner.ReadOptions{RequestTag: "spez-queue-watch"}
		stamps, err := q.table.read(ctx, tx, spanner.KeySets(markers...), []string{"last_claim_at"}, opts)
		if err != nil {
			return nil, err
		}
		opts.Index = q.table.byState
		rows, err := q.table.read(ctx, tx, spanner.KeySets(unclaimed...), stateIndexColumns, opts)
		if err != nil {
			return nil, err
		}
		for _, r := range rows {
			if r.sentAt.After(since) {
				seen[identity{r.key, r.sentAt.UnixNano()}] = sighting{r, at}
			}
		}
		at = since
		for _, s := range stamps {
			if before := s.changedAt.Add(-time.Microsecond); before.After(at) {
				at = before
			}
		}
	}
	return slices.SortedFunc(maps.Values(seen), func(a, b sighting) int { return sendOrder(a.row, b.row) }), nil
}

// show reads the messages that were sighted, a page at a time, and passes them on.
func (q *Queue) show(ctx context.Context, seen []sighting, f func(Envelope) error) error {
	for len(seen) > 0 {
		at, page := seen[0].at, []*row(nil)
		for _, s := range seen[:min(len(seen), maxBatch)] {
			if !s.at.Equal(at) {
				break
			}
			page = append(page, s.row)
		}
		page = page[:fitting(page, maxBatch, pageBytes)]
		rows, err := q.table.get(ctx, snapshot{q.client, at}, page, messageColumns, spanner.ReadOptions{RequestTag: "spez-queue-watch"})
		if err != nil {
			return q.explain(ctx, "watch", err)
		}
		for _, r := range page {
			e, err := rows[r.key].envelope()
			if err != nil {
				return q.wrap("watch", err)
			}
			if err := f(e); err != nil {
				return err
			}
		}
		seen = seen[len(page):]
	}
	return nil
}
