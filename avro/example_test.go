package avro_test

import (
	"fmt"
	"log"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

func Example() {
	schema, err := avro.NewSchema("shop", "Orders", []avro.Column{
		{Name: "ID", Type: "INT64", Key: true},
		{Name: "Color", Type: "STRING(MAX)", Nullable: true},
	})
	if err != nil {
		log.Fatal(err)
	}
	row := []*structpb.Value{structpb.NewStringValue("7"), structpb.NewStringValue("red")}
	for _, format := range []event.Format{event.JSON, event.Plain, event.Binary} {
		data, err := schema.Append(nil, format, row)
		if err != nil {
			log.Fatal(err)
		}
		back, err := schema.Decode(format, data)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%-6s %#q holds %s\n", format, data, back[1].GetStringValue())
	}
	// Output:
	// json   `{"ID":7,"Color":{"string":"red"}}` holds red
	// plain  `{"ID":7,"Color":"red"}` holds red
	// binary "\x0e\x02\x06red" holds red
}
