package postgressink_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/sinktest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	sinktest.Run(t, func(t *testing.T, _ *speztest.Env) sinktest.Subject {
		r := &rig{t: t, pool: pgtest.Open(t, server.NewDatabase(t))}
		return sinktest.Subject{
			Sink: must(postgressink.New(postgressink.Config{Pool: r.pool})), JSON: true, Copy: true,
			Take: func() []event.Event {
				rows, _ := r.pool.Query(t.Context(), `SELECT _spez_id, to_json(o)::text FROM "Orders" o`)
				return must(pgx.CollectRows(rows, func(row pgx.CollectableRow) (e event.Event, err error) {
					err = row.Scan(&e.ID, &e.Data)
					return e, err
				}))
			},
			Hang: func() func() {
				tx := must(r.pool.Begin(t.Context()))
				must(tx.Exec(t.Context(), "LOCK spez_copy_staged"))
				return func() { must(0, tx.Rollback(t.Context())) }
			},
			Break: func() func() {
				r.exec("ALTER TABLE spez_copy_staged ALTER vals TYPE int USING 0")
				return func() { r.exec("ALTER TABLE spez_copy_staged ALTER vals TYPE jsonb USING '{}'") }
			},
		}
	})
}

func TestTheCopyIsAGoodGuest(t *testing.T) {
	onOneServer(t, map[string]func(*testing.T, *pgtest.Server){
		"works through PgBouncer": throughPgBouncer,
		"shares no table":         searchPaths, "takes the user's own table": ownTable,
	})
}

func TestAFirstSnapshotIsNotStagedAfterItsFirstStepEither(t *testing.T) {
	t.Parallel()
	r := newRig(t, pgtest.Start(t), "Orders", ordersDDL)
	r.fill(1)
	r.cfg.Sink = sweepless{r.sink}
	p := r.start()
	r.await(`SELECT count(*) FROM pg_tables WHERE tablename = 'spez_copy_tables'`, "1")
	r.await("SELECT witnesses IS NOT NULL FROM spez_copy_tables", "true")
	p.stop()
	feed := r.query("SELECT owner FROM spez_copy_feeds")
	must(r.sink.Describe("Orders").Copy.Inspect(t.Context(), feed, []string{"Orders"}))
	must(0, r.poller().Read(t.Context(), "Orders", r.apply(remove("Orders", 0), order(1, "new")), func(b poller.Batch) error {
		b.Feed = feed
		return r.sink.Send(t.Context(), b)
	}))
	r.expect(`SELECT "Item" FROM "Orders" WHERE "ID" = 1`, "new")
}

func TestRowsThatAUserHasLockedInOneTableHoldUpNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t, pgtest.Start(t), "Orders,Other", ordersDDL, "CREATE TABLE Other (k INT64) PRIMARY KEY (k)")
	r.apply(put("Other", "k", 1))
	r.once()
	tx := must(r.pool.Begin(t.Context()))
	defer func() { _ = tx.Rollback(t.Context()) }()
	must(tx.Exec(t.Context(), `SELECT FROM "Other" FOR UPDATE`))
	r.apply(order(0, "a"))
	r.once()
	r.expect(orders, "0a")
}

func TestABacklogIsAppliedInPartsUnlessTheStepIsWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t, pgtest.Start(t), "Orders", ordersDDL)
	r.fill(1)
	r.once()
	var row poller.Batch
	must(0, r.poller().Read(t.Context(), "Orders", r.apply(order(0, "new")), func(b poller.Batch) error {
		row = b
		return nil
	}))
	feed, tables := r.query("SELECT owner FROM spez_copy_feeds"), []string{"Orders"}
	keeper := r.sink.Describe("Orders").Copy
	inspect := func() copysink.Status { return must(keeper.Inspect(t.Context(), feed, tables)) }

	// It has over twice as many commits as a step takes, so what the first step leaves is still a backlog.
	backlog, at := poller.Batch{Schema: row.Schema, Feed: feed}, inspect().Through
	for range 41_000 {
		at = at.Add(time.Microsecond)
		id := event.NewID(event.Change{CommitTime: at, TransactionID: "t"})
		backlog.Events = append(backlog.Events, event.Event{ID: id, CommitTime: at, TransactionID: "t"})
		backlog.Rows, backlog.Keys = append(backlog.Rows, row.Rows[0]), append(backlog.Keys, row.Keys[0])
	}
	must(0, r.sink.Send(t.Context(), backlog))
	for _, whole := range []bool{false, true} {
		must(0, keeper.Advance(t.Context(), feed, inspect(), copysink.Step{Tables: tables, Through: at, Whole: whole}))
		if left := at.Sub(inspect().Through); (left == 0) != whole {
			t.Errorf("with Whole %t, the step has left %v", whole, left)
		}
	}
	r.expect(`SELECT "Item" FROM "Orders"`, "new")
}

func TestLongTheCopyQueuesForNoLock(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	r := newRig(t, pgtest.Start(t), "Orders", ordersDDL)
	r.fill(2)
	p := r.start()
	p.wait()
	analyst := must(pgtest.Open(t, r.url+"&application_name=month_end").Begin(t.Context()))
	defer analyst.Rollback(context.Background()) //nolint:errcheck // it has ended, unless the test fails
	must(analyst.Exec(t.Context(), `SELECT * FROM "Orders"`))
	r.alter("ALTER TABLE Orders ADD COLUMN Paid BOOL")
	r.apply(put("Orders", "ID,Paid", 1, true))

	const waiters = `SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '"Orders"'::regclass
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`
	proctest.Eventually(t, "the log says who is in the way", func() bool {
		r.expect(waiters, "0")
		return r.log.has("application 'month_end'")
	})
	r.expect(`SELECT count(*) FROM "Orders"`, "2")
	r.expectComplete(true)
	must(0, analyst.Commit(t.Context()))
	p.wait()
	r.expect(`SELECT "Paid" FROM "Orders" ORDER BY "ID"`, "NULL true")
}

