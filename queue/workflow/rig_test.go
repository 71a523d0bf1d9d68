package workflow_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/queuetest"
)

const (
	googleSQL  = databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL
	postgreSQL = databasepb.DatabaseDialect_POSTGRESQL
	days       = 24 * time.Hour
)

var (
	flow  = workflow.Kind[int, string]{Name: "flow"}
	child = workflow.Kind[int, string]{Name: "child"}
)

type body = func(context.Context, *workflow.Run, int) (string, error)

// rig is a queue, and a table in which StepTx leaves a row for each time that it commits.
type rig struct {
	*speztest.Env
	t testing.TB
	q *queue.Queue
}

func newRig(t testing.TB, d databasepb.DatabaseDialect) rig {
	ddl := "CREATE TABLE effects (name STRING(MAX), n INT64) PRIMARY KEY (name, n)"
	if d == postgreSQL {
		ddl = "CREATE TABLE effects (name text, n bigint, PRIMARY KEY (name, n))"
	}
	env := speztest.New(t, speztest.Config{Dialect: d, DDL: append(must(queue.DDL(d, "jobs")), ddl)})
	log := slog.New(slog.NewTextHandler(t.Output(), nil))
	return rig{env, t, must(queue.New(queue.Config{Client: env.Spanner, Name: "jobs", Logger: log}))}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func wantError(t testing.TB, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Fatalf("got %v, want an error with %q", err, text)
		}
	}
}

// worker knows the kind flow, and child if it is given a second function.
func (g rig) worker(bodies ...body) *queue.Worker {
	w := must(queue.NewWorker(queue.WorkerConfig{
		Queues:   []queue.Weighted{{Queue: g.q}},
		Receiver: queue.ReceiverConfig{LeaseDuration: time.Minute, MaxAttempts: 3},
	}))
	for i, f := range bodies {
		workflow.Handle(w, []workflow.Kind[int, string]{flow, child}[i], queue.KindConfig{}, f)
	}
	return w
}

func (g rig) start(key string, in int) { must(0, flow.Start(g.t.Context(), g.q, key, in)) }

func (g rig) finish(key string, bodies ...body) (string, error) {
	g.t.Helper()
	return queuetest.Finish(g.t, g.q, g.worker(bodies...), flow, key)
}

// untilAsleep returns the run's steps, as in "a done, b waiting".
func (g rig) untilAsleep(key string, bodies ...body) string {
	g.t.Helper()
	return show(queuetest.UntilAsleep(g.t, g.q, g.worker(bodies...), key))
}

func show(steps []workflow.StepStatus) string {
	var texts []string
	for _, s := range steps {
		texts = append(texts, s.Name+" "+s.State)
	}
	return strings.Join(texts, ", ")
}

var effectNumber atomic.Int64

func effect(ctx context.Context, r *workflow.Run, name string) (string, error) {
	return workflow.StepTx(ctx, r, name, func(_ context.Context, tx *spanner.ReadWriteTransaction) (string, error) {
		row := []any{r.Key() + " " + name, effectNumber.Add(1)}
		return name, tx.BufferWrite([]*spanner.Mutation{spanner.Insert("effects", []string{"name", "n"}, row)})
	})
}

func (g rig) column(table, column string) (values []string) {
	rows := g.Spanner.Single().Read(g.t.Context(), table, spanner.AllKeys(), []string{column})
	must(0, rows.Do(func(r *spanner.Row) error {
		values = append(values, r.ColumnValue(0).GetStringValue())
		return nil
	}))
	return values
}

func (g rig) effects() string { return strings.Join(g.column("effects", "name"), ", ") }

func (g rig) signalBySQL(d databasepb.DatabaseDialect, key, name, payload string) {
	stmt := spanner.NewStatement(must(workflow.SignalSQL(d, "jobs")))
	stmt.Params = map[string]any{"key": key, "signal": name, "payload": payload}
	if d == postgreSQL {
		stmt.Params = map[string]any{"p1": key, "p2": name, "p3": payload}
	}
	must(g.Spanner.ReadWriteTransaction(g.t.Context(), func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		_, err := tx.Update(ctx, stmt)
		return err
	}))
}

// saga waits three days for a parcel, and refunds if none comes.
func saga(ctx context.Context, r *workflow.Run, _ int) (string, error) {
	if _, err := effect(ctx, r, "charge"); err != nil {
		return "", err
	}
	parcel, err := workflow.Await[string](ctx, r, "shipped", 3*days)
	if errors.Is(err, workflow.ErrTimeout) {
		parcel, err = effect(ctx, r, "refund")
	}
	if err != nil {
		return "", err
	}
	return parcel, workflow.Sleep(ctx, r, "survey", days)
}

func fanOut(ctx context.Context, r *workflow.Run, n int) (string, error) {
	inputs := make([]int, n)
	for i := range inputs {
		inputs[i] = i
	}
	results, err := workflow.All(ctx, r, "parts", child, inputs)
	return strings.Join(results, ""), err
}
