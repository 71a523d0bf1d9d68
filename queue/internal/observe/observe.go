// Package observe has a queue's spans and metrics. Keys and groups are never labels.
package observe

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

const (
	scope = "github.com/spez/spez/queue"
	// maxLinks is the SDK's default limit on a span's links.
	maxLinks = 128

	operationName = attribute.Key("messaging.operation.name")
	operationType = attribute.Key("messaging.operation.type")
	batchCount    = attribute.Key("messaging.batch.message_count")
	errorType     = attribute.Key("error.type")
)

// Telemetry holds one queue's instruments.
type Telemetry struct {
	name   string
	labels []attribute.KeyValue
	// processed labels a handler's call that has succeeded.
	processed metric.MeasurementOption
	tracer    trace.Tracer
	meter     metric.Meter

	sent, consumed, outcomes, deadLetters, timeouts, errors metric.Int64Counter
	attempts                                                metric.Int64Histogram
	operationTime, handlerTime                              metric.Float64Histogram
	depth, capped, workers, overdue, tenants, unknownKinds  metric.Int64ObservableGauge
	oldestDue                                               metric.Float64ObservableGauge
}

// New uses the global providers in place of nil ones.
func New(name string, tracers trace.TracerProvider, meters metric.MeterProvider) (*Telemetry, error) {
	m := cmp.Or(meters, otel.GetMeterProvider()).Meter(scope)
	t := &Telemetry{name: name, meter: m, tracer: cmp.Or(tracers, otel.GetTracerProvider()).Tracer(scope)}
	t.labels = append(t.labels, attribute.String("messaging.system", "spez"))
	t.labels = append(t.labels, attribute.String("messaging.destination.name", name))
	t.processed = t.withResult("process", nil)
	text, unit, messages := metric.WithDescription, metric.WithUnit, metric.WithUnit("{message}")
	seconds := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
	var errs [16]error
	t.sent, errs[0] = m.Int64Counter("messaging.client.sent.messages", messages,
		text("Number of messages producer attempted to send to the broker."))
	t.consumed, errs[1] = m.Int64Counter("messaging.client.consumed.messages", messages,
		text("Number of messages that were delivered to the application."))
	t.operationTime, errs[2] = m.Float64Histogram("messaging.client.operation.duration", unit("s"), seconds,
		text("Duration of messaging operation initiated by a producer or consumer client."))
	t.handlerTime, errs[3] = m.Float64Histogram("messaging.process.duration", unit("s"), seconds,
		text("Duration of processing operation."))
	t.outcomes, errs[4] = m.Int64Counter("spez.queue.settled", messages, text("Claims that ended, by outcome."))
	t.deadLetters, errs[5] = m.Int64Counter("spez.queue.dead_letters", messages,
		text("Messages that became dead letters."))
	t.timeouts, errs[6] = m.Int64Counter("spez.queue.timeouts", unit("{call}"), text("Handler calls that timed out."))
	t.errors, errs[7] = m.Int64Counter("spez.queue.errors", unit("{error}"),
		text("Failed calls to Spanner that a receiver will repeat."))
	t.attempts, errs[8] = m.Int64Histogram("spez.queue.attempts", unit("{attempt}"),
		metric.WithExplicitBucketBoundaries(1, 2, 3, 5, 10, 20, 50), text("Which attempt each delivery was."))
	t.depth, errs[9] = m.Int64ObservableGauge("spez.queue.depth", messages, text("Messages in the queue, by state."))
	t.oldestDue, errs[10] = m.Float64ObservableGauge("spez.queue.oldest_due_age", unit("s"),
		text("How long the longest-waiting due message has been due."))
	t.capped, errs[11] = m.Int64ObservableGauge("spez.queue.depth_capped",
		text("1 for a state whose count stopped at its limit, and else 0."))
	t.workers, errs[12] = m.Int64ObservableGauge("spez.queue.workers", unit("{worker}"),
		text("Receivers that are alive."))
	t.overdue, errs[13] = m.Int64ObservableGauge("spez.queue.overdue_schedules", unit("{schedule}"),
		text("Schedules whose tick is over a minute late."))
	t.tenants, errs[14] = m.Int64ObservableGauge("spez.queue.tenants", unit("{tenant}"),
		text("Tenants that have had due messages in about the last minute."))
	t.unknownKinds, errs[15] = m.Int64ObservableGauge("spez.queue.unknown_kinds", unit("{kind}"),
		text("Kinds that have due messages, and that no live worker knows."))
	return t, errors.Join(errs[:]...)
}

func (t *Telemetry) with(more ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributes(append(more, t.labels...)...)
}

