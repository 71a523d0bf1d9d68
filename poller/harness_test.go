package poller_test

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

const (
	googleSQL  = databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL
	postgreSQL = databasepb.DatabaseDialect_POSTGRESQL

	items = "spez_poller_table"
)

// itemsDDL is the Java Spez's example table under any name.
func itemsDDL(d databasepb.DatabaseDialect, name string) string {
	if d == postgreSQL {
		return `CREATE TABLE ` + name + ` ("ID" bigint PRIMARY KEY, "Color" text, "Name" text, "Timestamp" spanner.commit_timestamp NOT NULL)`
	}
	return `CREATE TABLE ` + name + ` (ID INT64 NOT NULL, Color STRING(MAX), Name STRING(MAX),
		Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`
}

func inBothDialects(t *testing.T, test func(*testing.T, databasepb.DatabaseDialect)) {
	t.Parallel()
	for _, d := range []databasepb.DatabaseDialect{googleSQL, postgreSQL} {
		t.Run(d.String(), func(t *testing.T) { test(t, d) })
	}
}

// stack is a local stack with the state tables in place.
type stack struct {
	*speztest.Env
	t testing.TB
}

func newStack(t testing.TB, cfg speztest.Config, ddl ...string) stack {
	cfg.DDL = append(ddl, poller.DDL(cfg.Dialect)...)
	return stack{speztest.New(t, cfg), t}
}

// itemsStack is a stack with the example table, and then any more DDL.
func itemsStack(t testing.TB, d databasepb.DatabaseDialect, ddl ...string) stack {
	return newStack(t, speztest.Config{Dialect: d}, append([]string{itemsDDL(d, items)}, ddl...)...)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%.3000s", what, diff)
	}
}

func (s stack) apply(mutations ...*spanner.Mutation) time.Time {
	s.t.Helper()
	ts, err := s.Spanner.Apply(s.t.Context(), mutations)
	must(s.t, err)
	return ts
}

func (s stack) ddl(statements ...string) {
	s.t.Helper()
	must(s.t, s.ApplyDDL(s.t.Context(), statements...))
}

func item(table string, id int, name string) *spanner.Mutation {
	return spanner.InsertOrUpdate(table, []string{"ID", "Color", "Name", "Timestamp"}, []any{id, "blue", name, spanner.CommitTimestamp})
}

// put writes rows from to to-1 of the example table in commits of a size.
func (s stack) put(from, to, perCommit int, name string) (last time.Time) {
	s.t.Helper()
	for ; from < to; from += perCommit {
		var mutations []*spanner.Mutation
		for id := from; id < min(to, from+perCommit); id++ {
			mutations = append(mutations, item(items, id, name))
		}
		last = s.apply(mutations...)
	}
	return last
}

// names returns the example table's Name by ID.
func (s stack) names() map[string]string {
	names := map[string]string{}
	must(s.t, s.Spanner.Single().Read(s.t.Context(), items, spanner.AllKeys(), []string{"ID", "Name"}).Do(func(r *spanner.Row) error {
		names[r.ColumnValue(0).GetStringValue()] = r.ColumnValue(1).GetStringValue()
		return nil
	}))
	return names
}

// config returns quick settings for the named tables, or the example table.
func (s stack) config(sink poller.Sink, tables ...string) poller.Config {
	cfg := poller.Config{
		Source: s.Spanner, Sink: sink, CheckpointInterval: 100 * time.Millisecond,
		Logger: slog.New(slog.NewTextHandler(s.t.Output(), nil)),
	}
	if len(tables) == 0 {
		tables = []string{items}
	}
	for _, name := range tables {
		cfg.Tables = append(cfg.Tables, poller.Table{Name: name, PollInterval: 100 * time.Millisecond})
	}
	return cfg
}

func (s stack) poller(cfg poller.Config) *poller.Poller {
	s.t.Helper()
	p, err := poller.New(cfg)
	must(s.t, err)
	return p
}

// tryOnce runs until the feed has caught up.
func (s stack) tryOnce(cfg poller.Config) error {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), proctest.Patience)
	defer cancel()
	cfg.Once = true
	err := s.poller(cfg).Run(ctx)
	must(s.t, ctx.Err())
	return err
}

func (s stack) once(cfg poller.Config) {
	s.t.Helper()
	must(s.t, s.tryOnce(cfg))
}

// running is a poller in the background, which the test's end stops.
type running struct {
	*poller.Poller
	stop func() // fails the test if Run does
}

func (s stack) start(cfg poller.Config) running {
	p := s.poller(cfg)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := p.Run(ctx); err != nil {
			s.t.Errorf("Run: %v", err)
		}
	}()
	stop := func() { cancel(); <-done }
	s.t.Cleanup(stop)
	return running{p, stop}
}

// awaitError waits until a table's last error has a text. The error must recur, since a slow
// checkpoint can take its place at any time. Look in the log for one that happens once.
func (r running) awaitError(t *testing.T, table int, text string) {
	t.Helper()
	proctest.Eventually(t, "the last error says "+text, func() bool { return strings.Contains(r.Progress()[table].LastError, text) })
}

func (s stack) status(p *poller.Poller) poller.Status {
	s.t.Helper()
	status, err := p.Feed().Status(s.t.Context())
	must(s.t, err)
	return status
}

