package scan

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
	"github.com/spez/spez/speztest"
)

func TestMain(m *testing.M) { proctest.Main(m, nil) }

// feed has a reader for each of the tables t0, t1 and so on. The test takes their steps, with no pause between.
type feed struct {
	*speztest.Env
	reading.Output
	t       *testing.T
	readers []*Reader
	sent    []string // each row's data
	hangs   bool     // the next probe is to run out of time

	mu     sync.Mutex
	probes []string // the SQL of the last round's
	polls  int
}

func (f *feed) Push(_ context.Context, c delivery.Chunk[state.Position]) error {
	for _, it := range c.Items {
		f.sent = append(f.sent, string(it.Event.Data))
	}
	return nil
}

func (*feed) Trace(ctx context.Context, _ string) (context.Context, func(error)) {
	return ctx, func(error) {}
}

func (f *feed) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// idleFeed returns a feed whose tables have all booked a probe.
func idleFeed(t *testing.T, d dialect.Dialect, tables int) *feed {
	cfg := speztest.Config{Dialect: databasepb.DatabaseDialect(d)}
	for i := range tables {
		cfg.DDL = append(cfg.DDL, fmt.Sprintf(d.Pick("CREATE TABLE t%d (id INT64, note INT64, ts TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (id)",
			"CREATE TABLE t%d (id bigint PRIMARY KEY, note bigint, ts spanner.commit_timestamp)"), i))
	}
	f := &feed{Env: speztest.New(t, cfg), t: t}
	f.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		switch req, _ := c.Request.(*spannerpb.ExecuteSqlRequest); req.GetRequestOptions().GetRequestTag() {
		case "spez-probe":
			f.probes = append(f.probes, req.Sql)
		case "spez-scan":
			f.polls++
		}
		return false
	}})
	cat, probes := &catalog.Catalog{Client: f.Spanner, Timeout: time.Minute}, &Probes{}
	var names []string
	for i := range tables {
		names = append(names, fmt.Sprint("t", i))
	}
	infos, err := cat.Tables(t.Context(), catalog.Latest, names...)
	f.must(err)
	for _, name := range names {
		table := tableplan.New(tableplan.Settings{Name: name, Namespace: "test", Format: event.Plain, Exclude: []string{"ts"}, TimestampColumn: "ts", PollInterval: time.Hour}, &delivery.Target{}, cat)
		plan, err := table.PlanFor(t.Context(), infos[name], catalog.Latest)
		f.must(err)
		table.SetPlan(plan)
		cursor := &reading.Cursor{Output: f, Gate: reading.NewGate(time.Hour, func() bool { return false }), ChunkRows: 100}
		f.readers = append(f.readers, &Reader{Unit: state.ScanID(name), Table: table, Cursor: cursor, Probes: probes, Log: slog.New(slog.DiscardHandler)})
	}
	if rounds := f.awaitBookings(f.readers); rounds < idlePolls {
		t.Fatalf("the tables were idle after %d polls", rounds)
	}
	return f
}

// round takes a step of each reader, as if its pause were over.
func (f *feed) round(readers []*Reader) {
	f.t.Helper()
	f.mu.Lock()
	f.probes, f.polls = nil, 0
	f.mu.Unlock()
	for _, r := range readers {
		if r.idle.booked != nil {
			r.idle.booked.due = time.Time{}
		}
	}
	for _, r := range readers {
		f.step(r)
	}
	for _, r := range readers {
		if p := r.idle.booked; p != nil && p.due.IsZero() { // it booked this very round's probe, and has no pause
			f.step(r)
		}
	}
}

func (f *feed) step(r *Reader) {
	f.t.Helper()
	r.idle.roundTrip = proctest.Patience // so that no stall of the machine ends a probe
	if f.hangs {
		r.idle.roundTrip = 0
	}
	plan := r.Table.Plan()
	pause, err := r.Step(f.t.Context())
	if err == nil && r.Table.Plan() != plan {
		pause, err = r.Step(f.t.Context())
	}
	if f.must(err); pause > r.Table.PollInterval {
		f.t.Fatalf("%s pauses for %v", r.Table.Name, pause)
	}
}

func (f *feed) awaitBookings(readers []*Reader) (rounds int) {
	f.t.Helper()
	for ; slices.ContainsFunc(readers, func(r *Reader) bool { return r.idle.booked == nil }); rounds++ {
		if f.round(readers); rounds > 100 {
			f.t.Fatal("the tables do not become idle")
		}
	}
	return rounds
}

