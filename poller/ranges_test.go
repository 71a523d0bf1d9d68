package poller_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// largeConfig returns settings under which a few thousand rows are a large table: the sink
// is slow until the returned flag is set, and nothing is read ahead of it.
func (s stack) largeConfig(source string, rec *recorder, tables ...string) (poller.Config, *atomic.Bool) {
	cfg, hurry := s.config(rec, tables...), &atomic.Bool{}
	if source == "stream" {
		cfg = s.streamConfig(rec, tables...)
		cfg.Snapshot = true
	}
	cfg.LeaseDuration, cfg.MaxBufferBytes = 2*time.Second, 1
	for i := range cfg.Tables {
		cfg.Tables[i].BatchSize, cfg.Tables[i].OrderingLanes = 50, 2
	}
	rec.before = func(context.Context, poller.Batch) error {
		if !hurry.Load() {
			time.Sleep(100 * time.Millisecond)
		}
		return nil
	}
	return cfg, hurry
}

// cutEarly halves the rate of a largeConfig, so that under 400 rows go before the cut however
// fast the machine is. A range is at least that large, so a table of 1,200 rows makes two or more.
func cutEarly(cfg poller.Config) {
	for i := range cfg.Tables {
		cfg.Tables[i].BatchSize /= 2
	}
}

func TestLongReplicasShareALargeTable(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for source, d := range map[string]databasepb.DatabaseDialect{"scan": postgreSQL, "stream": googleSQL} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			const rows = 4000
			s, rec := itemsStack(t, d), &recorder{}
			s.put(0, rows, 1000, "old")
			cfg, hurry := s.largeConfig(source, rec)
			var lapsed atomic.Bool // a machine that stalls for a whole lease rightly repeats rows
			cfg.OnRelease = func(_ poller.Unit, why poller.ReleaseReason) { lapsed.CompareAndSwap(false, why == poller.Fenced) }
			stopWriting, first := s.churn(1, rows, source == "stream"), s.start(cfg)
			s.start(cfg)
			s.awaitStatus(first.Poller, "two replicas have ranges, and a tenth more is read", func(status poller.Status) bool {
				owners := map[string]bool{"": true}
				for _, u := range status.Units {
					owners[u.Owner] = owners[u.Owner] || u.Kind == poller.KindRange
				}
				b := status.Backfills[items]
				if b.Total != 0 && (b.Total < rows*0.85 || b.Total > rows*1.15) {
					t.Fatalf("%d rows are estimated at %d", rows, b.Total)
				}
				return len(status.Replicas) == 2 && owners[status.Replicas[0]] && owners[status.Replicas[1]] && b.Total > 0 && b.Rows > rows*0.4
			})
			first.stop()
			stopWriting()
			hurry.Store(true)
			must(t, first.Wait(t.Context(), time.Time{}))
			if !lapsed.Load() {
				noRepeats(t, rec.all())
			}
			equal(t, "rows", fold(t, rec.all()), s.names())
		})
	}
}

func TestRangesCoverAwkwardKeysOnce(t *testing.T) {
	coverAwkwardKeys(t, googleSQL)
}

func TestLongRangesCoverAwkwardKeysInPostgreSQL(t *testing.T) {
	proctest.Long(t)
	coverAwkwardKeys(t, postgreSQL)
}

func coverAwkwardKeys(t *testing.T, d databasepb.DatabaseDialect) {
	t.Parallel()
	const rows = 1200
	pick := dialect.Dialect(d).Pick
	s := newStack(t, speztest.Config{Dialect: d}, pick(
		"CREATE TABLE a (ID INT64, f FLOAT64, b BYTES(9)) PRIMARY KEY (b DESC, f, ID DESC)", `CREATE TABLE a ("ID" bigint, f float8, b bytea, PRIMARY KEY (b, f, "ID"))`), pick(
		"CREATE TABLE v (ID INT64, f FLOAT64, b BYTES(9), twice INT64 AS (ID * 2)) PRIMARY KEY (f DESC, b, ID)", `CREATE TABLE v ("ID" bigint, f float8, b bytea, twice bigint, PRIMARY KEY (f, "ID", b))`))
	for _, table := range []string{"a", "v"} {
		var writes []*spanner.Mutation
		for id := range rows {
			f, b := spanner.NullFloat64{Float64: float64(id%7) / 2, Valid: id%7 > 0 || d == postgreSQL}, []byte{0xff, byte(id % 3)}
			if id%3 == 0 && d == googleSQL {
				b = nil
			}
			writes = append(writes, spanner.Insert(table, []string{"ID", "f", "b"}, []any{id, f, b}))
		}
		s.apply(writes...)
	}
	rec := &recorder{}
	cfg, hurry := s.largeConfig("stream", rec, "a", "v")
	cutEarly(cfg)
	var cut sync.Map
	cfg.Tables[1].IncludeColumns, cfg.OnTake = []string{"twice"}, func(u poller.Unit) {
		if u.Name == "001" {
			cut.Store(u.Table, true)
			_, a := cut.Load("a")
			_, v := cut.Load("v")
			hurry.Store(a && v)
		}
	}
	s.once(cfg)
	equal(t, "both tables were cut", hurry.Load(), true)
	for _, table := range []string{"a", "v"} {
		exactlyOnce(t, slices.DeleteFunc(rec.all(), func(e seen) bool { return e.Table != table }), rows)
	}
}

// The replica has last seen the table gone, and no change tells it of the one that is renamed into its place.
func TestLongATableThatHasJustComeBackIsResyncedWhole(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Orders"), createStream(googleSQL, "changes", "ALL", "NEW_ROW"))
	s.put(0, 1200, 600, "old")
	rec := &recorder{}
	cfg, hurry := s.largeConfig("stream", rec, poller.AllTables)
	cutEarly(cfg)
	cfg.Snapshot, cfg.OnTake = false, func(u poller.Unit) { hurry.CompareAndSwap(false, u.Kind == poller.KindRange) }
	s.once(cfg)
	s.ddl("DROP TABLE Orders")
	p, began := s.start(cfg), s.status(s.poller(cfg)).Time
	s.awaitPast(p.Poller, began)
	s.ddl("ALTER TABLE " + items + " RENAME TO Orders")
	must(t, p.Feed().Resync(t.Context(), "Orders"))
	s.awaitPast(p.Poller, s.status(p.Poller).Time)
	equal(t, "whether it was cut into ranges", hurry.Load(), true)
	equal(t, "rows", len(slices.Compact(slices.Sorted(slices.Values(column(rec.all(), "ID"))))), 1200)
}

func TestLongARangeThatFailsHoldsUpNoChanges(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := itemsStack(t, googleSQL), &recorder{}
	s.put(0, 1200, 600, "old")
	cfg, hurry := s.largeConfig("stream", rec)
	cutEarly(cfg)
	var cut atomic.Bool
	cfg.OnTake = func(u poller.Unit) { cut.CompareAndSwap(false, u.Name == "001") }
	mend := s.Inject(speztest.Fault{Err: status.Error(codes.PermissionDenied, "no"), Match: func(c speztest.Call) bool { return cut.Load() && tagged("spez-snapshot")(c) }})
	p := s.start(cfg)
	p.awaitError(t, 0, "snapshot of table")
	s.put(1199, 1200, 1, "new")
	proctest.Eventually(t, "the change", func() bool { return slices.Contains(column(rec.all(), "Name"), "new") })
	mend()
	hurry.Store(true)
	must(t, p.Wait(t.Context(), time.Time{}))
	equal(t, "rows", fold(t, rec.all()), s.names())
}
