package queuesink_test

import (
	"context"
	"fmt"
	"log"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/speztest"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// A row goes from its table into a queue, and from there to a consumer's handler.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	env, err := speztest.Start(ctx, speztest.Config{DDL: []string{
		"CREATE TABLE Orders (ID INT64 NOT NULL, Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)",
	}})
	check(err)
	defer env.Close()
	db, name := env.Spanner, queuesink.QueueName("Orders")
	_, err = db.Apply(ctx, []*spanner.Mutation{spanner.Insert("Orders", []string{"ID", "Timestamp"}, []any{7, spanner.CommitTimestamp})})
	check(err)

	// This is what spez setup and spez run --once do with publishToPubSub = false.
	check(poller.Create(ctx, env.Admin, db))
	check(queuesink.Create(ctx, env.Admin, db, name))
	sink, err := queuesink.New(queuesink.Config{Client: db})
	check(err)
	p, err := poller.New(poller.Config{Source: db, Tables: []poller.Table{{Name: "Orders"}}, Sink: sink, Once: true})
	check(err)
	check(p.Run(ctx))

	var mux consumer.Mux
	mux.Handle("Orders", consumer.Typed(func(_ context.Context, _ *consumer.Event, order struct{ ID int64 }) error {
		fmt.Println("order", order.ID)
		stop()
		return nil
	}), event.Upsert)
	c, err := consumer.New(consumer.Config{Source: consumer.Queue(db, name)})
	check(err)
	check(c.Run(ctx, mux.Dispatch))
	// Output: order 7
}
