package poller_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/civil"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// streamConfig creates the stream "changes" as setup would, and returns settings
// that read it.
func (s stack) streamConfig(sink poller.Sink, tables ...string) poller.Config {
	cfg := s.config(sink, tables...)
	cfg.ChangeStream = "changes"
	ddl, err := s.poller(cfg).SourceDDL(s.t.Context())
	if must(s.t, err); len(ddl.Stream) > 0 {
		s.ddl(ddl.Stream...)
	}
	now := s.status(s.poller(cfg)).Time // searching for the beginning takes forty queries
	for i := range cfg.Tables {
		cfg.Tables[i].Start = now
	}
	return cfg
}

func history(events []seen) []string {
	lines := make([]string, len(events))
	for i, e := range events {
		lines[i] = fmt.Sprintf("%s %s %s/%s", e.Op, e.row["ID"], e.row["Color"], e.row["Name"])
	}
	return lines
}

func wantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one that says %q", err, part)
		}
	}
}

func TestStreamSendsEveryVersion(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		s := itemsStack(t, d)
		s.put(1, 2, 1, "before the stream")
		rec := &recorder{}
		cfg := s.streamConfig(rec)
		cfg.Tables[0].Start = time.Time{}
		first := s.put(0, 1, 1, "a")
		s.apply(spanner.Update(items, []string{"ID", "Name"}, []any{0, "b"}))
		s.once(cfg)
		s.apply(spanner.Delete(items, spanner.Key{0}))
		s.apply(spanner.Insert(items, []string{"ID", "Timestamp"}, []any{0, spanner.CommitTimestamp}))
		s.once(cfg)

		events := rec.all()
		equal(t, "history", history(events), []string{"insert 0 blue/a", "update 0 blue/b", "delete 0 /", "insert 0 /"})
		equal(t, "times", []string{events[0].CommitTime.Format(time.RFC3339Nano), events[0].row["Timestamp"]}, slices.Repeat([]string{first.UTC().Format(time.RFC3339Nano)}, 2))
		for i, e := range events[1:] {
			if e.TransactionID == "" || e.RowID() != events[i].RowID() || e.ID <= events[i].ID || e.SchemaName != events[i].SchemaName {
				t.Errorf("%+v does not follow %+v", e.Event, events[i].Event)
			}
		}
	})
}

