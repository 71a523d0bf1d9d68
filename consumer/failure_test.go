package consumer_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/speztest"
)

// findDead fails unless one of the dead letters is m, whole, and gives that reason.
func findDead(t *testing.T, dead []deadLetter, m message, reason string) {
	t.Helper()
	if !slices.ContainsFunc(dead, func(d deadLetter) bool {
		for k, v := range m.attributes {
			if d.attributes[k] != v {
				return false
			}
		}
		return bytes.Equal(d.data, m.data) && strings.Contains(d.reason, reason)
	}) {
		t.Errorf("no dead letter %q with reason %q in %q", m.data, reason, dead)
	}
}

func TestUndecodableMessagesBecomeDeadLetters(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		truncated := change(schema, 1, 5)
		truncated.data = truncated.data[:len(truncated.data)-2]
		bad := map[string]message{
			"not a Spez event":              {data: []byte("hello"), attributes: map[string]string{"from": "elsewhere"}},
			"column":                        truncated,
			"no such schema":                change(schema, 2, 5).with(event.AttrSchema, "spez-"+strings.Repeat("0", 32)),
			"not the name of a Spez schema": change(schema, 3, 5).with(event.AttrSchema, "../other"),
		}
		for _, m := range bad {
			f.send(m)
		}
		f.send(changes(5, 1)...)
		var reported atomic.Int64
		f.cfg.OnError = func(err error) {
			if errors.Is(err, consumer.ErrUndecodable) {
				reported.Add(1)
			}
		}
		l := newLedger(t)
		f.runBatch(func(ctx context.Context, events []*consumer.Event) error {
			for _, e := range events {
				_ = l.handle(ctx, e)
			}
			return nil
		})
		l.await(5)
		for reason, m := range bad {
			findDead(t, f.deadLetters(len(bad)), m, reason)
		}
		if reported.Load() != int64(len(bad)) {
			t.Errorf("OnError heard of %d", reported.Load())
		}
	})
}

func TestFailuresEndAsDeadLettersAndAreCounted(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		const traceID = "0af7651916cd43dd8448eb211c80319c"
		metrics := sdkmetric.NewManualReader()
		f.cfg.MeterProvider, f.cfg.TracerProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics)), sdktrace.NewTracerProvider()
		f.cfg.MaxAttempts = 3
		msgs := changes(4, 1)
		msgs[3] = msgs[3].with("traceparent", "00-"+traceID+"-b7ad6b7169203331-01")
		f.send(msgs...)
		var attempts [4]atomic.Int64
		spans := make(chan trace.Span, 1)
		r := f.run(func(ctx context.Context, e *consumer.Event) error {
			id := rowOf(e).ID
			if n := attempts[id].Add(1); n != int64(e.Attempt) {
				t.Errorf("call %d for row %d is attempt %d", n, id, e.Attempt)
			}
			switch id {
			case 0:
				return consumer.Permanent(errors.New("hopeless " + strings.Repeat("é", 2000)))
			case 1:
				return errors.New("out of stock")
			case 2:
				panic("oops")
			}
			spans <- trace.SpanFromContext(ctx)
			return nil
		})
		span := receive(t, "the good event", spans).(sdktrace.ReadOnlySpan)
		if span.Name() != "process orders" || span.SpanContext().TraceID().String() != traceID {
			t.Errorf("span %s in trace %s", span.Name(), span.SpanContext().TraceID())
		}
		for i, reason := range []string{"hopeless", "out of stock", "panic: oops"} {
			findDead(t, f.deadLetters(3), msgs[i], reason)
		}
		must(0, r.stop())
		hasTotals(t, metrics, map[string]int64{
			"spez.consumer.dead_letters": 3, "spez.consumer.retries": 4, "spez.consumer.panics": 3, "spez.consumer.timeouts": 0,
			"spez.consumer.lag": 1, "messaging.process.duration": 8,
		})
	})
}

// Every handler here hangs: on a busy machine, one that fails by itself could outlast the timeout too.
func TestTimeoutsEndAsDeadLettersAndAreCounted(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		metrics := sdkmetric.NewManualReader()
		f.cfg.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics))
		f.cfg.MaxAttempts, f.cfg.Timeout = 3, time.Millisecond
		m := change(schema, 0, 1)
		f.send(m)
		r := f.run(func(ctx context.Context, _ *consumer.Event) error {
			<-ctx.Done()
			return ctx.Err()
		})
		findDead(t, f.deadLetters(1), m, "timed out")
		must(0, r.stop())
		hasTotals(t, metrics, map[string]int64{"spez.consumer.dead_letters": 1, "spez.consumer.retries": 2, "spez.consumer.timeouts": 3})
	})
}

func hasTotals(t *testing.T, reader sdkmetric.Reader, wants map[string]int64) {
	t.Helper()
	got := totals(t, reader)
	for name, want := range wants {
		if got[name] != want {
			t.Errorf("%s = %d, want %d", name, got[name], want)
		}
	}
}

// totals sums each counter, and counts each histogram's values.
func totals(t *testing.T, reader sdkmetric.Reader) map[string]int64 {
	var data metricdata.ResourceMetrics
	must(0, reader.Collect(t.Context(), &data))
	sums := make(map[string]int64)
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch d := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range d.DataPoints {
					sums[m.Name] += p.Value
				}
			case metricdata.Histogram[float64]:
				for _, p := range d.DataPoints {
					sums[m.Name] += int64(p.Count)
				}
			}
		}
	}
	return sums
}

