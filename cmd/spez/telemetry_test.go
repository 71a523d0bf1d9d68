package main

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/otlptranslator"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"sigs.k8s.io/yaml"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/cmd/spez/internal/otlptest"
	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

func tracersFor(t *testing.T, r *otlptest.Receiver) trace.TracerProvider {
	t.Helper()
	exporter, err := otlptracehttp.New(t.Context(), otlptracehttp.WithEndpointURL(r.HTTP+"/v1/traces"))
	if err != nil {
		t.Fatal(err)
	}
	return sdktrace.NewTracerProvider(sdktrace.WithSyncer(exporter))
}

// runUntilCleanup runs a component beside the test.
func runUntilCleanup(t *testing.T, run func(context.Context) error) {
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := run(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(wg.Wait)
}

// lineage waits for a span whose name starts with prefix, and returns its name
// after those of its ancestors.
func lineage(t *testing.T, r *otlptest.Receiver, prefix string) string {
	t.Helper()
	var spans []*tracepb.Span
	i := -1
	proctest.Eventually(t, "a span "+prefix+" arrives", func() bool {
		spans = r.Seen().Spans
		i = slices.IndexFunc(spans, func(s *tracepb.Span) bool { return strings.HasPrefix(s.Name, prefix) })
		return i >= 0
	})
	var names []string
	for i >= 0 {
		child := spans[i]
		names = slices.Insert(names, 0, child.Name)
		i = slices.IndexFunc(spans, func(s *tracepb.Span) bool {
			return bytes.Equal(s.TraceId, child.TraceId) && bytes.Equal(s.SpanId, child.ParentSpanId)
		})
	}
	return strings.Join(names, " > ")
}

func TestOneTraceFromAPollToAConsumer(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"pubsub", "queue"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			r, s := otlptest.New(t), newShop(t)
			source := consumer.Subscription(s.stack.PubSub, "test")
			if transport == "queue" {
				s.cli, source = s.with("PUBLISH_TO_PUBSUB=false"), consumer.Queue(s.stack.Spanner, "Paints_queue")
			}
			s.setUp().paint("Paints", 1, 100)
			s.with("OTEL_EXPORTER_OTLP_ENDPOINT="+r.GRPC, "OTEL_EXPORTER_OTLP_PROTOCOL=grpc").ok("run", "--once")
			if seen := r.Seen(); len(seen.Spans) >= 100 {
				t.Errorf("%d spans for 100 rows", len(seen.Spans))
			} else if rows := seen.Metric("spez.poller.rows").GetSum().GetDataPoints(); len(rows) != 1 || rows[0].GetAsInt() != 100 {
				t.Errorf("the last export has these rows: %v", rows)
			}

			c, err := consumer.New(consumer.Config{Source: source, TracerProvider: tracersFor(t, r)})
			if err != nil {
				t.Fatal(err)
			}
			runUntilCleanup(t, func(ctx context.Context) error {
				return c.Run(ctx, func(context.Context, *consumer.Event) error { return nil })
			})
			if got := lineage(t, r, "process "); !strings.HasPrefix(got, "poll Paints > send Paints > ") {
				t.Errorf("the trace is %s", got)
			}
		})
	}
}

func TestOneTraceFromASendToItsHandler(t *testing.T) {
	t.Parallel()
	r, env := otlptest.New(t), speztest.New(t, speztest.Config{})
	if err := queue.Create(t.Context(), env.Admin, env.Spanner, "jobs"); err != nil {
		t.Fatal(err)
	}
	tracers := tracersFor(t, r)
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: "jobs", TracerProvider: tracers})
	if err == nil {
		err = q.Send(t.Context(), queue.Message{Payload: []byte("work")})
	}
	if err != nil {
		t.Fatal(err)
	}
	receiver, err := q.NewReceiver(queue.ReceiverConfig{})
	if err != nil {
		t.Fatal(err)
	}
	runUntilCleanup(t, func(ctx context.Context) error {
		return receiver.Run(ctx, func(ctx context.Context, _ *queue.Delivery) error {
			_, span := tracers.Tracer("test").Start(ctx, "handler")
			span.End()
			return nil
		})
	})
	lineage(t, r, "process jobs")
	if got := lineage(t, r, "handler"); got != "send jobs > process jobs > handler" {
		t.Errorf("the trace is %s", got)
	}
}

func TestLongStuckCollectorStopsNothing(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	called := make(chan struct{}, 1)
	collector := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		select {
		case called <- struct{}{}:
		default:
		}
		<-t.Context().Done()
	}))
	t.Cleanup(collector.Close)
	s := newShop(t).setUp()
	p := s.with("OTEL_EXPORTER_OTLP_ENDPOINT="+collector.URL, "OTEL_BSP_SCHEDULE_DELAY=1", "OTEL_BSP_MAX_QUEUE_SIZE=1",
		"OTEL_EXPORTER_OTLP_TIMEOUT=3600000", "OTEL_BSP_EXPORT_TIMEOUT=3600000").start("run")
	proctest.Eventually(t, "the collector is called", func() bool { return len(called) > 0 })
	s.paint("Paints", 1, 100)
	s.awaitMessages(100)
	p.stop().says("telemetry was dropped")
}

// scrape returns a series of the table Paints, or -1 if there is none.
func scrape(t *testing.T, url, name string) float64 {
	t.Helper()
	m := regexp.MustCompile(`(?m)^` + name + `\{.*spez_feed="default",spez_table="Paints"\} (\S+)$`).FindStringSubmatch(fetch(t, url+"metrics"))
	if m == nil {
		return -1
	}
	v, _ := strconv.ParseFloat(m[1], 64)
	return v
}

