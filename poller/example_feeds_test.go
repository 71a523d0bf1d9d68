package poller_test

import (
	"context"
	"fmt"
	"log"

	"github.com/spez/spez/poller"
)

// A program can look at feeds, and pause them, without knowing their settings.
func ExampleFeeds() {
	ctx := context.Background()
	env := shop(ctx)
	defer env.Close()
	p, err := poller.New(poller.Config{
		Source: env.Spanner, Feed: "billing", Tables: []poller.Table{{Name: "Orders"}}, Once: true,
		Sink: poller.SinkFunc(func(context.Context, poller.Batch) error { return nil }),
	})
	if err == nil {
		err = p.Run(ctx)
	}
	if err != nil {
		log.Fatal(err)
	}

	feeds, err := poller.Feeds(ctx, env.Spanner)
	if err != nil {
		log.Fatal(err)
	}
	for _, feed := range feeds {
		if err := feed.Pause(ctx); err != nil {
			log.Fatal(err)
		}
		status, err := feed.Status(ctx)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(feed, status.Tables, "paused:", !status.PausedSince.IsZero())
	}
	// Output: billing [Orders] paused: true
}
