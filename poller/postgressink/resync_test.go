package postgressink_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/speztest"
)

const orders = `SELECT "ID" || "Item" FROM "Orders" ORDER BY "ID"`

// In each case the copy has rows 0a, 1a and 2a when something befalls it or the feed, and the source
// goes on to 0a, 2b and 3b. The case calls changes where that is to happen. The next run must mend the copy.
func TestLongTheCopyMendsItself(t *testing.T) {
	proctest.Long(t)
	tests := map[string]func(*testing.T, *pgtest.Server){}
	for name, c := range map[string]struct {
		befall func(r *rig, changes func())
		// rewinds is set if no snapshot is needed.
		rewinds bool
	}{
		"restored from a dump": {rewinds: true, befall: func(r *rig, changes func()) {
			dump := r.server.Dump(r.t, r.url)
			changes()
			r.once()
			r.server.Restore(r.t, r.url, dump)
		}},
		"restored from before a resync": {befall: func(r *rig, changes func()) {
			dump := r.server.Dump(r.t, r.url)
			changes()
			must(0, r.feed().Resync(r.t.Context()))
			r.once()
			r.server.Restore(r.t, r.url, dump)
		}},
		"restored while changes were held": {rewinds: true, befall: func(r *rig, changes func()) {
			r.exec(`ALTER TABLE "Orders" ADD CONSTRAINT held CHECK ("Item" = 'a')`)
			changes()
			wantError(r.t, r.tryOnce(), "constraint held")
			r.exec(`ALTER TABLE "Orders" DROP CONSTRAINT held; DELETE FROM spez_copy_staged`)
			r.server.Restore(r.t, r.url, r.server.Dump(r.t, r.url))
		}},
		"restored from before a resend": {befall: func(r *rig, changes func()) {
			changes()
			r.cfg.Sink = poller.Wrap(r.sink, func(context.Context, poller.Batch, func(context.Context) error) error {
				return poller.Unsendable(errors.New("no"))
			})
			wantError(r.t, r.tryOnce(), "rejected")
			r.cfg.Sink = r.sink
			dump := r.server.Dump(r.t, r.url)
			must(r.feed().Resend(r.t.Context(), poller.RejectFilter{All: true}))
			r.once()
			r.server.Restore(r.t, r.url, dump)
		}},
		"emptied under a step": {befall: func(r *rig, changes func()) {
			tx := must(r.pool.Begin(r.t.Context()))
			must(tx.Exec(r.t.Context(), `DELETE FROM "Orders"`))
			changes()
			p := r.start()
			r.await("SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'", "true")
			must(0, tx.Commit(r.t.Context()))
			p.wait()
			p.stop()
		}},
		"emptied before a resync's sweep": {befall: func(r *rig, changes func()) {
			changes()
			must(0, r.feed().Resync(r.t.Context()))
			r.cfg.Sink = sweepless{r.sink}
			before, p := r.versions("Orders"), r.start()
			r.await(`SELECT min(substr(_spez_id, 21)) > '`+before+`' AND count(*) = 3 AND max("ID") = 3 FROM "Orders" WHERE "ID" <> 1`, "true")
			p.stop()
			r.cfg.Sink = r.sink
			r.exec(`DELETE FROM "Orders"`)
		}},
		"altered before its record is written": {befall: func(r *rig, changes func()) {
			changes()
			r.once()
			ctx, keeper, feed := r.t.Context(), r.sink.Describe("Orders").Copy, "default@"+r.Spanner.DatabaseName()
			seen := must(keeper.Inspect(ctx, feed, []string{"Orders"}))
			r.exec(`ALTER TABLE "Orders" DROP "Item"`)
			same := copysink.Table{Name: "Orders", Record: seen.Records["Orders"], Schema: must(r.poller().Schema(ctx, "Orders"))}
			wantError(r.t, keeper.Prepare(ctx, feed, seen, []copysink.Table{same}), copysink.ErrStale.Error())
		}},
		"made anew": {befall: func(r *rig, changes func()) {
			changes()
			r.once()
			r.server.Recreate(r.t, r.url)
			r.pool.Reset()
			r.connect(r.url)
		}},
		"dropped":   {befall: afterChanges(`DROP TABLE "Orders"`)},
		"truncated": {befall: afterChanges(`TRUNCATE "Orders"; INSERT INTO "Orders" VALUES (7, 'c')`)},
		"emptied":   {befall: afterChanges(`DELETE FROM "Orders"; INSERT INTO "Orders" VALUES (7, 'c')`)},
		"altered":   {befall: afterChanges(`ALTER TABLE "Orders" DROP "Item"`)},
		"left for another, and switched back to": {befall: func(r *rig, changes func()) {
			changes()
			for _, url := range []string{r.server.NewDatabase(r.t), r.url} {
				r.connect(url)
				wantError(r.t, r.tryOnce(), "switch-sink")
				must(0, r.feed().SwitchSink(r.t.Context()))
				r.once()
			}
		}},
		"its feed made anew": {befall: func(r *rig, changes func()) {
			changes()
			must(0, r.feed().Delete(r.t.Context(), poller.DeleteOptions{}))
		}},
		"its feed moved forward": {befall: func(r *rig, changes func()) {
			changes()
			must(r.feed().Rewind(r.t.Context(), time.Now().Add(time.Second)))
		}},
		"its table taken out and put back": {befall: func(r *rig, changes func()) {
			both := r.cfg.Tables
			r.cfg.Tables = both[1:]
			must(0, r.feed().SwitchSource(r.t.Context()))
			changes()
			r.once()
			r.cfg.Tables = both
			must(0, r.feed().SwitchSource(r.t.Context()))
		}},
		"after a gap": {befall: func(r *rig, changes func()) {
			r.alter("ALTER CHANGE STREAM spez_default DROP FOR ALL")
			changes()
			r.alter("ALTER CHANGE STREAM spez_default SET FOR ALL")
		}},
		"past the retention": {befall: func(r *rig, changes func()) {
			changes()
			// A stream that is made anew has as little of the past as one whose records have expired.
			r.alter("DROP CHANGE STREAM spez_default")
		}},
	} {
		tests[name] = func(t *testing.T, server *pgtest.Server) {
			r := newRig(t, server, "Orders,Other", ordersDDL, "CREATE TABLE Other (k INT64) PRIMARY KEY (k)")
			r.apply(order(0, "a"), order(1, "a"), order(2, "a"))
			r.once()
			before := r.versions("Orders")
			c.befall(r, func() { r.apply(remove("Orders", 1), order(2, "b"), order(3, "b")) })
			r.once()
			r.expect(orders, "0a 2b 3b")
			r.expectComplete(true)
			if same := r.versions("Orders") == before; same != c.rewinds {
				t.Errorf("row 0 was sent again: %v", !same)
			}
		}
	}
	onOneServer(t, tests)
}

