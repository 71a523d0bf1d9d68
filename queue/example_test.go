package queue_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// localQueue makes a queue on the local stack.
func localQueue(ctx context.Context) (*queue.Queue, *speztest.Env) {
	env, err := speztest.Start(ctx, speztest.Config{DDL: []string{"CREATE TABLE Greetings (Text STRING(MAX)) PRIMARY KEY (Text)"}})
	check(err)
	check(queue.Create(ctx, env.Admin, env.Spanner, "jobs"))
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: "jobs", Logger: slog.New(slog.DiscardHandler)})
	check(err)
	return q, env
}

func Example() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()

	// The message is sent if and only if this transaction commits.
	_, err := env.Spanner.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return q.SendTx(ctx, tx, queue.Message{Key: "greet-1", Payload: []byte("hello")})
	})
	check(err)

	r, err := q.NewReceiver(queue.ReceiverConfig{Once: true})
	check(err)
	check(r.Run(ctx, func(ctx context.Context, d *queue.Delivery) error {
		fmt.Printf("%s: %s\n", d.Key, d.Payload)
		// The row is written exactly once, however often the message comes.
		_, err := env.Spanner.ReadWriteTransaction(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			if err := d.AckTx(ctx, tx); err != nil {
				return err
			}
			return tx.BufferWrite([]*spanner.Mutation{spanner.Insert("Greetings", []string{"Text"}, []any{string(d.Payload)})})
		})
		return err
	}))
	// Output: greet-1: hello
}

func ExampleQueue_IsDuplicate() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()

	for range 2 {
		ms, err := q.Mutations(ctx, queue.Message{Key: "remind-7", Delay: 24 * time.Hour})
		check(err)
		_, err = env.Spanner.Apply(ctx, ms)
		fmt.Println("already scheduled:", q.IsDuplicate(err))
	}
	n, err := q.Cancel(ctx, "remind-7")
	fmt.Println("cancelled:", n, err)
	// Output:
	// already scheduled: false
	// already scheduled: true
	// cancelled: 1 <nil>
}

func ExampleReceiver_Claim() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()
	check(q.Send(ctx, queue.Message{Key: "open", Group: "account-1"}, queue.Message{Key: "deposit", Group: "account-1"}))

	r, err := q.NewReceiver(queue.ReceiverConfig{})
	check(err)
	for {
		ds, err := r.Claim(ctx, 100)
		check(err)
		if len(ds) == 0 {
			break
		}
		fmt.Println(len(ds), "claimed:", ds[0].Key)
		check(r.Ack(ctx, ds...))
	}
	// Output:
	// 1 claimed: open
	// 1 claimed: deposit
}

func ExampleTyped_BatchHandler() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()

	type Charge struct{ Cents int }
	charges := queue.NewTyped(q, queue.JSON[Charge]())
	check(charges.Send(ctx, queue.Item[Charge]{Key: "a", Value: Charge{500}}, queue.Item[Charge]{Key: "b", Value: Charge{-1}}))

	r, err := q.NewReceiver(queue.ReceiverConfig{Once: true})
	check(err)
	check(r.RunBatch(ctx, charges.BatchHandler(func(_ context.Context, ds []*queue.Delivery, values []Charge) error {
		for i, c := range values {
			if c.Cents < 0 {
				ds[i].Fail(queue.Permanent(errors.New("negative amount")))
			}
		}
		return nil // acknowledges the others
	})))

	for letter, err := range q.DeadLetters(ctx) {
		check(err)
		fmt.Println(letter.Key, "is dead:", letter.LastError)
	}
	// Output: b is dead: negative amount
}

func ExampleWorker() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()

	greet := queue.Kind[string]{Name: "greet"}
	job, err := greet.Message("world")
	check(err)
	check(q.Send(ctx, job))

	w, err := queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: q}}, Receiver: queue.ReceiverConfig{Once: true}})
	check(err)
	queue.Handle(w, greet, queue.KindConfig{MaxAttempts: 3}, func(_ context.Context, _ *queue.Delivery, name string) error {
		fmt.Println("hello,", name)
		return nil
	})
	check(w.Run(ctx))
	// Output: hello, world
}

func ExampleQueue_Enqueue() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()

	for range 2 {
		sent, err := q.Enqueue(ctx, queue.Message{Key: "welcome-7", IfExists: queue.IfExistsSkip, UniqueFor: 24 * time.Hour})
		check(err)
		fmt.Println(sent[0].Key, sent[0].New)
	}
	// Output:
	// welcome-7 true
	// welcome-7 false
}

func ExampleQueue_Schedule() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()

	check(q.Schedule(ctx, queue.Schedule{Key: "report", Cron: "30 6 * * MON", Kind: "report"}))
	all, err := q.Schedules(ctx)
	check(err)
	fmt.Println(all[0].Key, all[0].Next.Format("Monday 15:04"))
	// Output: report Monday 06:30
}

func ExampleQueue_UpdateControls() {
	ctx := context.Background()
	q, env := localQueue(ctx)
	defer env.Close()

	check(q.UpdateControls(ctx, func(c *queue.Controls) { c.InFlight = 1 }))
	check(q.Send(ctx, queue.Message{Key: "first"}, queue.Message{Key: "second"}))
	r, err := q.NewReceiver(queue.ReceiverConfig{Name: "till 3"})
	check(err)
	_, err = r.Claim(ctx, 10)
	check(err)

	held, _, err := q.List(ctx, queue.ListOptions{State: queue.StateInFlight})
	check(err)
	for _, job := range held {
		fmt.Println(job.Worker, "holds", job.Key)
	}
	// Output: till 3 holds first
}
