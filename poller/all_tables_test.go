package poller_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

// changesOf returns each distinct event but snapshots as "table op ID", in order.
func changesOf(events []seen) (all []string) {
	for _, e := range events {
		if e.Op != "snapshot" {
			all = append(all, fmt.Sprint(e.Table, " ", e.Op, " ", e.row["ID"]))
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func TestLongAllTablesFollowsNewAndDroppedTables(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := newStack(t, speztest.Config{Dialect: postgreSQL}), &recorder{}
	cfg, quote := s.streamConfig(rec, poller.AllTables), dialect.Dialect(postgreSQL).Quote
	cfg.LeaseDuration = 2 * time.Second
	p := s.start(cfg)
	s.start(cfg)
	s.awaitStatus(p.Poller, "a feed of no tables has begun", func(status poller.Status) bool { return len(status.Units) > 0 })

	jobs, err := queue.DDL(postgreSQL, "jobs")
	must(t, err)
	s.ddl(append(jobs, itemsDDL(postgreSQL, quote("Orders")), itemsDDL(postgreSQL, quote("Brief")))...)
	q, err := queue.New(queue.Config{Client: s.Spanner, Name: "jobs"})
	must(t, err)
	must(t, q.Send(t.Context(), queue.Message{Payload: []byte("secret")}))
	s.apply(item("Orders", 1, "a"), item("Brief", 2, "a"))
	s.ddl("DROP TABLE " + quote("Brief"))
	s.apply(item("Orders", 3, "a"))
	must(t, p.Wait(t.Context(), time.Time{}))
	equal(t, "changes", changesOf(rec.all()), []string{"Brief insert 2", "Orders insert 1", "Orders insert 3"})

	s.awaitStatus(p.Poller, "the dropped table is reported", func(status poller.Status) bool {
		return len(status.Gaps) == 1 && status.Gaps[0].Table == "Brief" && status.Gaps[0].To.IsZero()
	})
	tables, err := p.Tables(t.Context())
	must(t, err)
	equal(t, "tables", tables, []string{"Orders"})
	equal(t, "the first table's progress", p.Progress()[0].Table, "Orders")
	equal(t, "whether it has the dropped table's error", strings.Contains(p.Progress()[0].LastError, "Brief"), false)

	must(t, p.Feed().SwitchSource(t.Context()))
	s.apply(item("Orders", 4, "a"))
	must(t, p.Wait(t.Context(), time.Time{}))
	status := s.status(p.Poller)
	equal(t, "tables and gaps after the switch", fmt.Sprint(status.Tables, status.Gaps), "[Orders] []")
}

func TestLongAllTablesSnapshotsATableThatTheStreamComesToWatch(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Later"), createStream(googleSQL, "changes", items, "NEW_VALUES"))
	s.apply(item(items, 1, "a"), item("Later", 2, "a"))
	rec := &recorder{}
	cfg := s.streamConfig(rec, poller.AllTables, items)
	cfg.Snapshot, cfg.LeaseDuration, cfg.Tables[1].ExcludeColumns = true, time.Second, []string{"Color"}
	p := s.start(cfg)
	must(t, p.Wait(t.Context(), time.Time{}))
	equal(t, "the row of the one watched table, without its colour", fmt.Sprint(column(rec.all(), "ID"), column(rec.all(), "Color")), "[1] []")
	s.ddl("ALTER CHANGE STREAM changes SET FOR ALL")
	proctest.Eventually(t, "the other table's snapshot", func() bool {
		return slices.ContainsFunc(rec.all(), func(e seen) bool { return e.Table == "Later" && e.Op == "snapshot" && e.row["Color"] == "blue" })
	})
}

func TestLongAllTablesSendsTheLastChangesOfATableDroppedDuringAStop(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Cards"), createStream(googleSQL, "changes", "ALL", "NEW_ROW")), &recorder{}
	cfg := s.streamConfig(rec, poller.AllTables, "Cards")
	cfg.Tables[1].ExcludeColumns = []string{"Color"}
	s.once(cfg)
	s.ddl(itemsDDL(googleSQL, "Unseen"))
	s.apply(item("Cards", 1, "a"), item("Unseen", 2, "a"))
	s.apply(spanner.Update("Cards", []string{"ID", "Color"}, []any{1, "red"}))
	s.ddl("DROP TABLE Cards", "DROP TABLE Unseen")
	if err := s.tryOnce(cfg); err == nil || !strings.Contains(err.Error(), "table Cards does not exist") {
		t.Fatalf("with an entry for a dropped table: %v", err)
	}
	cfg.Tables, cfg.Snapshot = cfg.Tables[:1], true
	if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrGap) {
		t.Fatalf("the dropped tables were not reported: %v", err)
	}
	equal(t, "changes", changesOf(rec.all()), []string{"Cards insert 1", "Cards update 1", "Unseen insert 2"})
	for _, e := range rec.all() {
		equal(t, "whether a row of "+e.Table+" has a colour", e.row["Color"] != "", e.Table == "Unseen")
	}
}

func TestLongAllTablesStopsAtAChangeThatCannotBeDescribed(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := itemsStack(t, googleSQL, createStream(googleSQL, "changes", "ALL", "NEW_ROW")), &recorder{}
	cfg := s.streamConfig(rec, poller.AllTables)
	s.ddl(itemsDDL(googleSQL, "Unseen"))
	s.apply(item("Unseen", 1, "a"))
	s.ddl("DROP TABLE Unseen")
	s.apply(item(items, 2, "a"))
	s.expireVersions()
	if err := s.tryOnce(cfg); err == nil || !strings.Contains(err.Error(), "run `spez switch-source` to do without") {
		t.Fatalf("got %v", err)
	}
	must(t, s.poller(cfg).Feed().SwitchSource(t.Context()))
	s.once(cfg)
	equal(t, "changes", changesOf(rec.all()), []string{items + " insert 2"})
}

func TestLongARemovedTableThatComesBackGetsAGap(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Cards"), createStream(googleSQL, "changes", "ALL", "NEW_ROW"))
	cfg := s.streamConfig(&recorder{}, poller.AllTables)
	s.once(cfg)
	s.ddl("DROP TABLE Cards")
	must(t, s.poller(cfg).Feed().SwitchSource(t.Context()))
	s.once(cfg)
	s.ddl(itemsDDL(googleSQL, "Cards"))
	written, err := s.Spanner.Apply(t.Context(), []*spanner.Mutation{item("Cards", 1, "a")})
	must(t, err)
	wantError(t, s.tryOnce(cfg), "no longer reads cards")
	must(t, s.poller(cfg).Feed().SwitchSource(t.Context()))
	_ = s.tryOnce(cfg) // it may end by telling of the gap
	if gaps := s.status(s.poller(cfg)).Gaps; len(gaps) == 0 || gaps[0].From.IsZero() || gaps[0].From.After(written) || gaps[0].To.Before(written) {
		t.Errorf("got %+v, want a gap around %v", gaps, written)
	}
}
