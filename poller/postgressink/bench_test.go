package postgressink_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/api/iterator"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{
		"replica": replicaChild, "verify": benchkit.Measured(verifyChild),
	})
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

func timed(run func()) (seconds float64) {
	began := time.Now()
	run()
	return time.Since(began).Seconds()
}

// seconds returns the median time of several runs.
func seconds(run func()) float64 {
	var took []float64
	for range benchkit.Rounds(3) {
		took = append(took, timed(run))
	}
	return benchkit.Median(took)
}

// defaults makes the feed one that has nothing set but its table and its sink.
func (r *rig) defaults() *rig {
	r.cfg.CheckpointInterval = 0
	return r
}

// A table goes from Spanner into an empty copy, beside the same read into one COPY.
func BenchmarkReachPostgresSnapshot(b *testing.B) {
	r, rows := newRig(b, pgtest.Start(b), "Orders", ordersDDL).defaults(), 100_000*benchkit.Scale()
	r.fill(rows)
	var ours, bare []float64
	for round := range benchkit.Rounds(3) {
		r.cfg.Feed, r.cfg.ChangeStream = fmt.Sprint(round), "changes"
		r.connect(r.server.NewDatabase(b))
		r.create()
		ours = append(ours, timed(r.once))
		r.exec(bareDDL)
		bare = append(bare, timed(func() {
			must(r.pool.CopyFrom(b.Context(), pgx.Identifier{"bare"}, orderColumns, pgx.CopyFromFunc(r.source())))
		}))
	}
	benchkit.Ratio(b, "snapshot-rows/s", float64(rows)/benchkit.Median(ours), float64(rows)/benchkit.Median(bare), benchkit.AtLeast(0.8))
}

// backlog updates so many of a table's first rows, in commits of some size.
func (r *rig) backlog(rows, perCommit int) {
	for id := 0; id < rows; {
		var writes []*spanner.Mutation
		for ; id < rows && len(writes) < perCommit; id++ {
			writes = append(writes, put("Orders", "ID,Item", id, "another item of that length"))
		}
		r.apply(writes...)
	}
}

// The baseline reads the same backlog, and upserts each batch at once: with no staging, and so no whole transactions.
func BenchmarkReachPostgresChanges(b *testing.B) {
	r, rows := newRig(b, pgtest.Start(b), "Orders", ordersDDL).defaults(), 30_000*benchkit.Scale()
	r.fill(rows)
	r.once()
	r.exec(bareDDL + `; INSERT INTO bare SELECT "ID", "Item", "Email", "Timestamp" FROM "Orders"`)
	direct := r.cfg
	direct.Feed, direct.ChangeStream, direct.Once, direct.Sink = "direct", "spez_default", true, upserter{r.pool}
	direct.Tables = []poller.Table{{Name: "Orders", StartNow: true}}
	runDirect := func() { must(0, must(poller.New(direct)).Run(b.Context())) }
	runDirect()
	var ours, bare []float64
	for range benchkit.Rounds(3) {
		r.backlog(rows, 100)
		ours, bare = append(ours, timed(r.once)), append(bare, timed(runDirect))
	}
	benchkit.Ratio(b, "changes/s", float64(rows)/benchkit.Median(ours), float64(rows)/benchkit.Median(bare), benchkit.AtLeast(0.5))
}

type upserter struct{ pool *pgxpool.Pool }

func (upserter) Describe(string) poller.Destination { return poller.Destination{Rows: true} }

func (u upserter) Send(ctx context.Context, b poller.Batch) error {
	columns := make([][]string, len(orderColumns))
	for _, row := range b.Rows {
		for i, v := range row {
			columns[i] = append(columns[i], v.GetStringValue())
		}
	}
	_, err := u.pool.Exec(ctx, `INSERT INTO bare SELECT a::bigint, b, c, d::timestamptz FROM unnest($1::text[], $2::text[], $3::text[], $4::text[]) u (a, b, c, d)
		ON CONFLICT ("ID") DO UPDATE SET "Item" = excluded."Item", "Email" = excluded."Email", "Timestamp" = excluded."Timestamp"`,
		columns[0], columns[1], columns[2], columns[3])
	return err
}

// Each commit comes alone, which is the slow case: only a heartbeat tells that nothing else has its time.
func BenchmarkReachPostgresDelay(b *testing.B) {
	benchkit.OneSize(b)
	r := newRig(b, pgtest.Start(b), "Orders", ordersDDL).defaults()
	r.start().wait()
	var took []float64
	for id := range 21 {
		time.Sleep(rand.N(time.Second))
		r.apply(order(id, "a"))
		took = append(took, timed(func() {
			for r.query(`SELECT count(*) FROM "Orders"`) != fmt.Sprint(id+1) {
				time.Sleep(20 * time.Millisecond)
			}
		}))
	}
	benchkit.Figure(b, "median-s", benchkit.Median(took), benchkit.AtMost(1.5))
}

func childPoller(ctx context.Context, args []string) (*poller.Poller, *postgressink.Sink) {
	sink := must(postgressink.Open(args[1]))
	return must(poller.New(poller.Config{
		Source: must(spanner.NewClient(ctx, args[0])), Sink: sink, Tables: []poller.Table{{Name: "Orders"}}, Once: true,
	})), sink
}

func verifyChild(ctx context.Context, args []string) error {
	p, sink := childPoller(ctx, args)
	report, err := sink.Verify(ctx, postgressink.VerifyConfig{Feed: p, Table: "Orders"})
	if err == nil && (report.Differences > 0 || strconv.FormatInt(report.Rows, 10) != args[2]) {
		err = fmt.Errorf("%+v", report)
	}
	return err
}

// A copy is verified by a process of its own, beside reading the source and then the copy.
func BenchmarkReachVerify(b *testing.B) {
	benchkit.OneSize(b)
	server, memory := pgtest.Start(b), []float64{}
	for _, rows := range []int{30_000, 300_000} {
		r := newRig(b, server, "Orders", ordersDDL).defaults()
		r.fill(rows)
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
		benchkit.Ratio(b, fmt.Sprint(rows, "-rows-s"), ours, both, benchkit.AtMost(1.5))
		memory = append(memory, usage.PeakMiB)
	}
	benchkit.Ratio(b, "peak-at-ten-times", memory[1], memory[0], benchkit.AtMost(1.25))
}
