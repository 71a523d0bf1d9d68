package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/spf13/pflag"

	"github.com/spez/spez/event"
)

// load reads settings from a file's text, and from variables and arguments
// with spaces between.
func load(t *testing.T, text, environ, args string) (*Settings, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "my.conf")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	argv, err := Respell(append([]string{"-Dconfig.file=" + path}, strings.Fields(args)...))
	if err != nil {
		return nil, err
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	AddFlags(flags)
	if err := flags.Parse(argv); err != nil {
		t.Fatal(err)
	}
	return Load(flags, strings.Fields(environ))
}

func mustLoad(t *testing.T, text, environ, args string) *Settings {
	t.Helper()
	s, err := load(t, text, environ, args)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestSettingsOfTheJavaSpez(t *testing.T) {
	defaults := Table{
		AvroNamespace: "spez", TimestampColumn: "Timestamp", Format: event.JSON, PollRate: time.Second, RecordLimit: 200,
		OrderingLanes: 16, Sink: PubSub, Start: time.Date(2019, 3, 6, 1, 29, 25, 5e8, time.UTC),
	}
	want := &Settings{
		InstanceName: "spez-poller-demo", DBName: "spez_poller_db", Defaults: defaults, Tables: []Table{defaults},
		FeedName: "default", LeaseDuration: 10 * time.Second, CheckpointInterval: time.Second, GracePeriod: 20 * time.Second,
		Priority: spannerpb.RequestOptions_PRIORITY_MEDIUM, LogFormat: "auto",
	}
	want.Tables[0].Name = "spez_poller_table"
	if diff := cmp.Diff(want, mustLoad(t, read(t, "testdata/java.conf"), "", ""), cmpopts.IgnoreUnexported(Settings{})); diff != "" {
		t.Errorf("the file: %s", diff)
	}
	want.Function, want.BucketRegion, want.BucketName = "archiver", "us-west-1", "gs://spez_archive/spez_poller_table"
	if diff := cmp.Diff(want, mustLoad(t, "", read(t, "testdata/java.env"), ""), cmpopts.IgnoreUnexported(Settings{})); diff != "" {
		t.Errorf("the variables: %s", diff)
	}
}

func TestOrderOfStrength(t *testing.T) {
	for _, c := range []struct {
		file, environ, args string
		want                time.Duration
	}{
		{"", "SPEZ_PORT=tcp://10.0.0.1:9010 SPEZ_POLL_RATE=", "", time.Second},
		{"akka.x = ${akka.y}\nspez.pollRate = 2", "", "", 2 * time.Millisecond},
		{"spez { pollRate = 2, pollRate = ${?RATE} }", "RATE=1m30s", "", 90 * time.Second},
		{"spez { pollRate = 2, pollRate = ${?RATE} }", "RATE=", "", 2 * time.Millisecond},
		{"spez.pollRate = 1.5 seconds", "", "", 1500 * time.Millisecond},
		{"spez.pollRate = null", "", "", time.Second},
		{"spez.pollRate = 2", "POLL_RATE=3", "", 3 * time.Millisecond},
		{"spez.pollRate = 2", "SPEZ_POLL_RATE=4 POLL_RATE=3", "", 4 * time.Millisecond},
		{"spez.pollRate = 2", "SPEZ_POLL_RATE=4", "--poll-rate 1000", time.Second},
		{"spez.pollRate = 2", "SPEZ_POLL_RATE=4", "-Dspez.pollRate=500", 500 * time.Millisecond},
	} {
		if got := mustLoad(t, c.file, c.environ, c.args).Defaults.PollRate; got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestSpellings(t *testing.T) {
	s := mustLoad(t, `spez { maxBufferBytes = 64 MiB, format = Binary, startingTimestamp = "2020-01-02 03:00:00+02:00" }`,
		"PUBLISH_TO_PUBSUB=False GOOGLE_CLOUD_PROJECT=example.com:p", "--table-name a,b --table-name c --snapshot true --google-telemetry false --change-stream s")
	want := time.Date(2020, 1, 2, 1, 0, 0, 0, time.UTC)
	if d := s.Defaults; s.MaxBufferBytes != 64<<20 || d.Format != event.Binary || d.Start != want || d.Sink != Queue ||
		s.ProjectID != "example.com:p" || len(s.Tables) != 3 || !s.Snapshot || s.GoogleTelemetry {
		t.Errorf("got %+v", s)
	}
}

func TestTablesBlock(t *testing.T) {
	const block = `spez {
		recordLimit = 7
		tables {
			Orders { format = binary, excludeColumns = [Card, Cvv] }
			sales.Leads { startingTimestamp = now, publishToPubSub = false }
			"sales.Notes" {}
		}
	}`
	s := mustLoad(t, block, "", "--format plain")
	orders, leads, notes := s.Defaults, s.Defaults, s.Defaults
	orders.Name, orders.Format, orders.ExcludeColumns = "Orders", event.Binary, []string{"Card", "Cvv"}
	leads.Name, leads.StartNow, leads.Sink = "sales.Leads", true, Queue
	notes.Name = "sales.Notes"
	if diff := cmp.Diff([]Table{orders, leads, notes}, s.Tables); diff != "" || notes.RecordLimit != 7 || notes.Format != event.Plain {
		t.Errorf("%+v\n%s", notes, diff)
	}

	s = mustLoad(t, block, "", "--table-name orders")
	if len(s.Tables) != 1 || len(s.Table("ORDERS").ExcludeColumns) != 2 {
		t.Errorf("choosing one table gave %+v", s.Tables)
	}
	// Leaving a table out of the run must not expose its columns to `spez schema`.
	if s = mustLoad(t, block, "", "--table-name sales.Notes"); len(s.Table("Orders").ExcludeColumns) != 2 {
		t.Errorf("a table that was not chosen has %+v", s.Table("Orders"))
	}
}

func TestNoWayOfNamingATableLosesItsShaping(t *testing.T) {
	const file = `spez {
		tableName = "*", changeStream = changes, topic = all
		tables {
			orders.excludeColumns = [card]
			"*".filter = "row.country == 'DE'"
		}
	}`
	for _, flags := range []string{"", "--table-name public.orders", "--table-name customers"} {
		s := mustLoad(t, file, "", flags)
		for _, table := range s.Tables {
			if hides := len(table.ExcludeColumns) > 0; table.Filter == "" || hides != strings.HasSuffix(table.Name, "orders") {
				t.Errorf("with %q: %+v", flags, table)
			}
		}
	}
}

func TestRefusals(t *testing.T) {
	for _, c := range []struct{ file, environ, args, want string }{
		{"spez {\n polRate = 1\n}", "", "", `my.conf:2: unknown setting "polRate"; did you mean pollRate?`},
		{"spez.record-limit = 1", "", "", "did you mean recordLimit?"},
		{"", "", "-Dspez.dbname=x", `-Dspez.dbname: unknown setting "dbname"; did you mean dbName?`},
		{"spez {", "", "", "my.conf:1: no } closes"},
		{"Spez.dbName = x", "", "", "no spez { } section"},
		{"spez {}\nformat = binary", "", "", "my.conf:2: format stands outside spez"},
		{"spez {}\ntables { Orders { excludeColumns = [Card] } }", "", "", "my.conf:2: tables stands outside spez"},
		{"spez {}\nSpez.excludeColumns = [Card]", "", "", "my.conf:2: write Spez in lower case"},
		{"spez.dbName = ${DB}", "", "", "environment variable DB is not set"},
		{"spez.dbName = [a]", "", "", "dbName takes a plain value"},
		{"spez.dbName = a;", "", "", `dbName cannot be "a;"`},
		{"spez.recordLimit = 0", "", "", `my.conf:1: recordLimit cannot be "0": use a whole number from 1 to`},
		{"", "RECORD_LIMIT=1,000", "", `RECORD_LIMIT: recordLimit cannot be "1,000"`},
		{"", "", "--poll-rate=-5", `--poll-rate: pollRate cannot be "-5": use a duration from 1ms`},
		{"", "", "--poll-rate=1.000", "pollRate cannot be"},
		{"", "", "--lease-duration 10", "such as 500ms or 10s"},
		{"", "", "--format avro", "use one of binary, debezium, debezium-schema, json, plain"},
		{"", "", "--starting-timestamp 2019-03-06T01:29:25", "with its zone"},
		{"", "", "--max-buffer-bytes 64", "use a size from 1MiB"},
		{"", "", "--admin-address 9010", "use HOST:PORT or :PORT"},
		{"", "", "--topic google", "not goog"},
		{"", "", "--table-name a,b --sink kafka://b:9092 --topic all --format debezium", "table b shares topic all"},
		{"", "", "--kafka-max-bytes 64", "use a size from 1KiB"},
		{"", "", "--table-name t --topic eu", "3 to 255 letters"},
		{"", "", "--table-name t --sink kafka://b:9092 --topic a+b", "up to 249 letters"},
		{"", "", "--table-name t --sink kafka://b:9092 --topic-column c --topics ok,a/b", `"a/b" among its topics`},
		{"", "", "--avro-namespace my-company", "joined by dots"},
		{"", "", "--table-name a,A", "name A only once"},
		{"", "", "--snapshot", "snapshot needs changeStream"},
		{"", "", "--table-name t --include-columns a --exclude-columns b", "table t has both"},
		{"", "", "--config absent.conf", "read the settings: open absent.conf"},
		{"spez.tables = [a]", "", "", "a list of names belongs in tableName"},
		{"spez.tables.a.feedName = x", "", "", "feedName is the same for all tables"},
		{"spez.tables.a.formt = x", "", "", "did you mean format?"},
		{"spez.tables.a.format = x", "", "", `format cannot be "x"`},
		{"spez.tables { a {}, A {} }", "", "", "two blocks"},
		{"spez { tableName = Orders, tables.Ordres.excludeColumns = Card }", "", "", "Ordres, which is not in tableName; did you mean Orders?"},
		{"spez.tables.Ordres.excludeColumns = Card", "TABLE_NAME=Orders", "", "Ordres, which is not in tableName"},
		{"spez { format = x, priority = y }", "", "", "plain\n"}, // and a second problem after it
	} {
		_, err := load(t, c.file, c.environ, c.args)
		if _, ok := errors.AsType[*Error](err); !ok || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestKafkaTopicsFollowKafkasRules(t *testing.T) {
	for _, topic := range []string{"eu", "google-ads", "_cdc", "2026.orders"} {
		if s := mustLoad(t, "", "", "--table-name t --sink kafka://b:9092 --topic "+topic); s.Tables[0].Topic != topic {
			t.Errorf("got %q, want %q", s.Tables[0].Topic, topic)
		}
	}
}

func TestACopyIgnoresTheTopic(t *testing.T) {
	if s := mustLoad(t, "", "", "--table-name t --sink bigquery://p/d --topic eu"); !s.Tables[0].IsCopy() {
		t.Errorf("the sink is %q", s.Tables[0].Sink)
	}
}

func TestParseTime(t *testing.T) {
	now := time.Date(2024, 5, 6, 12, 0, 0, 0, time.UTC)
	for text, want := range map[string]time.Time{
		"now": now, "-2h": now.Add(-2 * time.Hour), "-1h30m": now.Add(-90 * time.Minute), "-3d": now.AddDate(0, 0, -3),
		"2024-05-06": now.Add(-12 * time.Hour), "2024-05-06T14:00:00+02:00": now,
		"2h": {}, "--2h": {}, "-2": {}, "05/06/2024": {}, "2024-05-06T12:00:00": {}, "": {},
	} {
		if got, err := ParseTime(text, now); !got.Equal(want) || (err != nil) != want.IsZero() {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func TestSampleFileLoadsWithEveryLineOn(t *testing.T) {
	head, body, _ := strings.Cut(read(t, "../../../../"+DefaultFile), "spez {")
	body = regexp.MustCompile(`(?m)^  # ( *[a-z}].*)$`).ReplaceAllString(body, "$1")
	if s := mustLoad(t, head+"spez {"+body, "", ""); s.Tables[0].Format != event.Binary || s.AdminAddress == "" {
		t.Errorf("got %+v", s)
	}
}

func TestEverySettingIsDocumented(t *testing.T) {
	page, ofJava := read(t, "../../../../docs/settings.md"), read(t, "../../../../docs/migrating.md")
	for _, k := range keys {
		_, row, hasRow := strings.Cut(page, "\n| `"+k.name+"` |")
		wrongDefault := hasRow && k.initial != "" && !strings.HasPrefix(row, " `"+k.initial+"` |")
		if !strings.Contains(page, "`"+k.name) || wrongDefault || !strings.Contains(page+ofJava, k.alias) {
			t.Errorf("docs/settings.md lacks %s, its default %q or its variable %q", k.name, k.initial, k.alias)
		}
	}
}

// Each of these files is under the size limit, and would take minutes if the work on each
// entry grew with the file.
// Only "unused blocks" fills the file, since a hint for each of its blocks would take minutes.
func TestHugeFilesGetAShortAnswer(t *testing.T) {
	repeat := func(n int, format string) string {
		var b strings.Builder
		for i := range n {
			fmt.Fprintf(&b, format, i)
		}
		return b.String()
	}
	for name, c := range map[string]struct{ text, args, want string }{
		"blocks":         {"spez.tables {" + repeat(6000, "t%d{}\n") + "}", "", "6000 tables, and a database holds at most 5000"},
		"names":          {`spez.tableName = "` + repeat(6000, "t%d,") + `"`, "", "6000 tables, and a database holds at most 5000"},
		"unused blocks":  {`spez.tableName = "` + repeat(5000, "u%d,") + "\"\nspez.tables {" + repeat(70_000, "t%d{}\n") + "}", "", "did you mean u0?"},
		"all tables":     {"spez.tableName = \"*\"\nspez.tables {" + repeat(6000, "t%d{}\n") + "}", "", "6001 tables, and a database holds at most 5000"},
		"unknown keys":   {"spez {" + repeat(6000, "k%d=1\n") + "}", "", `unknown setting "k0"`},
		"wrong values":   {"spez.tables {" + repeat(4000, "t%d.format=x\n") + "}", "", "format cannot be"},
		"a long schema":  {"spez.tables." + strings.Repeat("s", 20_000) + " {" + repeat(4000, "t%d{}\n") + "}", "", "at most 128 characters"},
		"one of so many": {"spez.tables {" + repeat(6000, "t%d{}\n") + "}", "--table-name t7", ""},
	} {
		_, err := load(t, c.text, "", c.args)
		switch {
		case c.want == "" && err == nil:
		case c.want == "" || err == nil || !strings.Contains(err.Error(), c.want):
			t.Errorf("%s: got %.300v, want %q", name, err, c.want)
		case len(err.Error()) > 10_000:
			t.Errorf("%s: the message has %d bytes", name, len(err.Error()))
		}
	}
}
