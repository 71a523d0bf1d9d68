package poller_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func TestBadConfigIsRefusedByName(t *testing.T) {
	t.Parallel()
	for want, spoil := range map[string]func(*poller.Config){
		"Config.Source":        func(c *poller.Config) { c.Source = nil },
		"Config.Tables":        func(c *poller.Config) { c.Tables = nil },
		"Config.Feed":          func(c *poller.Config) { c.Feed = "a@b" },
		"Config.Snapshot":      func(c *poller.Config) { c.Snapshot = true },
		"Config.LeaseDuration": func(c *poller.Config) { c.LeaseDuration = time.Millisecond },
		"listed twice":         func(c *poller.Config) { c.Tables = append(c.Tables, poller.Table{Name: "ORDERS"}) },
		"Table.Name":           func(c *poller.Config) { c.Tables[0].Name = "a`; DROP TABLE b" },
		"Table.OrderingLanes":  func(c *poller.Config) { c.Tables[0].OrderingLanes = -1 },
		"Table.IncludeColumns": func(c *poller.Config) {
			c.Tables[0].IncludeColumns, c.Tables[0].ExcludeColumns = []string{"a"}, []string{"b"}
		},
		"unknown format": func(c *poller.Config) { c.Tables[0].Format = "xml" },
	} {
		cfg := poller.Config{Source: &spanner.Client{}, Tables: []poller.Table{{Name: "Orders"}}}
		spoil(&cfg)
		_, err := poller.New(cfg)
		wantError(t, err, want)
	}
}

func TestBadSetUpNamesCauseAndFix(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "CREATE TABLE bare (ID INT64, Timestamp TIMESTAMP) PRIMARY KEY (ID)")
	empty, err := s.NewDatabase(t.Context(), googleSQL)
	must(t, err)
	for _, c := range []struct {
		spoil func(*poller.Config)
		want  []string
	}{
		{func(c *poller.Config) { c.Tables[0].Name = "nope" }, []string{"table nope does not exist", "tableName"}},
		{func(c *poller.Config) { c.Tables[0].TimestampColumn = "At" }, []string{"has no column At", "one that is: Timestamp"}},
		{func(c *poller.Config) { c.Tables[0].Name = "bare" }, []string{"not a commit timestamp", "ALTER TABLE `bare` ADD COLUMN"}},
		{func(c *poller.Config) { c.Tables[0].ExcludeColumns = []string{"Colour"} }, []string{"has no column Colour"}},
		{func(c *poller.Config) { c.Tables[0].ShardIndex = "nope" }, []string{"cannot be scanned by index nope"}},
		{func(c *poller.Config) { c.State = empty }, []string{"is missing from", "spez setup"}},
		{func(c *poller.Config) { c.ChangeStream = "nope" }, []string{"change stream nope does not exist", "spez setup"}},
		{func(c *poller.Config) { c.Sink = newSink(t, s.Env, "pubsub") }, []string{"topics/" + items + " does not exist", "spez setup"}},
		{func(c *poller.Config) { c.Sink = newSink(t, s.Env, "queue") }, []string{"queue " + items + "_queue does not exist", "spez setup"}},
	} {
		cfg := s.config(&recorder{})
		c.spoil(&cfg)
		wantError(t, s.poller(cfg).Run(t.Context()), c.want...)
		var found []string
		for _, f := range s.poller(cfg).Check(t.Context()) {
			found = append(found, f.Problem, f.Fix)
		}
		wantError(t, errors.New(strings.Join(found, ": ")), c.want...)
	}
	equal(t, "findings of a sound set-up", s.poller(s.config(&recorder{})).Check(t.Context()), nil)
	if found := s.poller(s.config(&recorder{}, strings.ToUpper(items))).Check(t.Context()); !strings.Contains(fmt.Sprint(found), "spells it "+items) {
		t.Errorf("findings of a name in capitals: %v", found)
	}
}

func TestOnceFinishesTheTablesThatItCan(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.put(0, 3, 3, "a")
	rec := &recorder{}
	wantError(t, s.tryOnce(s.config(rec, "nope", items)), "table nope does not exist")
	exactlyOnce(t, rec.all(), 3)
}

// The fixture is state as the first release stored it. Never edit it.
func TestStateOfFormat1(t *testing.T) {
	t.Parallel()
	script, err := os.ReadFile("testdata/state-v1.sql")
	must(t, err)
	var ddl, dml []string
	for statement := range strings.SplitSeq(strings.TrimSpace(string(script)), ";\n") {
		if strings.HasPrefix(statement, "CREATE") {
			ddl = append(ddl, statement)
		} else {
			dml = append(dml, strings.TrimSuffix(statement, ";"))
		}
	}
	s := stack{speztest.New(t, speztest.Config{DDL: ddl}), t}
	s.exec(dml...)
	must(t, poller.Create(t.Context(), s.Admin, s.Spanner))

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

	s.exec("UPDATE spez_feeds SET format_version = 3 WHERE TRUE")
	wantError(t, s.tryOnce(s.config(rec, "sharded")), "a newer Spez", "format 3")
}

// The fixture is a feed's ties and history as they were first stored. Never edit it.
func TestTiesAndHistoryOfFormat1(t *testing.T) {
	t.Parallel()
	script, err := os.ReadFile("testdata/state-v1-history.sql")
	must(t, err)
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "more"))
	s.exec(string(script))
	cfg := s.streamConfig(s.topicSink("here"), items, "more")
	wantError(t, s.tryOnce(cfg), "no longer reads more")
	cfg.Tables, cfg.Tables[0].ExcludeColumns = cfg.Tables[:1], []string{"Pan"}
	wantError(t, s.tryOnce(cfg), "projects/p/topics/elsewhere")
	_, err = s.poller(cfg).Schema(t.Context(), items)
	must(t, err)
	day := func(n, hour int) time.Time { return time.Date(2026, 1, n, hour, 0, 0, 0, time.UTC) }
	equal(t, "gaps", s.status(s.poller(cfg)).Gaps, []poller.Gap{
		{Table: items, From: day(1, 0), To: day(1, 1), Reason: "it did not exist", Unsure: true},
		{Table: items, From: day(2, 0), Reason: "change stream changes did not watch it"},
	})
}