func TestOneBadEventLeavesItsBatchAlone(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.cfg.MaxAttempts = 1 // so that a good event could not afford to share the blame
		msgs := changes(20, 2)
		f.send(msgs...)
		l := newLedger(t)
		f.runBatch(func(ctx context.Context, events []*consumer.Event) error {
			if slices.ContainsFunc(events, func(e *consumer.Event) bool { return rowOf(e) == order{7, 2} }) {
				return errors.New("bad apple")
			}
			for _, e := range events {
				_ = l.handle(ctx, e)
			}
			return nil
		})
		l.await(39)
		findDead(t, f.deadLetters(1), msgs[27], "bad apple")
	})
}

func TestASchemaOutageCostsNoAttempt(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.send(changes(1, 1)...)
		remove := f.env.Inject(speztest.Fault{Err: status.Error(codes.PermissionDenied, "not now"), Match: func(c speztest.Call) bool {
			read, _ := c.Request.(*sppb.ReadRequest)
			return c.Method == "GetSchema" || read.GetTable() == "spez_schemas"
		}})
		var failures atomic.Int64
		f.cfg.MaxAttempts = 1
		f.cfg.OnError = func(error) {
			if failures.Add(1) == 3 {
				remove()
			}
		}
		l := newLedger(t)
		f.run(l.handle)
		l.await(1)
		f.deadLetters(0)
		if failures.Load() != 3 {
			t.Errorf("OnError heard of %d failures", failures.Load())
		}
	})
}

func TestANewerEventStopsTheConsumerAndStays(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.send(change(schema, 1, 1).with(event.AttrVersion, "3"), change(schema, 1, 2))
		for range 2 {
			var reason error
			f.cfg.OnStop = func(err error) { reason = err }
			if err := f.run(newLedger(t).handle).ended(t); !errors.Is(err, event.ErrNewerVersion) || !errors.Is(reason, err) {
				t.Fatalf("ended with %v, and told OnStop %v", err, reason)
			}
		}
		f.deadLetters(0)
	})
}

func TestADeadLetterIsAckedOnlyOnceItIsSafe(t *testing.T) {
	t.Parallel()
	f := newFeed(t, "pubsub", speztest.Config{})
	msgs := changes(1, 2)
	f.send(msgs...)
	var later atomic.Int64
	handle := func(_ context.Context, e *consumer.Event) error {
		if rowOf(e).Version == 1 {
			return consumer.Permanent(errors.New("hopeless"))
		}
		later.Add(1)
		return nil
	}
	f.cfg.DeadLetterTopic = ""
	if err := f.run(handle).ended(t); err == nil || !strings.Contains(err.Error(), "DeadLetterTopic is not set: hopeless") {
		t.Fatalf("with no dead-letter topic: %v", err)
	}
	f.cfg.DeadLetterTopic = "dead"
	f.env.Inject(speztest.Fault{Method: "Publish", Times: 1, Err: status.Error(codes.PermissionDenied, "no")})
	if err := f.run(handle).ended(t); status.Code(err) != codes.PermissionDenied || later.Load() > 0 {
		t.Fatalf("with a topic that refuses: %v; the next event was handled %d times", err, later.Load())
	}
	f.env.Inject(speztest.Fault{Method: "Publish", Times: 2, Err: status.Error(codes.Unavailable, "soon")})
	f.run(handle)
	findDead(t, f.deadLetters(1), msgs[0], "hopeless")
}

func TestRunRefusesAnUnusableSource(t *testing.T) {
	t.Parallel()
	f := newFeed(t, "pubsub", speztest.Config{})
	must(f.env.PubSub.TopicAdminClient.CreateTopic(t.Context(), &pubsubpb.Topic{Name: subscription.TopicName(f.env.PubSub, "void")}))
	orders := f.cfg.Source
	for want, cfg := range map[string]consumer.Config{
		"subscriptions/nope does not exist": {Source: consumer.Subscription(f.env.PubSub, "nope")},
		"queue does not exist":              {Source: consumer.Queue(f.env.Spanner, "nope")},
		"topics/nope does not exist":        {Source: orders, DeadLetterTopic: "nope"},
		"would discard every message":       {Source: orders, DeadLetterTopic: "void"},
		"is the subscription's own":         {Source: orders, DeadLetterTopic: "orders"},
	} {
		f.cfg = cfg
		if err := f.run(nil).ended(t); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
	for want, cfg := range map[string]consumer.Config{
		"Config.Source":          {},
		"not be a Topic":         {Source: consumer.Topic(f.env.PubSub, "orders")},
		"Config.DeadLetterTopic": {Source: consumer.Queue(f.env.Spanner, "orders"), DeadLetterTopic: "dead"},
		"Config.BatchBytes":      {Source: orders, BatchBytes: 2, MaxBufferBytes: 1},
		"Config.MaxAttempts":     {Source: orders, MaxAttempts: -2},
	} {
		if _, err := consumer.New(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
}

func TestADeletedSubscriptionEndsTheRun(t *testing.T) {
	t.Parallel()
	f := newFeed(t, "pubsub", speztest.Config{})
	f.cfg.MaxAttempts = consumer.Unlimited
	f.send(changes(1, 1)...)
	calls := make(chan int, 1)
	r := f.run(func(_ context.Context, e *consumer.Event) error {
		if e.Attempt == 25 {
			calls <- e.Attempt
		}
		return errors.New("held, never acked")
	})
	receive(t, "more attempts than the default allows", calls)
	must(0, f.env.PubSub.SubscriptionAdminClient.DeleteSubscription(t.Context(), &pubsubpb.DeleteSubscriptionRequest{Subscription: f.cfg.Source.String()}))
	if err := r.ended(t); status.Code(err) != codes.NotFound {
		t.Errorf("ended with %v", err)
	}
}