func TestLongAReplicaThatFreezesWithinABatchHoldsUpNoOther(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	r := newRig(t, pgtest.Start(t), "Orders", ordersDDL)
	r.once()
	frozen := must(pgconn.Connect(t.Context(), r.url+"&application_name=spez"))
	defer frozen.Close(t.Context())
	batch := frozen.StartPipeline(t.Context())
	batch.SendQueryParams("SELECT pg_advisory_xact_lock_shared(hashtext('spez public'), hashtext('default'))", nil, nil, nil, nil)
	batch.SendFlushRequest()
	must(0, batch.Flush())
	const held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted"
	r.await(held, "1")
	r.apply(order(1, "a"))
	r.once()
	r.expect(orders, "1a")
	r.await(held, "0")
}

func throughPgBouncer(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.exec("CREATE SCHEMA shop")
	r.connect(server.Bounce(t, r.url) + "&search_path=shop&keepalives=1&keepalives_idle=30&gssencmode=prefer")
	r.fill(500)
	r.create()
	p := r.start()
	p.wait()
	r.alter("ALTER TABLE Orders ADD COLUMN Paid BOOL")
	r.apply(put("Orders", "ID,Paid,Timestamp", 1, true, nil), remove("Orders", 2))
	p.wait()
	r.exec(`INSERT INTO shop."Orders" VALUES (-1)`)
	if differences, report := r.verify(p, false); fmt.Sprint(differences) != "[ID=-1 extra]" || report.Rows != 499 {
		t.Errorf("%q in %+v", differences, report)
	}
}

func TestOpenNamesWhatItCannotHonour(t *testing.T) {
	t.Parallel()
	const url = "postgres://spez:" + pgtest.Password + "@127.0.0.1:1/copy?"
	for query, want := range map[string]string{
		"gssencmode=require": "gssencmode cannot be honoured", "sslcrl=/etc/crl": "sslcrl cannot be honoured",
		"keepalives_idle=soon": "keepalives_idle must be a whole number", "sslmode=surely": "write postgres://",
	} {
		_, err := postgressink.Open(url + query)
		wantError(t, err, want)
	}
	_, err := postgressink.Open("postgres://spez:1/" + pgtest.Password + "@127.0.0.1/copy")
	wantError(t, err, "percent-encoded")
}

func searchPaths(t *testing.T, server *pgtest.Server) {
	r := &rig{t: t, url: server.NewDatabase(t)}
	r.pool = pgtest.Open(t, r.url)
	check := func(path, table string) error {
		r.connect(r.url + "&search_path=" + path)
		return r.sink.Create(t.Context(), must(avro.NewSchema("", table, []avro.Column{{Name: "k", Type: "STRING(MAX)", Key: true}})))
	}
	r.exec(`CREATE SCHEMA partner; CREATE COLLATION anycase (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
		CREATE TABLE names (k text COLLATE anycase PRIMARY KEY)`)
	wantError(t, check("public", "names"), "k is text with a collation")
	must(0, check("public", "t"))
	wantError(t, check("partner,public", "t"), "just one schema")
	wantError(t, check("partner", "sales.t"), "its own database")
	wantError(t, check("nowhere", "t"), "no schema of the search path exists")
	must(0, check("partner", "t"))
}

func ownTable(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(put("Orders", "ID,Item,Timestamp", 1, "a", time.Unix(0, 1)))
	r.exec(`CREATE TABLE "Orders" ("ID" int, "Item" varchar(3), mine int PRIMARY KEY, needed int NOT NULL)`)
	wantError(t, r.tryOnce(), `primary key must be ("ID")`, "Item is character varying(3), and must be text", "needed is NOT NULL")
	r.exec(`DROP TABLE "Orders"; CREATE TABLE "Orders" ("ID" bigint PRIMARY KEY, "Timestamp" text, mine int DEFAULT 7);
		INSERT INTO "Orders" VALUES (9)`)
	r.once()
	r.expect(`SELECT ("ID", "Item", "Timestamp", mine) FROM "Orders"`, "(1,a,1970-01-01T00:00:00.000000001Z,7)")

	r.connect(strings.Replace(r.url, pgtest.Password, pgtest.Password+"x", 1))
	wantError(t, r.tryOnce(), "password")
	wantError(t, r.sink.Send(t.Context(), poller.Batch{Events: make([]event.Event, 1)}), "spez resync")
}

func TestLongACrashOfTheServerLosesNothing(t *testing.T) {
	proctest.Long(t)
	server := pgtest.Start(t)
	r := newRig(t, server, "Orders", ordersDDL)
	r.exec("ALTER SYSTEM SET synchronous_commit = off")
	server.Crash()
	r.fill(2000)
	r.cfg.Tables[0].BatchSize, r.cfg.Tables[0].OrderingLanes = 5, 2
	p := r.start()
	proctest.Eventually(t, "some rows are sent", func() bool { return p.Progress()[0].Rows >= 300 })
	server.Crash()
	p.wait()
	r.apply(remove("Orders", 1))
	server.Crash()
	p.wait()
	r.pool.Reset()
	r.expect(`SELECT count(*) FROM "Orders"`, "1999")
}
