package poller_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

// benchStack has the example table and a topic that nobody subscribes to.
func benchStack(b *testing.B) (stack, job, *atomic.Int64) {
	s := itemsStack(b, googleSQL)
	_, err := s.PubSub.TopicAdminClient.CreateTopic(b.Context(), benchkit.Topic(s.Project, items))
	must(b, err)
	published := &atomic.Int64{}
	s.Inject(speztest.Fault{Method: "Publish", Match: func(c speztest.Call) bool {
		published.Add(int64(len(c.Request.(*pubsubpb.PublishRequest).Messages)))
		return false
	}})
	j := s.job()
	j.Once, j.Lease, j.Checkpoint, j.Tables[0].PollInterval = true, 0, 0, 0 // the defaults
	return s, j, published
}

var feeds atomic.Int64

// measure runs a child on a new feed, and checks how many messages it published.
func (s stack) measure(child string, j job, published *atomic.Int64, want int, env ...string) benchkit.Usage {
	published.Store(0)
	j.Feed = fmt.Sprint("bench", feeds.Add(1))
	usage := benchkit.Run(s.t, append(s.Environ(), env...), child, j.String())
	equal(s.t, child+"'s messages", int(published.Load()), want)
	return usage
}

// A drain of 100,000 rows with traces and metrics exported, beside one without. The difference is smaller than that
// between two equal runs, so this takes many pairs, and each contender goes first in half of them.
func BenchmarkReachTelemetry(b *testing.B) {
	s, plain, published := benchStack(b)
	rows := 100_000 * benchkit.Scale()
	s.put(0, rows, 5000, "a name of ordinary length")
	collector := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer collector.Close()
	traced := plain
	traced.Telemetry = true
	cpu := func(j job) float64 {
		return s.measure("ours", j, published, rows, "OTEL_EXPORTER_OTLP_ENDPOINT="+collector.URL).CPU.Seconds()
	}
	var on, off float64
	for range benchkit.Rounds(10) {
		on += cpu(traced)
		off += cpu(plain) + cpu(plain)
		on += cpu(traced)
	}
	benchkit.Ratio(b, "cpu-s", on, off, benchkit.AtMost(1.05))
}

func exportTelemetry(ctx context.Context, cfg *poller.Config) (flush func(), err error) {
	spans, spansErr := otlptracehttp.New(ctx)
	metrics, metricsErr := otlpmetrichttp.New(ctx)
	if err := errors.Join(spansErr, metricsErr); err != nil {
		return nil, err
	}
	tracers := sdktrace.NewTracerProvider(sdktrace.WithBatcher(spans))
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewPeriodicReader(metrics)))
	cfg.TracerProvider, cfg.MeterProvider = tracers, meters
	return func() {
		if err := errors.Join(tracers.Shutdown(ctx), meters.Shutdown(ctx)); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1) // a run that exported nothing must not count
		}
	}, nil
}

