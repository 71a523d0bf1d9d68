package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"github.com/twmb/franz-go/pkg/kfake"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/bench/internal/playback"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/kafkasink"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/spezclient"
	"github.com/spez/spez/speztest"
)

const ordinaryName = "a name of ordinary length"

// job is what a child is to capture, and where to.
type job struct {
	Project, Database, Feed string
	// Stream is read from Start, if it is set. Otherwise the table is scanned.
	Stream string
	Start  time.Time
	Rows   int
	// The rows go to Pub/Sub, unless one of these is set.
	Broker, Postgres string
	Queue            bool
	// Decode makes a reader decode the records.
	Decode bool
}

func jobOf(args []string) (j job) { return must(j, json.Unmarshal([]byte(args[0]), &j)) }

// capture runs a poller with default settings until it has caught up.
func capture(ctx context.Context, args []string) error {
	j := jobOf(args)
	cfg := poller.Config{
		Source: must(spanner.NewClient(ctx, j.Database, spezclient.Options()...)),
		Feed:   j.Feed, ChangeStream: j.Stream, Once: true, Tables: []poller.Table{{Name: benchkit.Table, Start: j.Start}},
	}
	switch {
	case j.Broker != "":
		cfg.Sink = must(kafkasink.New(kafkasink.Config{Brokers: []string{j.Broker}, Topic: j.Feed}))
	case j.Postgres != "":
		sink := must(postgressink.Open(j.Postgres))
		cfg.Sink, cfg.Tables[0].Start = sink, time.Time{}
		must(0, sink.Create(ctx, must(must(poller.New(cfg)).Schema(ctx, benchkit.Table))))
	case j.Queue:
		cfg.Sink = must(queuesink.New(queuesink.Config{Client: cfg.Source}))
	default:
		cfg.Sink = must(pubsubsink.New(pubsubsink.Config{Client: must(pubsub.NewClient(ctx, j.Project))}))
	}
	return must(poller.New(cfg)).Run(ctx)
}

// source is a table or stream with a backlog.
type source struct {
	job
	b       *testing.B
	env     *speztest.Env
	backlog *playback.Backlog
	feeds   int
}

func newSource(b *testing.B, rows int, ddl ...string) *source {
	env := speztest.New(b, speztest.Config{
		DDL:               slices.Concat(poller.DDL(0), []string{benchkit.TableDDL}, ddl),
		PartitionLifetime: time.Hour, // two partitions that merge write one row, which would take a lock
	})
	must(env.PubSub.TopicAdminClient.CreateTopic(b.Context(), benchkit.Topic(env.Project, benchkit.Table)))
	return &source{job: job{Project: env.Project, Database: env.Spanner.DatabaseName(), Rows: rows}, b: b, env: env}
}

// mark writes the last row, which is the only real one.
func (s *source) mark(name string) time.Time {
	row := []any{s.Rows, "blue", name, spanner.CommitTimestamp}
	write := spanner.InsertOrUpdate(benchkit.Table, []string{"ID", "Color", "Name", "Timestamp"}, row)
	return must(s.env.Spanner.Apply(s.b.Context(), []*spanner.Mutation{write}))
}

// table has so many rows, in commits of 100.
func table(b *testing.B, rows int, name string) *source {
	s := newSource(b, rows)
	end := s.mark(playback.Marker)
	s.backlog = playback.Rows(rows-1, func(i int) []string {
		committed := end.Add(time.Duration(i/100-rows) * time.Microsecond)
		return []string{fmt.Sprint(i), "blue", name, committed.UTC().Format(time.RFC3339Nano)}
	})
	return s
}

// stream has so many commits of inserts, and one insert more.
func stream(b *testing.B, commits, each int) *source { return emptyStream(b).write(commits, each) }

func emptyStream(b *testing.B) *source {
	s := newSource(b, 0, "CREATE CHANGE STREAM changes FOR items OPTIONS (value_capture_type = 'NEW_ROW')")
	s.Stream = "changes"
	return s
}

