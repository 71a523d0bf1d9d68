package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/cmd/spez/internal/browsertest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

var pictures = flag.String("console.pictures", "", "leave screenshots of the console in this `directory`")

const (
	adminToken = "correct-horse-battery"
	// markup must be shown as it is, and only to an operator.
	markup   = `<img src=x onerror=alert(1)><b>s3cret</b>`
	longName = "InventoryAdjustmentsAwaitingReconciliationByWarehouseAndQuarter"
	notesDDL = `CREATE TABLE Notes (ID STRING(MAX), Score BYTES(MAX), Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`
)

// looksRight checks the page at a desktop's width and a phone's, in both colour schemes.
func looksRight(t *testing.T, b *browsertest.Tab, name string) {
	t.Helper()
	colours := map[string]bool{}
	for _, look := range []struct {
		scheme string
		width  int64
	}{{"dark", 360}, {"light", 360}, {"dark", 880}, {"light", 1180}} {
		b.Scheme(look.scheme)
		b.Size(look.width, 700)
		colours[b.Eval("getComputedStyle(document.body).backgroundColor")] = true
		if cut := b.Eval(`[...document.querySelectorAll("td, td *, dd, p, h1, button, .tile, .pill")].filter(e =>
			e.getBoundingClientRect().right > (e.closest("section") ?? document.body).getBoundingClientRect().right + 1).map(e => e.textContent).join() || "nothing"`); cut != "nothing" {
			t.Errorf("%s at %d pixels cuts off %q", name, look.width, cut)
		}
		if *pictures != "" {
			check(t, os.WriteFile(filepath.Join(*pictures, fmt.Sprintf("%s-%s-%d.png", name, look.scheme, look.width)), b.Screenshot(), 0o600))
		}
	}
	if clean := b.Eval(`!document.querySelector("img, b") && performance.getEntriesByType("resource").every(r => r.name.startsWith(location.origin))`); clean != "true" || len(colours) != 2 {
		t.Errorf("%s: only its own markup and requests: %s; backgrounds: %v", name, clean, colours)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func publishing(table string) func(speztest.Call) bool {
	return func(c speztest.Call) bool {
		req, ok := c.Request.(*pubsubpb.PublishRequest)
		return ok && strings.HasSuffix(req.GetTopic(), "/"+table)
	}
}

func TestLongEveryViewTellsOfAReplicasFaults(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newShop(t, strings.Replace(paintsDDL, "Paints", longName, 1))
	s.cli = s.with("SPEZ_TABLE_NAME=Paints,"+longName, "SPEZ_CHECKPOINT_INTERVAL=300ms", "SPEZ_POLL_RATE=300", "SPEZ_ADMIN_ADDRESS=127.0.0.1:0", "SPEZ_GRACE_PERIOD=5m")
	s.setUp()
	replicas := map[byte]*process{}
	for _, name := range []string{"a", "b"} {
		replicas[name[0]] = s.with(s.stack.EnvironFor(name)...).start("run", "--replica-name", name+"-capture-7d9f8b6c5d-x2x4q")
	}
	b := browsertest.Open(t, replicas['a'].adminURL())
	b.Shows("Healthy", "x2x4q", "b-capture", "a-capture")
	var owner, other byte
	proctest.Eventually(t, "each replica has a table", func() bool {
		st := s.status()
		owners := slices.Concat(st.Tables[0].Owners, st.Tables[1].Owners, []string{"?", "?"})
		owner, other = owners[0][0], owners[1][0]
		return owner+other == 'a'+'b'
	})
	url := replicas[other].adminURL()
	b.Go(url)

	end := s.stack.Inject(speztest.Fault{Match: publishing("Paints"), Err: status.Error(codes.PermissionDenied, markup)})
	s.paint("Paints", 1, 3)
	b.Shows("Failing", "failing Paints since", "Sending fails with PermissionDenied", "To do: Grant the roles")
	wantAll(t, s.with("SPEZ_TABLE_NAME=").ok("status"), "Paints is failing since 20", "To do: grant the roles", longName)
	wantAll(t, fetch(t, url+"status.json"), `"failing":true`, `"state":"failing"`, `"stale":false`, `"time":"20`)
	replicas[owner].says("s3cret")
	wantNone(t, b.Text()+fetch(t, replicas[owner].adminURL()+"status.json")+fetch(t, replicas[owner].adminURL()+"api/view?feed=default&table=Paints"), "s3cret")
	looksRight(t, b, "failing")

	b.Eval(`getSelection().selectAllChildren(document.querySelector(".what"))`)
	age := b.Eval(`document.querySelector("time").innerText`)
	b.Until("the page has refreshed", func() bool { return b.Eval(`document.querySelector("time").innerText`) != age })
	if got := b.Eval("getSelection()"); got != "Sending fails with PermissionDenied." {
		t.Errorf("after a refresh, the selection is %q", got)
	}

	var ended, hangs atomic.Bool
	s.stack.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
		hangs.CompareAndSwap(false, ended.Load() && publishing("Paints")(c))
		return publishing("Paints")(c)
	}})
	end()
	ended.Store(true)
	proctest.Eventually(t, "a batch hangs, for which a stop will wait", hangs.Load)
	b.Use("Paints")
	b.Shows("topics/Paints", "Color STRING(MAX)", "scan", "Sent up to")
	looksRight(t, b, "table")
	check(t, replicas[owner].cmd.Process.Signal(syscall.SIGTERM))
	b.Use("‹ Overview")
	b.Shows(" stopping 1 ")
	replicas[owner].kill()
	b.Shows("The destination does not answer", "on "+string(other)+"-capture")

	s.stack.Inject(speztest.Fault{Caller: string(other), Match: func(c speztest.Call) bool { return c.Database != "" }, Err: status.Error(codes.PermissionDenied, "no")})
	b.Shows("The stored state cannot be read", "What you see is from", "Storing positions fails")
	wantAll(t, fetch(t, url+"status.json"), `"stale":true`)
	replicas[other].kill()
	b.Shows("No answer from this process. What you see is from")
	looksRight(t, b, "dead")
}

