package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
)

// A saga charges, has two children pack, and waits for a parcel or refunds. Each of those is a line of the book.
const sagas, sagaBook = "sagas", "saga_steps"

var (
	// A saga's input says whether its parcel is promised, and so worth a wait without end.
	saga = workflow.Kind[bool, string]{Name: "saga"}
	pack = workflow.Kind[string, string]{Name: "pack"}
)

func book(ctx context.Context, r *workflow.Run, order, step string) (string, error) {
	return workflow.StepTx(ctx, r, step, func(_ context.Context, tx *spanner.ReadWriteTransaction) (string, error) {
		return step, finishHandling(tx, []*spanner.Mutation{note(sagaBook, 0, change{ID: order + " " + step})})
	})
}

func runSaga(ctx context.Context, r *workflow.Run, promised bool) (string, error) {
	time.Sleep(rand.N(lease / 4)) // long enough to be frozen in
	if _, err := book(ctx, r, r.Key(), "charge"); err != nil {
		return "", err
	}
	if _, err := workflow.All(ctx, r, "boxes", pack, []string{r.Key() + " base", r.Key() + " shade"}); err != nil {
		return "", err
	}
	timeout := lease
	if promised {
		timeout = 24 * time.Hour
	}
	_, err := workflow.Await[bool](ctx, r, "shipped", timeout)
	if errors.Is(err, workflow.ErrTimeout) {
		return book(ctx, r, r.Key(), "refund")
	} else if err != nil {
		return "", err
	}
	return book(ctx, r, r.Key(), "ship")
}

func (p *process) handleSagas(ctx context.Context) error {
	w, err := queue.NewWorker(queue.WorkerConfig{
		Queues: []queue.Weighted{{Queue: open(p.spanner, sagas)}},
		Receiver: queue.ReceiverConfig{
			Concurrency: 2, LeaseDuration: lease, PollInterval: pollInterval(), GracePeriod: gracePeriod(),
			MaxAttempts: queue.Unlimited, MinBackoff: 100 * time.Millisecond, MaxBackoff: time.Second,
		},
	})
	if err != nil {
		return err
	}
	workflow.Handle(w, saga, queue.KindConfig{}, runSaga)
	workflow.Handle(w, pack, queue.KindConfig{}, func(ctx context.Context, r *workflow.Run, box string) (string, error) {
		order, part, _ := strings.Cut(box, " ")
		return book(ctx, r, order, part)
	})
	return w.Run(ctx)
}

// orderSagas starts a saga every lease, and signals each two leases later, which is about when the timeout
// of one that is not promised runs out. Stopping it returns how many there were.
func (s *soak) orderSagas() (stop func() int) {
	ctx, q := s.t.Context(), open(s.Spanner, sagas)
	ordering, cancel := context.WithCancel(ctx)
	insist := func(f func() error) {
		for f() != nil && ctx.Err() == nil { // both are safe to repeat
		}
	}
	signal := func(n int) {
		if n >= 0 {
			insist(func() error { return workflow.Signal(ctx, q, fmt.Sprint("order", n), "shipped", true) })
		}
	}
	orders := make(chan int, 1)
	go func() {
		n := 0
		for ; gax.Sleep(ordering, lease) == nil; n++ {
			insist(func() error { return saga.Start(ctx, q, fmt.Sprint("order", n), n%2 == 0) })
			signal(n - 2)
		}
		signal(n - 2)
		signal(n - 1)
		orders <- n
	}()
	return func() int {
		cancel()
		return <-orders
	}
}

func (s *soak) checkSagas(orders int) {
	steps, refunds := map[string][]string{}, 0
	for _, c := range s.book(sagaBook) {
		order, step, _ := strings.Cut(c.ID, " ")
		steps[order] = append(steps[order], step)
	}
	for n := range orders {
		order := fmt.Sprint("order", n)
		ctx, cancel := context.WithTimeout(s.t.Context(), lease)
		end, err := saga.Result(ctx, open(s.Spanner, sagas), order)
		cancel()
		if end == "refund" {
			refunds++
		}
		got, want := slices.Sorted(slices.Values(steps[order])), slices.Sorted(slices.Values([]string{"charge", "base", "shade", end}))
		if err != nil || !slices.Equal(got, want) {
			s.t.Errorf("sagas: %s has the steps %v, and ended with %q: %v", order, got, end, err)
		}
	}
	s.t.Logf("%d sagas, %d of them refunded", orders, refunds)
}