// Each of these moves the snapshot's barrier, and has looked at the feed before a resync of Orders began. If
// Orders were then read as of that look, its rows would be older than its resync, whose sweep removes such rows.
func TestAResyncThatOvertakesAnotherRequestLosesNoRow(t *testing.T) {
	tests := map[string]func(*testing.T, *pgtest.Server){}
	for name, request := range map[string]func(r *rig, sent time.Time) error{
		"a rewind": func(r *rig, sent time.Time) error {
			_, err := r.feed().Rewind(r.t.Context(), sent)
			return err
		},
		"another table's resync": func(r *rig, _ time.Time) error { return r.feed().Resync(r.t.Context(), "Other") },
		"a resend": func(r *rig, _ time.Time) error {
			_, err := r.feed().ResendWhere(r.t.Context(), "Other", "TRUE")
			return err
		},
	} {
		tests[name] = func(t *testing.T, server *pgtest.Server) {
			r := newRig(t, server, "Orders,Other", ordersDDL, "CREATE TABLE Other (k INT64) PRIMARY KEY (k)")
			r.poller()
			sent := r.apply(order(0, "a"), order(1, "a"))
			r.once()
			var overtaken atomic.Bool
			r.Inject(speztest.Fault{Method: "StreamingRead", Match: func(c speztest.Call) bool {
				begins := c.Request.(*spannerpb.ReadRequest).GetTransaction().GetBegin().GetReadWrite() != nil
				if begins && !overtaken.Swap(true) {
					must(0, r.feed().Resync(t.Context(), "Orders"))
				}
				return false
			}})
			if err := request(r, sent); err != nil || !overtaken.Load() {
				t.Fatalf("the request gave %v, and was overtaken: %v", err, overtaken.Load())
			}
			r.once()
			r.expect(orders, "0a 1a")
			r.expectComplete(true)
		}
	}
	onOneServer(t, tests)
}

// sweepless is a sink whose copy ends no resync.
type sweepless struct{ *postgressink.Sink }

func (s sweepless) Describe(table string) poller.Destination {
	d := s.Sink.Describe(table)
	d.Copy = sweeplessKeeper{d.Copy}
	return d
}

