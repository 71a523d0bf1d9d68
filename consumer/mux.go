package consumer

import (
	"context"
	"fmt"
	"strings"

	"github.com/spez/spez/event"
)

// Mux gives each event to the one handler that matches it most closely: by table
// and operation, else by table, else by operation, else the default. Its
// [Mux.Dispatch] is a [Handler]. The zero value is ready; set it up before use.
type Mux struct {
	routes map[route]Handler
}

// In a route, the empty string matches anything.
type route struct {
	table string
	op    event.Op
}

// Handle sends a table's events to h: those with one of ops, or all if there are
// none. An empty table means every table, and case does not matter. It panics if
// that route is taken.
func (m *Mux) Handle(table string, h Handler, ops ...event.Op) {
	if m.routes == nil {
		m.routes = make(map[route]Handler)
	}
	if len(ops) == 0 {
		ops = []event.Op{""}
	}
	for _, op := range ops {
		r := route{strings.ToLower(table), op}
		if m.routes[r] != nil {
			panic(fmt.Sprintf("consumer: two handlers for table %q and operation %q", table, op))
		}
		m.routes[r] = h
	}
}

// Default sends to h what nothing else matches. Without one, such an event is a
// [Permanent] failure: to ignore it, say so with a handler that returns nil.
func (m *Mux) Default(h Handler) { m.Handle("", h) }

// Dispatch calls e's handler.
func (m *Mux) Dispatch(ctx context.Context, e *Event) error {
	table := strings.ToLower(e.Table)
	for _, r := range [...]route{{table, e.Op}, {table, ""}, {"", e.Op}, {}} {
		if h := m.routes[r]; h != nil {
			return h(ctx, e)
		}
	}
	return Permanent(fmt.Errorf("no handler for %s on table %s, and no default", e.Op, e.Table))
}
