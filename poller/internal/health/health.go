// Package health keeps count of what this process has done for each table, for
// people, for the stored health and for OpenTelemetry. Its only labels are the feed, its tables
// and gRPC's error codes.
package health

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
)

const scope = "github.com/spez/spez/poller"

// Board holds a feed's counters and instruments. Its methods take a table's name in any spelling.
type Board struct {
	feed   string
	log    *slog.Logger
	tracer trace.Tracer
	meter  metric.Meter

	mu sync.Mutex
	// tables is by folded name. The empty name stands for the whole feed.
	tables  map[string]*table
	watches map[*Watch]bool

	rows, bytes, errors, retries, rejects metric.Int64Counter
	sendTime, pollTime                    metric.Float64Histogram
	units, gaps                           metric.Int64ObservableGauge
	lag                                   metric.Float64ObservableGauge
	filtered                              metric.Int64ObservableCounter
}

type table struct {
	name    string
	labels  metric.MeasurementOption
	dropped atomic.Int64

	// The rest is guarded by the board's lock.
	Counts
	counts []count
	past   problem.Problem // the last failure
}

// Counts is what this process has done for a table.
type Counts struct {
	Rows, Bytes   int64
	LastError     string
	LastErrorTime time.Time
}

// Gauges is where a table stands.
type Gauges struct {
	Lag                         time.Duration
	Units, Gaps                 int
	Backfilling                 bool
	BackfillRows, BackfillTotal int64
}

// New returns a board for a feed.
func New(feed string, log *slog.Logger, tracers trace.TracerProvider, meters metric.MeterProvider) (*Board, error) {
	m := meters.Meter(scope)
	b := &Board{feed: feed, log: log, tracer: tracers.Tracer(scope), meter: m, tables: map[string]*table{}, watches: map[*Watch]bool{}}
	seconds := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
	var errs [11]error
	b.rows, errs[0] = m.Int64Counter("spez.poller.rows", metric.WithUnit("{row}"), metric.WithDescription("Rows that the sink has confirmed."))
	b.bytes, errs[1] = m.Int64Counter("spez.poller.bytes", metric.WithUnit("By"), metric.WithDescription("Encoded bytes that the sink has confirmed."))
	b.errors, errs[2] = m.Int64Counter("spez.poller.errors", metric.WithUnit("{error}"), metric.WithDescription("Failed reads, sends and checkpoints."))
	b.retries, errs[3] = m.Int64Counter("spez.poller.retries", metric.WithUnit("{retry}"), metric.WithDescription("Batches sent again after an error."))
	b.rejects, errs[4] = m.Int64Counter("spez.poller.rejected", metric.WithUnit("{row}"), metric.WithDescription("Rows recorded as rejected."))
	b.lag, errs[5] = m.Float64ObservableGauge("spez.poller.lag", metric.WithUnit("s"), metric.WithDescription("How far the table's slowest unit is behind."))
	b.units, errs[6] = m.Int64ObservableGauge("spez.poller.units", metric.WithUnit("{unit}"), metric.WithDescription("The table's units that this replica holds."))
	b.sendTime, errs[7] = m.Float64Histogram("spez.poller.send.duration", metric.WithUnit("s"), metric.WithDescription("Time to get a batch confirmed."), seconds)
	b.pollTime, errs[8] = m.Float64Histogram("spez.poller.poll.duration", metric.WithUnit("s"), metric.WithDescription("Time to read a window."), seconds)
	b.gaps, errs[9] = m.Int64ObservableGauge("spez.poller.gaps", metric.WithUnit("{gap}"), metric.WithDescription("Spans in which the table's changes may have been missed."))
	b.filtered, errs[10] = m.Int64ObservableCounter("spez.poller.filtered", metric.WithUnit("{row}"), metric.WithDescription("Rows that were read and, as the settings ask, not sent."))
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	b.Add("")
	return b, nil
}

// Add adds a table, unless the board has it.
func (b *Board) Add(name string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tables[catalog.Fold(name)] != nil {
		return
	}
	t := &table{name: name, counts: []count{{at: time.Now()}}, labels: metric.WithAttributeSet(attribute.NewSet(attribute.String("spez.feed", b.feed), attribute.String("spez.table", name)))}
	if b.tables[catalog.Fold(name)] = t; name == "" {
		return
	}
	for _, counter := range []metric.Int64Counter{b.rows, b.bytes, b.retries, b.rejects} {
		counter.Add(context.Background(), 0, t.labels) // so that an alert sees its first rise
	}
}

