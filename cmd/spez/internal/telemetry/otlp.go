package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/time/rate"
)

const (
	overGRPC = "grpc"
	overHTTP = "http/protobuf"
)

// protocol returns how the variables ask for TRACES or METRICS to be exported,
// or "" if they do not. The exporters read all other variables themselves.
func protocol(signal string) (string, error) {
	setting := func(name string) string {
		return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_"+signal+"_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name))
	}
	switch exporter := os.Getenv("OTEL_" + signal + "_EXPORTER"); {
	case exporter == "none", exporter == "" && setting("ENDPOINT") == "":
		return "", nil
	case exporter != "otlp" && exporter != "":
		return "", fmt.Errorf("OTEL_%s_EXPORTER is %q: use otlp or none", signal, exporter)
	}
	p := cmp.Or(setting("PROTOCOL"), overHTTP)
	if p != overGRPC && p != overHTTP {
		return "", fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL is %q: use %s or %s", p, overGRPC, overHTTP)
	}
	return p, nil
}

func (p *pipeline) addOTLPTraces(ctx context.Context) error {
	var exporter sdktrace.SpanExporter
	over, err := protocol("TRACES")
	switch over {
	case overGRPC:
		exporter, err = otlptracegrpc.New(ctx)
	case overHTTP:
		exporter, err = otlptracehttp.New(ctx)
	}
	if over != "" && err == nil {
		p.spans = append(p.spans, sdktrace.WithBatcher(exporter))
	}
	return err
}

func (p *pipeline) addOTLPMetrics(ctx context.Context) error {
	var exporter sdkmetric.Exporter
	over, err := protocol("METRICS")
	switch over {
	case overGRPC:
		exporter, err = otlpmetricgrpc.New(ctx)
	case overHTTP:
		exporter, err = otlpmetrichttp.New(ctx)
	}
	if over != "" && err == nil {
		p.readers = append(p.readers, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(exporter)))
	}
	return err
}

// LogErrors sends OpenTelemetry's own errors, such as a failed export, to log,
// at most one a minute. It sets the handler of the whole process.
func LogErrors(log *slog.Logger) {
	rarely := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		rarely.Do(func() { log.Warn("telemetry is being dropped; capture goes on", "error", err) })
	}))
}
