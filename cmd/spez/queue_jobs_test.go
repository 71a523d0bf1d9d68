package main

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

const pushSecret = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="

func TestQueueCommandsForJobs(t *testing.T) {
	c, q := queueCLI(t)
	lines := `{"key":"a","kind":"email","payload":{"n": 12345678901234567890},"if_exists":"skip"}
{"key":"a","payload":"again","if_exists":"skip"}
{"key":"b","payload":"old","delay":"1h"}
{"key":"b","payload":"new","delay":"1h","if_exists":"replace"}`
	c.input(lines).printsUntimed(`{"key":"a","new":true}
{"key":"a","new":false}
{"key":"b","new":true}
{"key":"b","new":false,"replaced":true}
`, "queue", "send", "jobs", "--keys")
	wantAll(t, c.ok("queue", "get", "jobs", "a"), `"kind":"email"`, `"payload":"{\"n\": 12345678901234567890}"`, `"state":"due"`)
	first := c.start("queue", "list", "jobs", "--limit", "1").exits(0)
	_, cursor, _ := strings.Cut(strings.TrimSpace(first.stderr.String()), "--after ")
	wantAll(t, first.stdout.String()+c.ok("queue", "list", "jobs", "--after", cursor), `"key":"a"`, `"payload":"new"`)

	wantAll(t, c.ok("queue", "limit", "jobs", "--rate", "100/m", "--in-flight", "3"), "100 in 1m0s", "at most 3")
	c.ok("queue", "keep", "jobs", "1h")
	wantAll(t, c.ok("queue", "pause", "jobs"), "paused", "at most 3")
	c.printsUntimed("", "queue", "receive", "jobs", "--once")
	c.ok("queue", "resume", "jobs")
	c.fails(1, "queue", "cancel", "jobs", "a", "a", "unknown").says("jobs cancelled: 1", "1 of the keys")
	c.printsUntimed("jobs made due: 1\n", "queue", "retry", "jobs", "b")
	c.printsUntimed(`{"key":"b","payload":"new"}`+"\n", "queue", "receive", "jobs", "--once")
	wantAll(t, c.ok("queue", "list", "jobs", "--state", "finished"), `"key":"b"`, `"worker":`)
	if got, err := q.Controls(t.Context()); err != nil || got != (queue.Controls{Rate: 100, Per: time.Minute, InFlight: 3, Keep: time.Hour}) {
		t.Errorf("%+v, %v", got, err)
	}

	wantAll(t, c.ok("queue", "schedule", "jobs", "report", "--cron", "0 6 1 1 *", "--time-zone", "Asia/Tokyo", "--payload", "{}"), "-01-01T06:00:00+09:00")
	wantAll(t, c.ok("queue", "schedules", "jobs"), `"key":"report"`, `"time_zone":"Asia/Tokyo"`, `"payload":"{}"`)
	fired := strings.TrimSpace(c.ok("queue", "fire", "jobs", "report"))
	wantAll(t, c.ok("queue", "schedules", "jobs"), `"last_fired":`)
	c.printsUntimed("1\n", "queue", "list", "jobs", "--key-prefix", "report@", "--count")
	c.fails(1, "queue", "wait", "jobs", fired, "--timeout", "200ms").says("has not ended after 200ms")
	c.fails(1, "queue", "wait", "jobs", "a").says("the job is cancelled")
	wantAll(t, c.ok("queue", "wait", "jobs", "b"), `"state":"finished"`)
	receiver := c.start("queue", "receive", "jobs")
	proctest.Eventually(t, "the worker", func() bool { return strings.Contains(c.ok("queue", "workers", "jobs"), `"kinds":null`) })
	receiver.stop()
	c.printsUntimed("schedules removed: 1\n", "queue", "unschedule", "jobs", "report")
	c.fails(2, "queue", "get", "jobs").says("spez queue get NAME KEY")
}

func TestQueueCommandsForTenants(t *testing.T) {
	c, _ := queueCLI(t)
	c.input(`{"key":"a","tenant":"acme","payload":""}`).ok("queue", "send", "jobs")
	wantAll(t, c.ok("queue", "tenants", "jobs"), `{"tenant":"acme","oldest_due_seconds":`)
	wantAll(t, c.ok("queue", "list", "jobs", "--tenant", "acme"), `"tenant":"acme"`)
	c.ok("queue", "limit", "jobs", "--per-tenant", "--rate", "5/s", "--in-flight", "2")
	wantAll(t, c.ok("queue", "limit", "jobs", "--tenant", "acme", "--in-flight", "9"), "rate           no limit",
		"each tenant    rate 5 in 1s, in flight at most 2", `"acme": rate 5 in 1s, in flight at most 9`)
	c.fails(2, "queue", "limit", "jobs", "--tenant", "", "--rate", "1").says("needs a name")
	wantNone(t, c.ok("queue", "limit", "jobs", "--tenant", "acme", "--reset"), "acme")
}