// readStream follows all partitions of the stream, with no care for order.
func readStream(ctx context.Context, client *spanner.Client, start time.Time, each func(commitTime string, mods int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var started sync.Map
	var read func(token spanner.NullString, start string)
	read = func(token spanner.NullString, start string) {
		stmt := spanner.Statement{SQL: "SELECT ChangeRecord FROM READ_changes(@s, NULL, @t, 1000)", Params: map[string]any{"t": token}}
		stmt.Params["s"], _ = time.Parse(time.RFC3339Nano, start)
		group.Go(func() error {
			return client.Single().Query(ctx, stmt).Do(func(row *spanner.Row) error {
				kinds := row.ColumnValue(0).GetListValue().Values[0].GetListValue().Values
				for _, record := range kinds[2].GetListValue().GetValues() {
					fields := record.GetListValue().Values
					for _, child := range fields[2].GetListValue().Values {
						token := child.GetListValue().Values[0].GetStringValue()
						if _, again := started.LoadOrStore(token, true); !again {
							read(spanner.NullString{StringVal: token, Valid: true}, fields[0].GetStringValue())
						}
					}
				}
				for _, record := range kinds[0].GetListValue().GetValues() {
					fields := record.GetListValue().Values
					return each(fields[0].GetStringValue(), len(fields[6].GetListValue().Values))
				}
				return nil
			})
		})
	}
	read(spanner.NullString{}, start.Format(time.RFC3339Nano))
	return group.Wait()
}

// The delay of 200 live commits until they are published, beside that until a bare read has them. Both readers follow
// the same live writes. Each delay is counted from the commit's timestamp, so the emulator's clock offset cancels in
// the difference.
func BenchmarkReachStreamLatency(b *testing.B) {
	s, j, _ := benchStack(b)
	cfg := s.streamConfig(nil)
	commits := 200 * benchkit.Scale()
	ours, bare := make(chan time.Duration, commits), make(chan time.Duration, commits)
	since := func(commitTime string) time.Duration {
		at, _ := time.Parse(time.RFC3339Nano, commitTime)
		return time.Since(at)
	}
	s.Inject(speztest.Fault{Method: "Publish", Match: func(c speztest.Call) bool {
		for _, m := range c.Request.(*pubsubpb.PublishRequest).Messages {
			ours <- since(m.Attributes[event.AttrCommitTime])
		}
		return false
	}})
	go func() {
		_ = readStream(b.Context(), s.Spanner, cfg.Tables[0].Start, func(commitTime string, _ int) error { // it ends with the benchmark
			bare <- since(commitTime)
			return nil
		})
	}()
	j.Once, j.Stream, j.Tables[0].StartNow = false, "changes", true
	s.spawn("ours", j)
	s.awaitPast(s.poller(cfg), s.status(s.poller(cfg)).Time.Add(time.Second))
	var ourDelays, bareDelays []time.Duration
	for id := range commits {
		s.put(id, id+1, 1, "a")
		time.Sleep(37 * time.Millisecond)
	}
	for range commits {
		ourDelays, bareDelays = append(ourDelays, <-ours), append(bareDelays, <-bare)
	}
	ms := func(d time.Duration) float64 { return d.Seconds() * 1000 }
	benchkit.Ratio(b, "median-ms", ms(benchkit.Median(ourDelays)), ms(benchkit.Median(bareDelays)), benchkit.Target{})
	benchkit.Figure(b, "ms-behind-bare", ms(benchkit.Median(ourDelays)-benchkit.Median(bareDelays)), benchkit.AtMost(20))
}

// One poll of 16 shards over 100,000 rows, beside one over 1,000. A poll here is one round of all shards and the scan
// that guards the gaps. A larger size has more shards, which is what costs Spez more. More rows would measure the
// emulator filling its index.
func BenchmarkReachIdleShards(b *testing.B) {
	shards := min(16*benchkit.Scale(), 250)
	poll := func(rows int) float64 {
		s := itemsStack(b, googleSQL, fmt.Sprintf("ALTER TABLE %s ADD COLUMN Shard INT64 AS (MOD(ID, %d)) STORED", items, shards),
			"CREATE INDEX shards ON "+items+" (Shard, Timestamp)")
		s.put(0, rows, 2000, "a")
		cfg := s.config(&recorder{})
		cfg.CheckpointInterval, cfg.Tables[0].StartNow, cfg.Tables[0].PollInterval = time.Second, true, time.Nanosecond
		cfg.Logger = slog.New(slog.DiscardHandler)
		polls, units := s.counter(tagged("spez-shard")), shards+1
		p := s.start(cfg)
		defer p.stop()
		proctest.Eventually(b, "all units", func() bool { return p.Progress()[0].Units == units })
		awaitMore(b, polls, 6*units)
		began, before := time.Now(), polls.Load()
		awaitMore(b, polls, 1700)
		return time.Since(began).Seconds() * 1000 * float64(units) / float64(polls.Load()-before)
	}
	benchkit.Ratio(b, "ms/poll", poll(100_000), poll(1000), benchkit.AtMost(2))
}

// The memory and commits of a replica with 100 tables that nobody writes.
func BenchmarkReachIdleTables(b *testing.B) {
	benchkit.OneSize(b)
	s, tables := manyTables(b, 100)
	j := s.job()
	j.Lease, j.Checkpoint, j.Tables, j.Names = 0, 0, nil, tables
	for _, name := range tables {
		must(b, s.Subscribe(b.Context(), pubsubsink.TopicID(name), "sub-"+name))
	}
	child := proctest.StartChild(b, s.Environ(), "ours", j.String())
	p := s.poller(s.config(nil, tables...))
	s.awaitStatus(p, strconv.Itoa(len(tables))+" units", func(st poller.Status) bool { return slices.Equal(shares(st), []int{len(tables)}) })
	s.awaitPast(p, s.status(p).Time)
	const watch = 15 * time.Second
	before := s.Count("Commit")
	time.Sleep(watch)
	benchkit.Figure(b, "commits/s", float64(s.Count("Commit")-before)/watch.Seconds(), benchkit.AtMost(2))
	child.Stop()
	benchkit.Figure(b, "peak-MiB", benchkit.Wait(b, child).PeakMiB, benchkit.AtMost(100))
}

// 200 tables have probeIdleTables. The calls are all that one replica makes to Spanner, its ticks and its looks at
// the schema included. They are counted once the tables have had time to become idle.
func BenchmarkReachIdleCalls(b *testing.B) {
	benchkit.OneSize(b)
	s, tables := manyTables(b, 200)
	cfg := s.config(&recorder{}, tables...)
	cfg.CheckpointInterval, cfg.Logger = 0, slog.New(slog.DiscardHandler) // the defaults
	cfg.ProbeIdleTables = true
	for i := range cfg.Tables {
		cfg.Tables[i].PollInterval = 0
	}
	calls := s.counter(func(speztest.Call) bool { return true })
	p := s.start(cfg)
	s.awaitShares(p.Poller, len(tables))
	time.Sleep(30 * time.Second)
	const watch = 30 * time.Second
	before := calls.Load()
	time.Sleep(watch)
	benchkit.Figure(b, "calls/s", float64(calls.Load()-before)/watch.Seconds(), benchkit.AtMost(40))
	benchkit.Figure(b, "lag-s", slices.MaxFunc(p.Progress(), func(a, b poller.Progress) int { return cmp.Compare(a.Lag, b.Lag) }).Lag.Seconds(), benchkit.Target{})
}
