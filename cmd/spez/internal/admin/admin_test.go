package admin

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spez/spez/cmd/spez/internal/browsertest"
)

func serve(t *testing.T, cfg Config) (url string) {
	t.Helper()
	cfg.Address, cfg.Logger = "127.0.0.1:0", slog.New(slog.DiscardHandler)
	s, err := New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := s.Run(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(wg.Wait)
	return s.URL()
}

// hung is a store whose reads never end, and whose actions do nothing.
type hung struct{ Store }

func (hung) Feeds(ctx context.Context) ([]Feed, error)   { <-ctx.Done(); return nil, ctx.Err() }
func (hung) Queues(ctx context.Context) ([]Queue, error) { <-ctx.Done(); return nil, ctx.Err() }
func (hung) Act(context.Context, Action) (Result, error) { return Result{Changed: 1}, nil }

// expect makes a request such as "GET /healthz", with headers such as "Origin: here".
func expect(t *testing.T, want int, url, request, body string, headers ...string) string {
	t.Helper()
	method, path, _ := strings.Cut(request, " /")
	req, _ := http.NewRequestWithContext(t.Context(), method, url+path, strings.NewReader(body))
	for _, h := range headers {
		name, value, _ := strings.Cut(h, ": ")
		req.Header.Set(name, value)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	if resp.StatusCode != want {
		t.Errorf("%s with %q: got %d, want %d", request, headers, resp.StatusCode, want)
	}
	return string(text)
}

func TestAnswersWhileSpannerHangs(t *testing.T) {
	t.Parallel()
	stopping := make(chan struct{})
	url := serve(t, Config{Stopping: stopping, Store: hung{}})
	for _, path := range []string{"", "status.json", "api/view?tables_from=-9", "healthz", "readyz", "debug/pprof/", "debug/pprof/heap"} {
		expect(t, 200, url, "GET /"+path, "")
		expect(t, 405, url, "POST /"+path, "")
	}
	if got := expect(t, 200, url, "GET /status.json", ""); !strings.Contains(got, `"stale":true`) || strings.Contains(got, "Healthy") {
		t.Errorf("with nothing read, status.json is %s", got)
	}
	expect(t, 404, url, "GET /other", "")
	close(stopping)
	expect(t, 503, url, "GET /readyz", "")
	expect(t, 200, url, "GET /healthz", "")
}

func TestOnlyTheTokenActs(t *testing.T) {
	t.Parallel()
	const token, bearer, pause = "0123456789abcdef", "Authorization: Bearer ", `{"verb":"pause","queue":"jobs"}`
	open, guarded := serve(t, Config{Store: hung{}}), serve(t, Config{Store: hung{}, Token: token})
	const basic = "Authorization: Basic bWU6MDEyMzQ1Njc4OWFiY2RlZg==" // me, and the token
	for _, request := range []string{
		"POST /api/actions", "GET /api/jobs", "GET /api/rejects", "GET /api/tenants", "GET /api/kinds",
	} {
		expect(t, 403, open, request, pause, bearer)
		for _, header := range []string{"Accept: */*", bearer, bearer + token[1:], bearer + token + "0", basic} {
			expect(t, 401, guarded, request, pause, header)
		}
	}
	expect(t, 200, guarded, "POST /api/actions", pause, bearer+token, "Sec-Fetch-Site: same-origin")
	expect(t, 403, guarded, "POST /api/actions", pause, bearer+token, "Sec-Fetch-Site: cross-site")
	expect(t, 403, guarded, "POST /api/actions", pause, bearer+token, "Origin: http://elsewhere.example")
	expect(t, 405, guarded, "GET /api/actions", pause, bearer+token)
	for _, vague := range []string{`"kye":"misspelt"`, `"key":""`, `"all":true`, `"as_of":"2026-01-01T00:00:00Z"`} {
		expect(t, 400, guarded, "POST /api/actions", `{"verb":"purge","queue":"jobs",`+vague+`}`, bearer+token)
	}
	for _, path := range []string{"", "heap", "profile", "trace"} {
		expect(t, 401, guarded, "GET /debug/pprof/"+path, "", bearer+"wrong")
	}
	expect(t, 200, guarded, "GET /debug/pprof/heap", "", basic)
	expect(t, 200, guarded, "GET /debug/pprof/heap", "", bearer+token)
	expect(t, 200, guarded, "GET /healthz", "")
}

func TestBoardSmoothsRatesAndKeepsTheLastError(t *testing.T) {
	b, start := board{rateOver: 10 * time.Second}, time.Unix(0, 0)
	for i := range 3 {
		b.sample(start.Add(time.Duration(i)*time.Second), []Table{{Name: "a", Problem: Problem{What: "down"}}})
	}
	if got := b.tables[0]; !got.Failing || got.problem.Since != start {
		t.Errorf("got %+v", got)
	}
	for i := 3; i < 3*keptSamples; i++ { // 25 rows come every fifth second
		b.sample(start.Add(time.Duration(i)*time.Second), []Table{{Name: "a", Rows: int64(i / 5 * 25)}})
	}
	if got := b.tables[0]; !slices.Equal(got.Rates, slices.Repeat([]float64{5}, keptSamples)) || len(got.Lags) != keptSamples || got.Failing || got.LastError != "down" {
		t.Errorf("got %+v", got)
	}
}

func TestAPageWithNoStoredStateSpeaksOfNone(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror="document.title='broken'"><b>down</b>`
	b := browsertest.Open(t, serve(t, Config{Title: "archiver", Local: func() []Table {
		tables := []Table{{Name: "Orders", Rows: 1234, Lag: 5 * time.Minute}, {Name: "Users", Problem: Problem{What: markup}}}
		for i := range 30 {
			tables = append(tables, Table{Name: fmt.Sprint("Part", 10+i)})
		}
		return tables
	}}))
	b.Shows("archiver", "Failing", "since", markup, "Events Users failing", "Orders running 5.0 min", "1,234")
	overview := b.Text()
	b.Use("Next")
	b.Shows("21 to 32 of 32", "Part39")
	b.Type("/ord")
	b.Until("the search leaves one table", func() bool { return b.Eval(`document.querySelector("tbody").rows.length`) == "1" })
	b.Use("Orders")
	b.Shows("Events stored 1,234", "Details")
	for _, word := range []string{"reject", "owner", "replica", "queue", "feed", "token", "spez status", "rows"} {
		if text := overview + b.Text(); strings.Contains(strings.ToLower(text), word) {
			t.Errorf("%q is in: %s", word, text)
		}
	}
}
