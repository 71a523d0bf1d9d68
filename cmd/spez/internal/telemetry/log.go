package telemetry

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/cmd/spez/internal/brief"
)

// TextLogger returns a logger for a person at a terminal.
func TextLogger(w io.Writer, level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: level,
		ReplaceAttr: func(groups []string, a slog.Attr) slog.Attr {
			if len(groups) == 0 && a.Key == slog.TimeKey && a.Value.Kind() == slog.KindTime {
				a.Value = slog.StringValue(a.Value.Time().Format(time.TimeOnly))
			}
			return shorten(a)
		}}))
}

// JSONLogger returns a logger whose lines Cloud Logging files by severity and
// links to their traces, which are in project if that is known.
func JSONLogger(w io.Writer, level slog.Level, project string) *slog.Logger {
	h := traceHandler{Handler: slog.NewJSONHandler(w, &slog.HandlerOptions{Level: level, ReplaceAttr: cloudLoggingNames})}
	if project != "" {
		h.prefix = "projects/" + project + "/traces/"
	}
	return slog.New(h)
}

// unsolicited begins a line of package http's own, which goes on to quote what a server
// sent after its answer. That may be an echo of the request.
const unsolicited = "Unsolicited response received on idle HTTP channel"

// shorten bounds a record's message and its errors.
func shorten(a slog.Attr) slog.Attr {
	_, isError := a.Value.Any().(error)
	switch {
	case a.Key == slog.MessageKey && strings.HasPrefix(a.Value.String(), unsolicited):
		a.Value = slog.StringValue(unsolicited)
	case a.Key == slog.MessageKey, isError:
		a.Value = slog.StringValue(brief.Message(a.Value.String()))
	}
	return a
}

func cloudLoggingNames(groups []string, a slog.Attr) slog.Attr {
	if a = shorten(a); len(groups) > 0 {
		return a
	}
	switch a.Key {
	case slog.MessageKey:
		a.Key = "message"
	case slog.LevelKey:
		if a.Key = "severity"; a.Value.Any() == slog.LevelWarn {
			a.Value = slog.StringValue("WARNING")
		}
	}
	return a
}

// traceHandler adds the span that a record was logged in.
type traceHandler struct {
	slog.Handler
	prefix string
}

func (h traceHandler) Handle(ctx context.Context, r slog.Record) error {
	if span := trace.SpanContextFromContext(ctx); span.IsValid() {
		r = r.Clone()
		r.AddAttrs(
			slog.String("logging.googleapis.com/trace", h.prefix+span.TraceID().String()),
			slog.String("logging.googleapis.com/spanId", span.SpanID().String()),
			slog.Bool("logging.googleapis.com/trace_sampled", span.IsSampled()))
	}
	return h.Handler.Handle(ctx, r)
}

func (h traceHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return traceHandler{h.Handler.WithAttrs(attrs), h.prefix}
}

func (h traceHandler) WithGroup(name string) slog.Handler {
	return traceHandler{h.Handler.WithGroup(name), h.prefix}
}
