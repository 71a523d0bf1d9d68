package archiver

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

const (
	scope = "github.com/spez/spez/archiver"
	// maxLinks is the SDK's default limit on a span's links.
	maxLinks = 128
)

// Progress is what a Writer has stored of one table since it was made.
type Progress struct {
	// Table is empty for poison, and for trouble that is no one table's.
	Table string
	// Events, Objects and Bytes count what is durable. Bytes are compressed.
	Events, Objects, Bytes int64
	// Lag is how old the newest event of the latest object was when that was stored.
	Lag time.Duration
	// LastError is why the latest attempt failed, or empty if it did not.
	LastError string
}

// Progress returns an entry for each table seen so far, by name. It does no I/O.
func (w *Writer) Progress() []Progress {
	w.tel.mu.Lock()
	defer w.tel.mu.Unlock()
	return slices.SortedFunc(maps.Values(w.tel.progress), func(a, b Progress) int { return cmp.Compare(a.Table, b.Table) })
}

// telemetry labels by table only. A table's name comes from a stored schema,
// not from a message, so a sender cannot multiply the series.
type telemetry struct {
	tracer trace.Tracer

	events, objects, bytes, poison, errors metric.Int64Counter
	uploadTime                             metric.Float64Histogram

	mu       sync.Mutex
	progress map[string]Progress
}

func newTelemetry(cfg Config) (*telemetry, error) {
	m := cmp.Or(cfg.MeterProvider, otel.GetMeterProvider()).Meter(scope)
	t := &telemetry{tracer: cmp.Or(cfg.TracerProvider, otel.GetTracerProvider()).Tracer(scope), progress: map[string]Progress{}}
	var errs [6]error
	text, unit := metric.WithDescription, metric.WithUnit
	t.events, errs[0] = m.Int64Counter("spez.archiver.events", unit("{event}"), text("Events stored, repeats included."))
	t.objects, errs[1] = m.Int64Counter("spez.archiver.objects", unit("{object}"), text("Containers stored."))
	t.bytes, errs[2] = m.Int64Counter("spez.archiver.bytes", unit("By"), text("Compressed size of the containers stored."))
	t.poison, errs[3] = m.Int64Counter("spez.archiver.poison", unit("{message}"), text("Messages kept as poison."))
	t.errors, errs[4] = m.Int64Counter("spez.archiver.errors", unit("{error}"), text("Failed uploads and schema look-ups, which are repeated."))
	t.uploadTime, errs[5] = m.Float64Histogram("spez.archiver.upload.duration", unit("s"), text("Time to store an object, retries included."),
		metric.WithExplicitBucketBoundaries(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300))
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	// Adding zero starts a series, so that an alert sees its first rise.
	t.poison.Add(context.Background(), 0)
	t.errors.Add(context.Background(), 0)
	return t, nil
}

func (t *telemetry) update(table string, change func(*Progress)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.progress[table]
	p.Table = table
	change(&p)
	t.progress[table] = p
}

func (t *telemetry) failed(ctx context.Context, table string, err error) {
	if ctx.Err() == nil {
		t.errors.Add(ctx, 1)
		t.update(table, func(p *Progress) { p.LastError = err.Error() })
	}
}

// addLink adds the trace that a message came from, unless it was the last one added.
func addLink(links []trace.Link, attrs map[string]string) []trace.Link {
	if len(links) == maxLinks || attrs["traceparent"] == "" {
		return links
	}
	sender := trace.SpanContextFromContext(propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier(attrs)))
	if !sender.IsValid() || len(links) > 0 && links[len(links)-1].SpanContext.Equal(sender) {
		return links
	}
	return append(links, trace.Link{SpanContext: sender})
}

// startUpload begins an object's span. The function that it returns ends it, and
// counts the object if it was stored.
func (t *telemetry) startUpload(ctx context.Context, table string, o *object, size int) (context.Context, func(error)) {
	began, n, label := time.Now(), int64(len(o.stored)), attribute.String("spez.table", table)
	ctx, span := t.tracer.Start(ctx, "archive "+cmp.Or(table, "poison"), trace.WithSpanKind(trace.SpanKindConsumer),
		trace.WithLinks(o.links...), trace.WithAttributes(label, attribute.Int64("messaging.batch.message_count", n)))
	return ctx, func(err error) {
		defer span.End()
		if err != nil {
			span.SetStatus(codes.Error, err.Error())
			return
		}
		t.uploadTime.Record(ctx, time.Since(began).Seconds())
		if table == "" {
			t.poison.Add(ctx, n)
		} else {
			t.events.Add(ctx, n, metric.WithAttributes(label))
			t.objects.Add(ctx, 1, metric.WithAttributes(label))
			t.bytes.Add(ctx, int64(size), metric.WithAttributes(label))
		}
		t.update(table, func(p *Progress) {
			p.Events, p.Objects, p.Bytes, p.LastError = p.Events+n, p.Objects+1, p.Bytes+int64(size), ""
			if table != "" {
				p.Lag = max(time.Since(o.newest), 0)
			}
		})
		t.mu.Lock()
		defer t.mu.Unlock()
		if general, ok := t.progress[""]; ok { // something was stored, so schemas can be fetched again
			general.LastError = ""
			t.progress[""] = general
		}
	}
}
