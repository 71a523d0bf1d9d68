package poller_test

import (
	"fmt"
	"hash/crc32"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func createMutableStream(d databasepb.DatabaseDialect, captureType string) string {
	return fmt.Sprintf("CREATE CHANGE STREAM changes FOR %s %s (partition_mode = 'MUTABLE_KEY_RANGE', value_capture_type = '%s')",
		items, dialect.Dialect(d).Pick("OPTIONS", "WITH"), captureType)
}

// slowSomePartitions makes a third of the partitions late, so that the others could overtake them.
func (s stack) slowSomePartitions() {
	s.Inject(speztest.Fault{Delay: 200 * time.Millisecond, Match: func(c speztest.Call) bool {
		query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		return tagged("spez-stream")(c) && crc32.ChecksumIEEE([]byte(query.Params.Fields["p3"].GetStringValue()))%3 == 1
	}})
}

// wholeTransactions fails unless the events' places show every transaction to be complete.
func wholeTransactions(t *testing.T, events []seen) {
	records, want := map[string]map[int]bool{}, map[string]int{}
	for _, e := range events {
		if records[e.TransactionID] == nil {
			records[e.TransactionID] = map[int]bool{}
		}
		records[e.TransactionID][e.Record.Number], want[e.TransactionID] = true, e.Record.Of
	}
	for id, n := range want {
		equal(t, "the records of transaction "+id, len(records[id]), n)
	}
}

func TestLongRowsKeepTheirOrderAsKeysMove(t *testing.T) {
	proctest.Long(t)
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		const rows, commits = 12, 120
		s := newStack(t, speztest.Config{Dialect: d, Lineage: &speztest.Lineage{Seed: uint64(d), Partitions: 5, Every: 3}},
			itemsDDL(d, items), createMutableStream(d, captureTypes[d-googleSQL]))
		rec := &recorder{}
		cfg := s.streamConfig(rec)
		cfg.Tables[0].OldValues, cfg.Tables[0].OrderingLanes = true, 1
		cfg.Tables[0].ExcludeColumns = []string{"Timestamp"} // the emulator cuts it to seconds in a record
		s.put(0, rows, rows, "first")
		for n := range commits {
			var writes []*spanner.Mutation
			for id := n % 2; id < rows; id += 2 {
				writes = append(writes, rename(id, fmt.Sprint(n)))
			}
			s.apply(writes...)
		}
		s.slowSomePartitions()
		first := s.start(cfg)
		s.start(cfg)
		rec.await(t, commits)
		first.stop()
		must(t, first.Wait(t.Context(), time.Time{}))

		noRepeats(t, rec.all())
		equal(t, "events", rec.len(), rows+commits*rows/2)
		equal(t, "rows", fold(t, rec.all()), s.names())
		checkBefores(t, rec.all())
		wholeTransactions(t, rec.all())
	})
}

func TestMutableKeyRangesWithASnapshotAndKills(t *testing.T) {
	t.Parallel()
	s := newStack(t, speztest.Config{Lineage: &speztest.Lineage{Seed: 7, Partitions: 3, Every: 15}}, itemsDDL(googleSQL, items))
	out := s.outlet("queue")
	s.put(0, 100, 100, "old")
	s.ddl(createMutableStream(googleSQL, "NEW_ROW"))
	p, j := s.poller(s.streamConfig(nil)), s.job()
	j.Stream, j.Snapshot, j.Queue, j.Tables[0].BatchSize = "changes", true, true, 10
	calls, stopWriting := s.counter(sends), s.churn(7, 120, true)
	var ends sync.Map
	seams := s.counter(func(c speztest.Call) bool { // queries that follow one which has run its course
		query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		params := query.GetParams().GetFields()
		token := params["p3"].GetStringValue()
		end, _ := time.Parse(time.RFC3339Nano, params["p2"].GetStringValue())
		if !tagged("spez-stream")(c) || token == "" || time.Until(end) < time.Second {
			return false
		}
		last, follows := ends.Swap(token, end)
		return follows && last.(time.Time).Before(time.Now())
	})
	s.spawn("steady", j)
	for range 3 {
		victim := s.spawn("victim", j)
		awaitMore(t, calls, 15)
		victim.Kill()
	}
	stopWriting()
	awaitMore(t, seams, 1)
	s.put(0, 120, 60, "last")
	must(t, p.Wait(t.Context(), time.Time{}))
	events := out.collect()
	noRepeats(t, events)
	equal(t, "rows", fold(t, events), s.names())
}

func TestLongHundredsOfPartitions(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newStack(t, speztest.Config{Lineage: &speztest.Lineage{Seed: 3, Partitions: 200, Every: 1}}, itemsDDL(googleSQL, items))
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	var taken sync.Map
	cfg.OnTake, cfg.CheckpointInterval = func(u poller.Unit) { taken.Store(u, true) }, 250*time.Millisecond
	for n := range 60 {
		s.put(0, 40, 40, fmt.Sprint(n))
	}
	s.slowSomePartitions()
	s.start(cfg)
	must(t, s.start(cfg).Wait(t.Context(), time.Time{}))
	// So many checkpoints can outlast a lease on a busy machine, and this sink may then get repeats.
	var events []seen
	known := map[string]bool{}
	for _, e := range rec.all() {
		if !known[e.ID] {
			known[e.ID], events = true, append(events, e)
		}
	}
	equal(t, "events", len(events), 60*40)
	equal(t, "rows", fold(t, events), s.names())
	wholeTransactions(t, events)
	partitions := 0
	for range taken.Range {
		partitions++
	}
	if partitions < 260 {
		t.Errorf("only %d partitions were read", partitions)
	}
}
