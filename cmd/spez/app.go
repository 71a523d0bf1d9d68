package main

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/console"
	"github.com/spez/spez/cmd/spez/internal/telemetry"
)

// flushTimeout is all that a dead collector can add to a stop.
const flushTimeout = 3 * time.Second

// app is what the commands share. Its fields are set by the time a RunE is
// called. Results go to cmd.OutOrStdout(); all else goes to log or console.
type app struct {
	console  *console.Console // standard error
	settings *config.Settings
	log      *slog.Logger
	clients  *clients.Set
	// telemetry starts on first use, so that the commands which bring their own
	// emulators have set the variables by then.
	telemetry func() *telemetry.Telemetry
}

// open fills in the app, and returns the function that closes what was used.
func (a *app) open(ctx context.Context, s *config.Settings) (closeApp func()) {
	a.settings, a.clients = s, clients.New(ctx, s)
	a.log = telemetry.JSONLogger(a.console, s.LogLevel, s.ProjectID)
	if s.LogFormat == "text" || s.LogFormat == "auto" && a.console.Terminal() {
		a.log = telemetry.TextLogger(a.console, s.LogLevel)
	}
	slog.SetDefault(a.log)

	var started *telemetry.Telemetry
	a.telemetry = sync.OnceValue(func() *telemetry.Telemetry {
		telemetry.LogErrors(a.log)
		started = telemetry.Start(ctx, telemetry.Config{Version: version(), Prometheus: s.AdminAddress != "", Google: a.google(), Logger: a.log})
		return started
	})
	return func() {
		if started != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
			defer cancel()
			if err := started.Shutdown(ctx); err != nil {
				a.log.Warn("the last telemetry was dropped", "error", err)
			}
		}
		a.clients.Close()
	}
}

// google returns nil unless telemetry should, and can, go straight to Google.
func (a *app) google() *telemetry.Google {
	if !a.settings.GoogleTelemetry {
		return nil
	}
	if clients.Emulated() {
		a.log.Info("googleTelemetry is ignored, because an emulator is in use")
		return nil
	}
	project, projectErr := a.clients.Project()
	creds, credsErr := a.clients.Credentials()
	if err := cmp.Or(projectErr, credsErr); err != nil {
		a.log.Warn("googleTelemetry is off", "error", err)
		return nil
	}
	return telemetry.RealGoogle(project, creds)
}

// tracers and meters are for a component's Config. The global providers stay
// unset, or Google's clients would add several spans to every call.
func (a *app) tracers() trace.TracerProvider { return a.telemetry().Tracers }
func (a *app) meters() metric.MeterProvider  { return a.telemetry().Meters }

// progress shows describe's line, unless it is empty, until stop is called.
func (a *app) progress(describe func() string) (stop func()) {
	return a.console.Progress(a.log, describe)
}

// serveAdmin serves at adminAddress, if that is set, until stop is called. The
// caller fills in cfg's Title, Local and Store. The process stops being ready
// when ctx ends.
func (a *app) serveAdmin(ctx context.Context, cfg admin.Config) (url string, stop func(), err error) {
	if a.settings.AdminAddress == "" {
		return "", func() {}, nil
	}
	cfg.Address, cfg.Version, cfg.Metrics, cfg.Stopping = a.settings.AdminAddress, version(), a.telemetry().Metrics, ctx.Done()
	cfg.Token, cfg.Logger = a.settings.AdminToken, a.log
	server, err := admin.New(cfg)
	if err != nil {
		return "", nil, err
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := server.Run(ctx); err != nil {
			a.log.Error("the admin server has stopped", "error", err)
		}
	})
	a.log.Info("serving the status page", "url", server.URL())
	return server.URL(), func() { cancel(); wg.Wait() }, nil
}
