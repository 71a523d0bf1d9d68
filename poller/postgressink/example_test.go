package postgressink_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/postgressink"
)

// This needs a PostgreSQL server, and a feed that is running.
func ExampleSink_Verify() {
	ctx := context.Background()
	source := must(spanner.NewClient(ctx, os.Getenv("SOURCE")))
	sink := must(postgressink.Open(os.Getenv("COPY")))
	defer sink.Close()
	feed := must(poller.New(poller.Config{Source: source, Sink: sink, Tables: []poller.Table{{Name: "Orders"}}}))

	report, err := sink.Verify(ctx, postgressink.VerifyConfig{
		Feed: feed, Table: "Orders",
		OnDifference: func(d postgressink.Difference) { fmt.Println(d.Key, d.Problem) },
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report.Differences, "of", report.Rows, "rows differ")
}

func ExampleDDL() {
	schema := must(avro.NewSchema("", "Orders", []avro.Column{{Name: "ID", Type: "INT64", Key: true}, {Name: "Tags", Type: "ARRAY<STRING(MAX)>"}}))
	statements := must(postgressink.DDL(schema))
	fmt.Println(statements[len(statements)-1])
	// Output:
	// CREATE TABLE IF NOT EXISTS "Orders" (
	//   "ID" bigint,
	//   "Tags" text[],
	//   _spez_id text COLLATE "C" NOT NULL DEFAULT '',
	//   _spez_exact jsonb,
	//   PRIMARY KEY ("ID")
	// )
}
