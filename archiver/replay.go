package archiver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
)

// A replay sends a round of events, lanes side by side, before it reads the next.
const (
	roundEvents     = 8000
	roundBytes      = 8 << 20
	replayBatchSize = 500
	replayLanes     = 16 // at one time
)

// ErrIncomplete is returned by a [Reader.Replay] that has sent all it could, but
// met damaged objects, or events that their sink can never take. Each is logged.
var ErrIncomplete = errors.New("the replay is incomplete")

// Destination is where a table's events are sent again.
type Destination struct {
	// Sink takes the events.
	Sink poller.Sink
	// OrderingLanes and Unordered are as in [poller.Table], with the same default.
	// Give them the poller's, so that a row keeps its ordering key.
	OrderingLanes int
	Unordered     bool
}

// Replay sends the events of [Reader.Events] again, with their IDs and in commit
// order per row, and returns how many were sent. It asks for each table's
// destination once. It waits out outages, and may then send a batch twice.
func (r *Reader) Replay(ctx context.Context, destination func(table string) (Destination, error)) (sent int64, err error) {
	p := &replay{Reader: r, ask: destination, destinations: map[string]Destination{}, lanes: map[lane][]poller.Batch{}, outage: outage.New(r.cfg.Logger, "replay")}
	err = p.run(ctx)
	if n := p.skipped.Load(); err == nil && n > 0 {
		err = fmt.Errorf("%w: objects or events left out: %d", ErrIncomplete, n)
	}
	return p.sent.Load(), err
}

type replay struct {
	*Reader
	ask           func(table string) (Destination, error)
	destinations  map[string]Destination
	outage        *outage.Tracker
	sent, skipped atomic.Int64

	lanes         map[lane][]poller.Batch // of this round
	events, bytes int
}

type lane struct {
	table  string
	number int
}

func (p *replay) run(ctx context.Context) error {
	for e, err := range p.Events(ctx) {
		if _, damaged := errors.AsType[*ObjectError](err); damaged {
			p.skipped.Add(1)
			p.cfg.Logger.ErrorContext(ctx, "cannot read all of an object", "error", err)
			continue
		}
		if err == nil {
			err = p.add(e)
		}
		if err == nil && (p.events >= roundEvents || p.bytes >= roundBytes) {
			err = p.sendRound(ctx)
		}
		if err != nil {
			return err
		}
	}
	return p.sendRound(ctx)
}

func (p *replay) add(e Event) (err error) {
	d, known := p.destinations[e.Table]
	if !known {
		if d, err = p.ask(e.Table); err != nil {
			return err
		} else if d.Sink == nil {
			return fmt.Errorf("the destination of table %s has no Sink", e.Table)
		}
		if d.OrderingLanes = cmp.Or(d.OrderingLanes, event.DefaultLanes); d.Unordered {
			d.OrderingLanes = 1
		}
		p.destinations[e.Table] = d
	}
	l := lane{e.Table, e.Lane(d.OrderingLanes)}
	batches := p.lanes[l]
	if n := len(batches); n == 0 || batches[n-1].Schema.Name() != e.SchemaName || len(batches[n-1].Events) == replayBatchSize {
		b := poller.Batch{Schema: e.Schema}
		if !d.Unordered {
			b.OrderingKey = event.OrderingKey(e.Table, l.number)
		}
		batches = append(batches, b)
		p.lanes[l] = batches
	}
	last := &batches[len(batches)-1]
	last.Events = append(last.Events, e.Event)
	p.events, p.bytes = p.events+1, p.bytes+len(e.Data)
	return nil
}

func (p *replay) sendRound(ctx context.Context) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(replayLanes)
	for l, batches := range p.lanes {
		g.Go(func() error {
			for _, b := range batches {
				if err := p.send(ctx, p.destinations[l.table].Sink, b); err != nil {
					return err
				}
			}
			return nil
		})
	}
	p.lanes, p.events, p.bytes = map[lane][]poller.Batch{}, 0, 0
	return g.Wait()
}

// send halves a batch that is refused for good, to find the events at fault.
func (p *replay) send(ctx context.Context, sink poller.Sink, b poller.Batch) error {
	for {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		err := sink.Send(call, b)
		cancel()
		switch {
		case err == nil:
			p.outage.Succeeded(ctx)
			p.sent.Add(int64(len(b.Events)))
			return nil
		case poller.IsPermanent(err) && len(b.Events) == 1:
			p.skipped.Add(1)
			p.cfg.Logger.ErrorContext(ctx, "the destination can never take an event", "table", b.Events[0].Table, "id", b.Events[0].ID, "error", err)
			return nil
		case poller.IsPermanent(err):
			first, second := b, b
			first.Events, second.Events = b.Events[:len(b.Events)/2], b.Events[len(b.Events)/2:]
			if err := p.send(ctx, sink, first); err != nil {
				return err
			}
			return p.send(ctx, sink, second)
		case lasting(err):
			return err
		}
		if err := p.outage.Wait(ctx, err); err != nil {
			return err
		}
	}
}

// lasting reports whether err will come back until someone mends its cause.
func lasting(err error) bool {
	switch status.Code(err) {
	case codes.NotFound, codes.PermissionDenied, codes.Unauthenticated, codes.InvalidArgument, codes.FailedPrecondition, codes.Unimplemented:
		return true
	}
	return errors.Is(err, queue.ErrNotFound) || errors.Is(err, queue.ErrFormat)
}
