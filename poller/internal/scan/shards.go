package scan

import (
	"context"
	"math"
	"slices"
	"strconv"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/rowkey"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// A table's scan unit sends every row that it has not handed to a shard unit. It
// hands out a shard when it first sees the value in the index, at its own
// position, so no value has to be known beforehand and none is missed.

const (
	// maxShards bounds a table's units. Rows of further values stay with its scan.
	maxShards = 256
	// lookupRows is the most rows that a poll fetches by key. With 8 KiB keys, the
	// request stays under 10 MiB.
	lookupRows = 500
)

// selects reports whether the table still sorts rows into shards as it did.
func selects(p *tableplan.Plan, s *state.Shards) bool {
	c, ok := p.Info.Column(s.Column)
	return ok && c.Expression == s.Expression && tableplan.Family(c.Type) == "int64"
}

// indexes reports whether these shards can be read through the plan's index.
func indexes(p *tableplan.Plan, s *state.Shards) bool {
	return selects(p, s) && p.Shards != nil && p.Shards.Key[0].Column == s.Column
}

// beforeShardsWent returns the last window of a shard whose column is gone, to be
// read at the shard's stop, when the column was still there. If that version has
// expired the window takes all rows: repeating some is better than losing any.
func (r *Reader) beforeShardsWent(ctx context.Context, w window) (window, error) {
	old, err := r.Table.Describe(ctx, w.Stop)
	switch {
	case failure.IsOutage(err):
		return w, err
	case err == nil && selects(old, w.Shards):
		w.plan, w.at = old, w.Stop
	case r.NoRepeats:
		return w, problem.New("to accept the repeats, run `spez rewind --table "+r.Table.Name+" --to` with the table's earliest position in `spez status`",
			"shard column %s of table %s is gone, and without it rows from %s to %s could be queued twice",
			w.Shards.Column, r.Table.Name, w.Time.Format(time.RFC3339Nano), w.Stop.Format(time.RFC3339Nano))
	}
	return w, nil
}

// shardValues returns the numbers among the values, sorted, and whether NULL is one.
func shardValues(s *state.Shards) (numbers []int64, null bool) {
	for _, text := range s.Values {
		if n, err := strconv.ParseInt(text, 10, 64); err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, slices.Contains(s.Values, state.Null)
}

// otherShards returns the index ranges of all shard values that s does not list.
func otherShards(s *state.Shards, desc bool) spanner.KeySet {
	numbers, null := shardValues(s)
	var ranges []spanner.KeySet
	add := func(low, high int64) {
		if desc {
			low, high = high, low
		}
		ranges = append(ranges, spanner.KeyRange{Start: spanner.Key{low}, End: spanner.Key{high}, Kind: spanner.ClosedClosed})
	}
	low := int64(math.MinInt64)
	for _, n := range numbers {
		if n > low {
			add(low, n-1)
		}
		low = n + 1
	}
	if !slices.Contains(numbers, math.MaxInt64) {
		add(low, math.MaxInt64)
	}
	if !null {
		ranges = append(ranges, spanner.Key{spanner.NullInt64{}}.AsPrefix())
	}
	return spanner.KeySets(ranges...)
}

// readIndex returns up to limit entries of the shard index, and when it read them.
func (r *Reader) readIndex(ctx context.Context, p *tableplan.Plan, keys spanner.KeySet, columns []string, limit int) (entries [][]*structpb.Value, at time.Time, err error) {
	txn := r.single(catalog.Latest)
	open := r.request("spez-shard").Read(p.Info.Name, keys, columns, spanner.ReadOptions{Index: p.Shards.Name, Limit: limit})
	err = reading.Rows(ctx, txn, open, r.Table.Catalog.Timeout, func(row *spanner.Row) error {
		entries = append(entries, reading.Values(nil, row))
		return nil
	})
	if err == nil {
		at, err = txn.Timestamp()
	}
	return entries, at, err
}

// splitShards is the poll of a scan whose table has a shard index. It looks for
// values that it has not handed out, which on most polls reads no rows.
func (r *Reader) splitShards(ctx context.Context, w window) (pause time.Duration, err error) {
	first := w.plan.Shards.Key[0]
	c, _ := w.plan.Info.Column(first.Column)
	shards := state.Shards{Column: c.Name, Expression: c.Expression, Except: true}
	if w.Shards != nil {
		shards.Values = slices.Clone(w.Shards.Values)
	}
	known := len(shards.Values)
	for {
		entries, at, err := r.readIndex(ctx, w.plan, otherShards(&shards, first.Desc), []string{c.Name}, 1)
		switch none := len(shards.Values) == known; {
		case err != nil:
			return 0, err
		case len(entries) == 0 && none:
			return r.Table.PollInterval, r.Cursor.Flush(ctx, w.Reached(at), 0)
		case known == maxShards:
			return r.sorted(ctx, w)
		case len(entries) == 0 || len(shards.Values) == maxShards:
			return 0, r.Cursor.HandOver(ctx, state.Split(w.Time, shards, shards.Values[known:]))
		case entries[0][0].AsInterface() == nil:
			shards.Values = append(shards.Values, state.Null)
		default:
			shards.Values = append(shards.Values, entries[0][0].GetStringValue())
		}
	}
}

// pollShard reads the keys of a shard's new rows from the index, and then those
// rows at the same timestamp. A window too large for that, or that must be sorted, is left to a query.
func (r *Reader) pollShard(ctx context.Context, w window) (pause time.Duration, err error) {
	if tableplan.IsFirstRead(w.Time) { // unstamped rows are outside the index's range of newer rows
		return r.sorted(ctx, w)
	}
	p, shard := w.plan, spanner.Key{spanner.NullInt64{}}
	if numbers, _ := shardValues(w.Shards); len(numbers) == 1 {
		shard[0] = numbers[0]
	}
	from := spanner.Key{shard[0], p.Bound(w.Time)}
	newer := spanner.KeyRange{Start: from, End: shard, Kind: spanner.OpenClosed}
	if p.Shards.Key[1].Desc {
		newer = spanner.KeyRange{Start: shard, End: from, Kind: spanner.ClosedOpen}
	}
	columns := make([]string, len(p.Info.Key))
	for i, k := range p.Info.Key {
		columns[i] = k.Column
	}
	entries, at, err := r.readIndex(ctx, p, newer, columns, lookupRows+1)
	switch {
	case err != nil:
		return 0, err
	case len(entries) == 0:
		return r.Table.PollInterval, r.Cursor.Flush(ctx, w.Reached(at), 0)
	case len(entries) > lookupRows || p.Virtual || !at.After(w.Time) || p.Table.Ordering != nil:
		return r.sorted(ctx, w)
	}
	keys := make([]spanner.Key, len(entries))
	for i, entry := range entries {
		keys[i] = rowkey.Spanner(entry)
	}
	w.Until, w.at = at, at
	return r.inKeyOrder(ctx, w, r.request("spez-shard").Read(p.Info.Name, spanner.KeySetFromKeys(keys...), p.Columns, spanner.ReadOptions{}))
}
