package poller_test

import (
	"context"
	"fmt"
	"log"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func ExampleEmbed() {
	ctx := context.Background()
	env, err := speztest.Start(ctx, speztest.Config{DDL: append(poller.DDL(0), `
		CREATE TABLE Orders (ID INT64 NOT NULL) PRIMARY KEY (ID);
		CREATE TABLE OrderItems (ID INT64 NOT NULL, Line INT64 NOT NULL, Item STRING(MAX))
			PRIMARY KEY (ID, Line), INTERLEAVE IN PARENT Orders;
		CREATE CHANGE STREAM changes FOR Orders, OrderItems`)})
	if err != nil {
		log.Fatal(err)
	}
	defer env.Close()
	_, err = env.Spanner.Apply(ctx, []*spanner.Mutation{
		spanner.Insert("Orders", []string{"ID"}, []any{7}),
		spanner.Insert("OrderItems", []string{"ID", "Line", "Item"}, []any{7, 1, "teapot"}),
	})
	if err != nil {
		log.Fatal(err)
	}

	orders := poller.Table{Name: "Orders", Format: event.Plain, Embed: []poller.Embed{
		{Name: "items", Table: "OrderItems", ExcludeColumns: []string{"ID"}},
	}}
	p, err := poller.New(poller.Config{
		Source: env.Spanner, Tables: []poller.Table{orders}, ChangeStream: "changes", Snapshot: true, Once: true,
		Sink: poller.SinkFunc(func(_ context.Context, b poller.Batch) error {
			fmt.Println(string(b.Events[0].Data))
			return nil
		}),
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := p.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output: {"ID":7,"items":[{"Line":1,"Item":"teapot"}]}
}
