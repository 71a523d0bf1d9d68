package telemetry

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/httptransport"
	"go.opentelemetry.io/contrib/detectors/gcp"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
)

// Cloud Monitoring refuses a request with more points than this.
const maxPoints = 200

// Google is Google Cloud's OTLP service, as a destination.
type Google struct {
	// Project takes the data and pays for the calls.
	Project string
	// URL is the service's root.
	URL string
	// Credentials sign each request.
	Credentials *auth.Credentials
	// Detector tells where this process runs.
	Detector resource.Detector
}

// RealGoogle returns the real service. The use of its result is all in this package that may ask the metadata server.
func RealGoogle(project string, creds *auth.Credentials) *Google {
	const url = "https://telemetry.googleapis.com"
	return &Google{Project: project, URL: url, Credentials: creds, Detector: gcp.NewDetector()}
}

func (g *Google) describe(ctx context.Context) (resource.Option, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	// Only the attributes are taken: the detector's schema URL may not be the SDK's.
	found, err := g.Detector.Detect(ctx)
	return resource.WithAttributes(append(found.Attributes(), attribute.String("gcp.project_id", g.Project))...), err
}

func (p *pipeline) addGoogle(ctx context.Context, g *Google, res *resource.Resource) error {
	client := &http.Client{Timeout: 30 * time.Second}
	if err := httptransport.AddAuthorizationMiddleware(client, g.Credentials); err != nil {
		return err
	}
	// These replace the headers of the OTEL_ variables, which are another collector's secrets.
	headers := map[string]string{"x-goog-user-project": g.Project}
	spans, err := otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(g.URL+"/v1/traces"),
		otlptracehttp.WithHTTPClient(client), otlptracehttp.WithHeaders(headers))
	if err != nil {
		return fmt.Errorf("export to Cloud Trace: %w", err)
	}
	p.spans = append(p.spans, sdktrace.WithBatcher(spans))

	if set := res.Set(); !set.HasValue(semconv.CloudRegionKey) && !set.HasValue(semconv.CloudAvailabilityZoneKey) {
		return errors.New("no metrics go to Cloud Monitoring, which needs a region: set OTEL_RESOURCE_ATTRIBUTES=cloud.region=REGION")
	}
	points, err := otlpmetrichttp.New(ctx, otlpmetrichttp.WithEndpointURL(g.URL+"/v1/metrics"),
		otlpmetrichttp.WithHTTPClient(client), otlpmetrichttp.WithHeaders(headers),
		otlpmetrichttp.WithTemporalitySelector(sdkmetric.DefaultTemporalitySelector))
	if err != nil {
		return fmt.Errorf("export to Cloud Monitoring: %w", err)
	}
	p.readers = append(p.readers, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(points, sdkmetric.WithMaxExportBatchSize(maxPoints))))
	return nil
}