type sweeplessKeeper struct{ copysink.Keeper }

func (k sweeplessKeeper) Advance(ctx context.Context, feed string, seen copysink.Status, step copysink.Step) error {
	step.Sweep = nil
	return k.Keeper.Advance(ctx, feed, seen, step)
}

func afterChanges(sql string) func(*rig, func()) {
	return func(r *rig, changes func()) {
		changes()
		r.once()
		r.exec(sql)
	}
}

func TestTheCopyFollows(t *testing.T) {
	onOneServer(t, map[string]func(*testing.T, *pgtest.Server){
		"the source's columns": followsColumns, "the settings": followsSettings,
		"one spelling of its place": oneSpelling, "or is verified and repaired": verifyAndRepair,
	})
}

func TestLongTheCopyFollows(t *testing.T) {
	proctest.Long(t)
	onOneServer(t, map[string]func(*testing.T, *pgtest.Server){
		"changes made while it was stopped": followsWhileStopped, "or held": followsWhileHeld, "one feed": belongsToOneFeed,
		"all tables": followsAllTables, "beside a sink of events": besideEvents, "an earlier release's clear text": migratesClearText,
		"an earlier release": migrates,
	})
}

func (r *rig) expectColumns(want string) {
	r.t.Helper()
	r.expect(`SELECT attname FROM pg_attribute WHERE attrelid = '"Orders"'::regclass AND attnum > 0 AND NOT attisdropped AND attname !~ '^_spez' ORDER BY 1`, want)
}

func followsColumns(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(order(1, "a"), order(2, "b"))
	p := r.start()
	p.wait()
	r.exec(`CREATE VIEW mailing AS SELECT "Email" FROM "Orders"`)
	before := r.versions("Orders")
	r.alter("ALTER TABLE Orders ADD COLUMN Paid BOOL", "ALTER TABLE Orders DROP COLUMN Email", "ALTER TABLE Orders DROP COLUMN Timestamp")
	early := r.apply(put("Orders", "ID,Paid", 1, true))
	p.wait()
	r.expectColumns("Email ID Item Paid")
	r.expect(`SELECT ("Paid", "Email") FROM "Orders" ORDER BY "ID"`, "(t,) (,)")
	if r.versions("Orders") != before {
		t.Error("a column with no default, or a dropped one, caused a resync")
	}
	r.alter("ALTER TABLE Orders ADD COLUMN Region STRING(9) DEFAULT ('west')")
	p.wait()
	r.expect(`SELECT "Region" FROM "Orders"`, "west west")
	r.alter("ALTER TABLE Orders ALTER COLUMN Item BYTES(MAX)")
	p.wait()
	must(p.Feed().Rewind(t.Context(), early.Add(-time.Microsecond)))
	r.apply(put("Orders", "ID,Item", 3, []byte("c")))
	p.wait()
	r.expect(`SELECT "Item" FROM "Orders" ORDER BY "ID"`, `\x61 \x62 \x63`)
}

func followsWhileStopped(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(order(1, "a"))
	r.once()
	r.apply(order(2, "b"))
	r.alter("ALTER TABLE Orders DROP COLUMN Email")
	r.alter("ALTER TABLE Orders ADD COLUMN Email STRING(MAX)")
	r.once()
	r.expect(`SELECT ("Item", "Email") FROM "Orders" ORDER BY "ID"`, "(a,) (b,)")
	r.alter("DROP CHANGE STREAM spez_default", "DROP TABLE Orders", "CREATE TABLE Orders (Region STRING(9), ID STRING(9)) PRIMARY KEY (Region, ID)")
	r.apply(put("Orders", "Region,ID", "west", "one"))
	r.once()
	r.expectColumns("ID Region")
	r.expect(`SELECT ("Region", "ID") FROM "Orders"`, "(west,one)")
}

func followsSettings(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(order(1, "a"), order(2, "b"), put("Orders", "ID,Item", 3, "a\x00"))
	old := r.start()
	old.wait()
	table := &r.cfg.Tables[0]
	table.ExcludeColumns = []string{"Item"}
	p := r.start()
	r.await("SELECT complete_through FROM spez_progress", "NULL")
	old.stop()
	p.wait()
	r.expectColumns("Email ID Timestamp")
	r.expect(`SELECT count(_spez_exact) FROM "Orders"`, "0")
	p.stop()

	table.ExcludeColumns, table.HashColumns, table.HashKey = nil, []string{"Email", "ID"}, hashKey
	table.Filter = poller.Where(func(row struct{ Item string }) bool { return row.Item == "b" })
	r.once()
	r.expect(`SELECT (length("ID"), length("Email"), "Item") FROM "Orders"`, "(64,64,b)")
	r.expect("SELECT count(*) FROM spez_copy_staged", "0")
}

