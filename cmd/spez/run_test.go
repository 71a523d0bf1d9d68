package main

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestSettingsOfTheJavaSpezWorkUnchanged(t *testing.T) {
	t.Parallel()
	for _, form := range []string{"file", "variables"} {
		t.Run(form, func(t *testing.T) {
			t.Parallel()
			env := speztest.New(t, speztest.Config{Instance: "spez-poller-demo", Database: "spez_poller_db",
				DDL: []string{strings.Replace(paintsDDL, "Paints", "spez_poller_table", 1)}})
			s := &shop{stack: env, cli: newCLI(t, env.Environ()...)}
			if form == "file" {
				writeFile(t, s.dir, "spez.conf", readFile(t, "internal/config/testdata/java.conf"))
			} else {
				s.cli = s.with(strings.Fields(readFile(t, "internal/config/testdata/java.env"))...)
			}
			s.ok("setup")
			s.subscribe("spez_poller_table")
			s.paint("spez_poller_table", 1, 3)
			s.ok("-Dspez.recordLimit=2", "run", "--once")
			s.ok("run", "--once")
			s.expect(1, 2, 3)
			if got := s.got[0].Attributes["Topic"]; got != "spez_poller_table" {
				t.Errorf("the attribute Topic is %q", got)
			}
		})
	}
}

func TestBadUsageExitsWith2(t *testing.T) {
	t.Parallel()
	c := newCLI(t)
	writeFile(t, c.dir, "typo.conf", "spez {\n  pollRte = 5\n}\n")
	for args, want := range map[string]string{
		"rnu":                                    "run",
		"run extra":                              `"extra"`,
		"run --bogus":                            "spez run --help",
		"run":                                    "tableName is not set: pass --table-name, set SPEZ_TABLE_NAME",
		"run --record-limit 0":                   "use a whole number from 1 to",
		"run --config typo.conf":                 `typo.conf:2: unknown setting "pollRte"; did you mean pollRate?`,
		"run -Dspez.pollRte=5":                   "did you mean pollRate?",
		"rewind":                                 `"to" not set`,
		"rewind --to yesterday":                  "use RFC 3339",
		"rejects forget":                         `"forget"`,
		"rejects dismiss":                        "or else pass --all",
		"rejects dismiss --all someID":           "or else pass --all",
		"schema T --instance-name i --db-name d": "projectId is not set", // and nothing asks the credentials
	} {
		p := c.fails(2, strings.Fields(args)...)
		wantAll(t, p.stderr.String(), want)
		if out := p.stdout.String(); out != "" {
			t.Errorf("spez %s printed %q", args, out)
		}
	}
}

func TestBadSetupNamesCauseAndFix(t *testing.T) {
	t.Parallel()
	s := newShop(t, `CREATE TABLE Odd (ID INT64, Timestamp TIMESTAMP, Changed TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`)
	s.paint("Paints", 1, 2)
	s.subscribe("Paints")
	s.fails(1, "run").says("is missing", "spez setup")
	s.fails(1, "status").says("spez setup")
	s.ok("setup")
	for args, want := range map[string][]string{
		"--db-name absent":                      {"absent", "dbName"},
		"--table-name Absent":                   {"table Absent does not exist", "tableName"},
		"--topic absent":                        {"absent", "does not exist", "spez setup"},
		"--publish-to-pubsub=false":             {"Paints_queue", "spez setup"},
		"--timestamp-column Absent":             {"no column Absent", "one that is: Timestamp"},
		"--table-name Odd --topic Paints":       {"not a commit timestamp", "one that is: Changed"},
		"--exclude-columns Colour":              {"no column Colour"},
		"--change-stream absent --feed-name cs": {"absent", "spez setup"},
	} {
		s.fails(1, append([]string{"run"}, strings.Fields(args)...)...).says(want...)
	}
	s.ok("run", "--once")
	s.expect(1, 2) // none of the failures moved a position
}

func TestReadOnlySource(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.paint("Paints", 1, 2)
	s.stack.Inject(speztest.ReadOnly(s.stack.Database))
	s.fails(1, "setup").says("stateDatabase", "roles/spanner.databaseUser")
	s.fails(1, "run", "--once").says("stateDatabase", "roles/spanner.databaseUser")

	s.cli = s.with("SPEZ_STATE_DATABASE=positions")
	s.ok("setup")
	s.ok("run", "--once")
	s.expect(1, 2)
}