// awaitStatus waits for the stored state to meet a condition.
func (s stack) awaitStatus(p *poller.Poller, what string, ok func(poller.Status) bool) {
	s.t.Helper()
	proctest.Eventually(s.t, what, func() bool {
		time.Sleep(20 * time.Millisecond) // each look costs the emulator three reads
		return ok(s.status(p))
	})
}

// awaitPast waits until everything up to a time is stored as sent.
func (s stack) awaitPast(p *poller.Poller, at time.Time) {
	s.t.Helper()
	s.awaitStatus(p, "positions pass "+at.String(), func(status poller.Status) bool {
		return len(status.Units) > 0 && !slices.ContainsFunc(status.Units, func(u poller.UnitStatus) bool {
			return u.Position.Before(at) || u.Kind == poller.KindSnapshot
		})
	})
}

// tagged matches the calls that carry a request or transaction tag.
func tagged(tag string) func(speztest.Call) bool {
	return func(c speztest.Call) bool {
		req, ok := c.Request.(interface {
			GetRequestOptions() *spannerpb.RequestOptions
		})
		return ok && (req.GetRequestOptions().GetRequestTag() == tag || req.GetRequestOptions().GetTransactionTag() == tag)
	}
}

// seen is an event with its row as text by column, where NULL is absent.
type seen struct {
	event.Event
	row, before map[string]string
}

// recorder is a sink that keeps what it is sent.
type recorder struct {
	// before, if set, may hold up or fail a batch.
	before func(context.Context, poller.Batch) error

	mu     sync.Mutex
	events []seen
}

func (r *recorder) Send(ctx context.Context, b poller.Batch) error {
	if r.before != nil {
		if err := r.before(ctx, b); err != nil {
			return err
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	columns := b.Schema.Columns()
	byName := func(values []*structpb.Value) (row map[string]string) {
		if values != nil {
			row = map[string]string{}
		}
		for i, v := range values {
			if v.AsInterface() != nil {
				row[columns[i].Name] = fmt.Sprint(v.AsInterface())
			}
		}
		return row
	}
	for _, e := range b.Events {
		values, before, err := b.Schema.DecodeChange(e.Format, e.Data)
		if err != nil || e.SchemaName != b.Schema.Name() {
			panic(fmt.Sprintf("event %s does not fit its batch's schema: %v", e.ID, err))
		}
		r.events = append(r.events, seen{e, byName(values), byName(before)})
	}
	return nil
}

func (r *recorder) all() []seen {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.events)
}

func (r *recorder) len() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.events)
}

func (r *recorder) await(t testing.TB, n int) {
	t.Helper()
	proctest.Eventually(t, fmt.Sprint(n, " events"), func() bool { return r.len() >= n })
}

// column returns one column of the events, in the order in which they came.
func column(events []seen, name string) []string {
	values := make([]string, len(events))
	for i, e := range events {
		values[i] = e.row[name]
	}
	return values
}

// exactlyOnce fails unless the events are rows 0 to n-1, once each.
func exactlyOnce(t testing.TB, events []seen, n int) {
	t.Helper()
	got, want := map[string]int{}, map[string]int{}
	for _, id := range column(events, "ID") {
		got[id]++
	}
	for id := range n {
		want[strconv.Itoa(id)] = 1
	}
	if !maps.Equal(got, want) {
		t.Fatalf("got %d events of %d rows, want each of %d rows once:\n%.1000s", len(events), len(got), n, cmp.Diff(want, got))
	}
}

// fold returns Name by ID as a consumer would keep it, dropping IDs that it has
// seen. It fails if a row then goes backwards, or if one ID has two contents.
func fold(t testing.TB, events []seen) map[string]string {
	t.Helper()
	names, byID, last := map[string]string{}, map[string]seen{}, map[string]seen{}
	for _, e := range events {
		id := e.row["ID"]
		if first, repeat := byID[e.ID]; repeat {
			equal(t, "a repeat of "+e.ID, []string{id, e.row["Name"], string(e.Op)}, []string{first.row["ID"], first.row["Name"], string(first.Op)})
			continue
		}
		if e.CommitTime.Before(last[id].CommitTime) {
			t.Fatalf("row %s went backwards: %s at %v came after %s at %v", id, e.Op, e.CommitTime, last[id].Op, last[id].CommitTime)
		}
		byID[e.ID], last[id], names[id] = e, e, e.row["Name"]
		if e.Op == event.Delete {
			delete(names, id)
		}
	}
	return names
}

// noRepeats fails if an event came twice.
func noRepeats(t testing.TB, events []seen) {
	t.Helper()
	ids := map[string]bool{}
	for _, e := range events {
		if ids[e.ID] {
			t.Fatalf("%s of row %s came twice", e.Op, e.row["ID"])
		}
		ids[e.ID] = true
	}
}

func (s stack) exec(statements ...string) {
	s.t.Helper()
	for _, sql := range statements {
		_, err := s.Spanner.ReadWriteTransaction(s.t.Context(), func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			_, err := tx.Update(ctx, spanner.NewStatement(sql))
			return err
		})
		must(s.t, err)
	}
}
