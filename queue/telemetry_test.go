package queue

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/spez/spez/internal/proctest"
)

func TestTelemetry(t *testing.T) {
	g := plainRig(t)
	spans, reader, logs := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader(), new(bytes.Buffer)
	g.Queue = must(New(Config{
		Client: g.store.Client, Name: "jobs", Logger: slog.New(slog.NewTextHandler(logs, &slog.HandlerOptions{Level: slog.LevelDebug})),
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)), MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)),
	}))
	attrs := map[string]string{"a": "secret"}
	g.ok(g.Send(g.ctx, Message{Key: "fine", Attributes: attrs}, Message{Key: "slow", Payload: []byte("secret")}, Message{Delay: time.Hour}))
	g.ok(g.receiver(ReceiverConfig{Once: true, MaxAttempts: 1, Timeout: time.Millisecond}).Run(g.ctx, func(ctx context.Context, d *Delivery) error {
		if d.Key == "fine" {
			return nil
		}
		<-ctx.Done()
		return errors.New("too slow")
	}))
	if len(attrs) != 1 || strings.Contains(logs.String(), "secret") || !strings.Contains(logs.String(), "dead letter") {
		t.Errorf("the sender's attributes are %v, and the log is:\n%s", attrs, logs)
	}

	ended := spans.Ended()
	if len(ended) != 3 || ended[0].Name() != "send jobs" {
		t.Fatalf("%d spans", len(ended))
	}
	for _, s := range ended[1:] {
		if s.Name() != "process jobs" || s.Parent().SpanID() != ended[0].SpanContext().SpanID() {
			t.Errorf("span %q is no child of the send", s.Name())
		}
	}

	defer must(g.ObserveDepth())()
	var got map[string]int64
	proctest.Eventually(t, "the count ends", func() bool {
		got = collect(g, reader)
		_, counted := got["spez.queue.depth due"]
		return counted
	})
	for series, want := range map[string]int64{
		"messaging.client.sent.messages": 3, "messaging.client.consumed.messages": 2, "messaging.process.duration": 1, "messaging.process.duration timeout": 1,
		"spez.queue.settled acked": 1, "spez.queue.settled dead": 1, "spez.queue.dead_letters": 1, "spez.queue.timeouts": 1, "spez.queue.attempts": 2,
		"spez.queue.depth delayed": 1, "spez.queue.depth dead": 1, "spez.queue.depth due": 0, "spez.queue.oldest_due_age": 0,
	} {
		if n, ok := got[series]; !ok || n != want {
			t.Errorf("%s is %d (present: %v), want %d", series, n, ok, want)
		}
	}
}

// collect returns each series' value, or a histogram's count.
func collect(g *rig, reader sdkmetric.Reader) map[string]int64 {
	var rm metricdata.ResourceMetrics
	g.ok(reader.Collect(g.ctx, &rm))
	got := map[string]int64{}
	for _, m := range rm.ScopeMetrics[0].Metrics {
		add := func(labels attribute.Set, n int64) {
			series := m.Name
			for _, key := range []attribute.Key{"spez.queue.outcome", "spez.queue.state", "error.type"} {
				if v, ok := labels.Value(key); ok {
					series += " " + v.AsString()
				}
			}
			got[series] += n
		}
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, p.Value)
			}
		case metricdata.Gauge[int64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, p.Value)
			}
		case metricdata.Gauge[float64]:
			add(data.DataPoints[0].Attributes, int64(data.DataPoints[0].Value))
		case metricdata.Histogram[int64]:
			add(data.DataPoints[0].Attributes, int64(data.DataPoints[0].Count))
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				add(p.Attributes, int64(p.Count))
			}
		}
	}
	return got
}