// write gives a stream its backlog, in records of at most 100 rows.
func (s *source) write(commits, each int) *source {
	txn, perRecord := s.env.Spanner.Single(), min(each, 100)
	must(0, txn.Query(s.b.Context(), spanner.NewStatement("SELECT 1")).Do(func(*spanner.Row) error { return nil }))
	s.Rows, s.Start = commits*each+1, must(txn.Timestamp())
	time.Sleep(time.Duration(2*commits) * time.Microsecond) // their timestamps lie between the start and the mark
	end := s.mark(playback.Marker)
	values := fmt.Sprintf(`{"Color":"blue","Name":%q,"Timestamp":%q}`, ordinaryName, end.UTC().Format(time.RFC3339Nano))
	s.backlog = must(playback.Records(commits, each/perRecord, s.recordAt(end), func(i int) (keys, newValues []string) {
		for k := range perRecord {
			keys, newValues = append(keys, fmt.Sprintf(`{"ID":"%d"}`, i*perRecord+k)), append(newValues, values)
		}
		return keys, newValues
	}))
	return s
}

// recordAt returns the stream's row for the commit at a time.
func (s *source) recordAt(commit time.Time) (found *structpb.Value) {
	var read func(token spanner.NullString)
	read = func(token spanner.NullString) {
		stmt := spanner.NewStatement("SELECT ChangeRecord FROM READ_changes(@from, @to, @token, 1000)")
		stmt.Params = map[string]any{"from": s.Start, "to": commit.Add(time.Millisecond), "token": token}
		must(0, s.env.Spanner.Single().Query(s.b.Context(), stmt).Do(func(row *spanner.Row) error {
			kinds := row.ColumnValue(0).GetListValue().Values[0].GetListValue().Values
			if len(kinds[0].GetListValue().GetValues()) > 0 {
				found = row.ColumnValue(0)
			}
			for _, record := range kinds[2].GetListValue().GetValues() {
				for _, child := range record.GetListValue().Values[2].GetListValue().Values {
					read(spanner.NullString{StringVal: child.GetListValue().Values[0].GetStringValue(), Valid: true})
				}
			}
			return nil
		}))
	}
	read(spanner.NullString{})
	return found
}

// run runs a child as a new feed, and returns how many messages it has published too.
func (s *source) run(child string, j job, cfg playback.Config) (_ result, published int) {
	s.feeds++
	j.Feed = cmp.Or(j.Feed, fmt.Sprint("feed", s.feeds))
	cfg.Stack, cfg.Backlog = s.env, s.backlog
	server := playback.Start(s.b, cfg)
	usage := benchkit.Run(s.b, server.Environ(), child, string(must(json.Marshal(j))))
	return result{items: s.Rows, calls: server.Calls.Load(), Usage: usage}, int(server.Published.Load())
}

func (s *source) arrived(child string, rows int) {
	if rows != s.Rows {
		s.b.Fatalf("%s delivered %d of %d rows", child, rows, s.Rows)
	}
}

func (s *source) toPubSub(child string, delay time.Duration) func() result {
	return func() result {
		r, published := s.run(child, s.job, playback.Config{Delay: delay})
		s.arrived(child, published)
		return r
	}
}

func (s *source) read(decode bool) func() result {
	return func() result {
		j := s.job
		j.Decode = decode
		r, _ := s.run("reader", j, playback.Config{})
		return r
	}
}

// A million rows of four short columns go to Pub/Sub.
func BenchmarkReachScan(b *testing.B) {
	benchkit.OneSize(b)
	s := table(b, 1_000_000, ordinaryName)
	r := race(b, "Scan to Pub/Sub",
		contender{"Spez", s.toPubSub("poller", 0)}, contender{"A plain loop", s.toPubSub("loop", 0)})
	benchkit.Ratio(b, "cpu-µs/row", r[0].microseconds(), r[1].microseconds(), benchkit.AtMost(0.33))
}