func followsAllTables(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, poller.AllTables, ordersDDL, "CREATE TABLE Old (k INT64) PRIMARY KEY (k)")
	r.apply(order(1, "a"), put("Old", "k", 1))
	p := r.start()
	p.wait()
	r.alter("CREATE TABLE Fresh (k INT64) PRIMARY KEY (k)", "DROP TABLE Old")
	r.apply(put("Fresh", "k", 7), order(2, "b"))
	p.wait()
	r.expect(`SELECT k FROM "Fresh"`, "7")
	r.expect(orders, "1a 2b")
	r.expectComplete(true)
}

// The other table gets no snapshot, since nobody has asked for one.
func besideEvents(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders,Mail", ordersDDL, "CREATE TABLE Mail (k INT64) PRIMARY KEY (k)")
	var sent atomic.Int64
	r.cfg.Tables[1].Sink = poller.SinkFunc(func(_ context.Context, b poller.Batch) error {
		sent.Add(int64(len(b.Events)))
		return nil
	})
	r.apply(order(1, "a"), order(2, "a"), put("Mail", "k", 1))
	r.once()
	r.apply(remove("Orders", 1))
	must(r.feed().Rewind(t.Context(), r.apply(order(2, "b"))))
	r.apply(put("Mail", "k", 2))
	r.once()
	if r.expect(orders, "2b"); sent.Load() != 1 {
		t.Errorf("%d events were sent", sent.Load())
	}
}

func belongsToOneFeed(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(order(1, "a"))
	r.cfg.Tables[0].HashColumns, r.cfg.Tables[0].HashKey = []string{"Email"}, hashKey
	r.once()
	owner := r.cfg
	r.cfg.Feed, r.cfg.Tables = "trial", []poller.Table{{Name: "Orders"}}
	r.create()
	wantError(t, r.tryOnce(), "belongs to feed default@", "switch-sink --feed-name trial")
	r.expect(`SELECT length("Email") FROM "Orders"`, "64")

	other := newRig(t, server, "Orders", ordersDDL)
	other.apply(order(7, "other"))
	other.connect(r.url)
	wantError(t, other.tryOnce(), "belongs to feed default@"+r.Spanner.DatabaseName())
	must(0, other.feed().SwitchSink(t.Context()))
	r.expectComplete(false)
	other.once()
	r.expect(orders, "7other")
	r.cfg = owner
	wantError(t, r.tryOnce(), "belongs to feed default@"+other.Spanner.DatabaseName())
}

// The feed's state is made by a sink that takes events, as it was for a copy in the first format.
func migrates(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(order(1, "a"), order(2, "a"))
	r.cfg.Tables[0].ExcludeColumns = []string{"Email"}
	r.poller()
	r.exec(string(must(os.ReadFile("testdata/format1.sql"))))
	r.exec(`ALTER TABLE "Orders" ADD email text, ADD item text`) // the user's, though the source has Email and Item
	r.storeEarlierState()
	before := r.versions("Orders")
	r.apply(remove("Orders", 2), order(3, "b"))

	wantError(t, r.tryOnce(), "an earlier release", "spez setup")
	r.create()
	r.create()
	r.cfg.Feed, r.cfg.ChangeStream = "trial", "spez_default"
	wantError(t, r.tryOnce(), "trial@", "has never run")
	r.cfg.Feed = ""
	r.once()
	r.expect(orders, "1a 3b")
	r.expectColumns("ID Item Timestamp email item mine")
	r.expectComplete(true)
	_, err := r.pool.Exec(t.Context(), "INSERT INTO spez_deletes_v1 VALUES ('Orders', '', '', 'infinity')")
	wantError(t, err, "42601") // as that release begins its setup and its feed
	if r.versions("Orders") != before {
		t.Error("the migration took a snapshot")
	}

	// A backup from before the upgrade lacks what the feed has sent since.
	r.exec(`DROP SCHEMA public CASCADE; CREATE SCHEMA public;` + string(must(os.ReadFile("testdata/format1.sql"))))
	r.create()
	r.once()
	r.expect(orders, "1a 3b")

	r.exec("UPDATE spez_copy_feeds SET format = 3")
	wantError(t, r.tryOnce(), "format 3", "upgrade Spez")
}

