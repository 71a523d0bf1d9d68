package postgressink_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/civil"
	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/sinktest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	sinktest.Run(t, func(t *testing.T, env *speztest.Env) sinktest.Subject {
		r := &rig{t: t, pool: pgtest.Open(t, server.NewDatabase(t))}
		r.sink = must(postgressink.New(postgressink.Config{Pool: r.pool}))
		source := must(poller.New(poller.Config{Source: env.Spanner, Tables: []poller.Table{{Name: sinktest.Table}}}))
		must(0, r.sink.Create(t.Context(), must(source.Schema(t.Context(), sinktest.Table))))
		return sinktest.Subject{
			Sink: r.sink, JSON: true, Copy: true,
			Take: func() []event.Event {
				rows, _ := r.pool.Query(t.Context(), `SELECT _spez_id, to_json(o)::text FROM "Orders" o`)
				return must(pgx.CollectRows(rows, func(row pgx.CollectableRow) (e event.Event, err error) {
					err = row.Scan(&e.ID, &e.Data)
					return e, err
				}))
			},
			Hang: func() func() {
				tx := must(r.pool.Begin(t.Context()))
				must(tx.Exec(t.Context(), `LOCK "Orders"`))
				return func() { must(0, tx.Rollback(t.Context())) }
			},
			Break: func() func() {
				r.exec(`ALTER TABLE "Orders" RENAME TO away`)
				return func() { r.exec(`ALTER TABLE away RENAME TO "Orders"`) }
			},
		}
	})
}

func TestTheCopy(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	for name, test := range map[string]func(*testing.T, *pgtest.Server){
		"has every type exactly": everyType, "rejects what it cannot hold": unfitValues, "follows the columns": columns,
		"never goes backwards": neverBackwards, "is verified and repaired": verifyAndRepair,
		"mixes no spellings": spellings, "shares no table": searchPaths, "is verified whatever the format": verifyJSON,
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t, server) })
	}
}

func everyType(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "sales.select", "CREATE SCHEMA sales", "CREATE TABLE sales.`select` (NAME STRING(MAX), `order` BYTES(9), b BOOL, i INT64, f FLOAT32, d FLOAT64, n NUMERIC, day DATE, "+
		"ts TIMESTAMP, j JSON, texts ARRAY<STRING(MAX)>, blobs ARRAY<BYTES(9)>, ds ARRAY<FLOAT64>, Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (`order`, NAME)")
	largest, _ := new(big.Rat).SetString("99999999999999999999999999999.999999999")
	r.apply(spanner.Insert("sales.select", []string{"NAME", "order", "b", "i", "f", "d", "n", "day", "ts", "j", "texts", "blobs", "ds", "Timestamp"}, []any{
		`'); DROP TABLE x; \ é😀`, []byte{0, '\\'}, true, int64(math.MinInt64), float32(0.1), 5e-324, largest,
		civil.Date{Year: 1, Month: 1, Day: 1}, time.Date(9999, 12, 31, 23, 59, 59, 999999000, time.UTC), spanner.NullJSON{Value: map[string]any{"a": `\u0000`}, Valid: true},
		[]spanner.NullString{{StringVal: "NULL", Valid: true}, {}, {StringVal: `",\{`, Valid: true}, {Valid: true}}, [][]byte{{1}, nil}, []float64{math.NaN(), math.Inf(-1), math.Inf(1)}, spanner.CommitTimestamp,
	}), spanner.Insert("sales.select", []string{"NAME", "order", "texts", "Timestamp"}, []any{"", []byte{}, []string{}, spanner.CommitTimestamp}))
	p := r.start()
	if differences, report := r.verify(p, false); differences != nil || report.Rows != 2 {
		t.Errorf("%q in %+v", differences, report)
	}
	r.expect(`SELECT concat_ws('|', "NAME", "order", b, i, f, d, n, day, ts AT TIME ZONE 'UTC', j, to_json(texts), to_json(blobs), ds) FROM sales."select" ORDER BY "NAME"`,
		`|\x|[] '); DROP TABLE x; \ é😀|\x005c|t|-9223372036854775808|0.1|5e-324|99999999999999999999999999999.999999999|0001-01-01|9999-12-31 23:59:59.999999|`+
			`{"a": "\\u0000"}|["NULL",null,"\",\\{",""]|["\\x01",null]|{NaN,-Infinity,Infinity}`)
}

