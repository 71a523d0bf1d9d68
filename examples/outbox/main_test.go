package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"

	"go.opentelemetry.io/otel/trace"

	"github.com/spez/spez/consumer"
)

func TestEachCustomersMessagesArriveUnderTheWritersTrace(t *testing.T) {
	for _, o := range []options{{}, {queue: true}, {stream: true}, {stream: true, queue: true}} {
		t.Run(fmt.Sprintf("%+v", o), func(t *testing.T) {
			t.Parallel()
			writer := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}, TraceFlags: trace.FlagsSampled})
			var mu sync.Mutex
			got := map[string][]string{}
			err := run(trace.ContextWithSpanContext(t.Context(), writer), o, func(ctx context.Context, e *consumer.Event) {
				mu.Lock()
				defer mu.Unlock()
				got[e.Attribute("Customer")] = append(got[e.Attribute("Customer")], string(e.Data))
				if parent := trace.SpanContextFromContext(ctx); !parent.IsRemote() || parent.SpanID() != writer.SpanID() || e.Attribute("traceparent") == "" {
					t.Errorf("%s is handled under %v", e.Data, parent)
				}
			})
			if err != nil {
				t.Fatal(err)
			}
			want := []string{"order 0 placed", "order 0 paid", "order 2 placed", "order 2 paid"}
			if o.stream { // it promises no order among rows
				slices.Sort(want)
				slices.Sort(got["north"])
			}
			if !slices.Equal(got["north"], want) || len(got["south"]) != len(want) {
				t.Errorf("got %q", got)
			}
		})
	}
}