func TestLagRisesInAnOutageAndFallsAfterIt(t *testing.T) {
	t.Parallel()
	down := status.Error(codes.Unavailable, "gone fishing")
	for name, fault := range map[string]speztest.Fault{
		"pubsub":  {Caller: "spez", Method: "Publish", Err: down},
		"spanner": {Caller: "spez", Match: func(c speztest.Call) bool { return c.Database != "" }, Err: down},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, s := otlptest.New(t), newShop(t).setUp()
			p := s.with(s.stack.EnvironFor("spez")...).with("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT="+r.HTTP+"/v1/metrics", "OTEL_METRIC_EXPORT_INTERVAL=100").
				start("run", "--admin-address", "127.0.0.1:0")
			url := p.adminURL()
			lagIs := func(what string, holds func(float64) bool) {
				t.Helper()
				proctest.Eventually(t, "lag is "+what+" by both routes", func() bool {
					pushed, scraped := r.Seen().Metric("spez.poller.lag").GetGauge().GetDataPoints(), scrape(t, url, "spez_poller_lag_seconds")
					return len(pushed) == 1 && holds(pushed[0].GetAsDouble()) && scraped >= 0 && holds(scraped)
				})
			}
			low := func(s float64) bool { return s < 0.5 }
			proctest.Eventually(t, "the table is owned", func() bool { return scrape(t, url, "spez_poller_units") == 1 })
			lagIs("low on an idle table", low)

			end := s.stack.Inject(fault)
			s.paint("Paints", 1, 3)
			lagIs("high", func(s float64) bool { return s > 1.5 })
			p.says("outage began")
			fetch(t, url+"healthz")
			fetch(t, url+"readyz")
			proctest.Eventually(t, "the page says so", func() bool { return strings.Contains(fetch(t, url+"status.json"), `"failing":true`) })

			end()
			s.awaitMessages(3)
			lagIs("low again", low)
			proctest.Eventually(t, "the page has recovered", func() bool { return strings.Contains(fetch(t, url+"status.json"), `"failing":false`) })
			p.says("outage ended").stop()
		})
	}
}

// instruments returns the Prometheus name of every instrument of the libraries,
// by its own name.
func instruments(t *testing.T) map[string]string {
	names := map[string]string{}
	namer := otlptranslator.NewMetricNamer("", otlptranslator.UnderscoreEscapingWithSuffixes)
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()), sdkmetric.WithView(func(i sdkmetric.Instrument) (sdkmetric.Stream, bool) {
		m := otlptranslator.Metric{Name: i.Name, Unit: i.Unit, Type: otlptranslator.MetricTypeGauge}
		if i.Kind == sdkmetric.InstrumentKindCounter || i.Kind == sdkmetric.InstrumentKindObservableCounter {
			m.Type = otlptranslator.MetricTypeMonotonicCounter
		}
		names[i.Name], _ = namer.Build(m)
		return sdkmetric.Stream{}, false
	}))
	env := speztest.New(t, speztest.Config{})
	_, err1 := poller.New(poller.Config{Source: env.Spanner, Tables: []poller.Table{{Name: "T"}}, MeterProvider: meters})
	_, err2 := queue.New(queue.Config{Client: env.Spanner, Name: "jobs", MeterProvider: meters})
	_, err3 := consumer.New(consumer.Config{Source: consumer.Subscription(env.PubSub, "test"), MeterProvider: meters})
	_, err4 := archiver.New(archiver.Config{Storage: env.Storage, Bucket: "bucket", Spanner: env.Spanner, Queues: []string{"jobs"}, MeterProvider: meters})
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		t.Fatal(err)
	}
	return names
}

func TestMetricsInDocsAndAlertsExist(t *testing.T) {
	t.Parallel()
	names := instruments(t)
	var documented []string
	for _, m := range regexp.MustCompile("(?m)^\\| `((?:spez|messaging)\\.[\\w.]+)` \\|").FindAllStringSubmatch(readFile(t, "../../docs/telemetry.md"), -1) {
		documented = append(documented, m[1])
	}
	slices.Sort(documented)
	if diff := cmp.Diff(slices.Sorted(maps.Keys(names)), slices.Compact(documented)); diff != "" {
		t.Errorf("instruments (-) and docs/telemetry.md (+) differ:\n%s", diff)
	}

	var alerts struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	if err := yaml.Unmarshal([]byte(readFile(t, "../../kubernetes/extras/alerts.yaml")), &alerts); err != nil || len(alerts.Groups) == 0 {
		t.Fatal(err)
	}
	runbook, labels := readFile(t, "../../docs/runbook.md"), regexp.MustCompile(`by \([^)]*\)|\{[^}]*\}`)
	for _, rule := range alerts.Groups[0].Rules {
		wantAll(t, runbook, "\n### "+rule.Alert+"\n")
		used := regexp.MustCompile(`(spez|messaging)_\w+`).FindAllString(labels.ReplaceAllString(rule.Expr, ""), -1)
		if len(used) == 0 || slices.ContainsFunc(used, func(name string) bool { return !slices.Contains(slices.Collect(maps.Values(names)), name) }) {
			t.Errorf("%s uses %v, and the metrics are %v", rule.Alert, used, names)
		}
	}
}