func unfitValues(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "T", "CREATE TABLE T (k STRING(MAX), kt TIMESTAMP, ts TIMESTAMP, Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (k, kt)")
	whole, fine, long := time.Unix(0, 0), time.Unix(0, 1999), ""
	for random := rand.New(rand.NewPCG(1, 1)); len(long) < 6000; {
		long += fmt.Sprintf("%x", random.Uint64())
	}
	for _, row := range [][]any{{"good", whole, whole}, {"secret\x00", whole, whole}, {nil, whole, whole}, {long, whole, whole}, {"key", fine, whole}, {"value", whole, fine}} {
		r.apply(spanner.Insert("T", []string{"k", "kt", "ts", "Timestamp"}, append(row, spanner.CommitTimestamp)))
	}
	r.cfg.Tables[0].OrderingLanes = 1
	if err := r.once(); !errors.Is(err, poller.ErrRejected) {
		t.Fatal(err)
	}
	r.expect(`SELECT k FROM "T"`, "good")
	reasons := ""
	for _, reject := range must(must(poller.New(r.cfg)).Feed().Status(t.Context())).Rejects {
		reasons += reject.Reason + "\n"
	}
	wantError(t, errors.New(reasons), "k has the character NUL", "k is NULL", "too long", "kt has nanoseconds", "ts has nanoseconds")

	r.cfg.Sink = must(postgressink.New(postgressink.Config{Pool: r.pool, RoundTimestamps: true}))
	if n, _ := must(poller.New(r.cfg)).Feed().Resend(t.Context(), poller.RejectFilter{All: true}); n.Sent+n.Outdated != 1 {
		t.Errorf("%d rows went with rounding", n)
	}
	r.expect(`SELECT extract(epoch FROM ts) FROM "T" WHERE k = 'value'`, "0.000001")
	if differences, report := r.verify(r.start(), true); len(differences) != 5 || report.Repaired != 0 {
		t.Errorf("%.60q in %+v", differences, report)
	}
}

func columns(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(order(1, "a"))
	r.exec(`CREATE TABLE "Orders" ("ID" int, "Item" varchar(3), mine int PRIMARY KEY, needed int NOT NULL)`)
	wantError(t, r.once(), "primary key lacks ID", "Item is character varying(3), and must be text", "also has mine", "needed is NOT NULL")
	r.exec(`DROP TABLE "Orders"; CREATE TABLE "Orders" ("ID" bigint PRIMARY KEY, "Timestamp" text, mine int DEFAULT 7)`)
	must(0, r.once())
	must(0, r.ApplyDDL(t.Context(), "ALTER TABLE Orders ADD COLUMN Paid BOOL", "ALTER TABLE Orders DROP COLUMN Email"))
	r.apply(spanner.Update("Orders", []string{"ID", "Paid", "Timestamp"}, []any{1, true, spanner.CommitTimestamp}))
	must(0, r.once())
	r.expect(`SELECT ("ID", "Item", "Email", "Paid", mine) FROM "Orders"`, "(1,a,1@example.com,t,7)")

	r.exec(`DROP TABLE "Orders"`)
	wantError(t, r.once(), "is gone from PostgreSQL")
	must(0, r.sink.Create(t.Context(), must(must(poller.New(r.cfg)).Schema(t.Context(), "Orders"))))
	r.verify(r.start(), true)
	r.expect(`SELECT ("ID", "Paid") FROM "Orders"`, "(1,t)")

	r.cfg.Sink = must(postgressink.New(postgressink.Config{Pool: pgtest.Open(t, strings.Replace(r.url, pgtest.Password, pgtest.Password+"x", 1))}))
	wantError(t, r.once(), "password")
}

// Each change comes twice, in any order, from senders that race.
func neverBackwards(t *testing.T, server *pgtest.Server) {
	r := &rig{t: t, pool: pgtest.Open(t, server.NewDatabase(t))}
	sink, random := must(postgressink.New(postgressink.Config{Pool: r.pool})), rand.New(rand.NewPCG(15, 1))
	schema := must(avro.NewSchema("", "t", []avro.Column{{Name: "k", Type: "INT64", Key: true}, {Name: "v", Type: "INT64", Nullable: true}}))
	var want []string
	for k := range 150 {
		var events []event.Event
		for v := range 3 {
			e := event.Event{ID: event.NewID(event.Change{Key: fmt.Append(nil, k), CommitTime: time.Unix(int64(v), 0)}), Format: event.Plain, Data: fmt.Appendf(nil, `{"k":%d,"v":%d}`, k, v)}
			if e.Op = []event.Op{event.Update, event.Delete}[random.IntN(2)]; v == 2 && e.Op == event.Update {
				want = append(want, fmt.Sprintf("(%d,2)", k))
			}
			events = append(events, e)
		}
		var senders sync.WaitGroup
		for _, i := range random.Perm(3) {
			senders.Go(func() { must(0, sink.Send(t.Context(), poller.Batch{Schema: schema, Events: events[i : i+1]})) })
		}
		senders.Wait()
		must(0, sink.Send(t.Context(), poller.Batch{Schema: schema, Events: []event.Event{events[1], events[0]}}))
	}
	r.expect("SELECT (k, v) FROM t ORDER BY k", strings.Join(want, " "))
}

// churn writes and deletes rows from 100 up until the returned function is called.
func (r *rig) churn() (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		for random := rand.New(rand.NewPCG(2, 2)); ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			r.apply(order(100+random.IntN(50), []string{"hidden", "a", "b"}[random.IntN(3)]), spanner.Delete("Orders", spanner.Key{100 + random.IntN(50)}))
		}
	})
	return func() { cancel(); writer.Wait() }
}

