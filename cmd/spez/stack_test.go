package main

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// paintsDDL is the Java Spez's sample table under a shorter name.
const paintsDDL = `CREATE TABLE Paints (ID INT64 NOT NULL, Color STRING(MAX), Name STRING(MAX),
	Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`

// shop is a local stack, and a cli that is set to capture its table Paints.
type shop struct {
	cli
	stack  *speztest.Env
	source *spanner.Client // where rows are written, if not to the stack's own database
	got    []*pubsubpb.PubsubMessage
}

func newShop(t *testing.T, ddl ...string) *shop {
	t.Helper()
	env := speztest.New(t, speztest.Config{DDL: append([]string{paintsDDL}, ddl...)})
	return &shop{stack: env, cli: newCLI(t, env.Environ()...).with(
		"SPEZ_INSTANCE_NAME="+env.Instance, "SPEZ_DB_NAME="+env.Database, "SPEZ_TABLE_NAME=Paints",
		"SPEZ_POLL_RATE=50", "SPEZ_CHECKPOINT_INTERVAL=100ms", "SPEZ_LOG_FORMAT=text")}
}

// setUp runs setup, and subscribes to the topic Paints.
func (s *shop) setUp(args ...string) *shop {
	s.t.Helper()
	s.ok(append([]string{"setup"}, args...)...)
	s.subscribe("Paints")
	return s
}

func (s *shop) subscribe(topic string) {
	s.t.Helper()
	if err := s.stack.Subscribe(s.t.Context(), topic, "test"); err != nil {
		s.t.Fatal(err)
	}
}

func (s *shop) apply(mutations ...*spanner.Mutation) time.Time {
	s.t.Helper()
	at, err := cmp.Or(s.source, s.stack.Spanner).Apply(s.t.Context(), mutations)
	if err != nil {
		s.t.Fatal(err)
	}
	return at
}

// paint writes the rows first to last in one commit, and returns its time.
func (s *shop) paint(table string, first, last int) time.Time {
	s.t.Helper()
	var rows []*spanner.Mutation
	for id := first; id <= last; id++ {
		rows = append(rows, spanner.InsertOrUpdateMap(table, map[string]any{"ID": id, "Color": "red", "Timestamp": spanner.CommitTimestamp}))
	}
	return s.apply(rows...)
}

// received returns every message that the subscription has had so far.
func (s *shop) received() []*pubsubpb.PubsubMessage {
	s.t.Helper()
	more, err := s.stack.Drain(s.t.Context(), "test")
	if err != nil {
		s.t.Fatal(err)
	}
	s.got = append(s.got, more...)
	return s.got
}

// expect checks the IDs of the rows received so far, in any order.
func (s *shop) expect(want ...int) {
	s.t.Helper()
	var got []int
	for _, m := range s.received() {
		var row struct{ ID int }
		if err := json.Unmarshal(m.Data, &row); err != nil {
			s.t.Fatal(err)
		}
		got = append(got, row.ID)
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		s.t.Fatalf("received rows %v, want %v", got, want)
	}
}

func (s *shop) awaitMessages(n int) {
	s.t.Helper()
	proctest.Eventually(s.t, strconv.Itoa(n)+" messages arrive", func() bool { return len(s.received()) >= n })
}

func (c cli) status(args ...string) (s feed.Status) {
	c.t.Helper()
	if err := json.Unmarshal([]byte(c.ok(append([]string{"status", "--json"}, args...)...)), &s); err != nil {
		c.t.Fatal(err)
	}
	return s
}

// adminURL waits for the admin server, and returns its root.
func (p *process) adminURL() string {
	p.t.Helper()
	return regexp.MustCompile(`http://[\w.]+:\d+/`).FindString(p.says("serving the status page").stderr.String())
}

// fetch returns the body of a page that must be there.
func fetch(t *testing.T, url string) string {
	t.Helper()
	resp, err := http.Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s, %v: %s", url, resp.Status, err, body)
	}
	return string(body)
}

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func wantNone(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q is in:\n%s", part, text)
		}
	}
}
