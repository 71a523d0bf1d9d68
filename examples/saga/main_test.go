package main

import (
	"strings"
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/queuetest"
)

func Example() {
	main()
	// Output: order-7 is shipped as Z-1
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheLastLampIsSoldOnlyOnce(t *testing.T) {
	env, ctx := speztest.New(t, speztest.Config{DDL: schema}), t.Context()
	q := queuetest.New(t, env, "orders")
	w, err := newWorker(q)
	check(t, err)
	_, err = env.Spanner.Apply(ctx, []*spanner.Mutation{stock("lamp", 1)})
	check(t, err)

	check(t, checkout.Start(ctx, q, "order-1", Order{Item: "lamp"}))
	outcome, err := queuetest.Finish(t, q, w, checkout, "order-1") // three days pass at once
	if outcome != "refunded" {
		t.Errorf("with no parcel, the order is %q: %v", outcome, err)
	}

	check(t, checkout.Start(ctx, q, "order-2", Order{Item: "lamp", Card: "expired"}))
	if outcome, err := queuetest.Finish(t, q, w, checkout, "order-2"); outcome != "declined" {
		t.Errorf("with a bad card, the order is %q: %v", outcome, err)
	}

	check(t, checkout.Start(ctx, q, "order-3", Order{Item: "lamp"}))
	queuetest.UntilAsleep(t, q, w, "order-3")
	check(t, checkout.Start(ctx, q, "order-4", Order{Item: "lamp"}))
	if _, err := queuetest.Finish(t, q, w, checkout, "order-4"); err == nil || !strings.Contains(err.Error(), "sold out") {
		t.Errorf("an order for a lamp that is reserved ends with %v", err)
	}
	check(t, workflow.Signal(ctx, q, "order-3", "shipped", Parcel{Tracking: "Z-2"}))
	if outcome, err := queuetest.Finish(t, q, w, checkout, "order-3"); outcome != "shipped as Z-2" {
		t.Errorf("with a parcel, the order is %q: %v", outcome, err)
	}
}
