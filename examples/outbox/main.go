// Outbox writes orders and their messages in one transaction, relays the messages to
// the topic or queue that each one names, and handles them in order for each customer.
// It runs all of that on the local stack.
//
//	go run ./examples/outbox [-stream] [-queue]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"sync/atomic"

	"cloud.google.com/go/spanner"
	"github.com/google/uuid"
	"go.opentelemetry.io/otel/propagation"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/speztest"
)

const outboxDDL = `CREATE TABLE Outbox (
  ID          STRING(36) NOT NULL,
  Seq         INT64 NOT NULL,
  Destination STRING(MAX) NOT NULL,
  Customer    STRING(MAX) NOT NULL,
  Payload     STRING(MAX) NOT NULL,
  traceparent STRING(MAX),
  Timestamp   TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)
) PRIMARY KEY (ID, Seq), ROW DELETION POLICY (OLDER_THAN(Timestamp, INTERVAL 7 DAY))`

// outgoing returns the writes that send some payloads, in this order, if their transaction commits.
func outgoing(ctx context.Context, destination, customer string, payloads ...string) (writes []*spanner.Mutation) {
	id, trace := uuid.NewString(), propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, trace)
	for seq, payload := range payloads {
		writes = append(writes, spanner.InsertMap("Outbox", map[string]any{
			"ID": id, "Seq": seq, "Destination": destination, "Customer": customer, "Payload": payload,
			"traceparent": spanner.NullString{StringVal: trace["traceparent"], Valid: len(trace) > 0},
			"Timestamp":   spanner.CommitTimestamp,
		}))
	}
	return writes
}

func outbox(topics map[string]poller.Sink) poller.Table {
	return poller.Table{
		Name:             "Outbox",
		PayloadColumn:    "Payload",
		TopicColumn:      "Destination",
		Topics:           topics,
		OrderingColumns:  []string{"Customer"},
		AttributeColumns: []string{"Customer", "traceparent"},
	}
}

type options struct{ stream, queue bool }

func main() {
	var o options
	flag.BoolVar(&o.stream, "stream", false, "read a change stream in place of scanning")
	flag.BoolVar(&o.queue, "queue", false, "send to queues in place of Pub/Sub")
	flag.Parse()
	out := log.New(os.Stdout, "", 0)
	err := run(context.Background(), o, func(_ context.Context, e *consumer.Event) {
		out.Printf("%s: %s", e.Attribute("Customer"), e.Data)
	})
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, o options, handle func(context.Context, *consumer.Event)) error {
	env, err := speztest.Start(ctx, speztest.Config{DDL: append(poller.DDL(0), outboxDDL,
		"CREATE TABLE Orders (ID INT64 NOT NULL, Customer STRING(MAX)) PRIMARY KEY (ID)",
		"CREATE CHANGE STREAM OutboxChanges FOR Outbox OPTIONS (value_capture_type = 'NEW_ROW')")})
	if err != nil {
		return err
	}
	defer env.Close()

	const orders = 4
	for id := range orders {
		customer := []string{"north", "south"}[id%2]
		writes := outgoing(ctx, "billing", customer, fmt.Sprintf("order %d placed", id), fmt.Sprintf("order %d paid", id))
		if _, err := env.Spanner.Apply(ctx, append(writes, spanner.Insert("Orders", []string{"ID", "Customer"}, []any{id, customer}))); err != nil {
			return err
		}
	}

	sink, source, err := destination(ctx, env, "billing", o.queue)
	if err != nil {
		return err
	}
	cfg := poller.Config{Source: env.Spanner, Tables: []poller.Table{outbox(map[string]poller.Sink{"billing": sink})}, Once: true}
	if o.stream {
		cfg.ChangeStream = "OutboxChanges"
	}
	relay, err := poller.New(cfg)
	if err == nil {
		err = relay.Run(ctx)
	}
	if err != nil {
		return err
	}

	billing, err := consumer.New(consumer.Config{Source: source})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var handled atomic.Int64
	return billing.Run(ctx, func(ctx context.Context, e *consumer.Event) error {
		if handle(ctx, e); handled.Add(1) == 2*orders {
			stop()
		}
		return nil
	})
}

// destination creates a queue, or a topic with a subscription, and returns both of its ends.
func destination(ctx context.Context, env *speztest.Env, name string, queue bool) (poller.Sink, consumer.Source, error) {
	if queue {
		sink, err := queuesink.New(queuesink.Config{Client: env.Spanner, Queue: name})
		return sink, consumer.Queue(env.Spanner, name), errors.Join(err, queuesink.Create(ctx, env.Admin, env.Spanner, name))
	}
	sink, err := pubsubsink.New(pubsubsink.Config{Client: env.PubSub, Topic: name})
	return sink, consumer.Subscription(env.PubSub, name), errors.Join(err, env.Subscribe(ctx, name, name))
}
