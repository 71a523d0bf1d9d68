package speztest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/speztest"
)

const itemsDDL = "CREATE TABLE items (id INT64 NOT NULL, n INT64, body STRING(MAX)) PRIMARY KEY (id)"

var itemColumns = []string{"id", "n", "body"}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantCode(t *testing.T, what string, err error, want codes.Code) {
	t.Helper()
	if got := status.Code(err); got != want {
		t.Errorf("%s: got %v (%.200v), want %v", what, got, err, want)
	}
}

func newItems(t *testing.T) *speztest.Env {
	t.Helper()
	t.Parallel()
	return speztest.New(t, speztest.Config{DDL: []string{itemsDDL}})
}

func items(n int, body string) []*spanner.Mutation {
	ms := make([]*spanner.Mutation, n)
	for i := range ms {
		ms[i] = spanner.InsertOrUpdate("items", itemColumns, []any{i, 0, body})
	}
	return ms
}

func apply(ctx context.Context, c *spanner.Client, ms []*spanner.Mutation, opts ...spanner.ApplyOption) error {
	_, err := c.Apply(ctx, ms, opts...)
	return err
}

type rowReader interface {
	ReadRow(context.Context, string, spanner.Key, []string) (*spanner.Row, error)
}

func counter(ctx context.Context, txn rowReader) (n int64, err error) {
	row, err := txn.ReadRow(ctx, "items", spanner.Key{0}, []string{"n"})
	if err == nil {
		err = row.Column(0, &n)
	}
	return n, err
}

// increment adds one to the first item, and calls think between read and write.
func increment(ctx context.Context, c *spanner.Client, think func()) error {
	_, err := c.ReadWriteTransaction(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		n, err := counter(ctx, txn)
		if err != nil {
			return err
		}
		think()
		return txn.BufferWrite([]*spanner.Mutation{spanner.Update("items", []string{"id", "n"}, []any{0, n + 1})})
	})
	return err
}

func wantCounter(t *testing.T, txn rowReader, want int64) {
	t.Helper()
	if got, err := counter(t.Context(), txn); got != want || err != nil {
		t.Errorf("counter = %d, %v; want %d", got, err, want)
	}
}

func TestConcurrentTransactions(t *testing.T) {
	t.Parallel()
	for d, ddl := range map[databasepb.DatabaseDialect]string{
		databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL: itemsDDL,
		databasepb.DatabaseDialect_POSTGRESQL:          "CREATE TABLE items (id bigint PRIMARY KEY, n bigint, body text)",
	} {
		t.Run(d.String(), func(t *testing.T) {
			t.Parallel()
			env, ctx := speztest.New(t, speztest.Config{Dialect: d, DDL: []string{ddl}}), t.Context()
			must(t, apply(ctx, env.Spanner, items(1, "")))
			var g errgroup.Group
			for range 8 {
				g.Go(func() error {
					snapshot := env.Spanner.ReadOnlyTransaction()
					defer snapshot.Close()
					before, err := counter(ctx, snapshot)
					for range 10 {
						err = errors.Join(err, increment(ctx, env.Spanner, func() {}))
					}
					if after, readErr := counter(ctx, snapshot); after != before || readErr != nil {
						return fmt.Errorf("a snapshot went from %d to %d: %w", before, after, readErr)
					}
					return err
				})
			}
			g.Go(func() error { return env.ApplyDDL(ctx, "CREATE INDEX by_n ON items (n)") })
			must(t, g.Wait())
			wantCounter(t, env.Spanner.Single(), 80)
		})
	}
}

