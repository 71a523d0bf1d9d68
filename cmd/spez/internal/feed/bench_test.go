package feed

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/browsertest"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

const benchToken = "0123456789abcdef"

// served is a console over a feed that has really run, and a queue.
type served struct {
	b     *testing.B
	env   *speztest.Env
	store *Console
	url   string
	stop  func()
}

func serveConsole(b *testing.B, tables, messages int) served {
	must := func(err error) {
		b.Helper()
		if err != nil {
			b.Fatal(err)
		}
	}
	quiet := slog.New(slog.DiscardHandler)
	cfg := poller.Config{Once: true, LeaseDuration: time.Minute, Logger: quiet, Sink: poller.SinkFunc(func(context.Context, poller.Batch) error { return nil })}
	var ddl []string
	for i := range tables {
		ddl = append(ddl, fmt.Sprintf("CREATE TABLE Table%d (ID INT64, Name STRING(MAX), Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)", i))
		cfg.Tables = append(cfg.Tables, poller.Table{Name: fmt.Sprint("Table", i), PollInterval: time.Hour})
	}
	// The emulator's every call slows with the tables of its database, so the source is apart.
	env := speztest.New(b, speztest.Config{DDL: poller.DDL(0)})
	cfg.Source, cfg.State = speztest.New(b, speztest.Config{DDL: ddl}).Spanner, env.Spanner
	p, err := poller.New(cfg)
	must(err)
	must(p.Run(b.Context()))
	must(queue.Create(b.Context(), env.Admin, env.Spanner, "jobs"))
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: "jobs"})
	must(err)
	for some := range slices.Chunk(slices.Repeat([]queue.Message{{Payload: []byte(`{"order":1}`)}}, messages), 50) { // the emulator is slow at large commits
		must(q.Send(b.Context(), some...))
	}

	store := NewConsole(env.Spanner, nil)
	server, err := admin.New(admin.Config{Address: "127.0.0.1:0", Token: benchToken, Store: store, Logger: quiet})
	must(err)
	ctx, cancel := context.WithCancel(b.Context())
	var wg sync.WaitGroup
	wg.Go(func() { _ = server.Run(ctx) }) // if it fails, so does the next request
	s := served{b, env, store, server.URL(), func() { cancel(); wg.Wait() }}
	b.Cleanup(s.stop)
	proctest.Eventually(b, "the console has read it all", func() bool {
		view := s.get("api/view")
		return strings.Contains(view, fmt.Sprintf(`"tables":%d,`, tables)) && strings.Contains(view, fmt.Sprintf(`"name":"jobs","due":%d,`, min(messages, countCap)))
	})
	return s
}

func (s served) get(path string) string {
	req, _ := http.NewRequestWithContext(s.b.Context(), http.MethodGet, s.url+path, nil)
	req.Header.Set("Authorization", "Bearer "+benchToken)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		s.b.Error(err)
		return ""
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK {
		s.b.Errorf("%s: %s, %v: %s", path, resp.Status, err, body)
	}
	return string(body)
}

// compare reports the median of what ms returns for two consoles, which take turns.
func compare(b *testing.B, unit string, large, small served, rounds int, target benchkit.Target, ms func(served) float64) {
	var ours, baseline []float64
	for range rounds {
		ours, baseline = append(ours, ms(large)), append(baseline, ms(small))
	}
	benchkit.Ratio(b, unit, benchkit.Median(ours), benchkit.Median(baseline), target)
}

func timed(f func(served)) func(served) float64 {
	return func(s served) float64 { return benchkit.Measure(func() { f(s) }).Wall.Seconds() * 1000 }
}

// loaded returns how long Chromium takes from an address to the first match of a selector.
func loaded(b *testing.B, place, selector string) func(served) float64 {
	browser := browsertest.Open(b, "about:blank")
	browser.OnEachPage(`new MutationObserver(() => window.shown ??= document.querySelector("` + selector + `") ? performance.now() : undefined).observe(document, {subtree: true, childList: true})`)
	return func(s served) (ms float64) {
		browser.Go("about:blank")
		browser.Go(s.url + "#token=" + benchToken + place)
		browser.Until("the page is shown", func() bool {
			ms, _ = strconv.ParseFloat(browser.Eval("window.shown"), 64)
			return ms > 0
		})
		return ms
	}
}

// From the address to the drawn page in Chromium, with 1,000 tables beside 10. The sizes are fixed: a database holds
// at most 5,000 tables.
func BenchmarkReachConsoleTables(b *testing.B) {
	benchkit.OneSize(b)
	large, small := serveConsole(b, 1000, 10), serveConsole(b, 10, 10)
	compare(b, "page-in-chromium-ms", large, small, 15, benchkit.AtMost(3), loaded(b, "", "tbody svg"))
	compare(b, "refresh-ms", large, small, 501, benchkit.AtMost(3), timed(func(s served) { s.get("api/view") }))
	compare(b, "status.json-ms", large, small, 101, benchkit.Target{}, timed(func(s served) { s.get("status.json") }))
	compare(b, "background-read-ms", large, small, 5, benchkit.Target{}, timed(func(s served) { _, _ = s.store.Feeds(b.Context()) }))
}

// The same with 100,000 messages beside 10. The emulator's time for a list grows with the table, whatever its limit.
func BenchmarkReachConsoleMessages(b *testing.B) {
	benchkit.OneSize(b)
	large, small := serveConsole(b, 1, 100_000), serveConsole(b, 1, 10)
	compare(b, "page-in-chromium-ms", large, small, 15, benchkit.AtMost(3), loaded(b, "&queue=jobs", "summary"))
	compare(b, "refresh-ms", large, small, 501, benchkit.AtMost(3), timed(func(s served) { s.get("api/view") }))
	large.stop()
	small.stop()
	compare(b, "uncached-list-ms", large, small, 9, benchkit.AtMost(3), timed(func(s served) { _, _ = s.store.Jobs(b.Context(), admin.Query{Queue: "jobs"}) }))
	compare(b, "background-count-ms", large, small, 3, benchkit.Target{}, timed(func(s served) { _, _ = s.store.Queues(b.Context()) }))
}

// The calls that ten open pages cause, beside those of one. Each page makes the requests of a queue's view, once a
// second.
func BenchmarkReachConsolePages(b *testing.B) {
	benchkit.OneSize(b)
	s := serveConsole(b, 10, 10)
	var calls atomic.Int64
	s.env.Inject(speztest.Fault{Match: func(speztest.Call) bool { calls.Add(1); return false }})
	cost := func(pages int) float64 {
		ctx, cancel := context.WithCancel(b.Context())
		var wg sync.WaitGroup
		defer wg.Wait()
		defer cancel()
		for i := range pages {
			wg.Go(func() {
				for pause := time.Duration(i) * 97 * time.Millisecond; gax.Sleep(ctx, pause) == nil; pause = time.Second {
					s.get("api/view")
					for _, list := range []string{"jobs", "schedules", "workers", "tenants", "kinds"} {
						s.get("api/" + list + "?queue=jobs")
					}
				}
			})
		}
		// The count begins and ends late in a period of reading, so that it cuts through no read.
		time.Sleep(time.Until(time.Now().Truncate(2 * time.Second).Add(5800 * time.Millisecond)))
		before := calls.Load()
		time.Sleep(24 * time.Second)
		return float64(calls.Load() - before)
	}
	benchkit.Ratio(b, "spanner-calls-of-ten-pages", cost(10), cost(1), benchkit.AtMost(1))
}