func (b *Board) table(name string) *table {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.tables[catalog.Fold(name)]
}

// Dropped returns the count of a table's rows that shaping has dropped, for its reader to add to.
func (b *Board) Dropped(table string) *atomic.Int64 { return &b.table(table).dropped }

// Counts returns a table's counts.
func (b *Board) Counts(table string) Counts {
	t := b.table(table)
	b.mu.Lock()
	defer b.mu.Unlock()
	return t.Counts
}

// Observe reports the tables' gauges until the returned function is called.
func (b *Board) Observe(gauges func() map[string]Gauges) (stop func(), err error) {
	registration, err := b.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for name, g := range gauges() {
			labels := b.table(name).labels
			o.ObserveInt64(b.units, int64(g.Units), labels)
			o.ObserveInt64(b.filtered, b.Dropped(name).Load(), labels)
			o.ObserveInt64(b.gaps, int64(g.Gaps), labels)
			o.ObserveFloat64(b.lag, g.Lag.Seconds(), labels)
		}
		return nil
	}, b.units, b.gaps, b.lag, b.filtered)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}

// Polling times a read of a table.
func (b *Board) Polling(ctx context.Context, table string) (context.Context, func(error)) {
	return b.timed(ctx, "poll ", b.table(table), b.pollTime)
}

// Sending times the delivery of a batch.
func (b *Board) Sending(ctx context.Context, t *delivery.Target, items int) (context.Context, func(error)) {
	return b.timed(ctx, "send ", b.table(t.Table), b.sendTime, trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(
		attribute.String("messaging.operation.type", "send"), attribute.Int("messaging.batch.message_count", items)))
}

func (b *Board) timed(ctx context.Context, verb string, t *table, h metric.Float64Histogram, opts ...trace.SpanStartOption) (context.Context, func(error)) {
	began := time.Now()
	ctx, span := b.tracer.Start(ctx, verb+t.name, opts...)
	return ctx, func(err error) {
		if err != nil && ctx.Err() == nil {
			span.SetStatus(otelcodes.Error, err.Error())
		}
		span.End()
		h.Record(ctx, time.Since(began).Seconds(), t.labels)
	}
}

// Delivered counts a batch that is done with, and logs its rejected rows.
func (b *Board) Delivered(ctx context.Context, items []*delivery.Item) {
	for len(items) > 0 {
		target, rows, bytes := items[0].Target, int64(0), int64(0)
		t := b.table(target.Table)
		for ; len(items) > 0 && items[0].Target == target; items = items[1:] {
			if it := items[0]; it.Refusal == nil {
				rows, bytes = rows+1, bytes+int64(it.Bytes())
			} else {
				b.rejects.Add(ctx, 1, t.labels)
				b.log.WarnContext(ctx, "a row was rejected: see `spez status`", "table", t.name,
					"id", it.Event.ID, "commit_ts", it.Event.CommitTime.Format(time.RFC3339Nano), "reason", it.Refusal)
			}
		}
		b.rows.Add(ctx, rows, t.labels)
		b.bytes.Add(ctx, bytes, t.labels)
		b.mu.Lock()
		t.Rows, t.Bytes = t.Rows+rows, t.Bytes+bytes
		b.mu.Unlock()
	}
}

// Retried counts a batch that is to be sent again.
func (b *Board) Retried(ctx context.Context, table string) {
	b.retries.Add(ctx, 1, b.table(table).labels)
}

// Failed counts an error of a table, or of all tables if the name is empty.
func (b *Board) Failed(ctx context.Context, table string, err error) {
	failed := b.table(table)
	b.errors.Add(ctx, 1, failed.labels, metric.WithAttributes(attribute.String("error.type", status.Code(err).String())))
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, t := range b.tables {
		if table == "" || t == failed {
			t.LastError, t.LastErrorTime = err.Error(), time.Now()
		}
	}
}

type warningsKey struct{}

// WithWarnings returns a context under which [WarnOnce] logs.
func WithWarnings(ctx context.Context, log *slog.Logger) context.Context {
	var warned sync.Map
	return context.WithValue(ctx, warningsKey{}, func(message string) {
		if _, repeat := warned.LoadOrStore(message, true); !repeat {
			log.WarnContext(ctx, message)
		}
	})
}

// WarnOnce lets a sink that is called by a running feed warn in that feed's log.
func WarnOnce(ctx context.Context, message string) {
	if warn, ok := ctx.Value(warningsKey{}).(func(string)); ok {
		warn(message)
	}
}
