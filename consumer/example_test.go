package consumer_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

type Order struct {
	ID    int64
	Color spanner.NullString
}

// shop starts the local stack with one order in a table, and a topic for it with
// the subscription "billing". Calling capture does what spez run would.
func shop(ctx context.Context) (env *speztest.Env, capture func()) {
	env = must(speztest.Start(ctx, speztest.Config{DDL: []string{
		"CREATE TABLE Orders (ID INT64 NOT NULL, Color STRING(MAX), Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)",
		"CREATE TABLE Invoices (OrderID INT64 NOT NULL) PRIMARY KEY (OrderID)",
	}}))
	must(env.Spanner.Apply(ctx, []*spanner.Mutation{spanner.Insert("Orders", []string{"ID", "Color", "Timestamp"}, []any{7, "red", spanner.CommitTimestamp})}))
	must(0, env.Subscribe(ctx, "Orders", "billing"))
	must(0, poller.Create(ctx, env.Admin, env.Spanner))
	sink := must(pubsubsink.New(pubsubsink.Config{Client: env.PubSub}))
	p := must(poller.New(poller.Config{Source: env.Spanner, Tables: []poller.Table{{Name: "Orders"}}, Sink: sink, Once: true, Logger: quiet}))
	return env, func() { must(0, p.Run(context.WithoutCancel(ctx))) }
}

func ExampleWatch() {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	env, capture := shop(ctx)
	defer env.Close()
	client, cfg := env.PubSub, consumer.WatchConfig{OnStart: capture}

	for e, err := range consumer.Watch(ctx, consumer.Topic(client, "Orders"), cfg) {
		var order Order
		if err == nil {
			err = e.Decode(&order)
		}
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(e.Op, order.ID, order.Color)
		stop()
	}
	// Output: upsert 7 red
}

func ExampleConsumer_Run() {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	env, capture := shop(ctx)
	defer env.Close()
	capture()
	client := env.PubSub

	c, err := consumer.New(consumer.Config{Source: consumer.Subscription(client, "billing")})
	if err != nil {
		log.Fatal(err)
	}
	err = c.Run(ctx, consumer.Typed(func(_ context.Context, e *consumer.Event, order Order) error {
		fmt.Println(e.Table, order.ID, order.Color)
		stop()
		return nil
	}))
	fmt.Println(err)
	// Output:
	// Orders 7 red
	// <nil>
}

func ExampleExactlyOnceBatch() {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	env, capture := shop(ctx)
	defer env.Close()
	capture()
	db := env.Spanner
	if err := consumer.Create(ctx, env.Admin, db); err != nil {
		log.Fatal(err)
	}

	c, err := consumer.New(consumer.Config{Source: consumer.Subscription(env.PubSub, "billing")})
	if err != nil {
		log.Fatal(err)
	}
	err = c.RunBatch(ctx, func(ctx context.Context, events []*consumer.Event) error {
		defer stop()
		return consumer.ExactlyOnceBatch(ctx, db, events, func(_ context.Context, tx *spanner.ReadWriteTransaction, fresh []*consumer.Event) error {
			var invoices []*spanner.Mutation
			for _, e := range fresh {
				var order Order
				if err := e.Decode(&order); err != nil {
					return err
				}
				invoices = append(invoices, spanner.InsertOrUpdate("Invoices", []string{"OrderID"}, []any{order.ID}))
			}
			return tx.BufferWrite(invoices)
		})
	})
	if err != nil {
		log.Fatal(err)
	}
	_, err = db.Single().ReadRow(context.Background(), "Invoices", spanner.Key{7}, []string{"OrderID"})
	fmt.Println("invoiced:", err == nil)
	// Output: invoiced: true
}