// expect takes a round. It checks the calls, the rows sent, and that every position has reached the round's start.
func (f *feed) expect(readers []*Reader, probes, polls int, rows ...string) (sql string) {
	f.t.Helper()
	start, err := readers[0].Table.Catalog.Now(f.t.Context())
	f.must(err)
	f.sent = nil
	f.round(readers)
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.probes) != probes || f.polls != polls || !slices.Equal(f.sent, rows) {
		f.t.Fatalf("%d probes and %d polls sent %v, want %d, %d and %v", len(f.probes), f.polls, f.sent, probes, polls, rows)
	}
	for _, r := range readers {
		if r.Cursor.Position.Time.Before(start) {
			f.t.Fatalf("%s is at %v, before %v", r.Table.Name, r.Cursor.Position.Time, start)
		}
	}
	return strings.Join(f.probes, ";")
}

// put writes a row, and returns its data.
func (f *feed) put(table string, id int) string {
	_, err := f.Spanner.Apply(f.t.Context(), []*spanner.Mutation{spanner.Insert(table, []string{"id", "ts"}, []any{id, spanner.CommitTimestamp})})
	f.must(err)
	return fmt.Sprintf(`{"id":%d,"note":null}`, id)
}

// naming matches the queries that name a table.
func naming(table string) func(speztest.Call) bool {
	return func(c speztest.Call) bool {
		req, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		return strings.Contains(req.GetSql(), "`"+table+"`")
	}
}

func TestOnlyATableWithRowsPollsForItself(t *testing.T) {
	t.Parallel()
	for _, d := range []dialect.Dialect{dialect.GoogleSQL, dialect.PostgreSQL} {
		f := idleFeed(t, d, 3)
		sql := f.expect(f.readers, 1, 0)
		f.expect(f.readers, 1, 1, f.put("t1", 0))
		for id := 1; id <= 2*idlePolls; id++ { // it is busy, and waits for no probe
			if f.readers[1].idle.booked != nil {
				t.Fatal("a busy table booked a probe")
			}
			if got := f.expect(f.readers, 1, 1, f.put("t1", id)); got != sql {
				t.Fatalf("the SQL changed from %s to %s", sql, got)
			}
		}
		f.awaitBookings(f.readers)
		f.expect(f.readers, 1, 2, f.put("t0", 20), f.put("t2", 21))
		f.expect(f.readers, 0, 3) // one idle table has nobody to share with
	}
}

func TestAProbeHasALimitedNumberOfTables(t *testing.T) {
	t.Parallel()
	f := idleFeed(t, dialect.GoogleSQL, probeTables+2)
	f.expect(f.readers, 2, 0)
	f.expect(f.readers, 2, 2, f.put(fmt.Sprint("t", probeTables-1), 0), f.put(fmt.Sprint("t", probeTables+1), 1))
}

func TestAnAnswerHoldsOnlyForItsQuestion(t *testing.T) {
	t.Parallel()
	f := idleFeed(t, dialect.GoogleSQL, 3)
	before, row := f.readers[0].Cursor.Position, f.put("t0", 0)
	f.expect(f.readers, 1, 1, row)
	f.awaitBookings(f.readers)
	// A pipeline that gets stuck takes its reader back to what was confirmed.
	f.readers[0].Cursor.Position = before
	f.expect(f.readers, 1, 1, row)

	// A row that commits after the probe belongs to the next window, however late a table takes the answer.
	f.awaitBookings(f.readers)
	f.round(f.readers[:1])
	row = f.put("t1", 1)
	f.round(f.readers[1:])
	f.expect(f.readers, 1, 1, row)
}

func TestAHurriedTableDoesNotWaitForItsProbe(t *testing.T) {
	t.Parallel()
	f := idleFeed(t, dialect.GoogleSQL, 2)
	row := f.put("t0", 0)
	_, err := f.readers[0].Step(t.Context())
	if f.must(err); len(f.probes) > 0 || !slices.Equal(f.sent, []string{row}) {
		t.Errorf("%d probes, and sent %v", len(f.probes), f.sent)
	}
}