func (t *Telemetry) withResult(operation string, err error) metric.MeasurementOption {
	if err != nil {
		return t.with(operationName.String(operation), errorType.String(spanner.ErrCode(err).String()))
	}
	return t.with(operationName.String(operation))
}

// Carrier returns the message attributes that carry ctx's trace.
func Carrier(ctx context.Context) map[string]string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier
}

// Send starts the span of a send of n messages.
func (t *Telemetry) Send(ctx context.Context, n int) (_ context.Context, end func(error)) {
	ctx, span := t.tracer.Start(ctx, "send "+t.name, trace.WithSpanKind(trace.SpanKindProducer),
		trace.WithAttributes(t.labels...),
		trace.WithAttributes(operationName.String("send"), operationType.String("send"), batchCount.Int(n)))
	return ctx, func(err error) {
		if err != nil {
			span.SetStatus(codes.Error, spanner.ErrCode(err).String())
		}
		t.sent.Add(ctx, int64(n), t.withResult("send", err))
		span.End()
	}
}

// Process starts the span of a handler's call, given each message's attributes and the first one's key and attempt.
// It continues the trace of the first message's sender, and links to the others. end takes the kind of
// failure, if any, and not the handler's error, whose text may quote a payload.
func (t *Telemetry) Process(
	ctx context.Context, messages []map[string]string, key string, try int64,
) (_ context.Context, end func(failure string)) {
	sender := func(attributes propagation.MapCarrier) trace.SpanContext {
		return trace.SpanContextFromContext(propagation.TraceContext{}.Extract(context.Background(), attributes))
	}
	previous := sender(messages[0])
	ctx = trace.ContextWithRemoteSpanContext(ctx, previous)
	var links []trace.Link
	for _, m := range messages[1:] {
		if sc := sender(m); sc.IsValid() && !sc.Equal(previous) && len(links) < maxLinks {
			links = append(links, trace.Link{SpanContext: sc})
			previous = sc
		}
	}
	attrs := append([]attribute.KeyValue{operationName.String("process"), operationType.String("process")}, t.labels...)
	if len(messages) > 1 {
		attrs = append(attrs, batchCount.Int(len(messages)))
	} else {
		attrs = append(attrs, attribute.String("messaging.message.id", key), attribute.Int64("spez.queue.attempt", try))
	}
	began := time.Now()
	ctx, span := t.tracer.Start(ctx, "process "+t.name, trace.WithSpanKind(trace.SpanKindConsumer),
		trace.WithAttributes(attrs...), trace.WithLinks(links...))
	return ctx, func(failure string) {
		labels := t.processed
		if failure != "" {
			labels = t.with(operationName.String("process"), errorType.String(failure))
			span.SetAttributes(errorType.String(failure))
			span.SetStatus(codes.Error, failure)
		}
		if failure == attempt.Timeout {
			t.timeouts.Add(ctx, 1, t.with())
		}
		t.handlerTime.Record(ctx, time.Since(began).Seconds(), labels)
		span.End()
	}
}

// Step starts the span of a workflow's step. end is not given the error, whose text may quote a payload.
func (t *Telemetry) Step(ctx context.Context, name string) (_ context.Context, end func(failed bool)) {
	ctx, span := t.tracer.Start(ctx, "step "+name, trace.WithAttributes(t.labels...))
	return ctx, func(failed bool) {
		if failed {
			span.SetStatus(codes.Error, "the step failed")
		}
		span.End()
	}
}

// Committed records one of the queue's own transactions.
func (t *Telemetry) Committed(ctx context.Context, what string, began time.Time, err error) {
	t.operationTime.Record(ctx, time.Since(began).Seconds(), t.withResult(what, err))
}

// Claimed records a claim, given which attempt each of its messages is at.
func (t *Telemetry) Claimed(ctx context.Context, attempts []int64) {
	t.consumed.Add(ctx, int64(len(attempts)), t.withResult("claim", nil))
	labels := t.with()
	for _, n := range attempts {
		t.attempts.Record(ctx, n, labels)
	}
}

// Settled records how many claims ended with each outcome.
func (t *Telemetry) Settled(ctx context.Context, outcomes map[string]int64) {
	for outcome, n := range outcomes {
		t.outcomes.Add(ctx, n, t.with(attribute.String("spez.queue.outcome", outcome)))
	}
	// Adding zero starts the series, so that an alert sees the first dead letter.
	t.deadLetters.Add(ctx, outcomes["dead"], t.with())
}

// Failed records a call that a receiver will repeat.
func (t *Telemetry) Failed(ctx context.Context) { t.errors.Add(ctx, 1, t.with()) }
