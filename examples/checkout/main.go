// Checkout shows an outbox: an order and the message that will ship it commit
// together, and a worker ships each order exactly once.
//
// It runs on the local stack, and needs only the Spanner emulator:
//
//	go run ./examples/checkout
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

var schema = []string{
	"CREATE TABLE Stock (Item STRING(MAX) NOT NULL, Units INT64 NOT NULL) PRIMARY KEY (Item)",
	"CREATE TABLE Orders (ID STRING(MAX) NOT NULL, Item STRING(MAX) NOT NULL, Status STRING(MAX) NOT NULL) PRIMARY KEY (ID)",
}

// Order is the message's payload.
type Order struct{ ID, Customer, Item string }

type shop struct {
	db     *spanner.Client
	outbox *queue.Typed[Order]
}

var errSoldOut = errors.New("sold out")

// checkout takes an item from stock, records the order and asks for it to be
// shipped: all three or none.
func (s *shop) checkout(ctx context.Context, o Order) error {
	_, err := s.db.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		// The group ships one customer's orders in the order they were placed.
		if err := s.outbox.SendTx(ctx, tx, queue.Item[Order]{Value: o, Key: o.ID, Group: o.Customer}); err != nil {
			return err
		}
		taken, err := tx.Update(ctx, spanner.Statement{
			SQL:    "UPDATE Stock SET Units = Units - 1 WHERE Item = @item AND Units > 0",
			Params: map[string]any{"item": o.Item},
		})
		if err != nil {
			return err
		}
		if taken == 0 {
			return errSoldOut // the message is rolled back too
		}
		return tx.BufferWrite([]*spanner.Mutation{spanner.Insert("Orders", []string{"ID", "Item", "Status"}, []any{o.ID, o.Item, "placed"})})
	})
	return err
}

// ship marks the order and removes the message in one transaction. A worker that
// has lost the message to another gets an error from AckTx, and changes nothing.
func (s *shop) ship(ctx context.Context, d *queue.Delivery, o Order) error {
	_, err := s.db.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		if err := d.AckTx(ctx, tx); err != nil {
			return err
		}
		return tx.BufferWrite([]*spanner.Mutation{spanner.Update("Orders", []string{"ID", "Status"}, []any{o.ID, "shipped"})})
	})
	return err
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
	if _, err := env.Spanner.Apply(ctx, []*spanner.Mutation{spanner.Insert("Stock", []string{"Item", "Units"}, []any{"teapot", 2})}); err != nil {
		return err
	}

	if err := queue.Create(ctx, env.Admin, env.Spanner, "outbox"); err != nil {
		return err
	}
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: "outbox"})
	if err != nil {
		return err
	}
	s := &shop{db: env.Spanner, outbox: queue.NewTyped(q, queue.JSON[Order]())}

	for _, id := range []string{"order-1", "order-2", "order-3"} {
		if err := s.checkout(ctx, Order{ID: id, Customer: "customer-7", Item: "teapot"}); errors.Is(err, errSoldOut) {
			fmt.Println(id, "was refused:", err)
		} else if err != nil {
			return err
		}
	}

	// Once ends the run when nothing is due. A service leaves it out.
	worker, err := q.NewReceiver(queue.ReceiverConfig{Once: true})
	if err != nil {
		return err
	}
	if err := worker.Run(ctx, s.outbox.Handler(s.ship)); err != nil {
		return err
	}
	return s.printOrders(ctx)
}

func (s *shop) printOrders(ctx context.Context) error {
	return s.db.Single().Read(ctx, "Orders", spanner.AllKeys(), []string{"ID", "Status"}).Do(func(r *spanner.Row) error {
		var id, status string
		if err := r.Columns(&id, &status); err != nil {
			return err
		}
		fmt.Println(id, "is", status)
		return nil
	})
}
