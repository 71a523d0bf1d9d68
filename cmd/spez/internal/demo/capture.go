package demo

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
)

// consume records a source's events until the demo ends.
func (d *demo) consume(ctx context.Context, source consumer.Source) (*eventLog, error) {
	c, err := consumer.New(consumer.Config{Source: source, PollInterval: 100 * time.Millisecond, Logger: quiet})
	if err != nil {
		return nil, err
	}
	log := new(eventLog)
	d.background(ctx, func(ctx context.Context) error { return c.Run(ctx, consumer.Typed(log.record)) })
	return log, nil
}

func (d *demo) show(changes []change) {
	for _, c := range changes {
		row, _ := json.Marshal(c.row) // numbers and strings cannot fail
		d.say("  %-8s  %s", c.op, row)
	}
}

// lowest returns the changes to the n orders with the lowest IDs.
func lowest(all []change, n int) []change {
	return slices.SortedStableFunc(slices.Values(all), func(a, b change) int { return int(a.row.ID - b.row.ID) })[:min(n, len(all))]
}

func (d *demo) scanTable(ctx context.Context) (err error) {
	d.shop.ledger = map[int64]order{}
	if err := d.Env.ApplyDDL(ctx, shopDDL...); err != nil {
		return err
	}
	if err := d.shop.sell(ctx, 200); err != nil {
		return err
	}
	d.say("The table Orders has %d rows.", len(d.shop.ledger))
	if err := d.run(ctx, "setup --table-name Orders"); err != nil {
		return err
	}
	for _, subscription := range []string{"shop", "archive"} {
		if err := d.Env.Subscribe(ctx, "Orders", subscription); err != nil {
			return err
		}
	}
	if d.scanned, err = d.consume(ctx, consumer.Subscription(d.Env.PubSub, "shop")); err != nil {
		return err
	}
	if d.scan, err = d.serve(ctx, "run --table-name Orders"); err != nil {
		return err
	}
	err = d.await(ctx, "the orders", func() bool { return d.scanned.shows(d.shop.ledger) })
	d.say("A subscriber has decoded %d Avro events:", len(distinct(d.scanned.changes())))
	d.show(lowest(d.scanned.changes(), 3))
	return err
}

func (d *demo) crash(ctx context.Context) (err error) {
	before := len(d.shop.ledger)
	for i := range 8 {
		if i == 4 {
			// Strike just after it has published, and so likely before it has stored its position.
			if err := d.await(ctx, "new orders", func() bool { return len(fold(d.scanned.changes())) > before }); err != nil {
				return err
			}
			d.say("$ kill -9 %d    # while orders come in", d.scan.cmd.Process.Pid)
			d.scan.kill()
		}
		if err := d.shop.sell(ctx, 25); err != nil {
			return err
		}
	}
	d.say("%d orders are written and not yet delivered.", len(d.shop.ledger)-len(fold(d.scanned.changes())))
	if d.scan, err = d.serve(ctx, "run --table-name Orders"); err != nil {
		return err
	}
	d.say("The new poller waits out the dead one's lease, and goes on from its position.")
	err = d.await(ctx, "the orders", func() bool { return d.scanned.shows(d.shop.ledger) })
	all := d.scanned.changes()
	d.say("%d orders have arrived. %d came twice, each with the same spez_id.", len(fold(all)), len(all)-len(distinct(all)))

	want, got := maps.Clone(d.shop.ledger), fold(all)
	d.checks = append(d.checks, func(context.Context) (check, error) {
		return compare("orders reached Pub/Sub unaltered, through a crash", slices.Collect(maps.Values(want)), slices.Collect(maps.Values(got))), nil
	})
	return err
}

func (d *demo) followStream(ctx context.Context) (err error) {
	const settings = " --feed-name live --change-stream changes --snapshot --publish-to-pubsub=false"
	if err := d.run(ctx, "setup"+settings); err != nil {
		return err
	}
	if _, err := d.serve(ctx, "run"+settings); err != nil {
		return err
	}
	if d.changes, err = d.consume(ctx, consumer.Queue(d.Env.Spanner, "Orders_queue")); err != nil {
		return err
	}
	if err := d.await(ctx, "the snapshot", func() bool { return d.changes.shows(d.shop.ledger) }); err != nil {
		return err
	}
	var want []string
	for _, o := range d.shop.ledger {
		want = append(want, fmt.Sprint(event.Snapshot, o))
	}
	snapshot := d.changes.changes()
	d.say("First come the %d rows that exist:", len(snapshot))
	d.show(lowest(snapshot, 2))

	added, discounted := d.shop.next(), d.shop.ledger[2]
	discounted.Cents /= 2
	if _, err := d.Env.Spanner.Apply(ctx, []*spanner.Mutation{added.write(), discounted.write(), spanner.Delete("Orders", spanner.Key{3})}); err != nil {
		return err
	}
	d.shop.note(added, discounted)
	delete(d.shop.ledger, 3)
	want = append(want, fmt.Sprint(event.Insert, added), fmt.Sprint(event.Update, discounted), fmt.Sprint(event.Delete, order{ID: 3}))
	err = d.await(ctx, "the changes", func() bool { return d.changes.shows(d.shop.ledger) })
	d.say("Then every change, with the deletes that a scan cannot see:")
	d.show(lowest(d.changes.changes()[len(snapshot):], 3))

	d.checks = append(d.checks, func(context.Context) (check, error) {
		var got []string
		for _, c := range d.changes.changes() {
			got = append(got, fmt.Sprint(c.op, c.row))
		}
		return compare("snapshot rows and changes came through the queue, once each", want, got), nil
	})
	return err
}
