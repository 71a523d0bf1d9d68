package archiver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller"
)

const (
	replayBufferBytes = 32 << 20
	replayChunkBytes  = 256 << 10
	replayBatchSize   = 500
	// replayLinger is how long events wait for a fuller batch.
	replayLinger = 100 * time.Millisecond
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
	// CheckSchema, if set, is called before the first event of each schema, and its error ends the replay.
	CheckSchema func(*avro.Schema) error
}

// Replay sends the events of [Reader.Events] again, with their IDs and in commit
// order per row, and returns how many were sent. It asks for each table's
// destination once. It waits out outages, and may then send a batch twice.
func (r *Reader) Replay(ctx context.Context, destination func(table string) (Destination, error)) (sent int64, err error) {
	var delivered, skipped atomic.Int64
	pipe := delivery.New(ctx, delivery.Config[struct{}]{
		Budget: delivery.NewBudget(replayBufferBytes), Timeout: callTimeout, Log: r.cfg.Logger,
		Failed:    func(_ context.Context, t *delivery.Target, err error) bool { return t.Lasting(err) },
		Delivered: func(_ context.Context, items []*delivery.Item) { delivered.Add(int64(len(items))) },
		Record: func(ctx context.Context, receipt delivery.Receipt[struct{}]) error {
			for _, it := range receipt.Refused {
				r.cfg.Logger.ErrorContext(ctx, "the destination can never take an event", "table", it.Event.Table, "id", it.Event.ID, "error", it.Refusal)
			}
			skipped.Add(int64(len(receipt.Refused)))
			return nil
		},
	})
	damaged, err := r.push(ctx, pipe, destination)
	if err == nil {
		err = pipe.Drain(ctx)
	}
	pipe.Close()
	if n := damaged + skipped.Load(); err == nil && n > 0 {
		err = fmt.Errorf("%w: objects or events left out: %d", ErrIncomplete, n)
	}
	return delivered.Load() - skipped.Load(), err
}

// push pushes every event, and returns how many objects were damaged.
func (r *Reader) push(ctx context.Context, pipe *delivery.Pipeline[struct{}], destination func(string) (Destination, error)) (damaged int64, err error) {
	targets, chunk := map[string]*delivery.Target{}, delivery.Chunk[struct{}]{Linger: replayLinger}
	destinations, checked := map[string]Destination{}, map[string]bool{}
	for e, err := range r.Events(ctx) {
		if _, ok := errors.AsType[*ObjectError](err); ok {
			damaged++
			r.cfg.Logger.ErrorContext(ctx, "cannot read all of an object", "error", err)
			continue
		}
		if err == nil && targets[e.Table] == nil {
			if destinations[e.Table], err = destination(e.Table); err == nil {
				targets[e.Table], err = destinations[e.Table].target(e.Table)
			}
		}
		if err == nil && !checked[e.SchemaName] && destinations[e.Table].CheckSchema != nil {
			checked[e.SchemaName], err = true, destinations[e.Table].CheckSchema(e.Schema)
		}
		if err != nil {
			return damaged, err
		}
		chunk.Items = append(chunk.Items, delivery.Item{Event: e.Event, Schema: e.Schema, Target: targets[e.Table]})
		if chunk.Size += int64(len(e.Data) + delivery.ItemOverhead); chunk.Size >= replayChunkBytes {
			if err := pipe.Push(ctx, chunk); err != nil {
				return damaged, err
			}
			chunk.Items, chunk.Size = nil, 0
		}
	}
	return damaged, pipe.Push(ctx, chunk)
}

func (d Destination) target(table string) (*delivery.Target, error) {
	if d.Sink == nil {
		return nil, fmt.Errorf("the destination of table %s has no Sink", table)
	}
	if d.Unordered {
		d.OrderingLanes = 1
	}
	described := poller.Describe(d.Sink, table)
	return &delivery.Target{
		Table: table, Lanes: cmp.Or(d.OrderingLanes, event.DefaultLanes), Unordered: d.Unordered,
		BatchEvents: min(replayBatchSize, cmp.Or(described.MaxBatchEvents, replayBatchSize)), BatchBytes: described.MaxBatchBytes, EventBytes: described.MaxEventBytes,
		Send: func(ctx context.Context, b delivery.Batch) error { return d.Sink.Send(ctx, poller.Batch(b)) }, Lasting: described.Lasting,
		Rows: described.Rows,
	}, nil
}
