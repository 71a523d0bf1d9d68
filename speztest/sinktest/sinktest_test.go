package sinktest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

var errLocked = errors.New("the drawer is locked")

// drawer is a sink that keeps events in memory, with at most one flaw.
type drawer struct {
	flaw string

	mu     sync.Mutex
	events []event.Event
	locked bool
	stuck  chan struct{}
}

func (d *drawer) Describe(string) poller.Destination {
	dest := poller.Destination{Name: "drawer", MaxEventBytes: 1 << 20, Lasting: func(err error) bool { return errors.Is(err, errLocked) }}
	if d.flaw == "chokes" {
		dest.MaxEventBytes = 0
	}
	return dest
}

func (d *drawer) Send(ctx context.Context, b poller.Batch) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stuck != nil {
		done := ctx.Done()
		if d.flaw == "lingers" {
			done = nil
		}
		select {
		case <-d.stuck:
		case <-done:
		}
	}
	for _, e := range b.Events {
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case d.locked && d.flaw == "blames":
			return poller.Permanent(errLocked)
		case d.locked:
			return errLocked
		case len(e.Data) > 1<<20:
			return errors.New("too large")
		case d.flaw == "skips" && slices.ContainsFunc(d.events, func(old event.Event) bool { return old.ID == e.ID }):
			return nil
		}
	}
	if d.flaw == "reverses" {
		slices.Reverse(b.Events)
	}
	d.events = append(d.events, b.Events...)
	return nil
}

func (d *drawer) subject(*testing.T, *speztest.Env) Subject {
	return Subject{
		Sink:  d,
		Take:  func() (events []event.Event) { events, d.events = d.events, nil; return events },
		Hang:  func() func() { d.stuck = make(chan struct{}); return func() { close(d.stuck) } },
		Break: func() func() { d.locked = true; return func() { d.locked = false } },
	}
}

func TestASoundSinkPasses(t *testing.T) {
	t.Parallel()
	Run(t, func(t *testing.T, env *speztest.Env) Subject { return new(drawer).subject(t, env) })
}

func TestEachCheckCatchesItsFlaw(t *testing.T) {
	t.Parallel()
	for i, c := range []struct{ flaw, complaint string }{
		{"reverses", "after a later change"}, {"skips", "2 of 4"}, {"lingers", "went on"}, {"blames", "reject every row"}, {"chokes", "holds up the feed"},
	} {
		t.Run(c.flaw, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, (&drawer{flaw: c.flaw}).subject)
			if c.flaw == "lingers" || c.flaw == "chokes" {
				r.patience = 3 * time.Second
			}
			if err := checks[i].run(r); err == nil || !strings.Contains(err.Error(), c.complaint) {
				t.Errorf("%s gave: %v", checks[i].name, err)
			}
		})
	}
}
