package searchsink_test

import (
	"fmt"
	"log"

	"github.com/spez/spez/poller/searchsink"
)

// A sink goes into a poller's Config as it is. The feed then creates each index, fills it and keeps it.
func ExampleNew() {
	sink, err := searchsink.New(searchsink.Config{URL: "https://search.example.com:9200", Prefix: "shop-", APIKey: "..."})
	if err != nil {
		log.Fatal(err)
	}
	defer sink.Close()
	fmt.Println(sink.Index("sales.Orders"))
	// Output: shop-sales.orders
}
