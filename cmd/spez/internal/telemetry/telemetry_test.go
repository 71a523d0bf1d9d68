package telemetry

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"cloud.google.com/go/auth"
	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/cmd/spez/internal/otlptest"
)

// setOTEL replaces the developer's OTEL_ variables.
func setOTEL(t *testing.T, pairs ...string) {
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
		}
	}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		t.Setenv("OTEL_"+name, value)
	}
}

// emit records a span and some series, shuts down, and returns the log.
func emit(t *testing.T, cfg Config, series int) string {
	t.Helper()
	var log bytes.Buffer
	cfg.Logger = TextLogger(&log, slog.LevelInfo)
	tel := Start(t.Context(), cfg)
	_, span := tel.Tracers.Tracer("test").Start(t.Context(), "work")
	span.End()
	rows, _ := tel.Meters.Meter("test").Int64Counter("rows")
	for i := range series {
		rows.Add(t.Context(), 1, metric.WithAttributes(attribute.Int("table", i)))
	}
	if err := tel.Shutdown(t.Context()); err != nil {
		t.Fatal(err)
	}
	return log.String()
}

func TestStandardVariables(t *testing.T) {
	for name, c := range map[string]struct {
		vars            string
		traces, metrics bool
		log             string
	}{
		"none set":     {},
		"http":         {vars: "EXPORTER_OTLP_ENDPOINT=$HTTP", traces: true, metrics: true},
		"grpc":         {vars: "EXPORTER_OTLP_ENDPOINT=$GRPC EXPORTER_OTLP_PROTOCOL=grpc", traces: true, metrics: true},
		"one signal":   {vars: "EXPORTER_OTLP_TRACES_ENDPOINT=$HTTP/v1/traces", traces: true},
		"one off":      {vars: "EXPORTER_OTLP_ENDPOINT=$HTTP TRACES_EXPORTER=none", metrics: true},
		"not sampled":  {vars: "EXPORTER_OTLP_ENDPOINT=$HTTP TRACES_SAMPLER=always_off", metrics: true},
		"disabled":     {vars: "EXPORTER_OTLP_ENDPOINT=$HTTP SDK_DISABLED=true"},
		"bad protocol": {vars: "EXPORTER_OTLP_ENDPOINT=$HTTP EXPORTER_OTLP_PROTOCOL=http/json", log: "use grpc or http/protobuf"},
	} {
		t.Run(name, func(t *testing.T) {
			r := otlptest.New(t)
			setOTEL(t, strings.Fields(strings.NewReplacer("$HTTP", r.HTTP, "$GRPC", r.GRPC).Replace(c.vars))...)
			log := emit(t, Config{}, 1)
			seen := r.Seen()
			if (len(seen.Spans) == 1) != c.traces || (seen.Metric("rows") != nil) != c.metrics || !strings.Contains(log, c.log) || (log == "") != (c.log == "") {
				t.Errorf("got %+v and the log %q", seen, log)
			}
		})
	}
}

type fixedToken string

func (f fixedToken) Token(context.Context) (*auth.Token, error) {
	return &auth.Token{Value: string(f)}, nil
}

func googleAt(r *otlptest.Receiver, key attribute.Key, value string) *Google {
	return &Google{
		Project: "shop", URL: r.HTTP,
		Credentials: auth.NewCredentials(&auth.CredentialsOptions{TokenProvider: fixedToken("made-by-the-test")}),
		Detector:    resource.StringDetector("https://example.com/another-schema", key, func() (string, error) { return value, nil }),
	}
}

func TestGoogle(t *testing.T) {
	setOTEL(t, "EXPORTER_OTLP_HEADERS=api-key=for-another-collector")
	r := otlptest.New(t)
	if log := emit(t, Config{Google: googleAt(r, "cloud.region", "us-west1")}, 2*maxPoints+1); log != "" {
		t.Error(log)
	}
	seen := r.Seen()
	if len(seen.Spans) != 1 || len(seen.Metrics) != 3 {
		t.Fatalf("got %d spans and %d requests with metrics, want 1 and 3", len(seen.Spans), len(seen.Metrics))
	}
	for _, h := range seen.Headers {
		if h.Get("Authorization") != "Bearer made-by-the-test" || h.Get("X-Goog-User-Project") != "shop" || h.Get("Api-Key") != "" {
			t.Errorf("headers: %v", h)
		}
	}
	attrs := map[string]string{}
	for _, a := range seen.Metrics[0].Resource.Attributes {
		attrs[a.Key] = a.Value.GetStringValue()
	}
	if attrs["gcp.project_id"] != "shop" || attrs["cloud.region"] != "us-west1" || attrs["service.name"] != "spez" || attrs["service.instance.id"] == "" {
		t.Errorf("resource: %v", attrs)
	}
}

func TestGoogleWithNoRegionSendsOnlyTraces(t *testing.T) {
	setOTEL(t)
	r := otlptest.New(t)
	log := emit(t, Config{Google: googleAt(r, "host.name", "laptop")}, 1)
	if seen := r.Seen(); len(seen.Spans) != 1 || len(seen.Metrics) != 0 || !strings.Contains(log, "cloud.region=REGION") {
		t.Errorf("got %+v and the log %q", seen, log)
	}
}

func TestStuckCollectorBlocksNobody(t *testing.T) {
	stuck, release := make(chan struct{}, 1), make(chan struct{})
	collector := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		select {
		case stuck <- struct{}{}:
		default:
		}
		<-release
	}))
	defer collector.Close()
	setOTEL(t, "EXPORTER_OTLP_ENDPOINT="+collector.URL, "BSP_MAX_QUEUE_SIZE=8", "BSP_MAX_EXPORT_BATCH_SIZE=4",
		"EXPORTER_OTLP_TIMEOUT=3600000", "BSP_EXPORT_TIMEOUT=3600000")
	tel := Start(t.Context(), Config{Logger: slog.Default()})
	spans := func() {
		for range 100 {
			_, span := tel.Tracers.Tracer("test").Start(t.Context(), "work")
			span.End()
		}
	}
	spans()
	<-stuck
	spans() // would never return if a full queue made its caller wait
	close(release)
	if err := tel.Shutdown(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestJSONLinesSuitCloudLogging(t *testing.T) {
	var out bytes.Buffer
	ctx := trace.ContextWithSpanContext(t.Context(), trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID{15: 1}, SpanID: trace.SpanID{7: 2}, TraceFlags: trace.FlagsSampled}))
	log := JSONLogger(&out, slog.LevelInfo, "shop").With("table", "Orders")
	log.Debug("below the level")
	log.WarnContext(ctx, "outage began")

	var got map[string]any
	if err := json.Unmarshal(out.Bytes(), &got); err != nil || got["time"] == nil {
		t.Fatalf("%s: %v", &out, err)
	}
	want := map[string]any{
		"time": got["time"], "severity": "WARNING", "message": "outage began", "table": "Orders",
		"logging.googleapis.com/trace":         "projects/shop/traces/00000000000000000000000000000001",
		"logging.googleapis.com/spanId":        "0000000000000002",
		"logging.googleapis.com/trace_sampled": true,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
