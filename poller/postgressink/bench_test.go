package postgressink_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/api/iterator"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{"verify": benchkit.Measured(verifyChild)})
}

var orderColumns = []string{"ID", "Item", "Email", "Timestamp"}

const bareDDL = `DROP TABLE IF EXISTS bare; CREATE TABLE bare ("ID" bigint PRIMARY KEY, "Item" text, "Email" text, "Timestamp" timestamptz)`

// source returns a function that gives the source's rows, and then nil.
func (r *rig) source() func() ([]any, error) {
	rows := r.Spanner.Single().Read(r.t.Context(), "Orders", spanner.AllKeys(), orderColumns)
	return func() ([]any, error) {
		row, err := rows.Next()
		if errors.Is(err, iterator.Done) {
			return nil, nil
		}
		var id int64
		var item, email string
		var at time.Time
		err = must(row, err).Columns(&id, &item, &email, &at)
		return []any{id, item, email, at}, err
	}
}

// seconds returns the median time of several runs.
func seconds(run func()) float64 {
	var took []float64
	for range benchkit.Rounds(3) {
		began := time.Now()
		run()
		took = append(took, time.Since(began).Seconds())
	}
	return benchkit.Median(took)
}

func BenchmarkReachPostgres(b *testing.B) {
	r, rows := newRig(b, pgtest.Start(b), "Orders", ordersDDL), 100_000*benchkit.Scale()
	r.fill(rows)
	r.cfg.CheckpointInterval, r.cfg.Tables[0].PollInterval = 0, 0
	schema, feeds := must(must(poller.New(r.cfg)).Schema(b.Context(), "Orders")), 0
	must(0, r.sink.Create(b.Context(), schema))
	run := func() {
		feeds++
		r.cfg.Feed = fmt.Sprint(feeds)
		must(0, r.once())
	}
	ours := seconds(func() { r.exec(`TRUNCATE "Orders"`); run() })
	bare := seconds(func() {
		r.exec(bareDDL)
		must(r.pool.CopyFrom(b.Context(), pgx.Identifier{"bare"}, orderColumns, pgx.CopyFromFunc(r.source())))
	})
	benchkit.Ratio(b, "snapshot-rows/s", float64(rows)/ours, float64(rows)/bare, benchkit.AtLeast(0.5))

	const single = 5000
	ours = seconds(run) // every row is now an update
	bare = seconds(func() {
		next := r.source()
		for range single {
			must(r.pool.Exec(b.Context(), `INSERT INTO bare VALUES ($1, $2, $3, $4) ON CONFLICT ("ID") DO UPDATE SET "Item" = $2, "Email" = $3, "Timestamp" = $4`, must(next())...))
		}
	})
	benchkit.Ratio(b, "changes/s", float64(rows)/ours, single/bare, benchkit.AtLeast(3))
}

func verifyChild(ctx context.Context, args []string) error {
	sink := must(postgressink.New(postgressink.Config{Pool: must(pgxpool.New(ctx, args[1]))}))
	p := must(poller.New(poller.Config{Source: must(spanner.NewClient(ctx, args[0])), Tables: []poller.Table{{Name: "Orders", Format: event.Binary}}}))
	report, err := sink.Verify(ctx, postgressink.VerifyConfig{Feed: p, Table: "Orders"})
	if err == nil && (report.Differences > 0 || strconv.FormatInt(report.Rows, 10) != args[2]) {
		err = fmt.Errorf("%+v", report)
	}
	return err
}

func BenchmarkReachVerify(b *testing.B) {
	benchkit.OneSize(b)
	server, memory := pgtest.Start(b), []float64{}
	for _, rows := range []int{30_000, 300_000} {
		r := newRig(b, server, "Orders", ordersDDL)
		r.fill(rows)
		r.cfg.Tables[0].PollInterval = time.Hour // a poll takes the emulator as long as a read of the table
		must(0, r.start().Wait(b.Context(), time.Time{}))
		var usage benchkit.Usage
		ours := seconds(func() {
			usage = benchkit.Run(b, r.Environ(), "verify", r.Spanner.DatabaseName(), r.url, fmt.Sprint(rows))
		})
		both := seconds(func() {
			for next := r.source(); must(next()) != nil; { // reading is all
			}
			copied, _ := r.pool.Query(b.Context(), `SELECT * FROM "Orders"`)
			must(pgx.CollectRows(copied, func(row pgx.CollectableRow) (int, error) { return len(must(row.Values())), nil }))
		})
		benchkit.Ratio(b, fmt.Sprint(rows, "-rows-s"), ours, both, benchkit.AtMost(2))
		memory = append(memory, usage.PeakMiB)
	}
	benchkit.Ratio(b, "peak-at-ten-times", memory[1], memory[0], benchkit.AtMost(1.25))
}
