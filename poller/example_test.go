package poller_test

import (
	"context"
	"fmt"
	"log"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/pubsubsink"
	"github.com/spez/spez/speztest"
)

// shop starts the local stack with a table that holds one order.
func shop(ctx context.Context) *speztest.Env {
	env, err := speztest.Start(ctx, speztest.Config{DDL: []string{
		`CREATE TABLE Orders (ID INT64 NOT NULL, Item STRING(MAX),
			Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`,
		`CREATE CHANGE STREAM OrderChanges FOR Orders OPTIONS (value_capture_type = 'NEW_ROW')`,
	}})
	if err == nil {
		_, err = env.Spanner.Apply(ctx, []*spanner.Mutation{
			spanner.Insert("Orders", []string{"ID", "Item", "Timestamp"}, []any{1, "teapot", spanner.CommitTimestamp}),
		})
	}
	if err == nil {
		err = poller.Create(ctx, env.Admin, env.Spanner)
	}
	if err != nil {
		log.Fatal(err)
	}
	return env
}

// A function can be the sink. Without Once, Run goes on until ctx ends.
func Example() {
	ctx := context.Background()
	env := shop(ctx)
	defer env.Close()

	p, err := poller.New(poller.Config{
		Source: env.Spanner,
		Tables: []poller.Table{{Name: "Orders", Format: event.Plain, ExcludeColumns: []string{"Timestamp"}}},
		Once:   true,
		Sink: poller.SinkFunc(func(_ context.Context, b poller.Batch) error {
			for _, e := range b.Events {
				fmt.Println(e.Op, string(e.Data))
			}
			return nil
		}),
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := p.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output: upsert {"ID":1,"Item":"teapot"}
}

// A change stream with a snapshot sends the rows that exist, and then every change.
func Example_changeStreamToPubSub() {
	ctx := context.Background()
	env := shop(ctx)
	defer env.Close()
	if err := env.Subscribe(ctx, "Orders", "reader"); err != nil {
		log.Fatal(err)
	}

	sink, err := pubsubsink.New(pubsubsink.Config{Client: env.PubSub})
	if err != nil {
		log.Fatal(err)
	}
	p, err := poller.New(poller.Config{
		Source:       env.Spanner,
		Sink:         sink,
		Tables:       []poller.Table{{Name: "Orders", IncludeColumns: []string{"Item"}}},
		ChangeStream: "OrderChanges",
		Snapshot:     true,
		Once:         true,
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := p.Run(ctx); err != nil {
		log.Fatal(err)
	}

	messages, err := env.Drain(ctx, "reader")
	if err != nil {
		log.Fatal(err)
	}
	for _, m := range messages {
		fmt.Println(m.Attributes[event.AttrOp], string(m.Data))
	}
	// Output: snapshot {"ID":1,"Item":{"string":"teapot"}}
}

func ExampleWhere() {
	ctx := context.Background()
	env, err := speztest.Start(ctx, speztest.Config{DDL: []string{
		"CREATE TABLE Customers (ID INT64 NOT NULL, Country STRING(2) NOT NULL, Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)",
	}})
	if err != nil {
		log.Fatal(err)
	}
	defer env.Close()
	columns := []string{"ID", "Country", "Timestamp"}
	_, err = env.Spanner.Apply(ctx, []*spanner.Mutation{
		spanner.Insert("Customers", columns, []any{1, "FR", spanner.CommitTimestamp}),
		spanner.Insert("Customers", columns, []any{2, "DE", spanner.CommitTimestamp}),
	})
	if err != nil {
		log.Fatal(err)
	}

	p, err := poller.New(poller.Config{Source: env.Spanner, Tables: []poller.Table{{
		Name:           "Customers",
		ExcludeColumns: []string{"Country", "Timestamp"},

		Filter: poller.Where(func(row struct{ Country string }) bool { return row.Country == "DE" }),
	}}})
	if err != nil {
		log.Fatal(err)
	}
	preview, err := p.Preview(ctx, "Customers", 5)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d of %d rows: %s\n", preview.Sent, preview.Rows, preview.Events[0].Data)
	// Output: 1 of 2 rows: {"ID":2}
}
