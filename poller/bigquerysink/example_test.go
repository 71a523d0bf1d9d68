package bigquerysink_test

import (
	"context"
	"fmt"

	"google.golang.org/api/bigquery/v2"
	"google.golang.org/api/option"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/bigquerysink"
	"github.com/spez/spez/speztest"
)

func ExampleSink_DDL() {
	ctx := context.Background()
	env := must(speztest.Start(ctx, speztest.Config{}))
	defer env.Close()
	service := must(bigquery.NewService(ctx, option.WithoutAuthentication())) // DDL makes no call

	sink := must(bigquerysink.New(bigquerysink.Config{PubSub: env.PubSub, BigQuery: service, Project: "my-project", Dataset: "shop"}))
	fmt.Println(must(sink.DDL(must(avro.NewSchema("", "Orders", []avro.Column{{Name: "ID", Type: "INT64", Key: true}, {Name: "Total", Type: "NUMERIC"}})))))
	// Output:
	// CREATE TABLE IF NOT EXISTS `my-project.shop.Orders` (
	//   `ID` INT64,
	//   `Total` NUMERIC,
	//   `_spez_id` STRING,
	//   `_spez_exact` JSON,
	//   PRIMARY KEY (`ID`) NOT ENFORCED
	// ) CLUSTER BY `ID`
}
