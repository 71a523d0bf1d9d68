package speztest_test

import (
	"context"
	"fmt"
	"log"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/speztest"
)

// A commit can succeed while its caller hears of a failure. In a test, use
// speztest.New(t, cfg) in place of Start and Close.
func Example() {
	ctx := context.Background()
	env, err := speztest.Start(ctx, speztest.Config{
		DDL: []string{"CREATE TABLE orders (id INT64 NOT NULL) PRIMARY KEY (id)"},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer env.Close()

	env.Inject(speztest.Fault{Method: "Commit", Times: 1, DropReply: true})
	order := []*spanner.Mutation{spanner.Insert("orders", []string{"id"}, []any{1})}
	_, err = env.Spanner.Apply(ctx, order)
	fmt.Println("first try:", spanner.ErrCode(err))
	_, err = env.Spanner.Apply(ctx, order)
	fmt.Println("second try:", spanner.ErrCode(err))
	fmt.Println("commits:", env.Count("Commit"))
	// Output:
	// first try: DeadlineExceeded
	// second try: AlreadyExists
	// commits: 2
}