func TestATableThatStopsCostsItsGroupOnePoll(t *testing.T) {
	t.Parallel()
	f := idleFeed(t, dialect.GoogleSQL, 3)
	stopped, cancel := context.WithCancel(t.Context())
	cancel()
	f.readers[0].idle.booked.due = time.Time{}
	if _, err := f.readers[0].Step(stopped); err == nil {
		t.Fatal("the step succeeded")
	}
	f.expect(f.readers[1:], 0, 2, f.put("t1", 0), f.put("t2", 1))
	if rounds := f.awaitBookings(f.readers[1:]); rounds >= 2*idlePolls {
		t.Errorf("the others were idle again after %d polls", rounds)
	}
}

func TestLongOneTableCannotSpoilTheProbesOfOthers(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for name, spoil := range map[string]func(*feed){
		"dropped": func(f *feed) { f.must(f.ApplyDDL(t.Context(), "DROP TABLE t2")) },
		"altered": func(f *feed) { f.must(f.ApplyDDL(t.Context(), "ALTER TABLE t2 DROP COLUMN ts")) },
		"forbidden": func(f *feed) {
			f.Inject(speztest.Fault{Match: naming("t2"), Err: status.Error(codes.PermissionDenied, "no")})
		},
		"hanging": func(f *feed) {
			f.hangs = true
			f.Inject(speztest.Fault{Match: naming("t2"), Stall: true})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := idleFeed(t, dialect.GoogleSQL, 3)
			sound, bad := f.readers[:2], f.readers[2]
			f.expect(f.readers, 1, 0)
			spoil(f)
			f.expect(sound, 1, 2, f.put("t0", 0))
			f.hangs = false

			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			before := bad.Cursor.Position.Time
			if _, err := bad.Step(ctx); !reading.IsFault(err) || !bad.Cursor.Position.Time.Equal(before) || bad.idle.booked != nil {
				t.Errorf("the table moved from %v to %v, with the error %v", before, bad.Cursor.Position.Time, err)
			}
			if rounds := f.awaitBookings(sound); rounds < 2*idlePolls {
				t.Errorf("a probe was booked %d polls after one failed", rounds)
			}
			if sql := f.expect(sound, 1, 0); strings.Contains(sql, "t2") {
				t.Errorf("the table is still probed: %s", sql)
			}
		})
	}
}

func TestLongATableThatIsSlowToSearchIsNotProbed(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	f := idleFeed(t, dialect.GoogleSQL, 2)
	slow := f.readers[:1]
	f.expect(f.readers, 1, 1, f.put("t0", 0))
	slow[0].Table.PollInterval, slow[0].Probes = 100*time.Millisecond, &Probes{}
	f.Inject(speztest.Fault{Match: naming("t0"), Delay: 11 * time.Millisecond})
	for poll := 1; poll < 2*idlePolls; poll++ {
		if poll == idlePolls { // this one is held against a query that searches nothing
			f.Inject(speztest.Fault{Match: naming("t0"), Delay: 2 * time.Second, Times: 1})
		}
		if f.expect(slow, 0, 1); slow[0].idle.booked != nil {
			t.Fatal("it booked a probe")
		}
	}

	// If that query is as slow, the table is not to blame.
	f.Inject(speztest.Fault{Match: func(c speztest.Call) bool { return !naming("t0")(c) }, Method: "ExecuteStreamingSql", Delay: time.Second})
	if f.round(slow); slow[0].idle.booked == nil {
		t.Error("it booked no probe")
	}
}

// A probe reads only the timestamp, so it does not notice these changes. The table's next row must.
func TestAnIdleTableIsAltered(t *testing.T) {
	t.Parallel()
	f := idleFeed(t, dialect.GoogleSQL, 3)
	f.must(f.ApplyDDL(t.Context(), "ALTER TABLE t0 DROP COLUMN note", "ALTER TABLE t1 ADD COLUMN size INT64"))
	f.expect(f.readers, 1, 0)
	f.put("t0", 0)
	f.put("t1", 1)
	f.expect(f.readers, 1, 4, `{"id":0}`, `{"id":1,"note":null,"size":null}`)

	// With a shard index the table is read by that, which no probe does.
	f.must(f.ApplyDDL(t.Context(), "ALTER TABLE t2 ADD COLUMN shard INT64 AS (MOD(id, 2)) STORED", "CREATE INDEX shards ON t2 (shard, ts)"))
	sharded := f.readers[2:]
	plan, err := sharded[0].Table.Describe(t.Context(), catalog.Latest)
	f.must(err)
	sharded[0].Table.SetPlan(plan)
	f.expect(sharded, 0, 0)
}
