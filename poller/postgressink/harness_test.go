package postgressink_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/speztest"
)

const ordersDDL = "CREATE TABLE Orders (ID INT64, Item STRING(MAX), Email STRING(MAX), Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)"

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// rig is a source, a copy, and the settings of a feed between them.
type rig struct {
	*speztest.Env
	t    testing.TB
	url  string
	pool *pgxpool.Pool
	sink *postgressink.Sink
	cfg  poller.Config
}

func newRig(t testing.TB, server *pgtest.Server, table string, ddl ...string) *rig {
	r := &rig{Env: speztest.New(t, speztest.Config{DDL: append(poller.DDL(0), ddl...)}), t: t, url: server.NewDatabase(t)}
	r.pool = pgtest.Open(t, r.url)
	r.sink = must(postgressink.New(postgressink.Config{Pool: r.pool}))
	r.cfg = poller.Config{
		Source: r.Spanner, Sink: r.sink, CheckpointInterval: 50 * time.Millisecond, Logger: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
		Tables: []poller.Table{{Name: table, Format: event.Binary, PollInterval: 50 * time.Millisecond}},
	}
	return r
}

func (r *rig) stream() {
	must(0, r.ApplyDDL(r.t.Context(), "CREATE CHANGE STREAM changes FOR ALL OPTIONS (value_capture_type = 'NEW_ROW_AND_OLD_VALUES')"))
	r.cfg.ChangeStream, r.cfg.Snapshot = "changes", true
}

func order(id int, item string) *spanner.Mutation {
	return spanner.InsertOrUpdate("Orders", []string{"ID", "Item", "Email", "Timestamp"}, []any{id, item, fmt.Sprint(id, "@example.com"), spanner.CommitTimestamp})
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

func (r *rig) once() error {
	cfg := r.cfg
	cfg.Once = true
	return must(poller.New(cfg)).Run(r.t.Context())
}

func (r *rig) start() *poller.Poller {
	p, ended := must(poller.New(r.cfg)), make(chan error)
	go func() { ended <- p.Run(r.t.Context()) }()
	r.t.Cleanup(func() {
		if err := <-ended; err != nil {
			r.t.Error(err)
		}
	})
	return p
}

func (r *rig) exec(sql string) { must(r.pool.Exec(context.Background(), sql)) }

// expect fails unless a query's one column, as text with spaces between the rows, is as wanted.
func (r *rig) expect(query, want string) {
	r.t.Helper()
	rows, _ := r.pool.Query(r.t.Context(), "SELECT x::text FROM ("+query+") q (x)")
	if got := strings.Join(must(pgx.CollectRows(rows, pgx.RowTo[string])), " "); got != want {
		r.t.Errorf("%s\n got: %s\nwant: %s", query, got, want)
	}
}

func (r *rig) verify(p *poller.Poller, repair bool) (differences []string, report postgressink.Report) {
	report = must(r.sink.Verify(r.t.Context(), postgressink.VerifyConfig{
		Feed: p, Table: r.cfg.Tables[0].Name, Repair: repair,
		OnDifference: func(d postgressink.Difference) { differences = append(differences, d.Key+" "+d.Problem) },
	}))
	return differences, report
}

func wantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if text := errors.Join(err, errors.New("")).Error(); !strings.Contains(text, part) || strings.Contains(text, pgtest.Password) {
			t.Errorf("got %v, want %q and no password", err, part)
		}
	}
}
