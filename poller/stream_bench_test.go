package poller_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// One backlog of updates to one column in ten is read from three streams, with 20 ms added to every call.
// A larger size spreads them over more rows, so that more must be read. More commits would measure the emulator.
func BenchmarkReachDefaultStream(b *testing.B) {
	for perCommit, total := range map[int]int{100: 20_000, 1: 3000} {
		b.Run(fmt.Sprint("commits-of-", perCommit), func(b *testing.B) {
			rows := 2000 * benchkit.Scale()
			columns, values := []string{"ID"}, []any{0}
			for i := range 10 {
				columns, values = append(columns, fmt.Sprint("c", i)), append(values, "a value of ordinary length")
			}
			s := newStack(b, speztest.Config{}, "CREATE TABLE wide (ID INT64, "+strings.Join(columns[1:], " STRING(MAX), ")+" STRING(MAX)) PRIMARY KEY (ID)")
			var writes []*spanner.Mutation
			for id := range rows {
				writes = append(writes, spanner.Insert("wide", columns, append([]any{id}, values[1:]...)))
			}
			for part := range slices.Chunk(writes, 2000) {
				s.apply(part...)
			}
			for _, captureType := range []string{"OLD_AND_NEW_VALUES", "NEW_ROW", "NEW_ROW_AND_OLD_VALUES"} {
				s.ddl(createStream(googleSQL, "s_"+captureType, "wide", captureType))
			}
			start := s.status(s.poller(s.config(nil))).Time
			for n := 0; n < total; n += perCommit {
				writes = nil
				for i := range perCommit {
					writes = append(writes, spanner.Update("wide", []string{"ID", "c3"}, []any{(n + i) % rows, fmt.Sprint(n)}))
				}
				s.apply(writes...)
			}
			s.Inject(speztest.Fault{Delay: 20 * time.Millisecond})
			lookups := s.counter(tagged("spez-lookup"))
			measure := func(captureType string, oldValues bool) (rate, reads float64) {
				var sent atomic.Int64
				done := make(chan struct{})
				cfg := s.config(poller.SinkFunc(func(_ context.Context, batch poller.Batch) error {
					if time.Sleep(20 * time.Millisecond); sent.Add(int64(len(batch.Events))) == int64(total) {
						close(done)
					}
					return nil
				}), "wide")
				cfg.Feed, cfg.ChangeStream, cfg.Logger, cfg.CheckpointInterval = fmt.Sprint("bench", feeds.Add(1)), "s_"+captureType, slog.New(slog.DiscardHandler), 0
				var began atomic.Pointer[time.Time]
				cfg.Tables[0].Start, cfg.Tables[0].OldValues, cfg.OnTake = start, oldValues, func(poller.Unit) { began.CompareAndSwap(nil, new(time.Now())) }
				before := lookups.Load()
				defer s.start(cfg).stop()
				<-done
				return float64(total) / time.Since(*began.Load()).Seconds(), float64(lookups.Load() - before)
			}
			var ours, whole, reads []float64
			for range 3 {
				rate, n := measure("OLD_AND_NEW_VALUES", false)
				baseline, _ := measure("NEW_ROW", false)
				ours, whole, reads = append(ours, rate), append(whole, baseline), append(reads, n)
			}
			_, oldValueReads := measure("NEW_ROW_AND_OLD_VALUES", true)
			benchkit.Ratio(b, "changes/s", benchkit.Median(ours), benchkit.Median(whole), benchkit.AtLeast(0.5))
			benchkit.Figure(b, "reads/transaction", benchkit.Median(reads)*float64(perCommit)/float64(total), benchkit.AtMost(1))
			benchkit.Figure(b, "reads-for-old-values", oldValueReads, benchkit.AtMost(0))
		})
	}
}

// The median time of Wait after writes to a quiet feed with default settings, at random moments.
func BenchmarkReachWait(b *testing.B) {
	benchkit.OneSize(b)
	for _, source := range []string{"scan", "stream"} {
		s := itemsStack(b, googleSQL)
		cfg := s.sourceConfig(source, &recorder{})
		cfg.CheckpointInterval, cfg.Tables[0].PollInterval, cfg.Logger = 0, 0, slog.New(slog.DiscardHandler) // the defaults
		p, waiter := s.start(cfg), s.poller(cfg)
		must(b, waiter.Wait(b.Context(), time.Time{}))
		var took []time.Duration
		for id := range 21 {
			time.Sleep(rand.N(time.Second))
			s.put(id, id+1, 1, "a")
			began := time.Now()
			must(b, waiter.Wait(b.Context(), time.Time{}))
			took = append(took, time.Since(began))
		}
		p.stop()
		benchkit.Figure(b, source+"-median-s", benchkit.Median(took).Seconds(), benchkit.AtMost(1))
	}
}

// Four replicas take a snapshot, beside one. Each read of the table gives 128 rows every 400 ms, however many reads
// are open.
func BenchmarkReachSharedSnapshot(b *testing.B) {
	benchkit.OneSize(b)
	const rows = 100_000
	s := itemsStack(b, googleSQL)
	s.put(0, rows, 2000, "a")
	for n := range rows / 128 {
		s.Inject(speztest.Fault{Match: tagged("spez-snapshot"), After: n + 1, Delay: 400 * time.Millisecond})
	}
	measure := func(replicas int) float64 {
		var sent atomic.Int64
		done := make(chan struct{})
		cfg := s.streamConfig(poller.SinkFunc(func(_ context.Context, batch poller.Batch) error {
			if sent.Add(int64(len(batch.Events))) == rows {
				close(done)
			}
			return nil
		}))
		cfg.Feed, cfg.Snapshot, cfg.Logger, cfg.LeaseDuration, cfg.CheckpointInterval = fmt.Sprint("bench", feeds.Add(1)), true, slog.New(slog.DiscardHandler), 3*time.Second, 250*time.Millisecond
		began := time.Now()
		for range replicas {
			defer s.start(cfg).stop()
		}
		<-done
		return rows / time.Since(began).Seconds()
	}
	benchkit.Ratio(b, "rows/s", measure(4), measure(1), benchkit.AtLeast(3))
}
