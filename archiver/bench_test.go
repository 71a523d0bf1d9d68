package archiver_test

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
)

// BenchmarkReachArchive drains an ordered subscription into the archive, beside a Receive loop that only
// acknowledges. Each runs in a process of its own. The 100,000 events are rolled every 100 ms so that it ends
// promptly, so a slower machine makes more objects.
func BenchmarkReachArchive(b *testing.B) {
	n, scale := 100_000*benchkit.Scale(), float64(benchkit.Scale())
	r := newRig(b)
	check(b, r.Subscribe(b.Context(), "events", "bare"))
	schema := must(avro.NewSchema("", "spez_poller_table", []avro.Column{
		{Name: "ID", Type: "INT64", Key: true}, {Name: "Color", Type: "STRING(MAX)", Nullable: true},
		{Name: "Name", Type: "STRING(MAX)", Nullable: true}, {Name: "Timestamp", Type: "TIMESTAMP"},
	}))
	for first := 0; first < n; first += 10_000 {
		events := make([]archiver.Event, 10_000)
		for i := range events {
			id := first + i
			at := noon.Add(time.Duration(id/500) * 31 * time.Millisecond)
			events[i] = newEvent(schema, event.JSON, at, text(strconv.Itoa(id)), text("turquoise"), text(fmt.Sprint("customer ", id)), text(at.Format(time.RFC3339Nano)))
		}
		r.publish(events)
	}
	args := []string{r.Project, strconv.Itoa(n)}
	bare, ours, read := benchkit.Run(b, r.Environ(), "bare", args...), benchkit.Run(b, r.Environ(), "ours", args...), benchkit.Run(b, r.Environ(), "read", args...)

	benchkit.Ratio(b, "events/s", float64(n)/ours.Wall.Seconds(), float64(n)/bare.Wall.Seconds(), benchkit.AtLeast(0.7))
	benchkit.Ratio(b, "cpu-s", ours.CPU.Seconds(), bare.CPU.Seconds(), benchkit.Target{})
	benchkit.Figure(b, "objects", float64(len(r.objects())), benchkit.AtMost(20*scale))
	benchkit.Figure(b, "peak-MiB", ours.PeakMiB, benchkit.AtMost(256))
	benchkit.Figure(b, "reader-peak-MiB", read.PeakMiB, benchkit.Target{})
	benchkit.Figure(b, "reader-events/s", float64(n)/read.Wall.Seconds(), benchkit.Target{})
}

func benchBare(ctx context.Context, args []string) error {
	cfg, err := childConfig(ctx, args[0])
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var left atomic.Int64
	left.Store(must(strconv.ParseInt(args[1], 10, 64)))
	sub := cfg.PubSub.Subscriber("bare")
	// At the default of 1,000 the loop would mostly wait for its own acks to be sent.
	sub.ReceiveSettings.MaxOutstandingMessages = 65_536
	return sub.Receive(ctx, func(_ context.Context, m *pubsub.Message) {
		if m.Ack(); left.Add(-1) == 0 {
			stop()
		}
	})
}

func benchOurs(ctx context.Context, args []string) error {
	cfg, err := childConfig(ctx, args[0])
	if err != nil {
		return err
	}
	// The last events roll by time. The wait for that counts against the rate.
	cfg.RollInterval = 100 * time.Millisecond
	w, err := archiver.New(cfg)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		for n := must(strconv.Atoi(args[1])); stored(w) < n; {
			time.Sleep(5 * time.Millisecond)
		}
		stop()
	}()
	return w.Run(ctx)
}

func benchRead(ctx context.Context, args []string) error {
	cfg, err := childConfig(ctx, args[0])
	if err != nil {
		return err
	}
	n := 0
	for _, err := range must(archiver.NewReader(archiver.ReaderConfig{Storage: cfg.Storage, Bucket: location})).Events(ctx) {
		if n++; err != nil {
			return err
		}
	}
	if strconv.Itoa(n) != args[1] {
		return fmt.Errorf("the archive has %d events, want %s", n, args[1])
	}
	return nil
}