func verifyAndRepair(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.fill(2500)
	r.apply(order(4, "hidden"))
	r.stream()
	table := &r.cfg.Tables[0]
	table.Filter = poller.Where(func(row struct{ Item string }) bool { return row.Item != "hidden" })
	table.HashColumns, table.HashKey, table.ExcludeColumns = []string{"Email"}, []byte("sixteen bytes or more"), []string{"Timestamp"}
	p := r.start()
	defer r.churn()()
	if differences, report := r.verify(p, false); differences != nil || report.Rows < 2440 {
		t.Fatalf("%q in %+v", differences, report)
	}
	r.exec(`DELETE FROM "Orders" WHERE "ID" = 1; UPDATE "Orders" SET "Item" = NULL, "Email" = '2@example.com' WHERE "ID" = 2; INSERT INTO "Orders" VALUES (4), (-1)`)
	for _, repair := range []bool{false, true} {
		differences, _ := r.verify(p, repair)
		if slices.Sort(differences); fmt.Sprint(differences) != "[ID=-1 extra ID=1 missing ID=2 differs in Item, Email ID=4 extra]" {
			t.Errorf("found %q", differences)
		}
	}
	if differences, _ := r.verify(p, false); differences != nil {
		t.Errorf("after the repair: %q", differences)
	}
	table.Filter = poller.Condition{}
	_, err := r.sink.Verify(t.Context(), postgressink.VerifyConfig{Feed: must(poller.New(r.cfg)), Table: "Orders", Repair: true})
	wantError(t, err, "otherwise than these settings")
}

func TestACrashOfTheServerLosesNothing(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	r := newRig(t, server, "Orders", ordersDDL)
	r.exec("ALTER SYSTEM SET synchronous_commit = off")
	server.Crash()
	r.fill(4000)
	r.cfg.Tables[0].BatchSize, r.cfg.Tables[0].OrderingLanes = 5, 2
	p := r.start()
	for _, rows := range []int64{500, 2000} {
		proctest.Eventually(t, "some rows are sent", func() bool { return p.Progress()[0].Rows >= rows })
		server.Crash()
	}
	must(0, p.Wait(t.Context(), time.Time{}))
	r.pool.Reset()
	r.expect(`SELECT count(*) FROM "Orders"`, "4000")
}

// restart forgets what the sink knew of the copy.
func (r *rig) restart(pool *pgxpool.Pool) {
	r.sink = must(postgressink.New(postgressink.Config{Pool: pool}))
	r.cfg.Sink = r.sink
}

func spellings(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "T", "CREATE TABLE T (k TIMESTAMP, v STRING(MAX)) PRIMARY KEY (k)")
	r.stream()
	put := func(ms int64, v any) *spanner.Mutation {
		return spanner.InsertOrUpdate("T", []string{"k", "v"}, []any{time.UnixMilli(ms), v})
	}
	r.apply(put(10_000, "a"), put(20_000, "a"), put(20_100, "b"))
	must(0, r.once())
	r.exec(`ALTER TABLE "T" ALTER k TYPE text`)
	r.restart(r.pool)
	r.apply(put(10_000, "b"), spanner.Delete("T", spanner.Key{time.UnixMilli(20_000)}))
	err := r.once()
	wantError(t, err, "run UPDATE")
	r.exec(regexp.MustCompile(`UPDATE .* 'Z'`).FindString(err.Error()))
	must(0, r.once())
	r.expect(`SELECT (k, v) FROM "T" ORDER BY k`, "(1970-01-01T00:00:10Z,b) (1970-01-01T00:00:20.1Z,b)")

	must(0, r.ApplyDDL(t.Context(), "ALTER TABLE T ALTER COLUMN v BYTES(MAX)"))
	r.apply(put(30_000, []byte("b")))
	wantError(t, r.once(), "v is text, and must be bytea")
	r.exec(`ALTER TABLE "T" ALTER v TYPE bytea USING convert_to(v, 'UTF8')`)
	must(0, r.once())
	r.expect(`SELECT v FROM "T"`, `\x62 \x62 \x62`)
}

func searchPaths(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	check := func(path, table string) error {
		r.restart(pgtest.Open(t, r.url+"&search_path="+path))
		return r.sink.Create(t.Context(), must(avro.NewSchema("", table, []avro.Column{{Name: "k", Type: "STRING(MAX)", Key: true}})))
	}
	r.exec(`CREATE SCHEMA partner; CREATE COLLATION anycase (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
		CREATE TABLE names (k text COLLATE anycase PRIMARY KEY)`)
	wantError(t, check("public", "names"), "k is text with a collation")
	must(0, check("public", "t"))
	wantError(t, check("partner,public", "t"), "just one schema")
	wantError(t, check("partner", "sales.t"), "its own database")
	must(0, check("partner", "t"))
}

func verifyJSON(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "T", "CREATE TABLE T (k INT64, v FLOAT64) PRIMARY KEY (k)")
	r.stream()
	r.cfg.Tables[0].Format = event.JSON
	r.apply(spanner.Insert("T", []string{"k", "v"}, []any{1, math.NaN()}))
	if differences, _ := r.verify(r.start(), true); fmt.Sprint(differences) != "[k=1 missing]" {
		t.Errorf("found %q", differences)
	}
	r.expect(`SELECT v FROM "T"`, "NaN")
}
