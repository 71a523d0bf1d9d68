// Package otlptest is an OTLP receiver on loopback, for tests.
package otlptest

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	metricsvc "go.opentelemetry.io/proto/otlp/collector/metrics/v1"
	tracesvc "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	metricpb "go.opentelemetry.io/proto/otlp/metrics/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// Receiver keeps what it is sent.
type Receiver struct {
	// HTTP and GRPC are values for OTEL_EXPORTER_OTLP_ENDPOINT.
	HTTP, GRPC string

	mu   sync.Mutex
	seen Seen
}

// Seen is what a Receiver has been sent, oldest first.
type Seen struct {
	Spans []*tracepb.Span
	// Metrics has an element for each request.
	Metrics []*metricpb.ResourceMetrics
	// Headers has an element for each HTTP request.
	Headers []http.Header
}

// New starts a Receiver that ends with the test.
func New(t testing.TB) *Receiver {
	t.Helper()
	r := new(Receiver)
	mux := http.NewServeMux()
	mux.Handle("POST /v1/traces", overHTTP(r, traces{r: r}.Export))
	mux.Handle("POST /v1/metrics", overHTTP(r, metrics{r: r}.Export))
	web := httptest.NewServer(mux)
	t.Cleanup(web.Close)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	tracesvc.RegisterTraceServiceServer(server, traces{r: r})
	metricsvc.RegisterMetricsServiceServer(server, metrics{r: r})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	r.HTTP, r.GRPC = web.URL, "http://"+listener.Addr().String()
	return r
}

// Seen returns what has arrived so far.
func (r *Receiver) Seen() Seen {
	r.mu.Lock()
	defer r.mu.Unlock()
	return Seen{slices.Clone(r.seen.Spans), slices.Clone(r.seen.Metrics), slices.Clone(r.seen.Headers)}
}

// Metric returns the latest export of the metric with that name, or nil.
func (s Seen) Metric(name string) (latest *metricpb.Metric) {
	for _, request := range s.Metrics {
		for _, scope := range request.ScopeMetrics {
			for _, m := range scope.Metrics {
				if m.Name == name {
					latest = m
				}
			}
		}
	}
	return latest
}

func overHTTP[Request, Reply any, P interface {
	*Request
	proto.Message
}](r *Receiver, export func(context.Context, P) (Reply, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		request := P(new(Request))
		body, err := io.ReadAll(req.Body)
		if err != nil || proto.Unmarshal(body, request) != nil {
			http.Error(w, "not OTLP", http.StatusBadRequest)
			return
		}
		r.mu.Lock()
		r.seen.Headers = append(r.seen.Headers, req.Header)
		r.mu.Unlock()
		_, _ = export(req.Context(), request)
	}
}

type traces struct {
	tracesvc.UnimplementedTraceServiceServer
	r *Receiver
}

func (s traces) Export(_ context.Context, req *tracesvc.ExportTraceServiceRequest) (*tracesvc.ExportTraceServiceResponse, error) {
	s.r.mu.Lock()
	defer s.r.mu.Unlock()
	for _, resource := range req.ResourceSpans {
		for _, scope := range resource.ScopeSpans {
			s.r.seen.Spans = append(s.r.seen.Spans, scope.Spans...)
		}
	}
	return &tracesvc.ExportTraceServiceResponse{}, nil
}

type metrics struct {
	metricsvc.UnimplementedMetricsServiceServer
	r *Receiver
}

func (s metrics) Export(_ context.Context, req *metricsvc.ExportMetricsServiceRequest) (*metricsvc.ExportMetricsServiceResponse, error) {
	s.r.mu.Lock()
	defer s.r.mu.Unlock()
	s.r.seen.Metrics = append(s.r.seen.Metrics, req.ResourceMetrics...)
	return &metricsvc.ExportMetricsServiceResponse{}, nil
}
