package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestFeedsArePausedResumedAndDeleted(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.cli = s.with("SPEZ_STATE_DATABASE=positions", "SPEZ_LEASE_DURATION=3s")
	s.setUp()
	bare := s.with("SPEZ_TABLE_NAME=")
	bare.fails(1, "feeds", "pause").says("has never run")
	bare.fails(1, "rejects", "list").says("has never run")
	bare.fails(1, "status").says("has never run")
	bare.fails(2, "feeds", "delete")
	wantNone(t, bare.fails(2, "console", "--admin-token", "tooshort").says("adminToken is refused").stderr.String(), "tooshort")
	replica := s.start("run")
	s.paint("Paints", 1, 1)
	s.awaitMessages(1)
	wantAll(t, bare.ok("feeds", "pause"), "is paused")
	s.paint("Paints", 2, 2)
	wantAll(t, bare.ok("feeds", "list", "--json"), `"feed":"default@projects/`, `"state":"paused"`)
	wantAll(t, bare.ok("status"), "Paints  paused", "spez feeds resume default")
	bare.fails(1, "feeds", "delete", "default").says("stop all its replicas")
	s.expect(1)
	bare.ok("feeds", "resume", "default")
	s.awaitMessages(2)
	replica.stop()
	// This feed's source is the state database, so it is listed by its name alone.
	own := s.with("SPEZ_DB_NAME=positions")
	own.ok("setup", "--sample")
	own.ok("run", "--once")
	bare.fails(1, "feeds", "delete", "default").says("two feeds go by the name default")
	own.ok("feeds", "delete", "default")
	bare.ok("feeds", "delete", "default")
	wantNone(t, bare.ok("feeds", "list"), "default")
	s.ok("run", "--once")
	s.expect(1, 1, 2, 2)
}

func TestLongAMissingQueueIsMarkedAndHidesNothingElse(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	const columns = ` (id bigint PRIMARY KEY, "timestamp" spanner.commit_timestamp)`
	env := speztest.New(t, speztest.Config{Dialect: databasepb.DatabaseDialect_POSTGRESQL, DDL: []string{`CREATE TABLE "Kept"` + columns, `CREATE TABLE lost` + columns}})
	bare := newCLI(t, env.Environ()...).with("INSTANCE_NAME="+env.Instance, "DB_NAME="+env.Database, "SPEZ_ADMIN_ADDRESS=127.0.0.1:0")
	c := bare.with("TABLE_NAME=Kept,lost", "SPEZ_SINK=queue")
	c.ok("setup")
	c.ok("run", "--once")
	check(t, env.ApplyDDL(t.Context(), "DROP INDEX lost_queue_by_state", "DROP INDEX lost_queue_by_group", "DROP TABLE lost_queue"))
	for _, c := range []cli{c, bare} {
		var s feed.Status
		check(t, json.Unmarshal([]byte(c.fails(1, "status", "--json").stdout.String()), &s))
		if q := s.Queues; len(q) != 2 || q[0].Name != "Kept_queue" || q[0].Error != "" || !strings.Contains(q[1].Error, "does not exist") {
			t.Errorf("got %+v", q)
		}
	}
	for _, p := range []*process{c.start("run"), bare.start("console")} {
		proctest.Eventually(t, "the queue is marked", func() bool {
			return strings.Contains(fetch(t, p.adminURL()+"status.json"), `"kind":"unreadable","queue":"lost_queue"`)
		})
		page := fetch(t, p.adminURL()+"status.json")
		wantAll(t, page, `"shared_error":""`, `{"name":"Kept","feed":"default"`, `{"name":"Kept_queue","due":0`)
		wantNone(t, page, "_finished")
	}
}

func TestRejectsAreListedPastAThousand(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.ok("run", "--once")
	var rows []*spanner.Mutation
	for i := range 1003 {
		rows = append(rows, spanner.InsertMap("spez_rejects", map[string]any{"feed": "default", "table_name": []string{"paints", "zinc"}[i/1002], "event_id": fmt.Sprint(i),
			"row_key": []byte{}, "row_key_text": fmt.Sprint("ID=", i), "committed_at": time.Now(), "reason": "too large"}))
	}
	s.apply(rows...)
	wantAll(t, s.ok("status"), "and 3 more: `spez rejects list --feed-name default`", "zinc  ")
	all, one := s.ok("rejects", "list", "--json"), s.ok("rejects", "list", "--table", "paints")
	if strings.Count(all, "\n") != 1003 || strings.Count(one, " Paints ") != 1002 || strings.Contains(one, "zinc") {
		t.Errorf("got %d lines of all, and %d of one table", strings.Count(all, "\n"), strings.Count(one, "\n"))
	}
}

func TestWaitTellsOfItsOwnTimeoutWhenSpannerHangs(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.stack.Inject(speztest.Fault{Method: "StreamingRead", Stall: true})
	said := s.fails(1, "wait", "--timeout=300ms").says("no answer from Spanner")
	wantNone(t, said.stderr.String(), answerTimeout.String())
}
