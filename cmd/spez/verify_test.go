package main

import (
	"cmp"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/bigquerytest"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
)

// fillCopy takes a copy of rows 1 to 3 through the commands, with nothing set but its
// sink, and fails if any of them shows the password. It returns what setup prints.
func (s *shop) fillCopy(settings ...string) (script string) {
	s.t.Helper()
	s.cli = s.with(settings...)
	s.paint("Paints", 1, 3)
	script = s.ok("setup", "--print")
	for _, command := range []string{"setup", "setup", "doctor", "run --once", "status", "status --json"} {
		p := s.start(strings.Fields(command)...).exits(0)
		wantNone(s.t, script+p.stdout.String()+p.stderr.String(), pgtest.Password)
	}
	wantAll(s.t, script, "CREATE CHANGE STREAM `spez_default` FOR `Paints`")
	return script
}

func TestPostgresCopy(t *testing.T) {
	t.Parallel()
	s, server := newShop(t), pgtest.Start(t)
	url := server.NewDatabase(t)
	execute := func(sql string) {
		if _, err := pgtest.Open(t, url).Exec(t.Context(), sql); err != nil {
			t.Fatal(err)
		}
	}
	s.fails(2, "verify").says("postgres://")
	for _, wrong := range []string{"postgres://spez:12/hunter2@host/db", "postgres://spez:hunter2@host:port/db", "host=db password=hunter2"} {
		wantNone(t, s.fails(2, "run", "--sink", wrong).says("postgres://").stderr.String(), "hunter2")
	}
	execute("CREATE SCHEMA shop")
	const options = "&search_path=shop&keepalives=1&pool_max_conns=3"
	script := s.fillCopy("SPEZ_SINK=" + url + options)
	s.fails(1, "verify", "--timeout=200ms").says("has not caught up within 200ms")
	s.ok("setup", "--feed-name=trial")
	wantAll(t, s.fails(1, "doctor", "--feed-name=trial").stdout.String(), "belongs to feed default@")

	execute(`UPDATE shop."Paints" SET "Color" = 'wrong' WHERE "ID" = 2; INSERT INTO shop."Paints" ("ID") VALUES (9)`)
	run := s.start("run")
	wantAll(t, s.fails(1, "verify").stdout.String(), "Paints ID=9: extra\n", "Paints ID=2: differs in Color\n", "3 rows, 2 differ, 0 repaired")
	wantAll(t, s.ok("verify", "Paints", "--repair"), "extra, repaired", "2 differ, 2 repaired")
	execute(`INSERT INTO shop."Paints" ("ID") VALUES (9)`)
	s.apply(spanner.Delete("Paints", spanner.Key{1}))
	wantAll(t, s.ok("resync"), "resync Paints")
	s.ok("wait")
	execute(`SELECT 1 / (array_agg("ID" ORDER BY "ID") = '{2,3}')::int FROM shop."Paints"`)
	run.stop()

	// The printed DDL makes a table that will do.
	url = server.NewDatabase(t)
	execute("CREATE SCHEMA shop")
	s.cli = s.with("SPEZ_SINK=" + url + options)
	start := strings.Index(script, "psql ")
	psql := exec.Command("sh", "-c", script[start:start+strings.Index(script[start:], "\n\n")])
	psql.Env = append(s.env, "PATH="+filepath.Dir(proctest.Need(t, "psql"))+":/usr/bin:/bin")
	if out, err := psql.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	execute(`SELECT FROM shop."Paints", shop.spez_progress`)
	s.ok("switch-sink")
	s.ok("run", "--once")
	execute(`SELECT 1 / (count(*) = 2)::int FROM shop."Paints"`)
}

func TestLongVerifySaysWhyTheCopyIsBehind(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, url := newShop(t), pgtest.Start(t).NewDatabase(t)
	s.cli = s.with("SPEZ_SINK=" + url)
	s.ok("setup")
	s.ok("run", "--once")
	verify := func() string { return s.fails(1, "verify", "--timeout=200ms").stderr.String() }
	wantAll(t, verify(), "has not caught up", "No replica is running")
	s.ok("feeds", "pause")
	wantAll(t, verify(), "The feed is paused since", "`spez feeds resume default`")
	s.ok("feeds", "resume")

	const refuse = `CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
		AS $$ BEGIN RAISE insufficient_privilege; END $$;
		CREATE TRIGGER refuse BEFORE INSERT ON "Paints" FOR EACH ROW EXECUTE FUNCTION refuse()`
	if _, err := pgtest.Open(t, url).Exec(t.Context(), refuse); err != nil {
		t.Fatal(err)
	}
	s.paint("Paints", 1, 1)
	s.start("run")
	proctest.Eventually(t, "status shows a problem", func() bool { return strings.Contains(s.ok("status"), "To do: ") })
	wantAll(t, verify(), "has not caught up", "Paints is ", "To do: ")
}

func TestLongAScanIsUpgradedToACopyThatThenGainsATable(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := newShop(t, "CREATE TABLE Brushes (ID INT64) PRIMARY KEY (ID)")
	s.setUp().paint("Paints", 1, 2)
	s.ok("run", "--once")
	s.cli = s.with("SPEZ_SINK=" + pgtest.Start(t).NewDatabase(t))
	s.fails(1, "run", "--once").says("a scan misses deletes", "spez setup", "spez switch-source")
	for _, command := range []string{"setup", "switch-source", "switch-sink", "run --once"} {
		s.ok(strings.Fields(command)...)
	}

	// Setup adds the table to the copy's own stream.
	s.cli = s.with("SPEZ_TABLE_NAME=Paints,Brushes")
	s.ok("setup")
	s.ok("run", "--once")
}

func TestBigQueryCopy(t *testing.T) {
	t.Parallel()
	s, server := newShop(t), bigquerytest.Start(t)
	s.fails(2, "run", "--sink=bigquery://p/shop").says("has no BigQuery")
	script := s.fillCopy("SPEZ_SINK=bigquery://p/shop", "BIGQUERY_EMULATOR_HOST="+server.Host)
	var places []int
	for _, part := range []string{
		"bigquery.googleapis.com", "PRIMARY KEY (`ID`) NOT ENFORCED", `"${PUBSUB_AGENT:?}" --role=roles/bigquery.dataEditor`,
		`"${PUBSUB_AGENT:?}" --role=roles/pubsub.publisher`,
		"--max-retry-delay=60s --bigquery-table=p:shop.Paints --use-table-schema --dead-letter-topic=",
		`--max-delivery-attempts=100 --labels=spez-made="$(date +%s)"`,
		`"${PUBSUB_AGENT:?}" --role=roles/pubsub.subscriber`,
	} {
		places = append(places, strings.Index(script, part))
	}
	if !slices.IsSorted(places) || places[0] < 0 {
		t.Errorf("the script's parts are at %v:\n%s", places, script)
	}
	messages, err := s.stack.Drain(t.Context(), "bigquery-shop-Paints")
	if err := cmp.Or(err, server.Apply("Paints", messages)); err != nil || len(server.Rows("Paints")) != 3 {
		t.Errorf("%d rows, and %v", len(server.Rows("Paints")), err)
	}
}
