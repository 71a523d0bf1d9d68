package poller

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/status"
)

const scope = "github.com/spez/spez/poller"

// telemetry holds the poller's instruments. Their only labels are the feed, the
// configured tables and gRPC's error codes.
type telemetry struct {
	feed   string
	tracer trace.Tracer
	meter  metric.Meter

	errors, retries, rejects metric.Int64Counter
	sendTime, pollTime       metric.Float64Histogram
	rows, bytes              metric.Int64Counter
	units                    metric.Int64ObservableGauge
	lag                      metric.Float64ObservableGauge
}

func newTelemetry(cfg Config) (*telemetry, error) {
	if cfg.TracerProvider == nil {
		cfg.TracerProvider = otel.GetTracerProvider()
	}
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	m := cfg.MeterProvider.Meter(scope)
	t := &telemetry{feed: cfg.Feed, tracer: cfg.TracerProvider.Tracer(scope), meter: m}
	seconds := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
	var errs [9]error
	t.rows, errs[0] = m.Int64Counter("spez.poller.rows", metric.WithUnit("{row}"), metric.WithDescription("Rows that the sink has confirmed."))
	t.bytes, errs[1] = m.Int64Counter("spez.poller.bytes", metric.WithUnit("By"), metric.WithDescription("Encoded bytes that the sink has confirmed."))
	t.errors, errs[2] = m.Int64Counter("spez.poller.errors", metric.WithUnit("{error}"), metric.WithDescription("Failed reads, sends and checkpoints."))
	t.retries, errs[3] = m.Int64Counter("spez.poller.retries", metric.WithUnit("{retry}"), metric.WithDescription("Batches sent again after an error."))
	t.rejects, errs[4] = m.Int64Counter("spez.poller.rejected", metric.WithUnit("{row}"), metric.WithDescription("Rows recorded as rejected."))
	t.lag, errs[5] = m.Float64ObservableGauge("spez.poller.lag", metric.WithUnit("s"), metric.WithDescription("How far the table's slowest unit is behind."))
	t.units, errs[6] = m.Int64ObservableGauge("spez.poller.units", metric.WithUnit("{unit}"), metric.WithDescription("The table's units that this replica holds."))
	t.sendTime, errs[7] = m.Float64Histogram("spez.poller.send.duration", metric.WithUnit("s"), metric.WithDescription("Time to get a batch confirmed."), seconds)
	t.pollTime, errs[8] = m.Float64Histogram("spez.poller.poll.duration", metric.WithUnit("s"), metric.WithDescription("Time to read a window."), seconds)
	return t, errors.Join(errs[:]...)
}

func (t *telemetry) labels(table string) attribute.Set {
	return attribute.NewSet(attribute.String("spez.feed", t.feed), attribute.String("spez.table", table))
}

// labelsOf labels a table, or the whole feed if tb is nil.
func (t *telemetry) labelsOf(tb *table) metric.MeasurementOption {
	if tb == nil {
		return metric.WithAttributeSet(t.labels(""))
	}
	return tb.labels
}

// observe reports progress until the returned function is called.
func (t *telemetry) observe(progress func() []Progress) (stop func(), err error) {
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		for _, p := range progress() {
			labels := metric.WithAttributeSet(t.labels(p.Table))
			o.ObserveInt64(t.units, int64(p.Units), labels)
			o.ObserveFloat64(t.lag, p.Lag.Seconds(), labels)
		}
		return nil
	}, t.units, t.lag)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}

func (t *telemetry) polling(ctx context.Context, tb *table) (context.Context, func(error)) {
	return t.timed(ctx, "poll "+tb.Name, tb, t.pollTime)
}

func (t *telemetry) sending(ctx context.Context, items []*item) (context.Context, func(error)) {
	tb := items[0].layout.table
	return t.timed(ctx, "send "+tb.Name, tb, t.sendTime, trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(
		attribute.String("messaging.operation.type", "send"), attribute.Int("messaging.batch.message_count", len(items))))
}

func (t *telemetry) timed(ctx context.Context, name string, tb *table, h metric.Float64Histogram, opts ...trace.SpanStartOption) (context.Context, func(error)) {
	began := time.Now()
	ctx, span := t.tracer.Start(ctx, name, opts...)
	return ctx, func(err error) {
		if err != nil && ctx.Err() == nil && !errors.Is(err, errAgain) && !errors.Is(err, errTimeUp) {
			span.SetStatus(otelcodes.Error, err.Error())
		}
		span.End()
		h.Record(ctx, time.Since(began).Seconds(), tb.labels)
	}
}

// ready starts a table's counters at zero, so that an alert sees their first rise.
func (t *telemetry) ready(tb *table) {
	tb.labels = metric.WithAttributeSet(t.labels(tb.Name))
	t.sent(context.Background(), tb, 0, 0)
	t.retries.Add(context.Background(), 0, tb.labels)
	t.rejects.Add(context.Background(), 0, tb.labels)
}

func (t *telemetry) sent(ctx context.Context, tb *table, rows, bytes int64) {
	t.rows.Add(ctx, rows, tb.labels)
	t.bytes.Add(ctx, bytes, tb.labels)
}

func (t *telemetry) failed(ctx context.Context, tb *table, err error) {
	t.errors.Add(ctx, 1, t.labelsOf(tb), metric.WithAttributes(attribute.String("error.type", status.Code(err).String())))
}

func (t *telemetry) retried(ctx context.Context, tb *table) { t.retries.Add(ctx, 1, t.labelsOf(tb)) }

func (t *telemetry) rejected(ctx context.Context, tb *table) { t.rejects.Add(ctx, 1, tb.labels) }
