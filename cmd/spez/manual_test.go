package main

import (
	"crypto/rand"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	"github.com/spez/spez/internal/bigquerytest"
	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/internal/searchtest"
	"github.com/spez/spez/speztest"
)

// manualDDL has every table and column that the manual's settings name.
var manualDDL = strings.ReplaceAll(`
CREATE TABLE Customers (ID INT64 NOT NULL, Name STRING(MAX), Email STRING(MAX), Country STRING(2),
	Timestamp STAMP) PRIMARY KEY (ID);
CREATE TABLE Products (ID INT64 NOT NULL, Name STRING(MAX), Timestamp STAMP) PRIMARY KEY (ID);
CREATE TABLE Orders (ID INT64 NOT NULL, CustomerID INT64, Country STRING(2), Status STRING(MAX), Total NUMERIC,
	CardNumber STRING(MAX), Timestamp STAMP, FOREIGN KEY (CustomerID) REFERENCES Customers (ID)) PRIMARY KEY (ID);
CREATE TABLE OrderItems (ID INT64 NOT NULL, Line INT64 NOT NULL, ProductID INT64, Timestamp STAMP)
	PRIMARY KEY (ID, Line), INTERLEAVE IN PARENT Orders ON DELETE CASCADE;
CREATE INDEX ByProduct ON OrderItems (ProductID);
CREATE TABLE Payments (ID INT64 NOT NULL, Timestamp STAMP) PRIMARY KEY (ID);
CREATE TABLE Outbox (ID STRING(36) NOT NULL, Destination STRING(MAX), Customer STRING(MAX), Payload STRING(MAX),
	traceparent STRING(MAX), Timestamp STAMP) PRIMARY KEY (ID);
CREATE SCHEMA sales;
CREATE TABLE sales.Leads (ID INT64 NOT NULL, UpdatedAt STAMP) PRIMARY KEY (ID)`,
	"STAMP", "TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)")

var (
	settingsExample = regexp.MustCompile("(?s)```hocon\n(.*?)```")
	quotedURL       = regexp.MustCompile(`"([\w+]+)://[^"]*"`)
	tablesNamed     = regexp.MustCompile(`tableName|tables`)
)

func TestLongEverySettingsExampleOfTheManualRuns(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, page := range append(pages, "../../README.md") {
		for i, example := range settingsExample.FindAllStringSubmatch(readFile(t, page), -1) {
			t.Run(fmt.Sprint(filepath.Base(page), i+1), func(t *testing.T) {
				t.Parallel()
				runExample(t, example[1])
			})
		}
	}
}

// runExample changes only what lies outside the settings: addresses, files and times.
// It adds what a fragment leaves out.
func runExample(t *testing.T, text string) {
	env := speztest.New(t, speztest.Config{DDL: []string{manualDDL}})
	c := newCLI(t, env.Environ()...).with("SPEZ_INSTANCE_NAME="+env.Instance, "SPEZ_DB_NAME="+env.Database,
		"SPEZ_CHECKPOINT_INTERVAL=100ms", "KAFKA_PASSWORD=secret", "API_KEY=secret")
	if !strings.HasPrefix(text, "spez") {
		text = "spez {\n" + text + "}"
	}
	if !tablesNamed.MatchString(text) {
		c = c.with("SPEZ_TABLE_NAME=Orders")
	}
	if strings.Contains(text, "old.") && !strings.Contains(text, "changeStream") {
		c = c.with("SPEZ_CHANGE_STREAM=changes")
	}
	if strings.Contains(text, "startingTimestamp") {
		c = c.with("SPEZ_STARTING_TIMESTAMP=now")
	}
	text = strings.ReplaceAll(text, "/secrets/hash-key", writeFile(t, c.dir, "hash-key", strings.Repeat("k", 32)))
	text = quotedURL.ReplaceAllStringFunc(text, func(url string) string {
		address, environ := standIn(t, quotedURL.FindStringSubmatch(url)[1], text)
		c = c.with(environ...)
		return `"` + address + `"`
	})
	writeFile(t, c.dir, "spez.conf", text)

	c.ok("setup")
	_, err := env.Spanner.Apply(t.Context(), []*spanner.Mutation{
		spanner.InsertMap("Customers", map[string]any{"ID": 1, "Email": "a@example.com", "Country": "DE",
			"Timestamp": spanner.CommitTimestamp}),
		spanner.InsertMap("Orders", map[string]any{"ID": 1, "CustomerID": 1, "Country": "DE",
			"Timestamp": spanner.CommitTimestamp}),
		spanner.InsertMap("Outbox", map[string]any{"ID": "a", "Destination": "billing", "Payload": "{}",
			"Timestamp": spanner.CommitTimestamp}),
	})
	if err != nil {
		t.Fatal(err)
	}
	c.ok("doctor")
	c.ok("run", "--once")
}

// standIn starts a server for a URL of the settings, and returns its address and the variables that it needs.
func standIn(t *testing.T, scheme, settings string) (address string, environ []string) {
	switch {
	case scheme == "kafka" && strings.Contains(settings, "kafkaTLS"):
		server, caFile := testTLS(t)
		cluster := kafkatest.Start(t, kfake.TLS(server), kfake.EnableSASL(), kfake.Superuser("PLAIN", "my-api-key", "secret"))
		return "kafka://" + cluster.ListenAddrs()[0], []string{"SPEZ_KAFKA_CA_FILE=" + caFile}
	case scheme == "kafka":
		return "kafka://" + kafkatest.Start(t).ListenAddrs()[0], nil
	case scheme == "postgres":
		return pgtest.Start(t).NewDatabase(t), nil
	case scheme == "bigquery":
		return "bigquery://p/shop", []string{"BIGQUERY_EMULATOR_HOST=" + bigquerytest.Start(t).Host}
	case strings.HasPrefix(scheme, "opensearch"), strings.HasPrefix(scheme, "elasticsearch"):
		return "opensearch+" + searchtest.Start(t).URL, []string{"SPEZ_SEARCH_PREFIX=" + strings.ToLower(rand.Text())}
	case scheme == "gs":
		return "gs://archive", nil
	case scheme == "https" && strings.Contains(settings, "schemaRegistry"):
		registry := srfake.New()
		t.Cleanup(registry.Close)
		return registry.URL(), nil
	case scheme == "https", scheme == "http":
		receiver := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
		t.Cleanup(receiver.Close)
		return receiver.URL, nil
	}
	t.Fatalf("this test has no stand-in for %s://", scheme)
	return "", nil
}

// testTLS returns a server's TLS for loopback, and the file of its certificate, which is its own authority.
func testTLS(t *testing.T) (server *tls.Config, caFile string) {
	web := httptest.NewTLSServer(nil)
	web.Close()
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: web.Certificate().Raw})
	return &tls.Config{Certificates: web.TLS.Certificates}, writeFile(t, t.TempDir(), "ca.pem", string(text))
}
