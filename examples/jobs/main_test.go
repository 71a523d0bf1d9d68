package main

import (
	"context"
	"runtime"
	"testing"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/queuetest"
)

func Example() {
	main()
	// Output:
	// to customer-7: Your receipt for order-1
	// order-2 is dead: there is nothing to charge
	// cart/customer-9 is delayed
}

func TestAChargeSendsAReceipt(t *testing.T) {
	env := speztest.New(t, speztest.Config{DDL: schema})
	s := &shop{db: env.Spanner, mail: queuetest.New(t, env, "mail")}
	if err := queuetest.Work(t, env, charge, Order{ID: "order-1", Customer: "customer-7", Cents: 5}, s.charge); err != nil {
		t.Fatal(err)
	}
	queuetest.RequireSent(t, s.mail, email, Email{To: "customer-7", Subject: "Your receipt for order-1"})

	other := &failing{TB: t, failed: make(chan bool, 1)}
	go func() {
		defer close(other.failed)
		queuetest.RequireSent(other, s.mail, email, Email{To: "customer-8"})
	}()
	if !<-other.failed {
		t.Error("an email that was never sent passed for sent")
	}
}

func TestAFreeOrderFailsForGoodAndAReminderIsSent(t *testing.T) {
	env := speztest.New(t, speztest.Config{DDL: schema})
	s := &shop{db: env.Spanner, mail: queuetest.New(t, env, "mail")}
	err := queuetest.Work(t, env, charge, Order{}, func(ctx context.Context, d *queue.Delivery, o Order) error {
		if d.Key != "order-2" || d.Attempt != 5 || !d.LastAttempt {
			t.Errorf("%+v", d)
		}
		return s.charge(ctx, d, o)
	}, queuetest.Attempt{Key: "order-2", Number: 5, Last: true})
	if !queue.IsPermanent(err) {
		t.Error(err)
	}

	if err := s.cartChanged(t.Context(), "customer-9"); err != nil {
		t.Fatal(err)
	}
	job, err := queuetest.Run(t, s.mail, "cart/customer-9", email, func(_ context.Context, d *queue.Delivery, e Email) error {
		return d.SetResult([]byte(e.To))
	})
	if err != nil || job.State != queue.StateFinished || string(job.Result) != "customer-9" {
		t.Errorf("%+v, %v", job, err)
	}
}

// failing notes that a test would have ended.
type failing struct {
	testing.TB
	failed chan bool
}

func (f *failing) Fatalf(string, ...any) {
	f.failed <- true
	runtime.Goexit()
}
