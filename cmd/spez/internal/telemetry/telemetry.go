// Package telemetry gives the spez command its loggers, and the providers
// that carry traces and metrics out of the process.
package telemetry

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	promexporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
	tracenoop "go.opentelemetry.io/otel/trace/noop"
)

// Config says where telemetry goes, beyond what the OTEL_ variables say.
type Config struct {
	// Version is the release of Spez.
	Version string
	// Prometheus keeps metrics for [Telemetry.Metrics] to serve.
	Prometheus bool
	// Google, if set, exports straight to Cloud Trace and Cloud Monitoring.
	Google *Google
	// Logger is required.
	Logger *slog.Logger
}

// Telemetry holds the providers. One that has nowhere to send costs nothing,
// and none ever blocks its caller: what a slow collector cannot take is dropped.
type Telemetry struct {
	Tracers trace.TracerProvider
	Meters  metric.MeterProvider
	// Metrics serves the Prometheus format. It is nil unless Config asked for it.
	Metrics http.Handler

	shutdown []func(context.Context) error
}

// pipeline collects the destinations before the providers are made.
type pipeline struct {
	spans   []sdktrace.TracerProviderOption
	readers []sdkmetric.Option
}

// Start makes the providers. Telemetry is never a reason not to capture, so a
// destination that cannot be set up is logged and left out.
func Start(ctx context.Context, cfg Config) *Telemetry {
	t := &Telemetry{Tracers: tracenoop.NewTracerProvider(), Meters: metricnoop.NewMeterProvider()}
	if strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true") {
		return t
	}
	var p pipeline
	res, err := describe(ctx, cfg)
	errs := []error{err, p.addOTLPTraces(ctx), p.addOTLPMetrics(ctx)}
	if cfg.Google != nil {
		errs = append(errs, p.addGoogle(ctx, cfg.Google, res))
	}
	if cfg.Prometheus {
		t.Metrics, err = p.addPrometheus()
		errs = append(errs, err)
	}
	if err := errors.Join(errs...); err != nil {
		cfg.Logger.WarnContext(ctx, "some telemetry is off", "error", err)
	}
	if len(p.spans) > 0 {
		tracers := sdktrace.NewTracerProvider(append(p.spans, sdktrace.WithResource(res))...)
		t.Tracers, t.shutdown = tracers, append(t.shutdown, tracers.Shutdown)
	}
	if len(p.readers) > 0 {
		meters := sdkmetric.NewMeterProvider(append(p.readers, sdkmetric.WithResource(res))...)
		t.Meters, t.shutdown = meters, append(t.shutdown, meters.Shutdown)
	}
	return t
}

// describe returns what this process says of itself. The variables win.
func describe(ctx context.Context, cfg Config) (*resource.Resource, error) {
	host, _ := os.Hostname()
	opts := []resource.Option{resource.WithTelemetrySDK(), resource.WithAttributes(
		semconv.ServiceName("spez"),
		semconv.ServiceVersion(cfg.Version),
		// Two processes under one ID would overwrite each other's series.
		semconv.ServiceInstanceID(host+"-"+strings.ToLower(rand.Text()[:6])),
	)}
	var err error
	if cfg.Google != nil {
		var where resource.Option
		where, err = cfg.Google.describe(ctx)
		opts = append(opts, where)
	}
	res, envErr := resource.New(ctx, append(opts, resource.WithFromEnv())...)
	return res, errors.Join(err, envErr)
}

func (p *pipeline) addPrometheus() (http.Handler, error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	reader, err := promexporter.New(promexporter.WithRegisterer(registry), promexporter.WithoutScopeInfo())
	if err != nil {
		return nil, err
	}
	p.readers = append(p.readers, sdkmetric.WithReader(reader))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}), nil
}

// Shutdown sends what is left, for as long as ctx allows.
func (t *Telemetry) Shutdown(ctx context.Context) error {
	errs := make([]error, len(t.shutdown))
	var wg sync.WaitGroup
	for i, shutdown := range t.shutdown {
		wg.Go(func() { errs[i] = shutdown(ctx) })
	}
	wg.Wait()
	return errors.Join(errs...)
}
