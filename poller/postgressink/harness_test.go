package postgressink_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/speztest"
)

const ordersDDL = "CREATE TABLE Orders (ID INT64, Item STRING(MAX), Email STRING(MAX), Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)"

var hashKey = []byte("sixteen bytes or more")

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// onOneServer runs tests side by side, each of which makes its own database.
func onOneServer(t *testing.T, tests map[string]func(*testing.T, *pgtest.Server)) {
	t.Parallel()
	server := pgtest.Start(t)
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, server)
		})
	}
}

// rig is a source, a copy, and the settings of a feed between them.
type rig struct {
	*speztest.Env
	t      testing.TB
	server *pgtest.Server
	url    string
	pool   *pgxpool.Pool
	sink   *postgressink.Sink
	cfg    poller.Config
	log    logBuffer
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) has(part string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.text.String(), part)
}

// newRig makes a feed of some tables, which are separated by commas.
func newRig(t testing.TB, server *pgtest.Server, tables string, ddl ...string) *rig {
	r := &rig{Env: speztest.New(t, speztest.Config{DDL: append(poller.DDL(0), ddl...)}), t: t}
	r.configure(server, tables)
	return r
}

func (r *rig) configure(server *pgtest.Server, tables string) {
	r.server, r.url = server, server.NewDatabase(r.t)
	r.pool = pgtest.Open(r.t, r.url)
	handler := slog.NewTextHandler(io.MultiWriter(r.t.Output(), &r.log), &slog.HandlerOptions{Level: slog.LevelWarn})
	r.cfg = poller.Config{Source: r.Spanner, CheckpointInterval: 250 * time.Millisecond, Logger: slog.New(handler)}
	for name := range strings.SplitSeq(tables, ",") {
		r.cfg.Tables = append(r.cfg.Tables, poller.Table{Name: name})
	}
	r.connect(r.url)
}

// connect gives the feed a new sink.
func (r *rig) connect(url string) {
	r.sink = must(postgressink.Open(url))
	r.t.Cleanup(r.sink.Close)
	r.cfg.Sink = r.sink
}

// poller returns the feed, and creates its change stream if need be.
func (r *rig) poller() *poller.Poller {
	p := must(poller.New(r.cfg))
	if ddl, err := p.SourceDDL(r.t.Context()); err == nil && len(ddl.Stream) > 0 {
		r.alter(ddl.Stream...)
	}
	return p
}

func (r *rig) feed() poller.Feed { return must(poller.New(r.cfg)).Feed() }

func (r *rig) alter(ddl ...string) { must(0, r.ApplyDDL(r.t.Context(), ddl...)) }

// create makes the copies, as setup does.
func (r *rig) create() {
	for _, t := range r.cfg.Tables {
		must(0, r.sink.Create(r.t.Context(), must(r.poller().Schema(r.t.Context(), t.Name))))
	}
}

func order(id int, item string) *spanner.Mutation {
	return spanner.InsertOrUpdate("Orders", []string{"ID", "Item", "Email", "Timestamp"}, []any{id, item, fmt.Sprint(id, "@example.com"), spanner.CommitTimestamp})
}

// put writes a row, whose columns are separated by commas.
func put(table, columns string, values ...any) *spanner.Mutation {
	return spanner.InsertOrUpdate(table, strings.Split(columns, ","), values)
}

func remove(table string, key ...any) *spanner.Mutation {
	return spanner.Delete(table, spanner.Key(key))
}

func (r *rig) apply(writes ...*spanner.Mutation) time.Time {
	return must(r.Spanner.Apply(r.t.Context(), writes))
}

func (r *rig) fill(rows int) {
	for id := 0; id < rows; {
		var writes []*spanner.Mutation
		for ; id < rows && len(writes) < 5000; id++ {
			writes = append(writes, order(id, "an item of ordinary length"))
		}
		r.apply(writes...)
	}
}

func (r *rig) tryOnce() error {
	r.cfg.Once = true
	p := r.poller()
	r.cfg.Once = false
	ctx, cancel := context.WithTimeout(r.t.Context(), 2*time.Minute)
	defer cancel()
	return errors.Join(p.Run(ctx), ctx.Err())
}

func (r *rig) once() {
	r.t.Helper()
	if err := r.tryOnce(); err != nil {
		r.t.Fatal(err)
	}
}

// running is a replica that runs until it is stopped, or the test ends.
type running struct {
	*poller.Poller
	t    testing.TB
	stop func()
}

func (r *rig) start() running {
	p, ended := r.poller(), make(chan error)
	ctx, cancel := context.WithCancel(r.t.Context())
	go func() { ended <- p.Run(ctx) }()
	stop := sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			r.t.Error(err)
		}
	})
	r.t.Cleanup(stop)
	return running{p, r.t, stop}
}

func (p running) wait() {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), 2*time.Minute)
	defer cancel()
	if err := p.Wait(ctx, time.Time{}); err != nil {
		p.t.Fatal(err)
	}
}

func (r *rig) exec(sql string) { must(r.pool.Exec(context.Background(), sql)) }

// query returns a query's one column as text, with spaces between the rows.
func (r *rig) query(sql string) string {
	rows, _ := r.pool.Query(r.t.Context(), "SELECT COALESCE(x::text, 'NULL') FROM ("+sql+") q (x)", pgx.QueryExecModeExec)
	return strings.Join(must(pgx.CollectRows(rows, pgx.RowTo[string])), " ")
}

func (r *rig) expect(sql, want string) {
	r.t.Helper()
	if got := r.query(sql); got != want {
		r.t.Errorf("%s\n got: %.1000s\nwant: %.1000s", sql, got, want)
	}
}

func (r *rig) expectComplete(want bool) {
	r.t.Helper()
	r.expect("SELECT complete_through IS NOT NULL FROM spez_progress", fmt.Sprint(want))
}

// versions changes whenever a table is resynced.
func (r *rig) versions(table string) string {
	return r.query(`SELECT min(substr(_spez_id, 21)) FROM "` + table + `"`)
}

func (r *rig) rejects() (texts []string) {
	for _, reject := range must(r.feed().Rejects(r.t.Context(), poller.Reject{}, 1000)) {
		texts = append(texts, fmt.Sprintf("%.20s: %s", reject.Key, reject.Reason))
	}
	slices.Sort(texts)
	return texts
}

func (r *rig) verify(p running, repair bool) (differences []string, report postgressink.Report) {
	report = must(r.sink.Verify(r.t.Context(), postgressink.VerifyConfig{
		Feed: p.Poller, Table: r.cfg.Tables[0].Name, Repair: repair,
		OnDifference: func(d postgressink.Difference) { differences = append(differences, d.Key+" "+d.Problem) },
	}))
	slices.Sort(differences)
	return differences, report
}

func wantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if text := fmt.Sprint(err); !strings.Contains(text, part) || strings.Contains(text, pgtest.Password) {
			t.Errorf("got %v, want %q and no password", err, part)
		}
	}
}

func (r *rig) await(sql, want string) {
	r.t.Helper()
	proctest.Eventually(r.t, sql+" gives "+want, func() bool { return r.query(sql) == want })
}
