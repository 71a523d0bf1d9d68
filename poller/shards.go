package poller

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/rowkey"
	"github.com/spez/spez/internal/state"
)

// A table's scan unit is answerable for every row that it has not handed to a
// shard unit. It hands out a shard when it first sees the value in the index, at
// its own position, so no value has to be known beforehand and none is missed.

const (
	// maxShards bounds a table's units. Rows of further values stay with its scan.
	maxShards = 256
	// lookupRows is the most rows that a poll fetches by key. With 8 KiB keys, the
	// request stays under 10 MiB.
	lookupRows = 500
	// rest is the part of the shard that takes over a scan's own rows in a merge.
	rest = "rest"
)

// shardIndex picks the index to scan by, if any.
func shardIndex(t *table, info *catalog.Table, timestamp string) (*catalog.Index, error) {
	if t.ShardIndex == NoShards || t.ShardIndex == "" && t.inCommitOrder() {
		return nil, nil
	}
	for i, index := range info.Indexes {
		// A null-filtered index would hide the rows whose shard is NULL.
		if len(index.Key) != 2 || index.Key[1].Column != timestamp || index.NullFiltered {
			continue
		}
		c, _ := info.Column(index.Key[0].Column)
		named := strings.EqualFold(index.Name, t.ShardIndex) || strings.HasSuffix(catalog.Fold(index.Name), "."+catalog.Fold(t.ShardIndex))
		likely := t.ShardIndex == "" && (c.Expression != "" || strings.Contains(strings.ToLower(c.Name), "shard"))
		if family(c.Type) == "int64" && (named || likely) {
			return &info.Indexes[i], nil
		}
	}
	if t.ShardIndex == "" || t.plan.Load() != nil {
		return nil, nil // an index that is dropped later only costs speed
	}
	return nil, problemf("name a ready index on (an INT64 column, "+timestamp+") that is not null-filtered, or unset the shard index",
		"table %s cannot be scanned by index %s", t.Name, t.ShardIndex)
}

// shardDDL returns statements that give a table a shard column and its index.
// The shard is a hash of the key: a commit timestamp cannot feed a generated
// column, and a row must never change shards.
func (pl *plan) shardDDL() []string {
	d, parts := pl.dialect, []string{}
	for _, k := range pl.info.Key {
		c, _ := pl.info.Column(k.Column)
		switch name := d.Quote(c.Name); family(c.Type) {
		case "string", "bytes":
			parts = append(parts, name)
		case "int64", "uuid":
			parts = append(parts, "CAST("+name+" AS "+d.Pick("STRING", "text")+")")
		}
	}
	if len(parts) == 0 {
		return nil
	}
	hashes := make([]string, len(parts))
	for i, part := range parts {
		hashes[i] = fmt.Sprintf("ABS(MOD(COALESCE(%s(%s), 0), 16))", d.Pick("FARM_FINGERPRINT", "spanner.farm_fingerprint"), part)
	}
	table, column := d.Quote(pl.info.Name), d.Pick("SpezShard", "spez_shard")
	index := pl.info.Name + "_spez_shards"
	if d == dialect.PostgreSQL {
		index = index[strings.IndexByte(index, '.')+1:] // it takes its table's schema
	}
	return []string{
		fmt.Sprintf("ALTER TABLE %s ADD COLUMN %s %s (MOD(%s, 16)) STORED", table, column, d.Pick("INT64 AS", "bigint GENERATED ALWAYS AS"), strings.Join(hashes, " + ")),
		fmt.Sprintf("CREATE INDEX %s ON %s (%s, %s)", d.Quote(index), table, column, d.Quote(pl.columns[pl.timestamp])),
	}
}

// selects reports whether the table still sorts rows into shards as it did.
func (pl *plan) selects(s *state.Shards) bool {
	c, ok := pl.info.Column(s.Column)
	return ok && c.Expression == s.Expression && family(c.Type) == "int64"
}

// indexes reports whether these shards can be read through the plan's index.
func (pl *plan) indexes(s *state.Shards) bool {
	return pl.selects(s) && pl.shards != nil && pl.shards.Key[0].Column == s.Column
}

