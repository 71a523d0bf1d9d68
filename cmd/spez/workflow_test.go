package main

import (
	"context"
	"testing"
	"time"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest/queuetest"
)

func TestAnOperatorSeesAndSignalsARun(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	q, order := queuetest.New(t, s.stack, "orders"), workflow.Kind[int, string]{Name: "order"}
	w, err := queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: q}}})
	check(t, err)
	workflow.Handle(w, order, queue.KindConfig{}, func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
		if _, err := workflow.Step(ctx, r, "charge", func(context.Context, string) (int, error) { return 1999, nil }); err != nil {
			return "", err
		}
		return workflow.Await[string](ctx, r, "shipped", time.Hour)
	})
	check(t, order.Start(t.Context(), q, "order-7", 0))
	queuetest.UntilAsleep(t, q, w, "order-7")
	wantAll(t, s.ok("queue", "get", "orders", "order-7"),
		`"name":"charge"`, `"result":1999`, `"name":"shipped","kind":"await","state":"waiting"`, `"deadline"`)
	wantAll(t, s.ok("queue", "signal-sql", "orders"), "INSERT OR IGNORE INTO `orders`", "@signal")

	s.fails(2, "queue", "signal", "orders", "order-7", "shipped", "--payload", "Z-1").says("not JSON")
	wantAll(t, s.ok("queue", "signal", "orders", "order-8", "shipped"), "no run has that key")
	s.ok("queue", "signal", "orders", "order-7", "shipped", "--payload", `"Z-1"`)
	s.fails(1, "queue", "signal", "orders", "order-7", "shipped").says("already")
	if got, err := queuetest.Finish(t, q, w, order, "order-7"); got != "Z-1" {
		t.Errorf("the result is %q: %v", got, err)
	}
	s.fails(1, "queue", "signal", "orders", "order-7", "other").says("too late")
}
