package archiver_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

// Events go from a subscription into the archive, and come back out in order.
func Example() {
	ctx := context.Background()
	env := publishTwoOrders(ctx)
	defer env.Close()

	writer, err := archiver.New(archiver.Config{
		Storage: env.Storage, Bucket: "gs://shop-archive/events",
		PubSub: env.PubSub, Subscriptions: []string{"Orders-archive"},
		RollInterval: 100 * time.Millisecond,
	})
	if err != nil {
		log.Fatal(err)
	}
	// A service would run until its context ends. This one stops after two events.
	running, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		for p := writer.Progress(); len(p) == 0 || p[0].Events < 2; p = writer.Progress() {
			time.Sleep(10 * time.Millisecond)
		}
	}()
	if err := writer.Run(running); err != nil {
		log.Fatal(err)
	}

	reader, err := archiver.NewReader(archiver.ReaderConfig{
		Storage: env.Storage, Bucket: "gs://shop-archive/events", Tables: []string{"Orders"},
	})
	if err != nil {
		log.Fatal(err)
	}
	for e, err := range reader.Events(ctx) {
		if err != nil {
			log.Fatal(err)
		}
		var order struct{ ID int64 }
		if err := e.Decode(&order); err != nil {
			log.Fatal(err)
		}
		fmt.Println(e.Table, e.Op, order.ID)
	}

	sent, err := reader.Replay(ctx, func(string) (archiver.Destination, error) {
		sink, err := pubsubsink.New(pubsubsink.Config{Client: env.PubSub})
		return archiver.Destination{Sink: sink}, err
	})
	fmt.Println("sent again:", sent, err)
	// Output:
	// Orders upsert 1
	// Orders upsert 2
	// sent again: 2 <nil>
}

func publishTwoOrders(ctx context.Context) *speztest.Env {
	env := must(speztest.Start(ctx, speztest.Config{DDL: []string{
		"CREATE TABLE Orders (ID INT64 NOT NULL, Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)",
	}}))
	for id := 1; id <= 2; id++ {
		must(env.Spanner.Apply(ctx, []*spanner.Mutation{spanner.Insert("Orders", []string{"ID", "Timestamp"}, []any{id, spanner.CommitTimestamp})}))
	}
	p := must(poller.New(poller.Config{
		Source: env.Spanner, State: env.Spanner, Once: true, Logger: quiet,
		Tables: []poller.Table{{Name: "Orders", IncludeColumns: []string{"ID"}}},
		Sink:   must(pubsubsink.New(pubsubsink.Config{Client: env.PubSub})),
	}))
	must(0, env.Storage.Bucket("shop-archive").Create(ctx, env.Project, nil))
	must(0, env.Subscribe(ctx, "Orders", "Orders-archive"))
	must(0, poller.Create(ctx, env.Admin, env.Spanner))
	must(0, p.Run(ctx))
	return env
}
