package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/cmd/spez/internal/browsertest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

var pictures = flag.String("console.pictures", "", "leave screenshots of the console in this `directory`")

const (
	adminToken = "correct-horse-battery"
	// markup must be shown as it is, and only to an operator.
	markup   = `<img src=x onerror=alert(1)><b>s3cret</b>`
	longName = "InventoryAdjustmentsAwaitingReconciliationByWarehouseAndQuarter"
	notesDDL = `CREATE TABLE Notes (ID STRING(MAX), Text STRING(MAX),
		Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`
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
	wantAll(t, s.with("SPEZ_TABLE_NAME=").ok("status"), "Paints is failing since 20",
		"To do: grant the roles that `spez setup --print --feed-name default`", longName)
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
	url := s.with("SPEZ_TABLE_NAME=").start("console", "--admin-address", "127.0.0.1:0").adminURL()
	b := browsertest.Open(t, url)
	backfill := scan.start("run")
	stream.start("run")
	b.Shows("Notes in live waiting for Inks", "% of about 2,000 rows,", " left")
	looksRight(t, b, "waiting")
	wantAll(t, stream.ok("status"), "waiting for Inks")
	wantAll(t, strings.Join(strings.Fields(s.ok("feeds", "list")), " "), "default backfilling scan 1 1 ", " change stream changes 2 1 ")

	ordered := scan.with("SPEZ_FEED_NAME=ordered", "SPEZ_ORDERING_LANES=1").start("run")
	b.Shows("Paints in ordered backfilling")
	ordered.stop()

	backfill.stop()
	before := s.status().Tables[0]
	b.Shows("stopped Feed default", "No replica runs")
	b.Go(url + "#feed=default&table=Paints")
	wantNone(t, b.Shows("Details", "No replica runs"), "tableName")
	b.Go(url + "#")
	scan.start("run")
	b.Shows("Paints in default backfilling", "% of about 2,000 rows,")
	if after := s.status().Tables[0]; before.BackfillRows == 0 || after.BackfillRows < before.BackfillRows {
		t.Errorf("over a restart, the backfill went from %d rows to %d", before.BackfillRows, after.BackfillRows)
	}
}

func TestLongNoVerdictIsFalse(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newShop(t).setUp()
	longAgo := time.Now().Add(-20 * time.Second).UTC().Format(time.RFC3339)
	s.cli = s.with("SPEZ_ADMIN_ADDRESS=127.0.0.1:0", "SPEZ_GRACE_PERIOD=6s", "SPEZ_STARTING_TIMESTAMP="+longAgo)
	s.paint("Paints", 1, 1)
	var hangs atomic.Bool
	s.stack.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
		hangs.CompareAndSwap(false, publishing("Paints")(c))
		return publishing("Paints")(c)
	}})
	replica := s.with(s.stack.EnvironFor("replica")...).start("run")
	b := browsertest.Open(t, replica.adminURL())
	b.Shows("Paints")
	proctest.Eventually(t, "a batch hangs", hangs.Load)
	b.Eval(`window.seen = new Set(), new MutationObserver(() =>
		document.querySelectorAll("#verdict, .pill").forEach(e => seen.add(e.innerText))
	).observe(document, {subtree: true, childList: true, characterData: true})`)

	t.Log("a table that hangs is paused, and taken up again")
	s.ok("feeds", "pause")
	b.Shows("paused Feed default", "Paints paused")
	wantAll(t, b.Eval(`[...seen]`), "pausing")
	b.Eval("seen.clear()")
	s.ok("feeds", "resume")
	b.Shows("The destination does not answer")
	wantNone(t, b.Eval(`[...seen]`), "Healthy", "topped")

	t.Log("another replica refuses its settings")
	elsewhere := s.with("SPEZ_TOPIC=elsewhere")
	elsewhere.ok("setup")
	elsewhere.fails(1, "run")
	b.Shows("a replica exited", "switch-sink")
	exited := s.status().Time
	proctest.Eventually(t, "a renewal shows that the first replica has outlived it", func() bool {
		replicas := s.status().Replicas
		return len(replicas) == 1 && replicas[0].Renewed.After(exited)
	})

	t.Log("the lease lapses, and the replica lives")
	s.stack.Inject(speztest.Fault{Caller: "replica", Method: "Commit", Err: errAway})
	wantNone(t, b.Shows("This replica runs, and has yet to take or renew its lease"), "No replica runs", "stopped")
	b.Go(s.start("console").adminURL())
	wantNone(t, b.Shows("has lapsed: it has died, or could not reach Spanner"), "No replica runs")
	looksRight(t, b, "silent")
	replica.kill()
}
