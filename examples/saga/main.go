// Saga takes an order from stock to parcel: it reserves, charges, waits three days for
// the parcel, and refunds if none comes.
//
// It runs on the local stack:
//
//	go run ./examples/saga
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest"
)

var schema = []string{"CREATE TABLE Stock (Item STRING(MAX) NOT NULL, Units INT64 NOT NULL) PRIMARY KEY (Item)"}

// Order is a run's input, and Parcel its signal.
type (
	Order struct {
		Item, Card string
		Cents      int
	}
	Parcel struct{ Tracking string }
)

var checkout = workflow.Kind[Order, string]{Name: "checkout"}

func checkOut(ctx context.Context, r *workflow.Run, o Order) (string, error) {
	if _, err := workflow.StepTx(ctx, r, "reserve", restock(o.Item, -1)); err != nil {
		return "", err
	}
	charge, err := workflow.Step(ctx, r, "charge", func(ctx context.Context, key string) (string, error) {
		return chargeCard(ctx, key, o.Card, o.Cents)
	})
	if errors.As(err, new(*workflow.StepError)) {
		_, err = workflow.StepTx(ctx, r, "release", restock(o.Item, +1))
		return "declined", err
	} else if err != nil {
		return "", err
	}
	parcel, err := workflow.Await[Parcel](ctx, r, "shipped", 72*time.Hour)
	if !errors.Is(err, workflow.ErrTimeout) {
		return "shipped as " + parcel.Tracking, err
	}
	if _, err := workflow.StepTx(ctx, r, "release", restock(o.Item, +1)); err != nil {
		return "", err
	}
	return workflow.Step(ctx, r, "refund", func(ctx context.Context, key string) (string, error) {
		return refund(ctx, key, charge)
	})
}

// restock returns a step that adds to an item's stock, and gives what there is then.
func restock(item string, units int64) func(context.Context, *spanner.ReadWriteTransaction) (int64, error) {
	return func(ctx context.Context, tx *spanner.ReadWriteTransaction) (left int64, _ error) {
		row, err := tx.ReadRow(ctx, "Stock", spanner.Key{item}, []string{"Units"})
		if err == nil {
			err = row.Columns(&left)
		}
		if err != nil {
			return 0, err
		}
		if left += units; left < 0 {
			return 0, queue.Permanent(errors.New("sold out"))
		}
		return left, tx.BufferWrite([]*spanner.Mutation{stock(item, left)})
	}
}

func stock(item string, units int64) *spanner.Mutation {
	return spanner.InsertOrUpdate("Stock", []string{"Item", "Units"}, []any{item, units})
}

// chargeCard and refund stand for a payment service, which drops a request whose key it has seen.
func chargeCard(_ context.Context, idempotencyKey, card string, _ int) (charge string, _ error) {
	if card == "expired" {
		return "", queue.Permanent(errors.New("the card is declined"))
	}
	return "charge-" + idempotencyKey, nil
}

func refund(context.Context, string, string) (string, error) { return "refunded", nil }

func newWorker(q *queue.Queue) (*queue.Worker, error) {
	w, err := queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: q}}})
	if err == nil {
		workflow.Handle(w, checkout, queue.KindConfig{}, checkOut)
	}
	return w, err
}

func order(ctx context.Context, q *queue.Queue) (string, error) {
	if err := checkout.Start(ctx, q, "order-7", Order{Item: "lamp", Card: "valid", Cents: 1999}); err != nil {
		return "", err
	}
	if err := workflow.Signal(ctx, q, "order-7", "shipped", Parcel{Tracking: "Z-1"}); err != nil {
		return "", err
	}
	return checkout.Result(ctx, q, "order-7")
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	env, err := speztest.Start(ctx, speztest.Config{DDL: schema})
	if err != nil {
		return err
	}
	defer env.Close()
	_, err = env.Spanner.Apply(ctx, []*spanner.Mutation{stock("lamp", 1)})
	if err = errors.Join(err, queue.Create(ctx, env.Admin, env.Spanner, "orders")); err != nil {
		return err
	}
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: "orders"})
	if err != nil {
		return err
	}
	w, err := newWorker(q)
	if err != nil {
		return err
	}
	working, stop := context.WithCancel(ctx)
	stopped := make(chan error)
	go func() { stopped <- w.Run(working) }()
	outcome, err := order(ctx, q)
	fmt.Println("order-7 is", outcome)
	stop()
	return errors.Join(err, <-stopped)
}
