package demo

import (
	"context"
	"encoding/json"
	"sync"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
)

var documentsDDL = []string{
	`CREATE TABLE Customers (Name STRING(MAX) NOT NULL, City STRING(MAX)) PRIMARY KEY (Name)`,
	`CREATE INDEX OrdersByCustomer ON Orders (Customer)`,
	`CREATE CHANGE STREAM documents FOR Orders, Customers OPTIONS (value_capture_type = 'NEW_ROW_AND_OLD_VALUES')`,
}

// delivery is what a courier wants to know of an order.
type delivery struct {
	ID    int64
	Buyer struct{ City string }
}

// sendDocuments changes one customer, and expects each of that customer's orders as a whole document.
func (d *demo) sendDocuments(ctx context.Context) error {
	if err := d.Env.ApplyDDL(ctx, documentsDDL...); err != nil {
		return err
	}
	var mu sync.Mutex
	var got, want []delivery
	p, err := poller.New(poller.Config{
		Source: d.Env.Spanner, Feed: "documents", ChangeStream: "documents", Once: true, Logger: quiet,
		Tables: []poller.Table{{Name: "Orders", Format: event.Plain, IncludeColumns: []string{"Item"}, Embed: []poller.Embed{
			{Name: "buyer", Table: "Customers", On: map[string]string{"Customer": "Name"}},
		}}},
		Sink: poller.SinkFunc(func(_ context.Context, b poller.Batch) error {
			mu.Lock()
			defer mu.Unlock()
			for _, e := range b.Events {
				if len(got) == 0 {
					d.say("%s  %s", e.Op, e.Data)
				}
				got = append(got, delivery{})
				if err := json.Unmarshal(e.Data, &got[len(got)-1]); err != nil {
					return poller.Permanent(err)
				}
			}
			return nil
		}),
	})
	if err != nil {
		return err
	}
	customer := d.shop.ledger[d.shop.lastID].Customer
	d.say("Orders now embed their customer. One row gives %s a city, and each of that customer's orders follows:", customer)
	move := spanner.Insert("Customers", []string{"Name", "City"}, []any{customer, "Lisbon"})
	if _, err := d.Env.Spanner.Apply(ctx, []*spanner.Mutation{move}); err != nil {
		return err
	}
	if err := p.Run(ctx); err != nil {
		return err
	}
	for id, o := range d.shop.ledger {
		if o.Customer == customer {
			want = append(want, delivery{ID: id, Buyer: struct{ City string }{"Lisbon"}})
		}
	}
	d.checks = append(d.checks, func(context.Context) (check, error) {
		return compare("orders sent as documents when their customer changed", want, got), nil
	})
	return p.Feed().Delete(ctx, poller.DeleteOptions{})
}
