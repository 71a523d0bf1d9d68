package consumer_test

import (
	"context"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"github.com/linkedin/goavro/v2"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/speztest"
)

// An event into a struct, beside goavro into a map. The row is the Java Spez's example. Only our side parses its
// timestamp.
func BenchmarkReachDecode(b *testing.B) {
	s := must(avro.NewSchema("", "spez_poller_table", []avro.Column{
		{Name: "ID", Type: "INT64", Key: true}, {Name: "Color", Type: "STRING(MAX)", Nullable: true},
		{Name: "Name", Type: "STRING(MAX)", Nullable: true}, {Name: "Timestamp", Type: "TIMESTAMP"},
	}))
	values := must(structpb.NewList([]any{"1234567", "turquoise", "a name of ordinary length", "2026-03-01T12:00:00.123456Z"})).GetValues()
	var row struct {
		ID          int64
		Color, Name spanner.NullString
		Timestamp   time.Time
	}
	codec := must(goavro.NewCodec(s.String()))
	for f, baseline := range map[event.Format]func([]byte) (any, []byte, error){event.Binary: codec.NativeFromBinary, event.JSON: codec.NativeFromTextual} {
		e := &consumer.Event{Schema: s, Event: event.Event{Format: f, Data: must(s.Append(nil, f, values))}}
		n := 50_000 * benchkit.Scale()
		var ours, theirs time.Duration
		for range 10 { // in turns, so that both meet the same noise
			ours += benchkit.Measure(func() {
				for range n {
					must(0, e.Decode(&row))
				}
			}).CPU
			theirs += benchkit.Measure(func() {
				for range n {
					native, _, err := baseline(e.Data)
					must(native, err)
				}
			}).CPU
		}
		benchkit.Ratio(b, string(f)+"-ns", float64(ours)/float64(10*n), float64(theirs)/float64(10*n), benchkit.AtMost(0.5))
	}
}

// drain is a child process. Its arguments are a mode, which also names its
// subscription, and how many messages to take. It prints its number of calls.
func drain(ctx context.Context, args []string) error {
	client := must(pubsub.NewClient(ctx, os.Getenv("GOOGLE_CLOUD_PROJECT")))
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var left, calls atomic.Int64
	left.Store(must(strconv.ParseInt(args[1], 10, 64)))
	took := func(n int) error {
		if calls.Add(1); left.Add(-int64(n)) <= 0 {
			cancel()
		}
		return nil
	}
	defer func() { _, _ = os.Stdout.WriteString(strconv.FormatInt(calls.Load(), 10)) }()
	c := must(consumer.New(consumer.Config{Source: consumer.Subscription(client, args[0])}))
	switch args[0] {
	case "bare":
		return client.Subscriber("bare").Receive(ctx, func(_ context.Context, m *pubsub.Message) { m.Ack(); _ = took(1) })
	case "batches":
		return c.RunBatch(ctx, func(_ context.Context, events []*consumer.Event) error { return took(len(events)) })
	case "slow":
		return c.Run(ctx, func(context.Context, *consumer.Event) error { time.Sleep(20 * time.Millisecond); return took(1) })
	}
	return c.Run(ctx, func(context.Context, *consumer.Event) error { return took(1) })
}

// backlog gives each of these subscriptions n events with notes of that size, on 16 lanes.
func backlog(b *testing.B, n, size int, names ...string) *feed {
	f := newFeed(b, "pubsub", speztest.Config{})
	for _, name := range names {
		must(0, consumer.CreateSubscription(b.Context(), f.env.PubSub, consumer.SubscriptionConfig{Name: name, Topic: "orders"}))
	}
	note := structpb.NewStringValue(strings.Repeat("x", size))
	var msgs []message
	for id := range n {
		m := change(schema, id, 1, note)
		m.lane = id % 16
		if msgs = append(msgs, m); len(msgs)*size > 8<<20 || id == n-1 {
			f.send(msgs...)
			msgs = nil
		}
	}
	return f
}

// 50,000 ordered events with an empty handler, beside a Receive that only acknowledges.
func BenchmarkReachReceive(b *testing.B) {
	n := 50_000 * benchkit.Scale()
	f := backlog(b, n, 60, "bare", "batches")
	run := func(mode string) benchkit.Usage {
		return benchkit.Run(b, f.env.Environ(), "drain", mode, strconv.Itoa(n))
	}
	bare, ours, batches := run("bare"), run("orders"), run("batches")
	rate := func(d time.Duration) float64 { return float64(n) / d.Seconds() }
	benchkit.Ratio(b, "events/s", rate(ours.Wall), rate(bare.Wall), benchkit.AtLeast(0.8))
	benchkit.Ratio(b, "events/cpu-s", rate(ours.CPU), rate(bare.CPU), benchkit.Target{})
	benchkit.Ratio(b, "batched-events/s", rate(batches.Wall), rate(bare.Wall), benchkit.AtLeast(0.8))
	benchkit.Figure(b, "events/batch-of-100", float64(n)/float64(must(strconv.Atoi(batches.Output))), benchkit.AtLeast(95))
}

// A slow handler works off backlogs of 100 KB rows, both larger than the buffer.
func BenchmarkReachConsumerMemory(b *testing.B) {
	benchkit.OneSize(b)
	peak := func(n int) float64 {
		return benchkit.Run(b, backlog(b, n, 100_000, "slow").env.Environ(), "drain", "slow", strconv.Itoa(n)).PeakMiB
	}
	benchkit.Ratio(b, "peak-MiB-at-600MB-to-200MB", peak(6000), peak(2000), benchkit.AtMost(1.25))
}