// filter returns the shards that a position is limited to. If their column has
// gone it returns nil, for all rows: repeating some is better than losing any.
func (pl *plan) filter(pos state.Position) *state.Shards {
	if pos.Shards == nil || !pl.selects(pos.Shards) {
		return nil
	}
	return pos.Shards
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

// gaps returns the index ranges of all shard values that s does not list.
func gaps(s *state.Shards, desc bool) spanner.KeySet {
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
func (s *scanReader) readIndex(ctx context.Context, pl *plan, keys spanner.KeySet, columns []string, limit int) (entries [][]*structpb.Value, at time.Time, err error) {
	txn := s.cfg.Source.Single()
	open := s.request("spez-shard").read(pl.info.Name, keys, columns, spanner.ReadOptions{Index: pl.shards.Name, Limit: limit})
	err = readRows(ctx, txn, open, s.cfg.sendTimeout(), func(row *spanner.Row) error {
		entries = append(entries, wireValues(nil, row))
		return nil
	})
	if err == nil {
		at, err = txn.Timestamp()
	}
	return entries, at, err
}

// splitShards is the poll of a scan whose table has a shard index. It looks for
// values that it has not handed out, which on most polls reads no rows.
func (s *scanReader) splitShards(ctx context.Context, pl *plan, pos state.Position) (caughtUp bool, err error) {
	c, _ := pl.info.Column(pl.shards.Key[0].Column)
	shards := state.Shards{Column: c.Name, Expression: c.Expression, Except: true}
	if pos.Shards != nil {
		shards.Values = slices.Clone(pos.Shards.Values)
	}
	known := len(shards.Values)
	for {
		entries, at, err := s.readIndex(ctx, pl, gaps(&shards, pl.shards.Key[0].Desc), []string{c.Name}, 1)
		switch none := len(shards.Values) == known; {
		case err != nil:
			return false, err
		case len(entries) == 0 && none:
			return true, s.out.push(ctx, pos.Reached(at), 0)
		case known == maxShards:
			return true, s.sorted(ctx, pl, pos)
		case len(entries) == 0 || len(shards.Values) == maxShards:
			return false, s.handOut(ctx, pos, shards, shards.Values[known:])
		case entries[0][0].AsInterface() == nil:
			shards.Values = append(shards.Values, state.Null)
		default:
			shards.Values = append(shards.Values, entries[0][0].GetStringValue())
		}
	}
}

// handOut makes a unit of each new value, starting where the scan stands.
func (s *scanReader) handOut(ctx context.Context, pos state.Position, all state.Shards, added []string) error {
	return s.restructure(ctx, func(_ context.Context, tx *state.Tx, root state.Unit) error {
		for _, value := range added {
			tx.ResetUnit(state.Unit{
				UnitID:   state.UnitID{Kind: state.Shard, Table: root.Table, Part: value},
				Position: state.Position{Time: pos.Time, Shards: &state.Shards{Column: all.Column, Expression: all.Expression, Values: []string{value}}},
			})
		}
		root.Position = state.Position{Time: pos.Time, Shards: &all}
		tx.ResetUnit(root)
		return nil
	})
}

// mergeShards takes a table's shards back. They stand at different times, so each
// is told to stop at the latest of those, and the scan goes on from there when
// all have. Its own rows catch up likewise, as one more shard.
func (s *scanReader) mergeShards(ctx context.Context) error {
	return s.restructure(ctx, func(ctx context.Context, tx *state.Tx, root state.Unit) error {
		units, err := tx.AllUnits(ctx)
		if err != nil {
			return err
		}
		shards := slices.DeleteFunc(units, func(u state.Unit) bool { return u.Kind != state.Shard || u.Table != root.Table })
		shards = append(shards, state.Unit{UnitID: state.UnitID{Kind: state.Shard, Table: root.Table, Part: rest}, Position: s.out.pos})
		merged := state.Position{Time: latestOf(shards)}
		for _, u := range shards {
			u.Position.Stop = merged.Time
			tx.ResetUnit(u)
			merged.Parents = append(merged.Parents, u.UnitID)
		}
		tx.ResetUnit(state.Unit{UnitID: root.UnitID, Position: merged})
		return nil
	})
}

// pollShard reads the keys of a shard's new rows from the index, and then those
// rows at the same timestamp. A window too large for that is left to a query.
func (s *scanReader) pollShard(ctx context.Context, pl *plan, pos state.Position) (caughtUp bool, err error) {
	shard := spanner.Key{spanner.NullInt64{}}
	if numbers, _ := shardValues(pos.Shards); len(numbers) == 1 {
		shard[0] = numbers[0]
	}
	from := spanner.Key{shard[0], pl.bound(pos.Time)}
	newer := spanner.KeyRange{Start: from, End: shard, Kind: spanner.OpenClosed}
	if pl.shards.Key[1].Desc {
		newer = spanner.KeyRange{Start: shard, End: from, Kind: spanner.ClosedOpen}
	}
	columns := make([]string, len(pl.info.Key))
	for i, k := range pl.info.Key {
		columns[i] = k.Column
	}
	entries, at, err := s.readIndex(ctx, pl, newer, columns, lookupRows+1)
	switch {
	case err != nil:
		return false, err
	case len(entries) == 0:
		return true, s.out.push(ctx, pos.Reached(at), 0)
	case len(entries) > lookupRows || pl.virtual || !at.After(pos.Time):
		return true, s.sorted(ctx, pl, pos)
	}
	keys := make([]spanner.Key, len(entries))
	for i, entry := range entries {
		keys[i] = rowkey.Spanner(entry)
	}
	pos.Until = at
	return true, s.inKeyOrder(ctx, pl, pos, at, s.request("spez-shard").read(pl.info.Name, spanner.KeySetFromKeys(keys...), pl.columns, spanner.ReadOptions{}))
}