func TestEveryKindOfTransaction(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	must(t, apply(ctx, env.Spanner, items(3, ""), spanner.ApplyAtLeastOnce()))
	add := spanner.NewStatement("UPDATE items SET n = n + 1 WHERE true")
	_, err := env.Spanner.PartitionedUpdate(ctx, add)
	must(t, err)
	_, err = env.Spanner.ReadWriteTransaction(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		_, err := txn.BatchUpdate(ctx, []spanner.Statement{add, add})
		return err
	})
	must(t, err)
	for _, statements := range [][]spanner.Statement{{{SQL: "nonsense"}}, {add, {SQL: "nonsense"}}} {
		_, err = env.Spanner.ReadWriteTransaction(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) (err error) {
			for _, s := range statements {
				_, err = txn.Update(ctx, s)
			}
			return err
		})
		wantCode(t, "bad DML", err, codes.InvalidArgument)
	}
	wantCode(t, "duplicate", apply(ctx, env.Spanner, []*spanner.Mutation{spanner.Insert("items", []string{"id"}, []any{0})}), codes.AlreadyExists)
	must(t, increment(ctx, env.Spanner, func() {}))

	inline := env.Spanner.ReadOnlyTransaction().WithBeginTransactionOption(spanner.InlinedBeginTransaction)
	defer inline.Close()
	wantCounter(t, inline, 4)
	must(t, increment(ctx, env.Spanner, func() {}))
	wantCounter(t, inline, 4)

	batch, err := env.Spanner.BatchReadOnlyTransaction(ctx, spanner.StrongRead())
	must(t, err)
	defer batch.Close()
	parts, err := batch.PartitionRead(ctx, "items", spanner.AllKeys(), itemColumns, spanner.PartitionOptions{})
	must(t, err)
	rows := 0
	for _, p := range parts {
		must(t, batch.Execute(ctx, p).Do(func(*spanner.Row) error { rows++; return nil }))
	}
	if rows != 3 {
		t.Errorf("a partitioned read gave %d rows, want 3", rows)
	}
}

func TestIdleTransactionGivesWay(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	must(t, apply(ctx, env.Spanner, items(1, "")))
	// The first transaction cannot go on until the second has committed.
	must(t, increment(ctx, env.Spanner, sync.OnceFunc(func() { must(t, increment(ctx, env.Spanner, func() {})) })))
	wantCounter(t, env.Spanner.Single(), 2)
}

func TestSlowTransactionsAllCommit(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	must(t, apply(ctx, env.Spanner, items(1, "")))
	var g errgroup.Group
	for range 3 {
		g.Go(func() error { return increment(ctx, env.Spanner, func() { time.Sleep(350 * time.Millisecond) }) })
	}
	must(t, g.Wait())
	wantCounter(t, env.Spanner.Single(), 3)
}

func TestDroppedCommitReply(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	must(t, apply(ctx, env.Spanner, items(1, "")))
	env.Inject(speztest.Fault{Method: "Commit", DropReply: true, Times: 1})
	wantCode(t, "commit", increment(ctx, env.Spanner, func() {}), codes.DeadlineExceeded)
	wantCounter(t, env.Spanner.Single(), 1)

	// The client repeats a commit after Unavailable, and that must not apply twice.
	env.Inject(speztest.Fault{Method: "Commit", DropReply: true, Times: 1, Err: status.Error(codes.Unavailable, "cut")})
	must(t, increment(ctx, env.Spanner, func() {}))
	wantCounter(t, env.Spanner.Single(), 2)
	if got := env.Count("Commit"); got != 4 {
		t.Errorf("Count = %d, want 4", got)
	}
}

func TestRowsFlowBeforeTheStreamEnds(t *testing.T) {
	// Large values make the emulator break its messages in the middle of one.
	for name, c := range map[string]struct{ rows, size int }{"small": {1000, 1}, "large": {12, 700_001}} {
		t.Run(name, func(t *testing.T) {
			env, ctx := newItems(t), t.Context()
			body := strings.Repeat("x", c.size)
			must(t, apply(ctx, env.Spanner, items(c.rows, body)))
			resume := env.Inject(speztest.Fault{Method: "StreamingRead", After: 1, Stall: true})
			next := int64(0)
			must(t, env.Spanner.Single().Read(ctx, "items", spanner.AllKeys(), []string{"id", "body"}).Do(func(r *spanner.Row) error {
				if next == 0 && env.Rows() >= c.rows {
					t.Error("the stream did not stall")
				}
				resume()
				var id int64
				var got string
				if err := r.Columns(&id, &got); err != nil || id != next || got != body {
					return fmt.Errorf("row %d came as row %d with %d bytes: %w", next, id, len(got), err)
				}
				next++
				return nil
			}))
			if int(next) != c.rows || env.Rows() != c.rows {
				t.Errorf("read %d rows and counted %d, want %d", next, env.Rows(), c.rows)
			}
		})
	}
}

func TestBrokenStreamIsNotResumedSilently(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	must(t, apply(ctx, env.Spanner, items(1000, "")))
	env.Inject(speztest.Fault{Method: "StreamingRead", After: 2, Times: 1, Err: status.Error(codes.Unavailable, "cut")})
	rows := 0
	err := env.Spanner.Single().Read(ctx, "items", spanner.AllKeys(), itemColumns).Do(func(*spanner.Row) error { rows++; return nil })
	wantCode(t, "read", err, codes.Aborted)
	if rows != 256 {
		t.Errorf("got %d rows, want the 256 of two messages", rows)
	}
}

