package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func totalsDDL(d dialect.Dialect) string {
	return d.Pick("CREATE TABLE totals (id INT64, version INT64, events INT64) PRIMARY KEY (id)", "CREATE TABLE totals (id int8 PRIMARY KEY, version int8, events int8)")
}

// count is not idempotent, and takes no notice of order: a repeat, a loss or a
// late event all leave their mark.
func count(ctx context.Context, tx *spanner.ReadWriteTransaction, events []*consumer.Event) error {
	counts := make(map[int64]int64)
	for _, e := range events {
		o := rowOf(e)
		if counts[o.ID] == 0 {
			row, err := tx.ReadRow(ctx, "totals", spanner.Key{o.ID}, []string{"events"})
			var n int64
			if err == nil {
				err = row.Column(0, &n)
			}
			if err != nil && !errors.Is(err, spanner.ErrRowNotFound) {
				return err
			}
			counts[o.ID] = n
		}
		counts[o.ID]++
		if err := tx.BufferWrite([]*spanner.Mutation{spanner.InsertOrUpdate("totals", []string{"id", "version", "events"}, []any{o.ID, o.Version, counts[o.ID]})}); err != nil {
			return err
		}
	}
	return nil
}

func readTotals(t *testing.T, client *spanner.Client) (rows [][2]int64, sum int64) {
	must(0, client.Single().Read(t.Context(), "totals", spanner.AllKeys(), []string{"version", "events"}).Do(func(r *spanner.Row) error {
		var row [2]int64
		err := r.Columns(&row[0], &row[1])
		rows, sum = append(rows, row), sum+row[1]
		return err
	}))
	return rows, sum
}

// keepTotals is a child process. Its arguments are a database, a transport and a mode.
func keepTotals(ctx context.Context, args []string) error {
	db := must(spanner.NewClient(ctx, args[0]))
	cfg := consumer.Config{
		Source: consumer.Queue(db, "orders"), Concurrency: 2, BatchSize: 6, MaxAttempts: consumer.Unlimited, MaxBackoff: 5 * time.Millisecond,
		BatchWait: time.Millisecond, LeaseDuration: 500 * time.Millisecond, PollInterval: 20 * time.Millisecond,
	}
	if args[1] != "queue" {
		cfg.Source = consumer.Subscription(must(pubsub.NewClient(ctx, os.Getenv("GOOGLE_CLOUD_PROJECT"))), "orders")
	}
	c := must(consumer.New(cfg))
	if args[2] == "batches" {
		return c.RunBatch(ctx, func(ctx context.Context, events []*consumer.Event) error {
			return consumer.ExactlyOnceBatch(ctx, db, events, count)
		})
	}
	return c.Run(ctx, func(ctx context.Context, e *consumer.Event) error {
		return consumer.ExactlyOnce(ctx, db, e, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			return count(ctx, tx, []*consumer.Event{e})
		})
	})
}

func TestEffectsHappenOnceThroughKillsAndRepeats(t *testing.T) {
	t.Parallel()
	for transport, d := range map[string]dialect.Dialect{"pubsub": dialect.PostgreSQL, "queue": dialect.GoogleSQL} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			const rows, versions = 10, 8
			f := newFeed(t, transport, speztest.Config{Dialect: databasepb.DatabaseDialect(d), DDL: []string{totalsDDL(d)}})
			msgs := changes(rows, versions)
			f.send(msgs[:len(msgs)-rows]...)
			if f.queue == nil {
				must(0, consumer.Create(t.Context(), f.env.Admin, f.env.Spanner))
				f.send(msgs[:len(msgs)/2]...) // as after a poller's crash
			}
			var commits atomic.Int64
			f.env.Inject(speztest.Fault{Method: "Commit", DropReply: true, Match: func(c speztest.Call) bool {
				return c.Request.(*sppb.CommitRequest).GetRequestOptions().GetTransactionTag() == "spez-once" && commits.Add(1)%4 == 0
			}})
			for round, mode := range []string{"events", "batches", "events", "batches"} {
				if round == 3 {
					f.send(msgs[len(msgs)-rows:]...) // each row's last, behind all its repeats
				}
				p := proctest.StartChild(t, f.env.Environ(), "totals", f.env.Spanner.DatabaseName(), transport, mode)
				proctest.Eventually(t, "progress", func() bool {
					totals, sum := readTotals(t, f.env.Spanner)
					for _, row := range totals {
						if row[0] != row[1] {
							t.Fatalf("a row at version %d has had %d events", row[0], row[1])
						}
					}
					return sum >= int64(len(msgs)*(round+1)/4)
				})
				p.Kill()
			}
			if commits.Load() < 4 {
				t.Error("no reply was dropped")
			}
		})
	}
}

func TestOnce(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		// In another database a queue cannot be acked, so both transports record IDs.
		db := must(f.env.NewDatabase(t.Context(), databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL, totalsDDL(dialect.GoogleSQL)))
		f.send(change(schema, 1, 1), change(schema, 1, 1), change(schema, 1, 2))
		err := f.run(func(ctx context.Context, e *consumer.Event) error { return consumer.ExactlyOnce(ctx, db, e, nil) }).ended(t)
		if status.Code(err) != codes.NotFound || !strings.Contains(err.Error(), "consumer.Create") {
			t.Fatalf("with no table of IDs, Run = %v", err)
		}
		must(0, consumer.Create(t.Context(), f.env.Admin, db))
		results := make(chan string, 10)
		f.run(func(ctx context.Context, e *consumer.Event) error {
			once := func(fail error) error {
				return consumer.ExactlyOnce(ctx, db, e, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
					return errors.Join(count(ctx, tx, []*consumer.Event{e}), fail)
				})
			}
			if rowOf(e).Version == 1 {
				return once(nil)
			}
			if e.Attempt == 1 {
				results <- fmt.Sprint(once(errors.New("rolled back")))
				results <- fmt.Sprint(once(nil))
				results <- fmt.Sprint(once(nil))
				return errors.New("a failure after the commit")
			}
			results <- fmt.Sprint(once(nil))
			return nil
		})
		for _, want := range []string{"rolled back", "<nil>", "called twice", "<nil>"} {
			if got := receive(t, want, results); !strings.Contains(got, want) {
				t.Errorf("ExactlyOnce returned %s, want %s", got, want)
			}
		}
		if rows, _ := readTotals(t, db); len(rows) != 1 || rows[0] != [2]int64{2, 2} {
			t.Errorf("version and count: %v", rows)
		}
	})
}