func TestLongConsoleShowsWaitsAndBackfills(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newShop(t, notesDDL, strings.Replace(paintsDDL, "Paints", "Inks", 1))
	s.cli = s.with("SPEZ_LEASE_DURATION=3s", "SPEZ_CHECKPOINT_INTERVAL=300ms", "SPEZ_GRACE_PERIOD=10ms")
	stream, scan := s.with("SPEZ_FEED_NAME=live", "SPEZ_CHANGE_STREAM=changes", "SPEZ_TABLE_NAME=Inks,Notes"), s.with("SPEZ_RECORD_LIMIT=2", "SPEZ_ORDERING_LANES=2")
	s.paint("Paints", 1, 2000)
	stream.ok("setup")
	scan.ok("setup")
	s.stack.Inject(speztest.Fault{Match: publishing("Paints"), Delay: 400 * time.Millisecond})
	s.stack.Inject(speztest.Fault{Match: publishing("Inks"), Stall: true})
	s.paint("Inks", 1, 1)
	b := browsertest.Open(t, s.with("SPEZ_TABLE_NAME=").start("console", "--admin-address", "127.0.0.1:0").adminURL())
	backfill := scan.start("run")
	stream.start("run")
	b.Shows("Notes in live waiting for Inks", "% of about 2,000 rows,", " left")
	looksRight(t, b, "waiting")
	wantAll(t, stream.ok("status"), "waiting for Inks")
	wantAll(t, strings.Join(strings.Fields(s.ok("feeds", "list")), " "), "default backfilling scan 1 1 ", " change stream changes 2 1 ")

	backfill.stop()
	before := s.status().Tables[0]
	b.Shows("stopped Feed default", "No replica runs")
	scan.start("run")
	b.Shows("Paints in default backfilling", "% of about 2,000 rows,")
	if after := s.status().Tables[0]; before.BackfillRows == 0 || after.BackfillRows < before.BackfillRows {
		t.Errorf("over a restart, the backfill went from %d rows to %d", before.BackfillRows, after.BackfillRows)
	}
}

