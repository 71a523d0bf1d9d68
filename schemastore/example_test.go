package schemastore_test

import (
	"context"
	"fmt"
	"log"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/pubsubschemas"
	"github.com/spez/spez/speztest"
)

// A sink puts a schema, and a reader in another process gets it by the name in an event.
func Example() {
	ctx := context.Background()
	env, err := speztest.Start(ctx, speztest.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer env.Close()
	open := func() *schemastore.Store { return pubsubschemas.New(env.Schemas, env.Project) }

	schema, err := avro.NewSchema("shop", "Orders", []avro.Column{{Name: "ID", Type: "INT64", Key: true}})
	if err != nil {
		log.Fatal(err)
	}
	if err := open().Put(ctx, schema); err != nil {
		log.Fatal(err)
	}
	found, err := open().Get(ctx, schema.Name())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(found.Table())
	// Output: Orders
}
