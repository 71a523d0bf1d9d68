package poller_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller"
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
