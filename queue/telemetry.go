package queue

import (
	"cmp"
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/internal/attempt"
)

const scope = "github.com/spez/spez/queue"

const (
	operationName = attribute.Key("messaging.operation.name")
	operationType = attribute.Key("messaging.operation.type")
	batchCount    = attribute.Key("messaging.batch.message_count")
	errorType     = attribute.Key("error.type")
)

var seconds = metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

// telemetry holds one queue's instruments. Keys and groups are never labels.
type telemetry struct {
	name   string
	labels []attribute.KeyValue
	tracer trace.Tracer
	meter  metric.Meter

	sent, consumed, outcomes, deadLetters, timeouts, errors metric.Int64Counter
	attempts                                                metric.Int64Histogram
	operationTime, handlerTime                              metric.Float64Histogram
	depth, capped                                           metric.Int64ObservableGauge
	oldestDue                                               metric.Float64ObservableGauge
}

func newTelemetry(cfg Config) (*telemetry, error) {
	m := cmp.Or(cfg.MeterProvider, otel.GetMeterProvider()).Meter(scope)
	t := &telemetry{
		name:   cfg.Name,
		labels: []attribute.KeyValue{attribute.String("messaging.system", "spez"), attribute.String("messaging.destination.name", cfg.Name)},
		tracer: cmp.Or(cfg.TracerProvider, otel.GetTracerProvider()).Tracer(scope),
		meter:  m,
	}
	var errs [12]error
	text, unit := metric.WithDescription, metric.WithUnit
	t.sent, errs[0] = m.Int64Counter("messaging.client.sent.messages", unit("{message}"), text("Number of messages producer attempted to send to the broker."))
	t.consumed, errs[1] = m.Int64Counter("messaging.client.consumed.messages", unit("{message}"), text("Number of messages that were delivered to the application."))
	t.operationTime, errs[2] = m.Float64Histogram("messaging.client.operation.duration", unit("s"), seconds, text("Duration of messaging operation initiated by a producer or consumer client."))
	t.handlerTime, errs[3] = m.Float64Histogram("messaging.process.duration", unit("s"), seconds, text("Duration of processing operation."))
	t.outcomes, errs[4] = m.Int64Counter("spez.queue.settled", unit("{message}"), text("Claims that ended, by outcome."))
	t.deadLetters, errs[5] = m.Int64Counter("spez.queue.dead_letters", unit("{message}"), text("Messages that became dead letters."))
	t.timeouts, errs[6] = m.Int64Counter("spez.queue.timeouts", unit("{call}"), text("Handler calls that timed out."))
	t.errors, errs[7] = m.Int64Counter("spez.queue.errors", unit("{error}"), text("Failed calls to Spanner that a receiver will repeat."))
	t.attempts, errs[8] = m.Int64Histogram("spez.queue.attempts", unit("{attempt}"), metric.WithExplicitBucketBoundaries(1, 2, 3, 5, 10, 20, 50), text("Which attempt each delivery was."))
	t.depth, errs[9] = m.Int64ObservableGauge("spez.queue.depth", unit("{message}"), text("Messages in the queue, by state."))
	t.oldestDue, errs[10] = m.Float64ObservableGauge("spez.queue.oldest_due_age", unit("s"), text("How long the longest-waiting due message has been due."))
	t.capped, errs[11] = m.Int64ObservableGauge("spez.queue.depth_capped", text("1 for a state whose count stopped at its limit, and else 0."))
	return t, errors.Join(errs[:]...)
}

func (t *telemetry) with(more ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributes(append(more, t.labels...)...)
}

// traceAttributes returns the message attributes that carry ctx's trace.
func traceAttributes(ctx context.Context) map[string]string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier
}

func (t *telemetry) startSend(ctx context.Context, n int) (context.Context, trace.Span) {
	return t.tracer.Start(ctx, "send "+t.name, trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(t.labels...),
		trace.WithAttributes(operationName.String("send"), operationType.String("send"), batchCount.Int(n)))
}

func (t *telemetry) endSend(ctx context.Context, span trace.Span, n int, err error) {
	defer span.End()
	labels := []attribute.KeyValue{operationName.String("send")}
	if err != nil {
		labels = append(labels, errorType.String(spanner.ErrCode(err).String()))
		span.SetStatus(codes.Error, spanner.ErrCode(err).String())
	}
	t.sent.Add(ctx, int64(n), t.with(labels...))
}

// maxLinks is the SDK's default limit on a span's links.
const maxLinks = 128

// startProcess continues the trace of the first message's sender, and links to
// the other senders' traces.
func (t *telemetry) startProcess(ctx context.Context, ds []*Delivery) (context.Context, trace.Span) {
	sender := func(d *Delivery) trace.SpanContext {
		return trace.SpanContextFromContext(propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier(d.Attributes)))
	}
	attrs := append([]attribute.KeyValue{operationName.String("process"), operationType.String("process")}, t.labels...)
	previous := sender(ds[0])
	ctx = trace.ContextWithRemoteSpanContext(ctx, previous)
	var links []trace.Link
	for _, d := range ds[1:] {
		if sc := sender(d); sc.IsValid() && !sc.Equal(previous) && len(links) < maxLinks {
			links, previous = append(links, trace.Link{SpanContext: sc}), sc
		}
	}
	if len(ds) > 1 {
		attrs = append(attrs, batchCount.Int(len(ds)))
	} else {
		attrs = append(attrs, attribute.String("messaging.message.id", ds[0].Key), attribute.Int("spez.queue.attempt", ds[0].Attempt))
	}
	return t.tracer.Start(ctx, "process "+t.name, trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(attrs...), trace.WithLinks(links...))
}

// endProcess takes the kind of failure, if any, and not the handler's error,
// whose text may quote a payload.
func (t *telemetry) endProcess(ctx context.Context, span trace.Span, began time.Time, failure string) {
	defer span.End()
	labels := []attribute.KeyValue{operationName.String("process")}
	if failure != "" {
		labels = append(labels, errorType.String(failure))
		span.SetAttributes(errorType.String(failure))
		span.SetStatus(codes.Error, failure)
	}
	if failure == attempt.Timeout {
		t.timeouts.Add(ctx, 1, t.with())
	}
	t.handlerTime.Record(ctx, time.Since(began).Seconds(), t.with(labels...))
}

func (t *telemetry) operation(ctx context.Context, what string, began time.Time, err error) {
	labels := []attribute.KeyValue{operationName.String(what)}
	if err != nil {
		labels = append(labels, errorType.String(spanner.ErrCode(err).String()))
	}
	t.operationTime.Record(ctx, time.Since(began).Seconds(), t.with(labels...))
}

func (t *telemetry) claimed(ctx context.Context, ds []*Delivery) {
	t.consumed.Add(ctx, int64(len(ds)), t.with(operationName.String("claim")))
	labels := t.with()
	for _, d := range ds {
		t.attempts.Record(ctx, int64(d.Attempt), labels)
	}
}

func (t *telemetry) settled(ctx context.Context, counts map[action]int) {
	for a, n := range counts {
		if a != "" && a != extend {
			t.outcomes.Add(ctx, int64(n), t.with(attribute.String("spez.queue.outcome", string(a))))
		}
	}
	// Adding zero starts the series, so that an alert sees the first dead letter.
	t.deadLetters.Add(ctx, int64(counts[deadLetter]), t.with())
}

func (t *telemetry) failed(ctx context.Context) { t.errors.Add(ctx, 1, t.with()) }
