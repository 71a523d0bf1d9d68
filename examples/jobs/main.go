// Jobs is a shop's background work: it charges each order, sends a receipt, reminds
// a customer of a forgotten cart, and has a report made each morning.
//
// It runs on the local stack, and needs only the Spanner emulator:
//
//	go run ./examples/jobs
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

var schema = []string{"CREATE TABLE Orders (ID STRING(MAX) NOT NULL, Status STRING(MAX) NOT NULL) PRIMARY KEY (ID)"}

// Order and Email are the jobs' payloads.
type (
	Order struct {
		ID, Customer string
		Cents        int
	}
	Email struct{ To, Subject string }
)

var (
	charge = queue.Kind[Order]{Name: "charge"}
	email  = queue.Kind[Email]{Name: "email"}
	report = queue.Kind[struct{}]{Name: "report"}
)

type shop struct {
	db           *spanner.Client
	urgent, mail *queue.Queue
}

// checkout records an order and asks for it to be charged: both or neither.
func (s *shop) checkout(ctx context.Context, o Order) error {
	_, err := s.db.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return errors.Join(setStatus(tx, o.ID, "placed"), charge.SendTx(ctx, tx, s.urgent, o, queue.Message{Key: o.ID}))
	})
	return err
}

// charge marks the order, sends the next job and ends its own, all in one transaction.
func (s *shop) charge(ctx context.Context, d *queue.Delivery, o Order) error {
	if o.Cents <= 0 {
		return queue.Permanent(errors.New("there is nothing to charge"))
	}
	receipt := Email{To: o.Customer, Subject: "Your receipt for " + o.ID}
	_, err := s.db.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return errors.Join(d.AckTx(ctx, tx), setStatus(tx, o.ID, "paid"), email.SendTx(ctx, tx, s.mail, receipt))
	})
	return err
}

// cartChanged puts the reminder off until the cart has been left alone for an hour, and allows one a week.
func (s *shop) cartChanged(ctx context.Context, customer string) error {
	return email.Send(ctx, s.mail, Email{To: customer, Subject: "You left something in your cart"}, queue.Message{
		Key: "cart/" + customer, Delay: time.Hour, IfExists: queue.IfExistsReplace, UniqueFor: 7 * 24 * time.Hour,
	})
}

func setStatus(tx *spanner.ReadWriteTransaction, id, status string) error {
	return tx.BufferWrite([]*spanner.Mutation{spanner.InsertOrUpdate("Orders", []string{"ID", "Status"}, []any{id, status})})
}

func sendEmail(_ context.Context, _ *queue.Delivery, e Email) error {
	fmt.Printf("to %s: %s\n", e.To, e.Subject)
	return nil
}

func makeReport(_ context.Context, d *queue.Delivery, _ struct{}) error {
	fmt.Println("the report for", d.Attributes[queue.AttrScheduledAt])
	return nil
}

func timed(next queue.Handler) queue.Handler {
	return func(ctx context.Context, d *queue.Delivery) error {
		defer func(began time.Time) { log.Println(d.Kind, "took", time.Since(began)) }(time.Now())
		return next(ctx, d)
	}
}

// work handles jobs until ctx ends, or with once until none is due.
func (s *shop) work(ctx context.Context, once bool) error {
	w, err := queue.NewWorker(queue.WorkerConfig{
		Queues:     []queue.Weighted{{Queue: s.urgent, Weight: 4}, {Queue: s.mail, Weight: 1}},
		Middleware: []func(queue.Handler) queue.Handler{timed},
		Receiver:   queue.ReceiverConfig{Concurrency: 20, Once: once},
	})
	if err != nil {
		return err
	}
	queue.Handle(w, charge, queue.KindConfig{MaxAttempts: 5, Timeout: 30 * time.Second}, s.charge)
	queue.Handle(w, email, queue.KindConfig{}, sendEmail)
	queue.Handle(w, report, queue.KindConfig{Concurrency: 1, Timeout: time.Hour}, makeReport)
	return w.Run(ctx)
}

// configure is safe to call at each start.
func (s *shop) configure(ctx context.Context) error {
	err := s.mail.Schedule(ctx, queue.Schedule{
		Key: "morning-report", Cron: "0 6 * * MON-FRI", TimeZone: "Europe/Berlin",
		Kind: report.Name, Payload: []byte("{}"),
	})
	if err != nil {
		return err
	}
	return s.mail.UpdateControls(ctx, func(c *queue.Controls) {
		c.Rate, c.Per, c.InFlight = 600, time.Minute, 5
		c.Keep = 24 * time.Hour
	})
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func open(ctx context.Context, env *speztest.Env, name string) (*queue.Queue, error) {
	if err := queue.Create(ctx, env.Admin, env.Spanner, name); err != nil {
		return nil, err
	}
	return queue.New(queue.Config{Client: env.Spanner, Name: name})
}

func run(ctx context.Context) error {
	env, err := speztest.Start(ctx, speztest.Config{DDL: schema})
	if err != nil {
		return err
	}
	defer env.Close()
	s := &shop{db: env.Spanner}
	if s.urgent, err = open(ctx, env, "urgent"); err != nil {
		return err
	}
	if s.mail, err = open(ctx, env, "mail"); err != nil {
		return err
	}
	err = errors.Join(
		s.configure(ctx),
		s.checkout(ctx, Order{ID: "order-1", Customer: "customer-7", Cents: 1999}),
		s.checkout(ctx, Order{ID: "order-2", Customer: "customer-8"}),
		s.cartChanged(ctx, "customer-9"), s.cartChanged(ctx, "customer-9"),
		// With Once, each queue ends when it has nothing due, so the receipt may need a second run.
		s.work(ctx, true), s.work(ctx, true),
	)
	if err != nil {
		return err
	}
	failed, err1 := s.urgent.Get(ctx, "order-2")
	reminder, err2 := s.mail.Get(ctx, "cart/customer-9")
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	fmt.Println(failed.Key, "is", failed.State+":", failed.Errors[0].Error)
	fmt.Println(reminder.Key, "is", reminder.State)
	return nil
}
