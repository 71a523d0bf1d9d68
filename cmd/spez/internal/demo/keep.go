package demo

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/queue"
)

var catalogDDL = []string{
	`CREATE TABLE Stock (ID INT64 NOT NULL, Units INT64, Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`,
	`CREATE TABLE Reviews (ID INT64 NOT NULL, Stars FLOAT64, Photo BYTES(MAX), Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`,
}

func review(id int, stars float64, photo []byte) *spanner.Mutation {
	return spanner.InsertOrUpdate("Reviews", []string{"ID", "Stars", "Photo", "Timestamp"},
		[]any{id, stars, photo, spanner.CommitTimestamp})
}

// keep serves the console, and gives it something to show until ctx ends.
func (d *demo) keep(ctx context.Context) error {
	d.scanned.close()
	d.changes.close()
	d.shop.ledger = nil
	fmt.Fprintf(d.Out, "\nThe shop goes on taking orders, and gets a third feed, with two replicas.\n")
	charges, err := d.keepCharging(ctx)
	if err == nil {
		err = d.serveConsole(ctx)
	}
	for i := 0; err == nil && gax.Sleep(ctx, 500*time.Millisecond) == nil; i++ {
		err = d.trade(ctx, i, charges)
	}
	if cause := context.Cause(ctx); cause == nil {
		return err
	} else if !errors.Is(cause, context.Canceled) {
		return cause
	}
	return nil
}

func (d *demo) serveConsole(ctx context.Context) error {
	const settings = " --feed-name catalog --table-name Stock,Reviews"
	token := rand.Text()
	d.more = []string{"SPEZ_ADMIN_TOKEN=" + token}
	if err := d.Env.ApplyDDL(ctx, catalogDDL...); err != nil {
		return err
	}
	// In JSON this photo is larger than Pub/Sub takes, so its row is rejected.
	if _, err := d.Env.Spanner.Apply(ctx, []*spanner.Mutation{review(0, 5, make([]byte, 2<<20))}); err != nil {
		return err
	}
	err := d.run(ctx, "setup"+settings)
	var last *process
	for _, args := range []string{"run --replica-name east", "run --replica-name west", "console"} {
		if err == nil {
			last, err = d.serve(ctx, args+settings)
		}
	}
	if err == nil {
		err = d.await(ctx, "the console", func() bool { return last.statusPage() != "" })
	}
	if err != nil {
		return err
	}
	d.say("The console, signed in: %s#token=%s", last.statusPage(), token)
	d.say("It has a rejected row and a dead letter for you to settle.")
	d.say("To look around from another shell:\n")
	for _, pair := range d.environ() {
		if !strings.HasPrefix(pair, "GCE_METADATA_HOST=") { // a trap for tests, which would mislead other tools
			d.say("  export %s", pair)
		}
	}
	d.say("  spez status; spez feeds list; spez queue dead charges; spez tail\n")
	d.say("Stop with Ctrl-C.")
	return nil
}

// keepCharging runs a worker whose bank is sometimes away.
func (d *demo) keepCharging(ctx context.Context) (*queue.Typed[payment], error) {
	q, err := queue.New(queue.Config{Client: d.Env.Spanner, Name: "charges", Logger: quiet})
	if err != nil {
		return nil, err
	}
	r, err := q.NewReceiver(queue.ReceiverConfig{MinBackoff: 30 * time.Second})
	if err != nil {
		return nil, err
	}
	charges := queue.NewTyped(q, queue.JSON[payment]())
	d.background(ctx, func(ctx context.Context) error {
		return r.Run(ctx, charges.Handler(func(ctx context.Context, msg *queue.Delivery, p payment) error {
			if p.OrderID%5 == 1 && msg.Attempt == 1 {
				return errors.New("the bank did not answer")
			}
			return gax.Sleep(ctx, time.Second)
		}))
	})
	return charges, q.Schedule(ctx, queue.Schedule{Key: "subscriptions", Cron: "@every 1m", Payload: []byte("{}")})
}

// trade makes the shop's i-th round of writes, which come in waves.
func (d *demo) trade(ctx context.Context, i int, charges *queue.Typed[payment]) error {
	wave := func(most, period float64) int { return 1 + int(most*(1+math.Sin(float64(i)/period))/2) }
	writes := []*spanner.Mutation{review(1+i%100, float64(1+i%5), nil)}
	for id := range wave(40, 9) {
		writes = append(writes, spanner.InsertOrUpdate("Stock", []string{"ID", "Units", "Timestamp"}, []any{id, i, spanner.CommitTimestamp}))
	}
	if _, err := d.Env.Spanner.Apply(ctx, writes); err != nil {
		return err
	} else if err := d.shop.sell(ctx, wave(6, 14)); err != nil {
		return err
	}
	return charges.Send(ctx, queue.Item[payment]{Key: fmt.Sprint("order-", d.shop.lastID), Value: payment{OrderID: d.shop.lastID, Cents: 500}})
}