func TestChangeStreamRowsArriveAtOnce(t *testing.T) {
	t.Parallel()
	env := speztest.New(t, speztest.Config{DDL: []string{itemsDDL, "CREATE CHANGE STREAM s FOR items"}, PartitionLifetime: time.Hour})
	ctx := t.Context()
	start, err := env.Spanner.Apply(ctx, items(1, ""))
	must(t, err)
	query := func(token spanner.NullString) *spanner.RowIterator {
		return env.Spanner.Single().Query(ctx, spanner.Statement{
			SQL: "SELECT ChangeRecord FROM READ_s(@start, NULL, @token, 100)", Params: map[string]any{"start": start, "token": token},
		})
	}
	var root struct {
		ChangeRecord []*struct {
			Children []*struct {
				Partitions []*struct{ Token string } `spanner:"child_partitions"`
			} `spanner:"child_partitions_record"`
		}
	}
	must(t, query(spanner.NullString{}).Do(func(r *spanner.Row) error { return r.ToStructLenient(&root) }))

	// The partition lasts an hour, and its heartbeats must not wait for that.
	rows := query(spanner.NullString{StringVal: root.ChangeRecord[0].Children[0].Partitions[0].Token, Valid: true})
	defer rows.Stop()
	for range 3 {
		_, err := rows.Next()
		must(t, err)
	}
}

func TestSpannerLimits(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	wantCode(t, "80,001 cells", apply(ctx, env.Spanner, items(26_667, "")), codes.InvalidArgument)
	must(t, env.ApplyDDL(ctx, "CREATE INDEX by_n ON items (n)"))
	wantCode(t, "60,003 cells and 20,001 index entries", apply(ctx, env.Spanner, items(20_001, "")), codes.InvalidArgument)
	must(t, apply(ctx, env.Spanner, items(700, "")))

	mebibyte := strings.Repeat("x", 1<<20)
	must(t, apply(ctx, env.Spanner, items(12, mebibyte)))
	wantCode(t, "101 MiB commit", apply(ctx, env.Spanner, items(101, mebibyte)), codes.InvalidArgument)
	_, err := env.Spanner.Single().Query(ctx, spanner.Statement{SQL: "SELECT @p", Params: map[string]any{"p": strings.Repeat(mebibyte, 11)}}).Next()
	wantCode(t, "11 MiB query", err, codes.InvalidArgument)
}

func TestReadOnly(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	other, err := env.NewDatabase(ctx, 0, itemsDDL)
	must(t, err)
	must(t, apply(ctx, env.Spanner, items(1, "")))
	remove := env.Inject(speztest.ReadOnly(env.Database))

	wantCode(t, "apply", apply(ctx, env.Spanner, items(1, "")), codes.PermissionDenied)
	wantCode(t, "blind apply", apply(ctx, env.Spanner, items(1, ""), spanner.ApplyAtLeastOnce()), codes.PermissionDenied)
	wantCode(t, "transaction", increment(ctx, env.Spanner, func() {}), codes.PermissionDenied)
	wantCode(t, "DDL", env.ApplyDDL(ctx, "DROP TABLE items"), codes.PermissionDenied)
	wantCounter(t, env.Spanner.Single(), 0)
	must(t, apply(ctx, other, items(1, "")))
	remove()
	must(t, increment(ctx, env.Spanner, func() {}))
}

func TestFaultsKeepToTheirCallerAndEnv(t *testing.T) {
	env, ctx := newItems(t), t.Context()
	neighbour := speztest.New(t, speztest.Config{DDL: []string{itemsDDL}})
	unlucky, err := env.NewClient(ctx, "unlucky")
	must(t, err)
	env.Inject(speztest.Fault{Method: "Commit", Caller: "unlucky", Err: status.Error(codes.DataLoss, "no")})
	wantCode(t, "commit", apply(ctx, unlucky, items(1, "")), codes.DataLoss)
	must(t, apply(ctx, env.Spanner, items(1, "")))

	env.Inject(speztest.Fault{Stall: true})
	must(t, apply(ctx, neighbour.Spanner, items(1, "")))
	if got := neighbour.Count("Commit"); got != 1 {
		t.Errorf("the neighbour counted %d commits, want 1", got)
	}
}
