package poller_test

import (
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func unitNames(status poller.Status, kind poller.UnitKind) []string {
	var names []string
	for _, u := range status.Units {
		if u.Kind == kind {
			names = append(names, u.Name)
		}
	}
	slices.Sort(names)
	return names
}

func (s stack) addShards() {
	ddl, err := s.poller(s.config(nil)).SourceDDL(s.t.Context())
	must(s.t, err)
	s.ddl(ddl.Shards...)
}

func TestLongSwitchingToShardsAndBack(t *testing.T) {
	proctest.Long(t)
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		s := itemsStack(t, d)
		rec, rows := &recorder{}, 0
		cfg := s.config(rec)
		run := func(wantShards int) {
			t.Helper()
			s.put(rows, rows+60, 30, "a")
			rows += 60
			s.once(cfg)
			s.once(cfg) // a backfill may end a run before its first poll
			exactlyOnce(t, rec.all(), rows)
			equal(t, "shards", len(unitNames(s.status(s.poller(cfg)), poller.KindShard)), wantShards)
		}
		run(0)
		s.addShards()
		run(16)
		run(16)
		cfg.Tables[0].ShardIndex = poller.NoShards
		run(0)
		cfg.Tables[0].ShardIndex = ""
		run(16)
		s.ddl("DROP INDEX " + items + "_spez_shards")
		run(0)
	})
}

func TestLosingTheShardColumnLosesNoRows(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.addShards()
	s.put(0, 100, 100, "a")
	rec := &recorder{}
	p := s.start(s.config(rec))
	s.awaitStatus(p.Poller, "shards", func(st poller.Status) bool { return len(st.Units) == 17 })
	s.put(100, 200, 10, "b")
	s.ddl("DROP INDEX "+items+"_spez_shards", "ALTER TABLE "+items+" DROP COLUMN SpezShard")
	s.awaitPast(p.Poller, s.put(50, 300, 10, "c"))
	equal(t, "rows", fold(t, rec.all()), s.names())
}

func TestLongUnexpectedShardValues(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for name, ddl := range map[string][]string{
		"ascending":  {"ADD COLUMN Shard INT64", "(Shard, Timestamp)"},
		"descending": {"ADD COLUMN Shard INT64", "(Shard DESC, Timestamp DESC)"},
		"postgresql": {`ADD COLUMN "Shard" bigint`, `("Shard", "Timestamp")`},
	} {
		t.Run(name, func(t *testing.T) {
			d := googleSQL
			if name == "postgresql" {
				d = postgreSQL
			}
			s := itemsStack(t, d, "ALTER TABLE "+items+" "+ddl[0], "CREATE INDEX by_shard ON "+items+" "+ddl[1])
			rec, rows := &recorder{}, 0
			cfg := s.config(rec)
			cfg.Tables[0].StartNow = true
			s.once(cfg)
			for _, shards := range [][]any{{0, 2}, {1, nil, 0}, {math.MinInt64, math.MaxInt64, nil, -7}, slices.Repeat([]any{2}, 600)} {
				var mutations []*spanner.Mutation
				for _, shard := range shards {
					mutations = append(mutations, spanner.Insert(items, []string{"ID", "Shard", "Timestamp"}, []any{rows, shard, spanner.CommitTimestamp}))
					rows++
				}
				s.apply(mutations...)
				s.once(cfg)
				exactlyOnce(t, rec.all(), rows)
			}
			equal(t, "shards", strings.Join(unitNames(s.status(s.poller(cfg)), poller.KindShard), " "), "-7 -9223372036854775808 0 1 2 9223372036854775807 null")
		})
	}
}

func TestLongMoreShardValuesThanUnits(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL, "CREATE INDEX by_id ON "+items+" (ID, Timestamp)")
	rec := &recorder{}
	cfg := s.config(rec)
	cfg.Tables[0].ShardIndex, cfg.Tables[0].StartNow, cfg.Tables[0].PollInterval = "by_id", true, math.MaxInt64
	s.once(cfg)
	s.put(0, 270, 270, "a")
	s.once(cfg)
	exactlyOnce(t, rec.all(), 270)
	equal(t, "shards", len(unitNames(s.status(s.poller(cfg)), poller.KindShard)), 256)
}

func TestIdleShardsReadNoRows(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.addShards()
	s.put(0, 300, 300, "a")
	// The state is elsewhere, so that all rows read here are the table's.
	other := newStack(t, speztest.Config{})
	cfg := s.config(&recorder{})
	cfg.State, cfg.LeaseDuration = other.Spanner, time.Hour // which puts off the next look at the catalog
	p := s.start(cfg)
	s.awaitStatus(p.Poller, "shards", func(st poller.Status) bool { return len(st.Units) == 17 })
	s.awaitPast(p.Poller, s.put(0, 1, 1, "b"))

	var polls, queries atomic.Int32
	before := s.Rows()
	s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if tagged("spez-shard")(c) {
			polls.Add(1)
		} else if tagged("spez-scan")(c) {
			queries.Add(1)
		}
		return false
	}})
	proctest.Eventually(t, "two polls of every unit", func() bool { return polls.Load() >= 34 })
	equal(t, "rows and queries", []int{s.Rows() - before, int(queries.Load())}, []int{0, 0})
}
