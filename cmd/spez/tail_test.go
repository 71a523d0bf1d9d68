package main

import (
	"encoding/json"
	"strings"
	"testing"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/speztest"
)

func fleetCLI(t *testing.T, env *speztest.Env) cli {
	return newCLI(t, env.Environ()...).with("SPEZ_INSTANCE_NAME="+env.Instance, "SPEZ_DB_NAME="+env.Database, "SPEZ_TABLE_NAME=spez_fleet")
}

func TestTailPrintsSimulatedTraffic(t *testing.T) {
	t.Parallel()
	for publish, d := range map[string]databasepb.DatabaseDialect{
		"true": databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL, "false": databasepb.DatabaseDialect_POSTGRESQL,
	} {
		t.Run("pubsub="+publish, func(t *testing.T) {
			t.Parallel()
			env := speztest.New(t, speztest.Config{Dialect: d})
			spez := fleetCLI(t, env).with("SPEZ_PUBLISH_TO_PUBSUB="+publish, "SPEZ_FORMAT=binary")
			for range 2 { // the second time, it knows its own table
				if out := spez.ok("simulate", "--devices=5", "--rate=1000", "--duration=12ms"); !strings.Contains(out, "wrote 12 reports") {
					t.Errorf("simulate printed %q", out)
				}
			}
			spez.fails(1, "tail").says("does not exist")
			spez.ok("setup")
			endless, limited := spez.start("tail"), spez.start("tail", "--limit=2")
			endless.says("waiting for events")
			limited.says("waiting for events")
			spez.ok("run", "--once")

			if out := limited.exits(0).stdout.String(); strings.Count(out, "\n") != 2 {
				t.Errorf("--limit=2 printed %s", out)
			}
			out := endless.says(`"Sequence":8,`, `"Sequence":9,`, `"Sequence":10,`, `"Sequence":11,`, `"Sequence":12,`).stop().stdout.String()
			for line := range strings.Lines(out) {
				var e struct {
					ID, Table, Op string
					CommitTS      string `json:"commit_ts"`
					Row           struct{ Status, Timestamp string }
				}
				err := json.Unmarshal([]byte(line), &e)
				if err != nil || e.ID == "" || e.Table != "spez_fleet" || e.Op != "upsert" || e.Row.Status != "ok" || e.CommitTS != e.Row.Timestamp {
					t.Errorf("printed %s (%v)", line, err)
				}
			}
			for sub := range env.PubSub.SubscriptionAdminClient.ListSubscriptions(t.Context(), &pubsubpb.ListSubscriptionsRequest{Project: "projects/" + env.Project}).All() {
				if strings.Contains(sub.GetName(), "watch") {
					t.Errorf("left %s", sub.GetName())
				}
			}
		})
	}
}

func TestSimulateLeavesOthersTablesAlone(t *testing.T) {
	t.Parallel()
	env := speztest.New(t, speztest.Config{DDL: []string{`CREATE TABLE Spez_Fleet (Device INT64, Sequence INT64, Temperature FLOAT64,
		Status STRING(MAX), Detail STRING(MAX), Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (Device)`}})
	spez := fleetCLI(t, env)
	spez.fails(1, "simulate", "--duration=10ms").says("did not create it", "--table spez_fleet")
	spez.fails(2, "simulate", "--scenario=calm").says("--scenario must be one of")
	spez.fails(2, "simulate", "--scenario=large", "--rows-per-commit=1000").says("from 1 to 524")
	if n := env.Count("Commit"); n != 0 {
		t.Errorf("%d commits", n)
	}
	spez.ok("simulate", "--rate=1000", "--duration=30ms", "--rows-per-commit=30", "--table=spez_fleet")
	if env.Count("Commit") == 0 {
		t.Error("wrote nothing to the table that was named")
	}
}
