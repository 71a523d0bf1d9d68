package event_test

import (
	"fmt"
	"log"

	"github.com/spez/spez/event"
)

func ExampleParse() {
	attributes := map[string]string{
		"Topic":          "orders",
		"spez_id":        "a9nf96cml2andge7d70a1rgjc8a03lnig0000000",
		"spez_op":        "upsert",
		"spez_commit_ts": "2026-03-01T12:00:00.123456Z",
		"spez_schema":    "spez-0123456789abcdef0123456789abcdef",
		"spez_format":    "plain",
	}
	e, err := event.Parse(attributes, []byte(`{"ID":42}`))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(e.Op, e.Table, e.CommitTime)
	fmt.Println("row", e.RowID(), "travels on", event.OrderingKey(e.Table, e.Lane(16)))
	// Output:
	// upsert orders 2026-03-01 12:00:00.123456 +0000 UTC
	// row a9nf96cml2andge7d70a travels on orders/4
}
