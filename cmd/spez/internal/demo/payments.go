package demo

import (
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue"
)

type payment struct{ OrderID, Cents int64 }

func (d *demo) takePayments(ctx context.Context) error {
	if err := d.run(ctx, "queue create charges"); err != nil {
		return err
	}
	q, err := queue.New(queue.Config{Client: d.Env.Spanner, Name: "charges", Logger: quiet})
	if err != nil {
		return err
	}
	payments := queue.NewTyped(q, queue.JSON[payment]())
	sent, err := d.checkOut(ctx, payments)
	if err != nil {
		return err
	}
	flaky, declined := sent[1], sent[len(sent)-1]
	r, err := q.NewReceiver(queue.ReceiverConfig{Concurrency: 1, MinBackoff: time.Millisecond, Once: true})
	if err != nil {
		return err
	}
	handler := payments.Handler(func(ctx context.Context, msg *queue.Delivery, p payment) error {
		if p == declined {
			d.say("  order %d: the card is declined, so the message becomes a dead letter", p.OrderID)
			return queue.Permanent(errors.New("card declined"))
		}
		_, err := d.Env.Spanner.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			if err := msg.AckTx(ctx, tx); err != nil {
				return err
			}
			err := tx.BufferWrite([]*spanner.Mutation{spanner.Insert("Payments", []string{"OrderID", "Cents"}, []any{p.OrderID, p.Cents})})
			if p == flaky && msg.Attempt == 1 {
				d.say("  order %d: the first attempt fails half way, and rolls back", p.OrderID)
				return errors.New("the bank did not answer")
			}
			return err
		})
		if p == flaky && err == nil {
			d.say("  order %d: attempt %d succeeds", p.OrderID, msg.Attempt)
		}
		return err
	})
	d.say("A worker records each payment and acknowledges its message in one transaction.")
	// Once ends while a retry is still backing off, so go on until nothing is left.
	for pending := int64(1); pending > 0; {
		runErr := r.Run(ctx, handler)
		stats, err := q.Stats(ctx)
		if err := errors.Join(runErr, err); err != nil {
			return err
		}
		pending = stats.Pending()
	}
	d.checks = append(d.checks,
		func(ctx context.Context) (check, error) { return d.checkPayments(ctx, sent[:len(sent)-1]) },
		func(ctx context.Context) (check, error) { return checkDeadLetters(ctx, q, declined) })
	return nil
}

// checkOut writes some orders, each with its message, and returns the payments
// that were committed.
func (d *demo) checkOut(ctx context.Context, payments *queue.Typed[payment]) (sent []payment, err error) {
	errOutOfStock := errors.New("out of stock")
	for i := range 10 {
		o := d.shop.next()
		p := payment{OrderID: o.ID, Cents: o.Cents}
		_, err := d.Env.Spanner.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			err := errors.Join(tx.BufferWrite([]*spanner.Mutation{o.write()}),
				payments.SendTx(ctx, tx, queue.Item[payment]{Value: p, Key: fmt.Sprint("order-", o.ID), Group: o.Customer}))
			if err == nil && i == 4 {
				return errOutOfStock
			}
			return err
		})
		if errors.Is(err, errOutOfStock) {
			continue
		} else if err != nil {
			return nil, err
		}
		d.shop.note(o)
		sent = append(sent, p)
	}
	d.say("10 checkouts each write an order and send a message. One rolls back, and so does its message.")
	return sent, nil
}

func (d *demo) checkPayments(ctx context.Context, want []payment) (check, error) {
	var got []payment
	err := d.Env.Spanner.Single().Read(ctx, "Payments", spanner.AllKeys(), []string{"OrderID", "Cents"}).Do(func(r *spanner.Row) error {
		got = append(got, payment{})
		return r.ToStruct(&got[len(got)-1])
	})
	return compare("payments were taken exactly once", want, got), err
}

func checkDeadLetters(ctx context.Context, q *queue.Queue, declined payment) (check, error) {
	var got []string
	for letter, err := range q.DeadLetters(ctx) {
		if err != nil {
			return check{}, err
		}
		got = append(got, letter.Key+": "+letter.LastError)
	}
	return compare("declined payment is kept as a dead letter", []string{fmt.Sprint("order-", declined.OrderID, ": card declined")}, got), nil
}