func TestTablesHaveSettingsOfTheirOwn(t *testing.T) {
	t.Parallel()
	s := newShop(t, strings.Replace(paintsDDL, "Paints", "Go", 1), strings.Replace(paintsDDL, "Paints", "Inks", 1))
	s.cli = s.with("SPEZ_TABLE_NAME=")
	writeFile(t, s.dir, "spez.conf", `spez.tables {
		Paints { format = plain, excludeColumns = [Name, Timestamp] }
		Go     {} // too short to be a topic's name
		Inks   { publishToPubSub = false, queue = jobs }
	}`)
	wantAll(t, s.ok("setup"), "queue jobs")
	s.subscribe("Paints")
	for _, table := range []string{"Paints", "Go", "Inks"} {
		s.paint(table, 1, 1)
	}
	s.ok("run", "--once")
	if got := s.received(); len(got) != 1 || string(got[0].Data) != `{"ID":1,"Color":"red"}` {
		t.Errorf("got %v", got)
	}
	if st := s.status(); len(st.Tables) != 3 || st.Tables[1].Position.IsZero() || len(st.Queues) != 1 || st.Queues[0].Name != "jobs" || st.Queues[0].Due != 1 {
		t.Errorf("got %+v", st)
	}
	wantAll(t, strings.Join(strings.Fields(s.ok("status")), " "), "QUEUE DUE", "jobs 1 ")
}

func TestSchemaNeedsNoSetup(t *testing.T) {
	t.Parallel()
	env := speztest.New(t, speztest.Config{Dialect: databasepb.DatabaseDialect_POSTGRESQL,
		DDL: []string{`CREATE TABLE "order" (id bigint PRIMARY KEY, card text, "timestamp" spanner.commit_timestamp)`}})
	env.Inject(speztest.ReadOnly(env.Database))
	c := newCLI(t, env.Environ()...).with("INSTANCE_NAME="+env.Instance, "DB_NAME="+env.Database)
	var schema struct {
		Name, Namespace string
		Fields          []struct{ Name string }
	}
	out := c.ok("schema", "order", "--avro-namespace", "com.example", "--exclude-columns", "card")
	if err := json.Unmarshal([]byte(out), &schema); err != nil || schema.Name != "order" || schema.Namespace != "com.example" || len(schema.Fields) != 2 {
		t.Errorf("%v: %s", err, out)
	}
	c.fails(1, "schema", "absent").says("table absent does not exist")
}

func TestRejectedRows(t *testing.T) {
	t.Parallel()
	s := newShop(t, "ALTER TABLE Paints ADD COLUMN Photo BYTES(MAX)").setUp()
	row := func(id int, photo []byte) *spanner.Mutation {
		return spanner.InsertMap("Paints", map[string]any{"ID": id, "Photo": photo, "Timestamp": spanner.CommitTimestamp})
	}
	s.apply(row(1, nil), row(70707071, tooLargeInJSON), row(70707072, tooLargeInJSON), row(80808080, nil))
	s.fails(1, "run", "--once").says("rejected", "spez status")
	s.expect(1, 80808080)
	wantAll(t, s.ok("status"), "70707071", "70707072", " bytes", "spez rejects resend")

	// The page has no login, so it counts the rows and shows no key.
	p := s.start("run", "--admin-address", "127.0.0.1:0")
	url := p.adminURL() + "status.json"
	proctest.Eventually(t, "the page counts the rows", func() bool { return strings.Contains(fetch(t, url), `"rejected":2`) })
	wantNone(t, fetch(t, url)+p.stop().stderr.String(), "70707071", "70707072")

	s.fails(1, "rejects", "dismiss", "nosuchid").says("name no rejected row")
	s.fails(1, "rejects", "resend", "--all") // they are still too large
	for _, r := range s.status().Rejects {
		if strings.Contains(r.Key, "70707071") {
			wantAll(t, s.ok("rejects", "dismiss", r.ID), "dismissed: 1")
		}
	}
	wantAll(t, s.ok("rejects", "resend", "--table", "Paints", "--exclude-columns", "Photo"), "resent: 1")
	s.ok("run", "--once")
	s.expect(1, 70707072, 80808080)
}

func TestSwitchingToAChangeStream(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.paint("Paints", 1, 1)
	stream := s.with("SPEZ_CHANGE_STREAM=changes")
	wantAll(t, stream.ok("setup", "--print"), "CREATE CHANGE STREAM", "NEW_ROW")
	wantAll(t, stream.ok("setup"), "change stream changes")
	s.ok("run", "--once")

	s.paint("Paints", 2, 2)
	s.apply(spanner.Delete("Paints", spanner.Key{1}))
	stream.fails(1, "run", "--once").says("spez switch-source")
	wantAll(t, stream.ok("switch-source"), "changes")
	stream.ok("run", "--once")
	s.expect(1, 1, 2)
	if st := stream.status(); !strings.Contains(st.Source, "changes") || st.Tables[0].Position.IsZero() {
		t.Errorf("got %+v", st)
	}
	wantAll(t, stream.ok("status", "--units"), "partition")
}