func TestLongAnOperatorActsInTheConsole(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, ctx := newShop(t, notesDDL), t.Context()
	s.cli = s.with("SPEZ_TABLE_NAME=Notes", "SPEZ_ADMIN_ADDRESS=127.0.0.1:0", "SPEZ_LEASE_DURATION=3s", "SPEZ_CHECKPOINT_INTERVAL=300ms", "SPEZ_POLL_RATE=300")
	s.ok("setup")
	note := func(id string, score []byte) *spanner.Mutation {
		return spanner.InsertOrUpdateMap("Notes", map[string]any{"ID": id, "Score": score, "Timestamp": spanner.CommitTimestamp})
	}
	s.apply(note(markup, tooLargeInJSON), note("mended", tooLargeInJSON))
	q := troubledQueue(t, s)
	readOnly := s.start("run")
	console := s.with("SPEZ_ADMIN_TOKEN=" + adminToken).start("console")

	b := browsertest.Open(t, readOnly.adminURL()+"#rejects=default")
	b.Shows("2 rejected rows", "only once adminToken is set")
	b.Go(console.adminURL() + "#queue=jobs")
	b.Shows("Dead 2", "Delayed 2", "@daily", "Sign in to see messages")
	for _, path := range []string{"status.json", "api/view?feed=default&table=Notes", "api/schedules?queue=jobs"} {
		wantNone(t, fetch(t, console.adminURL()+path), "s3cret", "mended")
	}
	b.Use("Sign in")
	b.Type("wrong\r")
	b.Shows("not accepted")
	b.Eval(`document.querySelector("dialog input").select()`)
	b.Type(adminToken + "\r")

	b.Use("dead " + markup[:4])
	b.Shows("Payload "+markup+`\u{202e}`, "declined "+markup, "tick "+markup)
	looksRight(t, b, "queue")
	b.Use("Purge")
	b.Use("Go back")
	for _, steps := range [][]string{{"Redrive"}, {"later 1", "Retry"}, {"later 2", "Cancel", "Cancel the"}, {"Dead", "Purge all", "Purge"}, {"Pause queue", "Pause"}} {
		b.Eval(`document.querySelectorAll("details").forEach(d => d.open &&= ` + fmt.Sprint(len(steps) == 1) + `), toast("")`)
		for _, step := range steps {
			b.Use(step)
		}
		b.Until("it is done", func() bool { return strings.HasSuffix(b.Eval(`document.querySelector("#toast").innerText`), ".") })
	}
	stats, err1 := q.Stats(ctx)
	controls, err2 := q.Controls(ctx)
	if check(t, errors.Join(err1, err2)); stats.Due != 2 || stats.Delayed+stats.Dead != 0 || !controls.Paused {
		t.Errorf("the queue has %+v and %+v", stats, controls)
	}
	b.Use("Resume queue")
	b.Shows("Pause queue")

	b.Use("‹ Overview")
	b.Use("Pause feed")
	b.Use("Pause")
	b.Shows("Notes paused")
	s.apply(note("mended", nil))
	b.Use("2 rejected rows")
	b.Shows(markup, "mended", " bytes")
	looksRight(t, b, "rejects")
	b.Use("Resend all")
	b.Use("Resend")
	b.Shows("Cleared: 1.", "is still rejected", "1 rejected row ")
	b.Use("Dismiss all")
	b.Use("Dismiss")
	b.Shows("Dismissed: 1.", "There are none")
	b.Use("‹ Overview")
	b.Use("Resume feed")
	b.Shows("Healthy", "Notes running")
	for _, verb := range []string{"redrive", "retry", "cancel", "purge", "pause", "resume", "resend", "dismiss"} {
		console.says("action=" + verb)
	}
	wantNone(t, console.stop().stderr.String(), adminToken, "declined")
}

// troubledQueue makes a queue with two dead letters, two delayed messages and a schedule.
func troubledQueue(t *testing.T, s *shop) *queue.Queue {
	ctx := t.Context()
	check(t, queue.Create(ctx, s.stack.Admin, s.stack.Spanner, "jobs"))
	q, err := queue.New(queue.Config{Client: s.stack.Spanner, Name: "jobs", Logger: slog.New(slog.DiscardHandler)})
	check(t, err)
	check(t, q.Send(ctx, queue.Message{Key: "dead " + markup, Payload: []byte(markup + "\u202e")}, queue.Message{Key: "dead too", Payload: []byte{0xff}},
		queue.Message{Key: "later 1", Delay: time.Hour}, queue.Message{Key: "later 2", Delay: time.Hour}))
	r, err := q.NewReceiver(queue.ReceiverConfig{Once: true})
	check(t, err)
	check(t, r.Run(ctx, func(context.Context, *queue.Delivery) error { return queue.Permanent(errors.New("declined " + markup)) }))
	check(t, q.Schedule(ctx, queue.Schedule{Key: "tick " + markup, Cron: "@daily"}))
	return q
}
