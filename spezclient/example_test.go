package spezclient_test

import (
	"context"
	"fmt"
	"log"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/spezclient"
	"github.com/spez/spez/speztest"
)

func ExampleOptions() {
	ctx := context.Background()
	env, err := speztest.Start(ctx, speztest.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer env.Close()
	database := env.Spanner.DatabaseName()

	client, err := spanner.NewClient(ctx, database, spezclient.Options()...)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	var greeting string
	err = client.Single().Query(ctx, spanner.NewStatement("SELECT 'hello'")).Do(func(row *spanner.Row) error {
		return row.Columns(&greeting)
	})
	fmt.Println(greeting, err)
	// Output: hello <nil>
}
