package poller_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/speztest"
)

// The fixtures in testdata are state as each release stored it. Never edit them.

func fixture(t *testing.T, name string) (ddl, dml []string) {
	t.Helper()
	script, err := os.ReadFile("testdata/" + name)
	must(t, err)
	for statement := range strings.SplitSeq(strings.TrimSuffix(strings.TrimSpace(string(script)), ";"), ";\n") {
		if strings.HasPrefix(statement, "CREATE") {
			ddl = append(ddl, statement)
		} else {
			dml = append(dml, statement)
		}
	}
	return ddl, dml
}

// upgraded returns a stack whose state tables were those of formats 1 and 2, and held a fixture.
func upgraded(t *testing.T, name string, more ...string) stack {
	t.Helper()
	ddl, _ := fixture(t, "state-v1.sql")
	s := stack{speztest.New(t, speztest.Config{DDL: append(ddl, more...)}), t}
	_, dml := fixture(t, name)
	s.exec(dml...)
	_, err := poller.Feed{State: s.Spanner}.Status(t.Context())
	wantError(t, err, "spez setup")
	must(t, poller.Create(t.Context(), s.Admin, s.Spanner))
	return s
}

// migrated returns a feed's state, which must be the same before and after its migration.
func (s stack) migrated(feed string) *state.View {
	s.t.Helper()
	st := store.Store{Client: s.Spanner, Feed: feed, Timeout: time.Minute}
	before, err := st.View(s.t.Context())
	must(s.t, err)
	for range 2 {
		must(s.t, st.Migrate(s.t.Context()))
	}
	after, err := st.View(s.t.Context())
	must(s.t, err)
	before.Time = after.Time
	if diff := cmp.Diff(before, after, cmpopts.EquateEmpty()); diff != "" {
		s.t.Fatalf("the migration changed the state (-before +after):\n%s", diff)
	}
	if text := s.stateText(); strings.Contains(text, feed+"#") {
		s.t.Fatalf("rows of the older format are left:\n%s", text)
	}
	return after
}

func day(n int) time.Time { return time.Date(2026, 1, n, 0, 0, 0, 0, time.UTC) }

func TestPauseAndExitOfFormat2(t *testing.T) {
	t.Parallel()
	s := upgraded(t, "state-v2-health.sql")
	feeds, err := poller.Feeds(t.Context(), s.Spanner)
	must(t, err)
	equal(t, "feeds", fmt.Sprint(feeds), "[default other@projects/p/instances/i/databases/d]")
	s.migrated(feeds[0].String())
	if !strings.Contains(s.stateText(), "#r2") {
		t.Error("one feed's migration touched another")
	}
	s.migrated(feeds[1].String())
	got, err := feeds[0].Status(t.Context())
	must(t, err)
	equal(t, "paused", got.PausedSince, day(3))
	equal(t, "backfills", got.Backfills, map[string]poller.Backfill{"A": {Rows: 30, Total: 50}})
	equal(t, "columns", got.ByTable["A"].Columns, []avro.Column{
		{Name: "ID", Type: "INT64", Key: true}, {Name: "Note", Type: "STRING(MAX)", Nullable: true},
	})
	got, err = feeds[1].Status(t.Context())
	must(t, err)
	equal(t, "exit", got.Exit, poller.Problem{What: "w", Fix: "f", Activity: "plan", Since: day(1), Replica: "r2"})
}

func TestStateOfFormat2(t *testing.T) {
	t.Parallel()
	s := upgraded(t, "state-v2.sql")
	v := s.migrated("default")
	equal(t, "binding", v.Bindings["a"], state.Binding{HashKey: "key1", Shaping: "d1", DigestOnly: true})
	equal(t, "wanted", v.Wanted, day(3))
	equal(t, "history", v.History["a"], state.History{Name: "A"})
	equal(t, "removal", v.History["gone"].Removed, day(1))
	equal(t, "units", v.Units, []state.Unit{
		{UnitID: state.UnitID{Kind: state.Ended, Part: "old"}, Position: state.Position{Time: day(1)}},
		{UnitID: state.PartitionID("new"), Position: state.Position{Time: day(1), Until: day(2), MovingIn: true}},
		{
			UnitID:   state.UnitID{Kind: state.Range, Table: "a", Part: "000"},
			Position: state.Position{Key: []byte{1}, Read: 7, Range: &state.KeyRange{Last: []byte{2}, Rows: 10, Total: 20}, Barrier: day(1)},
		},
		{UnitID: state.UnitID{Kind: state.Range, Table: "c"}, Position: state.Position{Range: &state.KeyRange{Cutting: true}}},
		{
			UnitID:   state.SnapshotID,
			Position: state.Position{Barrier: day(2), Tables: []string{"b", "d"}, Deferred: map[string][]byte{"d": {3}}, Where: map[string]string{"b": "ID = 1"}},
		},
	})

	v = s.migrated("scanning")
	equal(t, "scan", v.Units, []state.Unit{
		{UnitID: state.ScanID("a"), Position: state.Position{Time: day(1), Again: &state.Again{Where: "ID > 1", Key: []byte{4}}}},
	})
}

