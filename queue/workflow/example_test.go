package workflow_test

import (
	"context"
	"fmt"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest"
)

// A run waits for a parcel, and then has a label printed for each of its boxes.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	env := must(speztest.Start(ctx, speztest.Config{DDL: must(queue.DDL(0, "jobs"))}))
	defer env.Close()
	q := must(queue.New(queue.Config{Client: env.Spanner, Name: "jobs"}))
	w := must(queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: q}}}))

	ship, printLabel := workflow.Kind[string, []string]{Name: "ship"}, workflow.Kind[string, string]{Name: "label"}
	workflow.Handle(w, ship, queue.KindConfig{}, func(ctx context.Context, r *workflow.Run, _ string) ([]string, error) {
		boxes, err := workflow.Await[[]string](ctx, r, "packed", 3*days)
		if err != nil {
			return nil, err
		}
		return workflow.All(ctx, r, "labels", printLabel, boxes)
	})
	workflow.Handle(w, printLabel, queue.KindConfig{}, func(ctx context.Context, r *workflow.Run, box string) (string, error) {
		return workflow.Step(ctx, r, "print", func(context.Context, string) (string, error) { return "label of " + box, nil })
	})
	stopped := make(chan error)
	go func() { stopped <- w.Run(ctx) }()

	must(0, ship.Start(ctx, q, "order-7", "lamp"))
	must(0, workflow.Signal(ctx, q, "order-7", "packed", []string{"base", "shade"}))
	fmt.Println(ship.Result(ctx, q, "order-7"))
	stop()
	must(0, <-stopped)
	// Output: [label of base label of shade] <nil>
}