func TestParseRate(t *testing.T) {
	for text, want := range map[string]time.Duration{"20": time.Second, "20/s": time.Second, "20/min": time.Minute, "20/10s": 10 * time.Second, "20/0s": 0, "0.5/s": 0, "-1": 0, "": 0} {
		if n, per, err := parseRate(text); per != want || (err == nil) != (n == 20) {
			t.Errorf("%q is %d in %v, %v", text, n, per, err)
		}
	}
}

func TestTailShowsJobs(t *testing.T) {
	c, q := queueCLI(t)
	tail := c.start("tail", "--queue", "jobs", "--limit", "1").says("waiting for events")
	if err := q.Send(t.Context(), queue.Message{Key: "a", Payload: []byte("hello")}); err != nil {
		t.Fatal(err)
	}
	wantAll(t, tail.exits(0).stdout.String(), `{"key":"a","payload":"hello"`)
}

func TestPushActsOnEachAnswer(t *testing.T) {
	c, q := queueCLI(t)
	verifier, _ := standardwebhooks.NewWebhook(pushSecret)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var job queueline.Line
		if err := verifier.Verify(body, r.Header); err != nil || json.Unmarshal(body, &job) != nil || job.Attempts != 1 {
			t.Errorf("%s: %v", body, err)
		}
		if job.Key == "snoozed" {
			w.Header().Set("Retry-After", "600")
		}
		w.WriteHeader(map[string]int{"acked": 204, "buried": 422, "snoozed": 429, "failed": 500}[job.Key])
	}))
	defer server.Close()
	if err := q.Send(t.Context(), queue.Message{Key: "snoozed"}, queue.Message{Key: "acked"}, queue.Message{Key: "buried"}, queue.Message{Key: "failed"}); err != nil {
		t.Fatal(err)
	}
	c.fails(2, "queue", "push", "jobs", "--url", server.URL).says("webhookSecret")
	c.with("SPEZ_WEBHOOK_SECRET="+pushSecret).ok("queue", "push", "jobs", "--url", server.URL+"/hidden", "--once", "--concurrency", "1", "--max-attempts", "1")
	jobs, _, err := q.List(t.Context(), queue.ListOptions{})
	for _, j := range jobs {
		text, _ := json.Marshal(j)
		wantNone(t, string(text), "hidden")
		wantAll(t, string(text), map[string][]string{"snoozed": {`"delayed","Attempts":0`}, "buried": {`"dead"`, "422"}, "failed": {`"dead"`, "500"}}[j.Key]...)
	}
	if err != nil || len(jobs) != 3 {
		t.Errorf("%+v, %v", jobs, err)
	}
}

func TestLongNodeExample(t *testing.T) {
	proctest.Long(t)
	dir, _ := filepath.Abs("../../examples/node")
	if _, err := os.Stat(dir + "/node_modules"); err != nil && os.Getenv("CI") == "" {
		t.Skip("needs Node.js, and `npm ci` in examples/node")
	}
	t.Parallel()
	env := speztest.New(t, speztest.Config{DDL: []string{"CREATE TABLE Orders (ID STRING(MAX) NOT NULL, Item STRING(MAX)) PRIMARY KEY (ID)"}})
	c := newCLI(t, env.Environ()...).with("SPEZ_INSTANCE_NAME="+env.Instance, "SPEZ_DB_NAME="+env.Database, "SPEZ_WEBHOOK_SECRET="+pushSecret)
	c.ok("queue", "create", "jobs")
	statement, err := os.ReadFile(dir + "/send.sql")
	if want := c.ok("queue", "sql", "jobs"); err != nil || strings.TrimSpace(string(statement)) != strings.TrimSpace(want) {
		t.Fatalf("send.sql should be:\n%s%v", want, err)
	}
	environ := append(env.Environ(), "SPEZ_WEBHOOK_SECRET="+pushSecret, "PORT=0", "METADATA_SERVER_DETECTION=none", "SPANNER_DISABLE_BUILTIN_METRICS=true")
	handler := proctest.Start(t, environ, "node", dir+"/handle.js")
	for _, want := range []string{"placed order-1", "already exists"} { // the second fails on the order's key, and must take its job with it
		ctx, cancel := context.WithTimeout(t.Context(), proctest.Patience)
		checkout := exec.CommandContext(ctx, "node", dir+"/checkout.js", env.Spanner.DatabaseName(), "order-1", "teapot")
		checkout.Env = environ
		out, _ := checkout.CombinedOutput()
		cancel()
		wantAll(t, string(out), want)
	}
	handler.Await("listening")
	c.ok("queue", "push", "jobs", "--once", "--url", strings.Fields(handler.Stdout())[2])
	if handler.Await("shipping"); strings.Count(handler.Stdout(), "shipping a teapot for order-1") != 1 {
		t.Errorf("the handler printed:\n%s", handler.Stdout())
	}
	wantNone(t, c.ok("queue", "list", "jobs"), "key")
}
