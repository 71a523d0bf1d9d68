package poller_test

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// documentCount returns a benchmark's size, unless SPEZ_BENCH_DOCUMENTS gives another.
func documentCount(usual int) int {
	if n, _ := strconv.Atoi(os.Getenv("SPEZ_BENCH_DOCUMENTS")); n > 0 {
		return n
	}
	return usual * benchkit.Scale()
}

// quietOrders returns a feed of orders with their customer, lines and products, whose sink only counts.
func (s stack) quietOrders() (poller.Config, *atomic.Int64) {
	sent := &atomic.Int64{}
	cfg := s.ordersConfig(poller.SinkFunc(func(_ context.Context, b poller.Batch) error {
		sent.Add(int64(len(b.Events)))
		return nil
	}))
	cfg.Logger, cfg.CheckpointInterval = slog.New(slog.DiscardHandler), 0
	lines := &cfg.Tables[0].Embed[1]
	lines.Embed = lines.Embed[1:]
	lines.Embed[0].Embed = nil
	return cfg, sent
}

// Each transaction writes an order and 20 lines, while the feed runs.
func BenchmarkReachOneDocumentForATransaction(b *testing.B) {
	benchkit.OneSize(b)
	s := shopStack(b, speztest.Config{})
	cfg, sent := s.quietOrders()
	p, orders := s.start(cfg), min(documentCount(200), 200)
	for id := range orders {
		writes := []*spanner.Mutation{write("orders id", id)}
		for line := range 20 {
			writes = append(writes, write("lines id line", id, line))
		}
		s.apply(writes...)
	}
	must(b, p.Wait(b.Context(), time.Time{}))
	benchkit.Figure(b, "documents/transaction", float64(sent.Load())/float64(orders), benchkit.AtMost(1))
}

// The backlog's calls are all that the feed makes, for its state too. The snapshot is timed from its first read
// to its last document, beside one query that joins the same tables and discards its rows.
func BenchmarkReachDocuments(b *testing.B) {
	s, orders := shopStack(b, speztest.Config{}), documentCount(20_000)
	s.fillShop(0, 1) // in the backlog, the customer and the product would each send all documents once more
	cfg, sent := s.quietOrders()
	s.addOrders(1, orders)
	all := s.counter(func(speztest.Call) bool { return true })
	s.once(cfg)
	benchkit.Figure(b, "calls/document", float64(all.Load())/float64(orders), benchkit.AtMost(0.05))

	var began atomic.Pointer[time.Time]
	s.counter(func(c speztest.Call) bool {
		return tagged("spez-snapshot")(c) && began.CompareAndSwap(nil, new(time.Now()))
	})
	sent.Store(0)
	cfg.Feed, cfg.Snapshot = "snapshot", true
	p := s.start(cfg)
	proctest.Eventually(b, "the snapshot", func() bool { return sent.Load() >= int64(orders) })
	ours := time.Since(*began.Load())
	p.stop()
	joined := benchkit.Measure(func() {
		must(b, s.Spanner.Single().Query(b.Context(), spanner.NewStatement(`SELECT o.*, c.name, l.*, p.name, p.maker_id
			FROM orders o LEFT JOIN customers c ON c.id = o.customer_id LEFT JOIN lines l ON l.id = o.id
			LEFT JOIN products p ON p.id = l.product_id ORDER BY o.id, l.line`)).Do(func(*spanner.Row) error { return nil }))
	})
	benchkit.Ratio(b, "snapshot-documents/s", float64(orders)/ours.Seconds(), float64(orders)/joined.Wall.Seconds(), benchkit.AtLeast(0.6))
}

// One product is in a tenth of the orders, and another in all of them. Memory is that of a process which
// works off one rename. The delay is from a new order's commit to the sink, with and without a rename under way.
func BenchmarkReachRename(b *testing.B) {
	benchkit.OneSize(b)
	s, orders := shopStack(b, speztest.Config{}), documentCount(100_000)
	s.fillShop(1, orders)
	for from := 1; from <= orders/10; from += 500 {
		var writes []*spanner.Mutation
		for id := from; id < min(from+500, orders/10+1); id++ {
			writes = append(writes, write("lines id line product_id", id, 2, 2))
		}
		s.apply(writes...)
	}
	cfg, sent := s.quietOrders()
	_, err := s.PubSub.TopicAdminClient.CreateTopic(b.Context(), benchkit.Topic(s.Project, "orders"))
	must(b, err)
	peak := func(product int) float64 {
		j := s.job()
		j.Feed, j.Stream, j.Once, j.Lease, j.Checkpoint = "rename"+strconv.Itoa(product), "changes", true, 0, 0
		j.Tables = slices.Clone(cfg.Tables)
		j.Tables[0].Start = s.apply(write("products id name", product, "renamed")).Add(-time.Microsecond)
		return benchkit.Run(b, s.Environ(), "ours", j.String()).PeakMiB
	}
	few := peak(2)
	benchkit.Ratio(b, "peak-MiB", peak(1), few, benchkit.AtMost(1.25))

	arrived, counting := make(chan struct{}, 1), cfg.Sink
	cfg.Sink = poller.SinkFunc(func(ctx context.Context, batch poller.Batch) error {
		for _, e := range batch.Events {
			if e.Data[len(`{"id":`)] == '-' {
				arrived <- struct{}{}
			}
		}
		return counting.Send(ctx, batch)
	})
	cfg.Tables[0].Start, cfg.Tables[0].StartNow = time.Time{}, true
	must(b, s.start(cfg).Wait(b.Context(), time.Time{}))
	id := 0
	delay := func() time.Duration {
		id--
		s.apply(write("orders id", id))
		began := time.Now()
		<-arrived
		return time.Since(began)
	}
	var usual, during []time.Duration
	for range 21 {
		usual = append(usual, delay())
	}
	sent.Store(0)
	s.apply(write("products id name", 1, "renamed again"))
	for sent.Load() < int64(orders) {
		during = append(during, delay())
	}
	benchkit.Ratio(b, "new-order-s", benchkit.Median(during).Seconds(), benchkit.Median(usual).Seconds(), benchkit.AtMost(3))
}