// The emulator's streams cut timestamps to seconds, and spoil NULL elements, NaN
// and the infinities. Package changerecord covers those with hand-built records.
func TestStreamValuesEqualAScans(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		numeric, json := func(s string) any { r, _ := new(big.Rat).SetString(s); return r }, func(s string) any {
			return spanner.GenericColumnValue{Type: &spannerpb.Type{Code: spannerpb.TypeCode_JSON}, Value: structpb.NewStringValue(s)}
		}
		day, moment := civil.Date{Year: 1, Month: 1, Day: 1}, time.Date(2024, 2, 29, 1, 2, 3, 0, time.UTC)
		columns := []struct {
			types  [2]string
			values []any
		}{
			{[2]string{"BOOL", "boolean"}, []any{true, false}},
			{[2]string{"INT64", "bigint"}, []any{int64(math.MinInt64), int64(1<<53 + 1)}},
			{[2]string{"FLOAT32", "real"}, []any{float32(0.1), float32(math.MaxFloat32)}},
			{[2]string{"FLOAT64", "double precision"}, []any{0.1, 5e-324, 1e21}},
			{[2]string{"STRING(MAX)", "text"}, []any{"", "null", "\"\\\n\u2028<😀>"}},
			{[2]string{"BYTES(MAX)", "bytea"}, []any{[]byte{}, []byte{0, 0xff, '"'}}},
			{[2]string{"DATE", "date"}, []any{day}},
			{[2]string{"TIMESTAMP", "timestamptz"}, []any{moment}},
			{[2]string{"NUMERIC", "numeric"}, []any{numeric("-12345678901234567890.123456789"), numeric("100")}},
			{[2]string{"JSON", "jsonb"}, []any{json(`{"a":[1,"x",null],"big":9007199254740993}`), json(`"text"`), json(`null`)}},
			{[2]string{"ARRAY<INT64>", "bigint[]"}, []any{[]int64{}, []int64{1, math.MaxInt64}}},
			{[2]string{"ARRAY<FLOAT64>", "double precision[]"}, []any{[]float64{0.5, -1e-7}}},
			{[2]string{"ARRAY<STRING(MAX)>", "text[]"}, []any{[]string{"a", "", "\""}}},
			{[2]string{"ARRAY<BYTES(MAX)>", "bytea[]"}, []any{[][]byte{{1}, {}}}},
			{[2]string{"ARRAY<BOOL>", "boolean[]"}, []any{[]bool{true, false}}},
			{[2]string{"ARRAY<DATE>", "date[]"}, []any{[]civil.Date{day}}},
		}
		var defs []string
		var writes []*spanner.Mutation
		for i, c := range columns {
			defs = append(defs, fmt.Sprintf("c%d %s", i, c.types[d-googleSQL]))
			for _, v := range c.values {
				writes = append(writes, spanner.Insert("every", []string{"id", fmt.Sprint("c", i), "ts"}, []any{len(writes), v, spanner.CommitTimestamp}))
			}
		}
		s := newStack(t, speztest.Config{Dialect: d}, fmt.Sprintf([]string{
			"CREATE TABLE every (id INT64 NOT NULL, %s, ts TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (id)",
			"CREATE TABLE every (id bigint PRIMARY KEY, %s, ts spanner.commit_timestamp)"}[d-googleSQL], strings.Join(defs, ", ")))
		streamed, scanned := &recorder{}, &recorder{}
		stream, scan := s.streamConfig(streamed, "every"), s.config(scanned, "every")
		s.apply(writes...)
		scan.Feed, scan.Tables[0].TimestampColumn = "scan", "ts"
		stream.Tables[0].Format, scan.Tables[0].Format = event.Plain, event.Plain
		s.once(stream)
		s.once(scan)
		data := func(r *recorder) map[string]string {
			byRow := map[string]string{}
			for _, e := range r.all() {
				byRow[e.RowID()] = e.SchemaName + string(e.Data)
			}
			return byRow
		}
		equal(t, "rows", scanned.len(), len(writes))
		equal(t, "events", data(streamed), data(scanned))
	})
}

func TestStreamResumesInsideATransaction(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	cfg.Tables[0].BatchSize, cfg.Tables[0].OrderingLanes, cfg.MaxBufferBytes = 7, 1, 1
	s.put(0, 100, 100, "a")
	for rec.len() < 100 {
		ctx, cancel := context.WithCancel(t.Context())
		rec.before = func(context.Context, poller.Batch) error { cancel(); return nil }
		must(t, s.poller(cfg).Run(ctx))
	}
	exactlyOnce(t, rec.all(), 100)
}

func TestLongSnapshotTakesTurnsWithTheStream(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newStack(t, speztest.Config{Dialect: googleSQL, PartitionLifetime: time.Second}, itemsDDL(googleSQL, items))
	s.put(0, 300, 300, "old")
	var writes sync.Mutex
	rec, round := &recorder{}, 0
	// Until the snapshot has had three barriers, each of its batches is slow, and
	// changes rows on both sides of its cursor.
	barriers := map[time.Time]bool{}
	rec.before = func(ctx context.Context, b poller.Batch) error {
		writes.Lock()
		defer writes.Unlock()
		if e := b.Events[0]; e.Op != event.Snapshot {
			return nil
		} else if barriers[e.CommitTime] = true; len(barriers) >= 3 {
			return nil
		}
		time.Sleep(300 * time.Millisecond)
		round++
		_, err := s.Spanner.Apply(ctx, []*spanner.Mutation{
			item(items, round, fmt.Sprint("new", round)), item(items, 299-round, fmt.Sprint("new", round)),
			item(items, -round, "inserted"), spanner.Delete(items, spanner.Key{200 + round})})
		return err
	}
	cfg := s.streamConfig(rec)
	cfg.Snapshot, cfg.LeaseDuration, cfg.MaxBufferBytes = true, 500*time.Millisecond, 1
	bounded := s.counter(func(c speztest.Call) bool {
		query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		params := query.GetParams().GetFields()
		return tagged("spez-stream")(c) && params["p2"].GetStringValue() != "" && params["p3"].GetStringValue() != ""
	})
	defer func() { equal(t, "partition queries whose end proves nothing", bounded.Load(), 0) }()
	cfg.Tables[0].BatchSize, cfg.Tables[0].OrderingLanes = 5, 1
	s.once(cfg)
	s.once(cfg)
	if len(barriers) < 3 {
		t.Errorf("the snapshot had %d barriers, want 3 or more", len(barriers))
	}
	equal(t, "rows", fold(t, rec.all()), s.names())
	equal(t, "snapshots left", unitNames(s.status(s.poller(cfg)), poller.KindSnapshot), nil)
}

