package soak

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

var (
	duration = flag.Duration("soak.duration", 0, "how long to abuse the processes; 0 skips the soak")
	seed     = flag.Uint64("soak.seed", 1, "the seed; an even one uses PostgreSQL")
	load     = flag.Int("soak.load", 0, "add this many new rows to each commit, and use the default batch sizes")
	// One emulator cannot keep up with both sets of feeds.
	toOutside = flag.Bool("soak.outside", false, "send to PostgreSQL, Kafka, a webhook and BigQuery, in place of topics and queues")
)

func TestMain(m *testing.M) {
	flag.DurationVar(&lease, "soak.lease", 3*time.Second, "the lease, which sets the pace of all else")
	proctest.Main(m, proctest.Children{
		"writer": child(write), "poller": child(poll), "worker": child(work), "archiver": child(archive),
	})
}

// feed is one of the four pairs of a source and a sink. Its name is also that of
// its topic or queue.
type feed struct {
	name          string
	stream, queue bool
	format        event.Format
}

var feeds = []feed{
	{"scan_topic", false, false, event.JSON},
	{"scan_queue", false, true, event.Plain},
	{"stream_topic", true, false, event.Binary},
	{"stream_queue", true, true, event.JSON},
}

const (
	jobs   = "jobs"
	bucket = "soak-archive"
	// secret is a column that every feed excludes.
	secret = "secret"
)

const (
	googleSQLDDL = `
CREATE TABLE accounts (id INT64 NOT NULL, shard INT64 NOT NULL, note STRING(MAX), amount FLOAT64, scan BYTES(MAX),
  changed TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true), secret STRING(MAX)) PRIMARY KEY (id);
CREATE TABLE spare (id INT64 NOT NULL) PRIMARY KEY (id);
CREATE INDEX accounts_by_shard ON accounts (shard, changed);
CREATE CHANGE STREAM changes FOR accounts OPTIONS (value_capture_type = 'NEW_ROW');
CREATE TABLE books (book STRING(MAX) NOT NULL, id STRING(MAX) NOT NULL, place INT64 NOT NULL, entry STRING(MAX),
  written TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (book, id)`
	postgreSQLDDL = `
CREATE TABLE accounts (id bigint PRIMARY KEY, shard bigint NOT NULL, note text, amount float8, scan bytea,
  changed spanner.commit_timestamp NOT NULL, secret text);
CREATE TABLE spare (id bigint PRIMARY KEY);
CREATE INDEX accounts_by_shard ON accounts (shard, changed);
CREATE CHANGE STREAM changes FOR accounts WITH (value_capture_type = 'NEW_ROW');
CREATE TABLE books (book text NOT NULL, id text NOT NULL, place bigint NOT NULL, entry text,
  written spanner.commit_timestamp NOT NULL, PRIMARY KEY (book, id))`
)

type soak struct {
	*speztest.Env
	t       *testing.T
	dialect dialect.Dialect
	// published holds what each topic carried, in the order of publication.
	published map[string][]change
	// start is the time before which the streams owe no changes.
	start   time.Time
	outside *outside
	jobs    jobSystem
}

func TestSoak(t *testing.T) {
	if *duration == 0 {
		t.Skip("give -soak.duration to run the soak")
	}
	s := newSoak(t)
	s.start = s.writeExistingRows()

	c := newChaos(s)
	defer c.explainFailure()
	c.add("poller", 3)
	c.add("worker", 2)
	if !*toOutside {
		c.add("archiver", 2)
	}
	s.awaitFeeds(c, "every feed has begun", func(st poller.Status) bool { return len(st.Units) > 0 })
	c.add("writer", 2)
	stopOrdering := s.orderSagas()
	for _, step := range append(operatorSteps, func(*soak) {}) {
		c.run(*duration / time.Duration(len(operatorSteps)+1))
		step(s)
		s.pauseOrResume()
	}
	c.calm()
	c.checkLevels()

	c.stop("writer")
	orders := stopOrdering()
	s.endJobSystem(c)
	s.awaitEmpty(c, sagas)
	gaps := s.mendGaps(c)
	s.settle(c)
	c.stop("poller", "worker", "archiver")
	t.Log(c.tally)
	s.check(gaps)
	s.checkJobSystem()
	s.checkSagas(orders)
}

func (s *soak) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func dialectOf(seed uint64) dialect.Dialect {
	if seed%2 == 0 {
		return dialect.PostgreSQL
	}
	return dialect.GoogleSQL
}

func newSoak(t *testing.T) *soak {
	chooseFeeds(*toOutside)
	d := databasepb.DatabaseDialect(dialectOf(*seed))
	ddl := []string{dialect.Dialect(d).Pick(googleSQLDDL, postgreSQLDDL)}
	env := speztest.New(t, speztest.Config{Dialect: d, DDL: ddl, PartitionLifetime: lease + time.Second,
		// At its own 100 ms, the emulator spends half a core on looking at idle partitions.
		EmulatorFlags: []string{fmt.Sprint("--change_streams_partition_query_chop_interval=", min(lease/9, time.Second))}})
	s, ctx := &soak{Env: env, t: t, dialect: dialect.Dialect(d), published: map[string][]change{}, outside: &outside{}}, t.Context()
	s.must(poller.Create(ctx, s.Admin, s.Spanner))
	s.must(consumer.Create(ctx, s.Admin, s.Spanner))
	s.must(queue.Create(ctx, s.Admin, s.Spanner, jobs))
	s.must(queue.Create(ctx, s.Admin, s.Spanner, sagas))
	s.startJobSystem()
	s.must(s.Storage.Bucket(bucket).Create(ctx, s.Project, nil))
	for _, f := range feeds {
		if f.queue {
			s.must(queuesink.Create(ctx, s.Admin, s.Spanner, f.name))
			continue
		}
		for _, reader := range []string{"_tap", "_consumer", "_archive"} {
			s.must(s.Subscribe(ctx, f.name, f.name+reader))
		}
	}
	if *toOutside {
		s.startOutside()
	}
	return s
}

// writeExistingRows gives the backfill and the snapshot some work, and returns when it had ended.
func (s *soak) writeExistingRows() time.Time {
	w := newWriter(s.Spanner, *seed, 0)
	w.noJobs = true
	for range 60 {
		s.must(w.commit(s.t.Context()))
	}
	now, err := s.Spanner.Apply(s.t.Context(), []*spanner.Mutation{note("start", 0, change{})})
	s.must(err)
	return now
}

func (s *soak) status(f feed) poller.Status {
	status, err := s.operator(f, f.name).Feed().Status(s.t.Context())
	s.must(err)
	return status
}

func (s *soak) awaitFeeds(c *chaos, what string, ok func(poller.Status) bool) {
	for _, f := range allFeeds() {
		proctest.Eventually(s.t, what+": "+f.name, func() bool {
			time.Sleep(pollInterval()) // each look takes the emulator from the pollers
			c.checkAlive()
			return ok(s.status(f))
		})
	}
}
