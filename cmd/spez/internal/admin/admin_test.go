package admin

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
)

func serve(t *testing.T, cfg Config) (url string, stop func()) {
	t.Helper()
	cfg.Address = "127.0.0.1:0"
	s, err := New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := s.Run(ctx); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(wg.Wait)
	return s.URL(), func() { cancel(); wg.Wait() }
}

func TestAnswersWhileSpannerHangs(t *testing.T) {
	t.Parallel()
	stopping := make(chan struct{})
	url, _ := serve(t, Config{Stopping: stopping, Shared: func(ctx context.Context) (Shared, error) {
		<-ctx.Done()
		return Shared{}, ctx.Err()
	}})
	expect := func(method, path string, want int) {
		t.Helper()
		req, _ := http.NewRequestWithContext(t.Context(), method, url+path, nil)
		resp, err := http.DefaultClient.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if resp.StatusCode != want {
			t.Errorf("%s /%s: got %d, want %d", method, path, resp.StatusCode, want)
		}
	}
	for _, path := range []string{"", "status.json", "status.json", "healthz", "readyz", "debug/pprof/", "debug/pprof/heap"} {
		expect(http.MethodGet, path, http.StatusOK)
		expect(http.MethodPost, path, http.StatusMethodNotAllowed)
	}
	expect(http.MethodGet, "other", http.StatusNotFound)
	close(stopping)
	expect(http.MethodGet, "readyz", http.StatusServiceUnavailable)
	expect(http.MethodGet, "healthz", http.StatusOK)
}

func TestBoardKeepsTwoMinutesAndTheLastError(t *testing.T) {
	var b board
	start := time.Unix(0, 0)
	b.sample(start, []Table{{Name: "a", LastError: "down"}})
	for i := 1; i < 3*keptSamples; i++ {
		b.sample(start.Add(time.Duration(2*i)*time.Second), []Table{{Name: "a", Rows: int64(10 * i), Lag: time.Second}})
	}
	got := b.view().Tables[0]
	if !slices.Equal(got.Rates, slices.Repeat([]float64{5}, keptSamples)) || len(got.Lags) != keptSamples ||
		got.Failing || got.LastError != "down" || got.ErrorTime != start {
		t.Errorf("got %+v", got)
	}
}

func TestAnErrorCountsUntilTheTableMovesOn(t *testing.T) {
	at := time.Unix(100, 0)
	for _, c := range []struct {
		rows    int64
		lag     time.Duration
		failing bool
	}{{0, time.Minute, true}, {1, time.Minute, false}, {0, 0, false}} {
		var b board
		b.sample(at, []Table{{Name: "a", LastError: "down", LastErrorTime: at}})
		b.sample(at.Add(30*time.Second), []Table{{Name: "a", Rows: c.rows, Lag: c.lag, LastError: "down", LastErrorTime: at}})
		if got := b.view().Tables[0]; got.Failing != c.failing {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestPageInChromium(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror="document.title='broken'"><b>down</b>`
	var table atomic.Pointer[Table]
	table.Store(&Table{Name: "Orders", Rows: 1234})
	url, stop := serve(t, Config{
		Title: "feed default",
		Local: func() []Table { return []Table{*table.Load()} },
		Shared: func(context.Context) (Shared, error) {
			if table.Load().LastError != "" {
				return Shared{}, errors.New("<b>unreadable</b>")
			}
			return Shared{
				Tables:   []SharedTable{{Name: "Orders", Owners: []string{"<b>pod-a</b>"}}},
				Replicas: []Replica{{Name: "pod-b"}},
				Queues:   []Queue{{Name: "Orders_queue", Due: 4321}},
			}, nil
		},
	})
	b := openBrowser(t, url)
	shows := func(texts ...string) {
		t.Helper()
		for _, text := range texts {
			proctest.Eventually(t, "the page shows "+text, func() bool { return strings.Contains(b.eval("document.body.innerText"), text) })
		}
	}
	shows("Healthy", "feed default", "1,234", "<b>pod-a</b>", "pod-b", "Orders_queue", "4,321")

	table.Store(&Table{Name: "Orders", Rows: 5678, Lag: 5 * time.Minute, LastError: markup})
	shows("Failing", "5,678", "5.0 min", markup, "<b>unreadable</b>", "Orders_queue")
	for expression, want := range map[string]string{
		`document.querySelectorAll("img, b").length`:                                              "0",
		`document.querySelector(".lag polyline").points.length > 1`:                               "true",
		`performance.getEntriesByType("resource").every(r => r.name.startsWith(location.origin))`: "true",
	} {
		if got := b.eval(expression); got != want {
			t.Errorf("%s is %q, want %s", expression, got, want)
		}
	}
	background := func(scheme string) string {
		b.call("Emulation.setEmulatedMedia", params{"features": []params{{"name": "prefers-color-scheme", "value": scheme}}})
		return b.eval("getComputedStyle(document.body).backgroundColor")
	}
	if light, dark := background("light"), background("dark"); light == dark {
		t.Errorf("the background is %s in both schemes", light)
	}

	stop()
	shows("No answer from this replica")
}