func TestLongSnapshotOutlastsVersionRetention(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.put(0, 400, 400, "old")
	s.Inject(speztest.Fault{Match: tagged("spez-snapshot"), After: 1, Times: 2, Err: status.Error(codes.FailedPrecondition, "the read timestamp is too old")})
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	cfg.Snapshot = true
	s.once(cfg)
	exactlyOnce(t, rec.all(), 400)
	if events := rec.all(); events[0].CommitTime.Equal(events[399].CommitTime) {
		t.Error("the snapshot kept to an expired version")
	}
}

func TestAStreamSaysThatItLacksGeneratedColumns(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	must(t, s.ApplyDDL(t.Context(), "ALTER TABLE "+items+" ADD COLUMN Twice INT64 AS (ID * 2) STORED"))
	cfg := s.streamConfig(&recorder{})
	if found := s.poller(cfg).Check(t.Context()); !strings.Contains(fmt.Sprint(found), "events lack Twice") {
		t.Errorf("findings = %v", found)
	}
}

func TestLongAStreamThatIsSlowToAnswerIsWaitedFor(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	s.put(0, 3, 3, "a")
	s.Inject(speztest.Fault{Delay: 4 * time.Second, Match: func(c speztest.Call) bool { // the first limit is 3s
		query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		return query.GetParams().GetFields()["p3"].GetStringValue() != "" && tagged("spez-stream")(c)
	}})
	defer s.start(cfg).stop()
	proctest.Eventually(t, "the rows", func() bool { return len(rec.all()) == 3 })
}

func TestAddingATableToAStream(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "more"))
	s.apply(item(items, 0, "a"), item("more", 1, "b"))
	rec := &recorder{}
	both := s.streamConfig(rec, items, "more")
	both.Snapshot = true
	one := both
	one.Tables = both.Tables[:1]
	s.once(one)
	s.once(both)
	equal(t, "history", history(rec.all()), []string{"snapshot 0 blue/a", "snapshot 1 blue/b"})
	wantError(t, s.tryOnce(one), "also reads more", "switch-source")
	must(t, s.poller(one).Feed().SwitchSource(t.Context()))
	s.apply(item(items, 0, "c"), item("more", 1, "d"))
	s.once(one)
	equal(t, "history", history(rec.all()[2:]), []string{"update 0 blue/c"})
}

func TestSwitchingSourceLosesNothing(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	scan := s.config(rec)
	s.put(0, 1, 1, "a")
	s.once(scan)
	stream := s.streamConfig(rec)
	wantError(t, s.poller(stream).Feed().SwitchSource(t.Context()), "has no records from", "old source")
	s.once(scan)

	s.put(1, 2, 1, "b")
	wantError(t, s.tryOnce(stream), "reads table scans", "change stream changes", "switch-source")
	must(t, s.poller(stream).Feed().SwitchSource(t.Context()))
	s.once(stream)

	s.put(2, 3, 1, "c")
	wantError(t, s.tryOnce(scan), "switch-source")
	must(t, s.poller(scan).Feed().SwitchSource(t.Context()))
	s.once(scan)
	equal(t, "history", history(rec.all()), []string{"upsert 0 blue/a", "insert 1 blue/b", "upsert 2 blue/c"})
}

