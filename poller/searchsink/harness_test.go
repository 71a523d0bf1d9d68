package searchsink_test

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/tidwall/gjson"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/internal/searchtest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/searchsink"
	"github.com/spez/spez/speztest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// front is a proxy before the server, with indexes of its own.
type front struct {
	t      testing.TB
	server *searchtest.Server
	cfg    searchsink.Config
	// intercept, if set, may answer a request itself.
	intercept atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]
}

func newFront(t testing.TB, server *searchtest.Server) *front {
	f := &front{t: t, server: server}
	forward := httputil.NewSingleHostReverseProxy(must(url.Parse(server.URL)))
	forward.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept := f.intercept.Load(); intercept == nil || !(*intercept)(w, r) {
			forward.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(proxy.Close)
	f.cfg = searchsink.Config{URL: proxy.URL, Prefix: strings.ToLower(rand.Text()[:10]) + "-"}
	return f
}

func (f *front) answer(intercept func(http.ResponseWriter, *http.Request) bool) (mend func()) {
	f.intercept.Store(&intercept)
	return func() { f.intercept.Store(nil) }
}

func (f *front) sink() *searchsink.Sink {
	sink := must(searchsink.New(f.cfg))
	f.t.Cleanup(sink.Close)
	return sink
}

// do makes a request whose path begins with the name of an index, less its prefix.
func (f *front) do(method, path, body string) gjson.Result {
	f.t.Helper()
	return gjson.Parse(f.server.Do(f.t, method, f.cfg.Prefix+path, body))
}

func (f *front) hits(query string) gjson.Result {
	f.t.Helper()
	f.do("POST", "orders/_refresh", "")
	return f.do("POST", "orders/_search?size=1000&version=true", query).Get("hits.hits")
}

// shop is a table Orders, and its index.
type shop struct {
	*front
	env *speztest.Env
}

const ordersDDL = "CREATE TABLE Orders (ID INT64 NOT NULL, Item STRING(MAX)) PRIMARY KEY (ID)"

func newShop(t *testing.T, server *searchtest.Server, table string) *shop {
	ddl := append(poller.DDL(0), table,
		"CREATE CHANGE STREAM spez_default FOR Orders OPTIONS (value_capture_type = 'NEW_ROW')")
	return &shop{newFront(t, server), speztest.New(t, speztest.Config{DDL: ddl})}
}

func (s *shop) apply(writes ...*spanner.Mutation) time.Time {
	return must(s.env.Spanner.Apply(s.t.Context(), writes))
}

func put(id int, item string) *spanner.Mutation {
	return spanner.InsertOrUpdate("Orders", []string{"ID", "Item"}, []any{id, item})
}

func remove(id int) *spanner.Mutation { return spanner.Delete("Orders", spanner.Key{id}) }

func (s *shop) feed(sink poller.Sink, once bool) *poller.Poller {
	return must(poller.New(poller.Config{
		Source: s.env.Spanner, Sink: sink, Tables: []poller.Table{{Name: "Orders"}}, Once: once,
		CheckpointInterval: 100 * time.Millisecond, Logger: slog.New(slog.NewTextHandler(s.t.Output(), nil)),
	}))
}

// run runs the feed once, as a new process would.
func (s *shop) run(sink poller.Sink) error {
	ctx, cancel := context.WithTimeout(s.t.Context(), proctest.Patience)
	defer cancel()
	if err := s.feed(sink, true).Run(ctx); err != nil {
		return err
	}
	return ctx.Err()
}

// start runs the feed until the test ends.
func (s *shop) start(sink poller.Sink) *poller.Poller {
	p, done := s.feed(sink, false), make(chan error)
	go func() { done <- p.Run(s.t.Context()) }()
	s.t.Cleanup(func() {
		if err := <-done; err != nil {
			s.t.Error(err)
		}
	})
	return p
}

// items returns the index's documents in the order of their rows, as in 1=a 2=b.
func (s *shop) items() string {
	var docs []string
	for _, h := range s.hits(`{"sort":[{"ID":{"unmapped_type":"long"}}]}`).Array() {
		docs = append(docs, h.Get("_id").Str+"="+h.Get("_source.Item").Str)
	}
	return strings.Join(docs, " ")
}

// catchUp runs the feed once, and checks what the index then has.
func (s *shop) catchUp(want string) {
	s.t.Helper()
	if err := s.run(s.sink()); err != nil {
		s.t.Fatal(err)
	}
	if got := s.items(); got != want {
		s.t.Fatalf("the index has %q, want %q", got, want)
	}
}
