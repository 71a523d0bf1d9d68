package kafkasink_test

import (
	"context"
	"fmt"
	"log"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/spez/spez/poller/kafkasink"
)

func Example() {
	cluster := kfake.MustCluster()
	defer cluster.Close()

	sink, err := kafkasink.New(kafkasink.Config{Brokers: cluster.ListenAddrs(), Debezium: &kafkasink.Debezium{Name: "shop"}})
	if err != nil {
		log.Fatal(err)
	}
	defer sink.Close()
	if err := sink.Create(context.Background(), "Orders"); err != nil {
		log.Fatal(err)
	}
	// The sink is now ready for poller.Config.Sink.
	fmt.Println(sink.Topic("Orders"), sink.Check(context.Background(), "Orders"))
	// Output: shop.Orders <nil>
}
