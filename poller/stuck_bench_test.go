package poller_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

var errAway = status.Error(codes.Unavailable, "away")

// Peak memory with many tables of one row of 2.5 MB each, while Pub/Sub fails or hangs.
func BenchmarkReachStuckTables(b *testing.B) {
	benchkit.OneSize(b)
	for _, n := range []int{80, 400} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			s, tables := manyTables(b, n)
			j, name := s.job(), strings.Repeat("x", 2_500_000)
			j.Lease, j.Checkpoint, j.Tables, j.Names = 0, 0, nil, tables
			for _, table := range tables {
				must(b, s.Subscribe(b.Context(), pubsubsink.TopicID(table), "sub-"+table))
				s.apply(item(table, 0, name))
			}
			for kind, fault := range map[string]speztest.Fault{"errors": {Err: errAway}, "silence": {Stall: true, Err: errAway}} {
				fault.Method, j.Feed = "Publish", kind
				mend, reads := s.Inject(fault), s.counter(tagged("spez-backfill"))
				child := proctest.StartChild(b, s.Environ(), "ours", j.String())
				for reads.Load() < int64(n) {
					awaitMore(b, reads, 1)
				}
				time.Sleep(15 * time.Second)
				child.Stop()
				mend()
				benchkit.Figure(b, kind+"-peak-MiB", benchkit.Wait(b, child).PeakMiB, benchkit.AtMost(250))
			}
		})
	}
}

// A healthy table of 20,000 rows, beside itself alone. Each of the 40 other tables has a backlog that its sink
// refuses. The healthy table's rows are there from the start, or are written once all the others have failed.
// A start is also timed beside 40 tables that have nothing to send, since the emulator takes about 12 ms
// to answer the one query that finds each table's visible columns.
func BenchmarkReachHealthyBesideFailing(b *testing.B) {
	benchkit.OneSize(b)
	const failing, backlog, rows = 40, 5000, 20_000
	s, tables := manyTables(b, failing+2)
	fill := func(table string, n int) {
		for from := 0; from < n; from += 5000 {
			var writes []*spanner.Mutation
			for id := from; id < from+5000; id++ {
				writes = append(writes, item(table, id, strings.Repeat("x", 200)))
			}
			s.apply(writes...)
		}
	}
	early, late := tables[0], tables[1]
	fill(early, rows)
	for _, table := range tables[2:] {
		fill(table, backlog)
	}
	measure := func(others []string, idle bool) (cold, steady time.Duration) {
		var sent atomic.Int64
		cfg := s.config(poller.SinkFunc(func(_ context.Context, batch poller.Batch) error {
			if table := batch.Events[0].Table; table != early && table != late {
				return errAway
			}
			time.Sleep(5 * time.Millisecond)
			sent.Add(int64(len(batch.Events)))
			return nil
		}), append([]string{early, late}, others...)...)
		cfg.Feed, cfg.CheckpointInterval, cfg.Logger, cfg.Tables[1].StartNow = fmt.Sprint("bench", feeds.Add(1)), 0, slog.New(slog.DiscardHandler), true
		for i := range cfg.Tables {
			if cfg.Tables[i].PollInterval = 50 * time.Millisecond; idle && i > 1 {
				cfg.Tables[i].StartNow, cfg.Tables[i].PollInterval = true, time.Minute
			}
		}
		began := time.Now()
		p := s.start(cfg)
		defer p.stop()
		proctest.Eventually(b, "the early rows", func() bool { return sent.Load() == rows })
		if cold = time.Since(began); idle {
			return cold, 0
		}
		proctest.Eventually(b, "the others fail", func() bool {
			return !slices.ContainsFunc(p.Progress()[2:], func(p poller.Progress) bool { return p.LastError == "" })
		})
		began = time.Now()
		fill(late, rows)
		proctest.Eventually(b, "the late rows", func() bool { return sent.Load() == 2*rows })
		return cold, time.Since(began)
	}
	var cold, steady [3][]float64
	for range 3 {
		for i, others := range [][]string{tables[2:], nil, tables[2:]} {
			c, s := measure(others, i == 2)
			cold[i], steady[i] = append(cold[i], c.Seconds()), append(steady[i], s.Seconds())
		}
	}
	benchkit.Ratio(b, "from-the-start-s", benchkit.Median(cold[0]), benchkit.Median(cold[1]), benchkit.AtMost(1.5))
	benchkit.Ratio(b, "beside-idle-ones-s", benchkit.Median(cold[0]), benchkit.Median(cold[2]), benchkit.Target{})
	benchkit.Ratio(b, "later-s", benchkit.Median(steady[0]), benchkit.Median(steady[1]), benchkit.AtMost(1.5))
}
