package poller_test

import (
	"context"
	"testing"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/pubsubschemas"
	"github.com/spez/spez/schemastore/spannerschemas"
	"github.com/spez/spez/speztest"
)

var sinkKinds = []string{"pubsub", "queue"}

func newSink(t testing.TB, env *speztest.Env, kind string) poller.Sink {
	if kind == "queue" {
		sink, err := queuesink.New(queuesink.Config{Client: env.Spanner})
		must(t, err)
		return sink
	}
	sink, err := pubsubsink.New(pubsubsink.Config{Client: env.PubSub})
	must(t, err)
	return sink
}

// outlet is one of the real sinks for the example table, with its far end.
type outlet struct {
	stack
	sink     poller.Sink
	schemas  *schemastore.Store
	receiver *queue.Receiver // nil for Pub/Sub
	recorder
}

// claimSize is small, because the emulator's time for a commit grows with the square of its size.
const claimSize = 100

func (s stack) outlet(kind string) *outlet { return s.outletOf(kind, items) }

func (s stack) outletOf(kind, table string) *outlet {
	o := &outlet{stack: s, sink: newSink(s.t, s.Env, kind)}
	if kind == "pubsub" {
		must(s.t, s.Subscribe(s.t.Context(), table, "all-events"))
		o.schemas = pubsubschemas.New(s.Schemas, s.Project)
		return o
	}
	must(s.t, queuesink.Create(s.t.Context(), s.Admin, s.Spanner, queuesink.QueueName(table)))
	q, err := queue.New(queue.Config{Client: s.Spanner, Name: queuesink.QueueName(table)})
	must(s.t, err)
	// A claim that runs out of time hides its messages until the lease ends. The time limit grows with the lease.
	o.receiver, err = q.NewReceiver(queue.ReceiverConfig{MaxPerGroup: claimSize, LeaseDuration: time.Hour})
	must(s.t, err)
	s.t.Cleanup(func() {
		if s.t.Failed() { // a row that seems lost may only be waiting
			left, err := q.Stats(context.Background())
			s.t.Logf("left in the queue: %+v, %v", left, err)
		}
	})
	o.schemas = spannerschemas.New(s.Spanner)
	return o
}

// collect takes what waits at the far end, and returns all that it has taken.
func (o *outlet) collect() []seen {
	ctx := o.t.Context()
	if o.receiver == nil {
		messages, err := o.Drain(ctx, "all-events")
		must(o.t, err)
		for _, m := range messages {
			o.take(ctx, m.Attributes, m.Data)
		}
		return o.all()
	}
	for {
		claimed, err := o.receiver.Claim(ctx, claimSize)
		if must(o.t, err); len(claimed) == 0 {
			return o.all()
		}
		must(o.t, o.receiver.Ack(ctx, claimed...))
		for _, d := range claimed {
			o.take(ctx, d.Attributes, d.Payload)
		}
	}
}

func (o *outlet) take(ctx context.Context, attrs map[string]string, data []byte) {
	e, err := event.Parse(attrs, data)
	must(o.t, err)
	schema, err := o.schemas.Get(ctx, e.SchemaName)
	must(o.t, err)
	must(o.t, o.Send(ctx, poller.Batch{Schema: schema, Events: []event.Event{e}}))
}
