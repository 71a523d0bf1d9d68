// Dispatcher handles the reports of "spez simulate --scenario faults" from Pub/Sub:
// most at once, hot devices slowly, and broken ones not at all, so that they
// become dead letters. None of them holds up another device.
//
//	go run ./examples/dispatcher -project my-project
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"cloud.google.com/go/pubsub/v2"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
)

// Report is a row of the fleet's table, less the columns that are of no interest.
type Report struct {
	Device      int64
	Temperature float64
	Status      string
}

func main() {
	project := flag.String("project", os.Getenv("GOOGLE_CLOUD_PROJECT"), "Google Cloud project")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	client, err := pubsub.NewClient(ctx, *project)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	if err := run(ctx, client, log.New(os.Stdout, "", 0)); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, client *pubsub.Client, out *log.Logger) error {
	err := consumer.CreateSubscription(ctx, client, consumer.SubscriptionConfig{
		Name: "dispatcher", Topic: "spez_fleet", DeadLetterTopic: "dispatcher-dead",
	})
	if err != nil {
		return err
	}
	c, err := consumer.New(consumer.Config{
		Source:          consumer.Subscription(client, "dispatcher"),
		DeadLetterTopic: "dispatcher-dead",
		MaxAttempts:     3,
		MinBackoff:      100 * time.Millisecond,
		OnStart:         func() { out.Print("dispatching") },
	})
	if err != nil {
		return err
	}

	d := dispatcher{out}
	var mux consumer.Mux
	mux.Handle("spez_fleet", consumer.Typed(d.report))
	mux.Handle("spez_fleet", consumer.Typed(d.retire), event.Delete)
	mux.Default(d.ignore)
	return c.Run(ctx, mux.Dispatch)
}

type dispatcher struct{ out *log.Logger }

func (d dispatcher) report(ctx context.Context, e *consumer.Event, r Report) error {
	switch r.Status {
	case "hot":
		return d.cool(ctx, r)
	case "broken":
		return d.repair(e, r)
	}
	d.out.Printf("device %d is fine at %.1f°C", r.Device, r.Temperature)
	return nil
}

// cool is slow. The device's later reports wait for it; other devices' do not.
func (d dispatcher) cool(ctx context.Context, r Report) error {
	select {
	case <-time.After(300 * time.Millisecond):
		d.out.Printf("device %d was cooled from %.1f°C", r.Device, r.Temperature)
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// repair fails every time.
func (d dispatcher) repair(e *consumer.Event, r Report) error {
	return fmt.Errorf("device %d did not answer call %d", r.Device, e.Attempt)
}

// retire hears of deletes, which only a change stream sends.
func (d dispatcher) retire(_ context.Context, _ *consumer.Event, r Report) error {
	d.out.Printf("device %d was retired", r.Device)
	return nil
}

func (d dispatcher) ignore(_ context.Context, e *consumer.Event) error {
	d.out.Printf("ignored an event of %s", e.Table)
	return nil
}
