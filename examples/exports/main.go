// Exports is a service that makes files for its customers. Each customer is a tenant, so one that asks for
// many keeps no other waiting. A caller can watch an export's progress and wait for its file.
//
// It runs on the local stack, and needs only the Spanner emulator:
//
//	go run ./examples/exports
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

var schema = []string{"CREATE TABLE Failures (Export STRING(MAX) NOT NULL, Reason STRING(MAX)) PRIMARY KEY (Export)"}

// Export is what a customer asks for.
type Export struct{ Pages int }

var export = queue.Kind[Export]{Name: "export"}

func request(ctx context.Context, q *queue.Queue, customer, id string, e Export) error {
	return export.Send(ctx, q, e, queue.Message{Key: customer + "/" + id, Tenant: customer})
}

func makeFile(ctx context.Context, d *queue.Delivery, e Export) error {
	if e.Pages == 0 {
		return queue.Permanent(errors.New("there is nothing to export"))
	}
	for page := range e.Pages {
		if err := d.SetProgress(ctx, fmt.Sprintf("page %d of %d", page+1, e.Pages)); err != nil {
			return err
		}
	}
	return d.SetResult([]byte("exports/" + d.Key + ".csv"))
}

func recordFailure(_ context.Context, tx *spanner.ReadWriteTransaction, d queue.DeadLetter) error {
	row := spanner.InsertOrUpdate("Failures", []string{"Export", "Reason"}, []any{d.Key, d.LastError})
	return tx.BufferWrite([]*spanner.Mutation{row})
}

func work(ctx context.Context, q *queue.Queue) error {
	err := q.UpdateControls(ctx, func(c *queue.Controls) { c.PerTenant = queue.Limit{Rate: 5, InFlight: 2} })
	if err != nil {
		return err
	}
	w, err := queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: q}}})
	if err != nil {
		return err
	}
	queue.Handle(w, export, queue.KindConfig{OnDead: recordFailure}, makeFile)
	return w.Run(ctx)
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
	if err := queue.Create(ctx, env.Admin, env.Spanner, "exports"); err != nil {
		return err
	}
	q, err := queue.New(queue.Config{Client: env.Spanner, Name: "exports"})
	for i := 0; i < 100 && err == nil; i++ { // at five a second, these take 20 seconds
		err = request(ctx, q, "large", fmt.Sprint(i), Export{Pages: 1})
	}
	if err != nil {
		return err
	}
	err = errors.Join(request(ctx, q, "small", "march", Export{Pages: 3}), request(ctx, q, "small", "april", Export{}))
	if err != nil {
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	workers, ctx := errgroup.WithContext(ctx)
	workers.Go(func() error { return work(ctx, q) })
	err = report(ctx, env.Spanner, q)
	stop()
	return errors.Join(err, workers.Wait())
}

func report(ctx context.Context, db *spanner.Client, q *queue.Queue) error {
	job, err := q.Wait(ctx, "small/march")
	if err != nil {
		return err
	}
	fmt.Printf("%s is %s: %s\n", job.Key, job.State, job.Result)

	if job, err = q.Wait(ctx, "small/april"); err != nil {
		return err
	}
	row, err := db.Single().ReadRow(ctx, "Failures", spanner.Key{job.Key}, []string{"Reason"})
	if err != nil {
		return err
	}
	fmt.Printf("%s is %s: %s\n", job.Key, job.State, row.ColumnValue(0).GetStringValue())

	waiting, err := q.Tenants(ctx)
	for _, tenant := range waiting {
		fmt.Println(tenant.Name, "still has exports waiting")
	}
	return err
}