// Spez sends a stream's inserts to Pub/Sub. The others only read them: one counts them, and one decodes each
// record into structs, as a library that only reads does.
func BenchmarkReachStream(b *testing.B) {
	benchkit.OneSize(b)
	for _, c := range []struct {
		commits, each int
		target        benchkit.Target
	}{{5000, 100, benchkit.AtMost(2)}, {30_000, 1, benchkit.AtMost(2.3)}} {
		b.Run(fmt.Sprint("commits-of-", c.each), func(b *testing.B) {
			s := stream(b, c.commits, c.each)
			r := race(b, fmt.Sprint("Stream, commits of ", c.each), contender{"Spez, to Pub/Sub", s.toPubSub("poller", 0)},
				contender{"Only reading", s.read(false)}, contender{"Reading into structs", s.read(true)})
			benchkit.Ratio(b, "cpu-µs/row", r[0].microseconds(), r[1].microseconds(), c.target)
			benchkit.Ratio(b, "beside-structs-cpu-µs/row", r[0].microseconds(), r[2].microseconds(), benchkit.AtMost(1))
		})
	}
}

// Half a million rows go to six partitions of a fake broker, with no compression.
func BenchmarkReachKafka(b *testing.B) {
	benchkit.OneSize(b)
	s, cluster := table(b, 500_000, ordinaryName), kafkatest.Start(b, kfake.NumBrokers(1))
	toKafka := func(child string) func() result {
		return func() result {
			j, produced := s.job, 0
			j.Broker, j.Feed = cluster.ListenAddrs()[0], fmt.Sprint("topic", s.feeds)
			must(0, cluster.CreateTopic(j.Feed, 6, nil))
			r, _ := s.run(child, j, playback.Config{})
			for _, p := range cluster.PartitionInfos(j.Feed) {
				produced += int(p.HighWatermark)
			}
			s.arrived(child, produced)
			return must(r, cluster.DeleteTopic(j.Feed))
		}
	}
	r := race(b, "Scan to Kafka", contender{"Spez", toKafka("poller")}, contender{"A plain loop", toKafka("kafka-loop")})
	benchkit.Ratio(b, "cpu-µs/row", r[0].microseconds(), r[1].microseconds(), benchkit.AtMost(1))
}

// A backlog of 110 MB, or at ten times the size of 1.1 GB, in rows of 100 KB. Each call takes 300 ms, so the
// reader is always ahead.
func BenchmarkReachBacklogMemory(b *testing.B) {
	s := table(b, 1100*benchkit.Scale(), strings.Repeat("x", 100_000))
	benchkit.Figure(b, "peak-MiB", s.toPubSub("poller", 300*time.Millisecond)().PeakMiB, benchkit.AtMost(200))
}

// A copy works off 20 commits of 5,000 rows, and then 20 of 50,000.
func BenchmarkReachPostgresMemory(b *testing.B) {
	benchkit.OneSize(b)
	postgres := pgtest.Start(b)
	peak := func(each int) float64 {
		s := emptyStream(b)
		s.Feed, s.Postgres = "copy", postgres.NewDatabase(b)
		s.run("poller", s.job, playback.Config{}) // the snapshot
		s.write(20, each)
		r, _ := s.run("poller", s.job, playback.Config{})
		var copied int
		must(0, pgtest.Open(b, s.Postgres).QueryRow(b.Context(), "SELECT count(*) FROM items").Scan(&copied))
		s.arrived("poller", copied)
		return r.PeakMiB
	}
	usual := peak(5000)
	benchkit.Ratio(b, "peak-MiB-at-ten-times", peak(50_000), usual, benchkit.AtMost(1.25))
}

// A backlog of 300,000 rows goes into a queue, with a delay on every round trip and with none.
func BenchmarkReachFarQueueSink(b *testing.B) {
	for name, s := range map[string]*source{"scan": table(b, 300_000, ordinaryName), "stream": stream(b, 3000, 100)} {
		queue := queuesink.QueueName(benchkit.Table)
		must(0, queuesink.Create(b.Context(), s.env.Admin, s.env.Spanner, queue))
		rate := func(delay time.Duration) float64 {
			j, table := s.job, must(playback.NewQueue(b.Context(), s.env.Spanner, queue))
			j.Queue, table.CountOnly = true, true
			r, _ := s.run("poller", j, playback.Config{Queue: table, Delay: delay})
			inserted, _ := table.Counts()
			s.arrived("poller", inserted)
			return r.rate()
		}
		benchkit.Ratio(b, name+"-rows/s", rate(benchkit.Delay()), rate(0), benchkit.AtLeast(0.8))
	}
}
