package consumer

import (
	"cmp"
	"context"
	"errors"
	"path"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/internal/attempt"
)

const (
	scope     = "github.com/spez/spez/consumer"
	errorType = attribute.Key("error.type")
	maxLinks  = 128 // the SDK's default limit
)

// telemetry holds one consumer's instruments. Its only labels are the source and
// the kind of a failure.
type telemetry struct {
	// The queue records the messaging conventions' span and metrics itself, and
	// doing it again would count everything twice.
	conventions bool
	tracer      trace.Tracer
	spanName    string
	spanOptions []trace.SpanStartOption

	labels, processLabels metric.MeasurementOption

	consumed, retries, deadLetters, timeouts, panics, repeats, errors metric.Int64Counter
	handlerTime, lag                                                  metric.Float64Histogram
}

func newTelemetry(cfg Config) (*telemetry, error) {
	name := path.Base(cfg.Source.name)
	labels := []attribute.KeyValue{attribute.String("messaging.system", "gcp_pubsub"), attribute.String("messaging.destination.subscription.name", name)}
	if cfg.Source.spanner != nil {
		labels = []attribute.KeyValue{attribute.String("messaging.system", "spez"), attribute.String("messaging.destination.name", name)}
	}
	process := append([]attribute.KeyValue{attribute.String("messaging.operation.name", "process")}, labels...)
	t := &telemetry{
		conventions: cfg.Source.spanner == nil,
		tracer:      cmp.Or(cfg.TracerProvider, otel.GetTracerProvider()).Tracer(scope),
		spanName:    "process " + name,
		spanOptions: []trace.SpanStartOption{
			trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(append(process, attribute.String("messaging.operation.type", "process"))...),
		},
		labels:        metric.WithAttributes(labels...),
		processLabels: metric.WithAttributes(process...),
	}

	m := cmp.Or(cfg.MeterProvider, otel.GetMeterProvider()).Meter(scope)
	var errs []error
	counter := func(name, unit, text string) metric.Int64Counter {
		c, err := m.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(text))
		errs = append(errs, err)
		return c
	}
	seconds := func(name, text string, bounds ...float64) metric.Float64Histogram {
		h, err := m.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(text), metric.WithExplicitBucketBoundaries(bounds...))
		errs = append(errs, err)
		return h
	}
	t.consumed = counter("messaging.client.consumed.messages", "{message}", "Number of messages that were delivered to the application.")
	t.handlerTime = seconds("messaging.process.duration", "Duration of processing operation.", 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
	t.lag = seconds("spez.consumer.lag", "Time from a change's commit until it was handled.", 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 3600, 86400)
	t.retries = counter("spez.consumer.retries", "{event}", "Failed attempts that will be repeated.")
	t.deadLetters = counter("spez.consumer.dead_letters", "{message}", "Messages that became dead letters.")
	t.timeouts = counter("spez.consumer.timeouts", "{call}", "Handler calls that timed out.")
	t.panics = counter("spez.consumer.panics", "{call}", "Handler calls that panicked.")
	t.repeats = counter("spez.consumer.repeats", "{event}", "Events that ExactlyOnce skipped as already handled.")
	t.errors = counter("spez.consumer.errors", "{error}", "Failures outside the handler.")
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	// Adding zero starts a series, so that an alert sees its first rise.
	for _, c := range []metric.Int64Counter{t.retries, t.deadLetters, t.timeouts, t.panics, t.repeats, t.errors} {
		c.Add(context.Background(), 0, t.labels)
	}
	return t, nil
}

// handlerCall is what endCall needs of startCall.
type handlerCall struct {
	began time.Time
	span  trace.Span
}

// startCall continues the trace of the first event's poll, and links to the others'.
func (t *telemetry) startCall(ctx context.Context, batch []*delivery) (context.Context, handlerCall) {
	if !t.conventions {
		return ctx, handlerCall{}
	}
	sender := func(d *delivery) trace.SpanContext {
		return trace.SpanContextFromContext(propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier(d.attributes)))
	}
	previous := sender(batch[0])
	ctx, span := t.tracer.Start(trace.ContextWithRemoteSpanContext(ctx, previous), t.spanName, t.spanOptions...)
	switch {
	case !span.IsRecording():
	case len(batch) == 1:
		span.SetAttributes(attribute.String("messaging.message.id", batch[0].id), attribute.Int("spez.consumer.attempt", batch[0].event.Attempt))
	default:
		span.SetAttributes(attribute.Int("messaging.batch.message_count", len(batch)))
		for i, links := 1, 0; i < len(batch) && links < maxLinks; i++ {
			if sc := sender(batch[i]); sc.IsValid() && !sc.Equal(previous) {
				span.AddLink(trace.Link{SpanContext: sc})
				previous, links = sc, links+1
			}
		}
	}
	return ctx, handlerCall{time.Now(), span}
}

// endCall takes the kind of failure, if any, and not the handler's error, whose
// text may quote a row.
func (t *telemetry) endCall(ctx context.Context, call handlerCall, batch []*delivery, failure string) {
	now := time.Now()
	switch failure {
	case attempt.Panic:
		t.panics.Add(ctx, 1, t.labels)
	case attempt.Timeout:
		t.timeouts.Add(ctx, 1, t.labels)
	case "":
		for _, d := range batch {
			t.lag.Record(ctx, max(now.Sub(d.event.CommitTime), 0).Seconds(), t.labels)
		}
	}
	if !t.conventions {
		return
	}
	defer call.span.End()
	labels := []metric.RecordOption{t.processLabels}
	if failure != "" {
		labels = append(labels, metric.WithAttributes(errorType.String(failure)))
		call.span.SetAttributes(errorType.String(failure))
		call.span.SetStatus(codes.Error, failure)
	}
	t.handlerTime.Record(ctx, now.Sub(call.began).Seconds(), labels...)
}