func migratesClearText(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.apply(order(1, "a"), order(2, "a"))
	r.cfg.Tables[0].HashColumns, r.cfg.Tables[0].HashKey = []string{"Email"}, hashKey
	r.exec(string(must(os.ReadFile("testdata/format1.sql"))))
	r.create()
	r.storeEarlierState()
	r.once()
	r.expect(`SELECT length("Email") FROM "Orders"`, "64 64")
}

// The changes that are held back have the first column of that name.
func followsWhileHeld(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.once()
	r.exec(`ALTER TABLE "Orders" ADD CONSTRAINT held CHECK ("Item" = 'a')`)
	r.apply(order(1, "b"))
	r.alter("ALTER TABLE Orders DROP COLUMN Email")
	wantError(t, r.tryOnce(), "constraint held")
	r.alter("ALTER TABLE Orders ADD COLUMN Email STRING(MAX)")
	r.exec(`ALTER TABLE "Orders" DROP CONSTRAINT held`)
	r.once()
	r.expect(`SELECT ("Item", "Email") FROM "Orders"`, "(b,)")
}

func oneSpelling(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders,Other", ordersDDL, "CREATE TABLE Other (k INT64) PRIMARY KEY (k)")
	r.cfg.Tables[0].Sink = r.sink
	r.connect(r.url + "&search_path=public")
	wantError(t, r.tryOnce(), "are one copy")
}

// storeEarlierState stores a feed that has had its snapshot and stands at the present, as the release of the first format did.
func (r *rig) storeEarlierState() {
	now := r.apply(put("spez_feeds", "feed,format_version,source", "default", 1, `{"stream":"spez_default","tables":["orders"],"snapshotted":["orders"]}`))
	r.apply(put("spez_units", "feed,kind,table_name,part,owner,token,seq,position",
		"default", "partition", "", "", "", 1, 0, fmt.Sprintf(`{"time":%q}`, now.UTC().Format(time.RFC3339Nano))))
}

func verifyAndRepair(t *testing.T, server *pgtest.Server) {
	r := newRig(t, server, "Orders", ordersDDL)
	r.fill(1100)
	r.apply(order(4, "hidden"))
	table := &r.cfg.Tables[0]
	table.Filter = poller.Where(func(row struct{ Item string }) bool { return row.Item != "hidden" })
	table.HashColumns, table.HashKey, table.ExcludeColumns = []string{"Email"}, hashKey, []string{"Timestamp"}
	p := r.start()
	defer r.churn()()
	if differences, report := r.verify(p, false); differences != nil || report.Rows < 1040 {
		t.Fatalf("%q in %+v", differences, report)
	}
	r.exec(`DELETE FROM "Orders" WHERE "ID" = 1; UPDATE "Orders" SET "Item" = NULL, "Email" = '2@example.com' WHERE "ID" = 2;
		INSERT INTO "Orders" VALUES (4), (-1)`)
	for _, repair := range []bool{false, true} {
		differences, report := r.verify(p, repair)
		if fmt.Sprint(differences) != "[ID=-1 extra ID=1 missing ID=2 differs in Item, Email ID=4 extra]" || repair != (report.Repaired == 4) {
			t.Errorf("found %q in %+v", differences, report)
		}
	}
	if differences, _ := r.verify(p, false); differences != nil {
		t.Errorf("after the repair: %q", differences)
	}

	// The feed goes between the comparison and the resync.
	reached := r.apply(order(1000, "a"))
	p.wait()
	r.exec(`DELETE FROM "Orders" WHERE "ID" = 1`)
	_, err := r.sink.Verify(t.Context(), postgressink.VerifyConfig{
		Feed: p.Poller, Table: "Orders", Repair: true, After: reached, Timeout: 4 * time.Second,
		OnProgress: func(postgressink.Report) { p.stop() },
	})
	wantError(t, err, "the resync of Orders is on record", "spez status")
	r.start().wait()

	table.ExcludeColumns = nil
	_, err = r.sink.Verify(t.Context(), postgressink.VerifyConfig{Feed: r.poller(), Table: "Orders"})
	wantError(t, err, "these settings")
	r.expectColumns("Email ID Item")
}

// churn writes and deletes rows from 100 up until the returned function is called.
func (r *rig) churn() (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		for random := rand.New(rand.NewPCG(2, 2)); ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			r.apply(order(100+random.IntN(50), []string{"hidden", "a", "b"}[random.IntN(3)]), remove("Orders", 100+random.IntN(50)))
		}
	})
	return func() { cancel(); writer.Wait() }
}