func TestAStreamThatLacksATableIsRefused(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "more"), createStream(googleSQL, "changes", "more", "NEW_ROW"))
	cfg := s.streamConfig(&recorder{})
	wantError(t, s.tryOnce(cfg), "does not watch "+items, "ALTER CHANGE STREAM", "more")
}

func TestLongStreamAlteredMidway(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for want, alter := range map[string][2]string{
		"update 0 blue/b": {"SET OPTIONS (value_capture_type = 'NEW_VALUES')", "SET OPTIONS (value_capture_type = 'NEW_ROW')"},
		"update 0 /b":     {"SET FOR " + items + "(Name)", "SET FOR " + items},
	} {
		t.Run(alter[0], func(t *testing.T) {
			t.Parallel()
			s := itemsStack(t, googleSQL)
			rec := &recorder{}
			cfg := s.streamConfig(rec)
			s.put(0, 1, 1, "a")
			s.once(cfg)
			s.ddl("ALTER CHANGE STREAM changes " + alter[0])
			s.apply(rename(0, "b"))
			s.ddl("ALTER CHANGE STREAM changes " + alter[1])
			s.apply(rename(0, "c"))
			// While Color was not watched, a change to it alone would have passed unseen.
			if err := s.tryOnce(cfg); errors.Is(err, poller.ErrGap) != (want == "update 0 /b") {
				t.Errorf("Run = %v", err)
			}
			equal(t, "history", history(rec.all()), []string{"insert 0 blue/a", want, "update 0 blue/c"})
		})
	}
}

func TestStreamKeepsDroppedAndAddedColumns(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	s.put(0, 1, 1, "a")
	s.ddl("ALTER TABLE "+items+" DROP COLUMN Color", "ALTER TABLE "+items+" ADD COLUMN Size INT64")
	s.apply(spanner.Update(items, []string{"ID", "Size"}, []any{0, 3}))
	s.once(cfg)
	equal(t, "history", history(rec.all()), []string{"insert 0 blue/a", "update 0 /a"})
	equal(t, "sizes", column(rec.all(), "Size"), []string{"", "3"})
}

func TestGapInTheStreamStopsTheFeed(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	cfg := s.streamConfig(&recorder{})
	cfg.Tables[0].Start = time.Date(2019, 3, 6, 1, 29, 25, 0, time.UTC)
	wantError(t, s.poller(cfg).Run(t.Context()), "has no records from 2019-03-06T01:29:25Z to 20", "snapshot=true", "spez rewind")
	_, err := s.poller(cfg).Feed().Rewind(t.Context(), time.Now().Add(-time.Hour))
	wantError(t, err, "has no records from")
}

func TestSilentStreamIsReopened(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	cfg.LeaseDuration = 2 * time.Second
	var stalled sync.Map
	s.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
		req, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		token := req.GetParams().GetFields()["p3"].GetStringValue()
		_, again := stalled.LoadOrStore(token, true)
		return tagged("spez-stream")(c) && token != "" && !again
	}})
	log := logged(&cfg)
	p := s.start(cfg)
	s.awaitStatus(p.Poller, "partitions", func(st poller.Status) bool { return len(st.Units) > 1 })
	s.put(0, 1, 1, "a")
	rec.await(t, 1)
	log.await(t, "sent nothing")
}

func TestStreamOfAllTablesDoesNotFeedItself(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "CREATE CHANGE STREAM changes FOR ALL OPTIONS (value_capture_type = 'NEW_ROW')")
	rec := &recorder{}
	p := s.start(s.streamConfig(rec))
	s.put(0, 3, 1, "a")
	commits := s.Count("Commit")
	proctest.Eventually(t, "some checkpoints", func() bool { return s.Count("Commit") > commits+5 })
	s.awaitPast(p.Poller, s.status(p.Poller).Time)
	exactlyOnce(t, rec.all(), 3)

	_, err := poller.New(s.config(rec, "spez_units"))
	wantError(t, err, "Spez's own tables")
}