func TestStateOfFormat1(t *testing.T) {
	t.Parallel()
	s := upgraded(t, "state-v1.sql")
	rec := &recorder{}
	cfg := s.config(rec, "backfilling", "sharded")
	if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrRejected) {
		t.Fatalf("Run = %v, want ErrRejected", err)
	}
	exactlyOnce(t, rec.all(), 4) // rows 0 to 3 lie after the stored positions, and 10 and up before
	equal(t, "rejected key", s.status(s.poller(cfg)).Rejects[0].Key, "ID=10")

	cfg.Feed, cfg.ChangeStream = "streaming", "changes"
	at := time.Date(2026, 1, 2, 0, 0, 0, 0, time.UTC)
	units := s.status(s.poller(cfg)).Units
	for i := range units {
		units[i].Lag = 0
	}
	equal(t, "stream units", units, []poller.UnitStatus{
		{Unit: poller.Unit{Kind: poller.KindPartition, Name: "child"}, Position: at, Waiting: true},
		{Unit: poller.Unit{Kind: poller.KindPartition, Name: "parent"}, Position: at},
		{Unit: poller.Unit{Kind: poller.KindSnapshot}, Position: at, Backfilling: true},
	})

	s.exec("UPDATE spez_feeds SET format_version = 4 WHERE TRUE")
	wantError(t, s.tryOnce(s.config(rec, "sharded")), "a newer Spez", "format 4")
}

// checkedSink is a sink whose check fails with the error that it points to, if any.
type checkedSink struct {
	*recorder
	fault *error
}

func (c checkedSink) Check(context.Context, string) error { return *c.fault }

func TestAStartThatFailsOnItsSinkDoesNotMigrate(t *testing.T) {
	t.Parallel()
	s := upgraded(t, "state-v1.sql")
	wantOlder := func(want bool) {
		t.Helper()
		older, err := store.Store{Client: s.Spanner, Feed: "default", Timeout: time.Minute}.IsOlder(t.Context())
		must(t, err)
		equal(t, "the state is the old replicas'", older, want)
	}
	rec, fault := &recorder{}, errors.New("there is no such topic")
	cfg := s.config(checkedSink{rec, &fault}, "backfilling", "sharded")
	wantError(t, s.tryOnce(cfg), "no such topic")
	wantOlder(true)

	fault = status.Error(codes.Unavailable, "it is away")
	oneAway := s.config(checkedSink{rec, &fault}, "backfilling", "sharded")
	oneAway.Tables[1].Sink = rec
	waiting := s.start(oneAway)
	waiting.awaitError(t, 0, "it is away")
	waiting.stop()
	wantOlder(true)

	fault = nil
	if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrRejected) {
		t.Fatalf("Run = %v, want ErrRejected", err)
	}
	wantOlder(false)
	exactlyOnce(t, rec.all(), 4)
}

func TestTiesAndHistoryOfFormat1(t *testing.T) {
	t.Parallel()
	s := upgraded(t, "state-v1-history.sql", itemsDDL(googleSQL, items), itemsDDL(googleSQL, "more"))
	cfg := s.streamConfig(s.topicSink("here"), items, "more")
	wantError(t, s.tryOnce(cfg), "no longer reads more")
	cfg.Tables, cfg.Tables[0].ExcludeColumns = cfg.Tables[:1], []string{"Pan"}
	wantError(t, s.tryOnce(cfg), "projects/p/topics/elsewhere")
	if !strings.Contains(s.stateText(), "default#ties") {
		t.Error("a replica that was refused has migrated the feed, and so stopped the old ones")
	}
	_, err := s.poller(cfg).Schema(t.Context(), items)
	must(t, err)
	day := func(n, hour int) time.Time { return time.Date(2026, 1, n, hour, 0, 0, 0, time.UTC) }
	equal(t, "gaps", s.status(s.poller(cfg)).Gaps, []poller.Gap{
		{Table: items, From: day(1, 0), To: day(1, 1), Reason: "it did not exist", Unsure: true},
		{Table: items, From: day(2, 0), Reason: "change stream changes did not watch it"},
	})
}

// Format 2 stored only a digest of the filter and the hashed columns.
func TestSettingsThatChangeWithTheUpgradeAreNotTakenOnTrust(t *testing.T) {
	t.Parallel()
	v := upgraded(t, "state-v2.sql").migrated("default")
	changed := state.Table{ID: "a", Binding: state.Binding{HashKey: "key1", Shaping: "d2", Filter: "new"}}
	s := state.Settings{Stream: "changes", Tables: []state.Table{changed, {ID: "b"}}}
	wantError(t, s.Check(v), "in the clear")
	consent, err := s.SwitchSink(v)
	must(t, err)
	v = v.With(consent)
	must(t, s.Check(v))
	equal(t, "former filters", len(s.FormerFilters(v, changed)), 1)
}
