package poller

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/resend"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	previewRows    = 1000
	readBatchBytes = 1 << 20
)

var errEnough = errors.New("the sample is complete")

// Preview is what a table's settings make of a sample: its first 1,000 rows in key order.
type Preview struct {
	Schema *avro.Schema
	// Of the Rows that were read, so many would be Sent or Rejected. The rest would be dropped.
	Rows, Sent, Rejected int
	// Events and Rejects are the first of each.
	Events  []event.Event
	Rejects []Reject
}

// Preview returns up to limit of the events that a snapshot or a backfill of a table would send
// now. It sends nothing, and needs neither the state tables nor a sink.
func (p *Poller) Preview(ctx context.Context, table string, limit int) (Preview, error) {
	f, plan, err := p.planToEncode(ctx, table)
	if err != nil {
		return Preview{}, err
	}
	plan.Table.Target.Rows = false // the table is this call's own
	v := Preview{Schema: plan.Schema}
	err = f.Rows(ctx, plan, catalog.Latest, func(it delivery.Item, keep bool) error {
		switch v.Rows++; {
		case !keep:
		case it.Refusal == nil:
			if v.Sent++; v.Sent <= limit {
				v.Events = append(v.Events, it.Event)
			}
		default:
			if v.Rejected++; v.Rejected <= limit {
				v.Rejects = append(v.Rejects, Reject{Table: it.Event.Table, ID: it.Event.ID, Key: plan.KeyText(it.Key), CommitTime: it.Event.CommitTime, Reason: it.Refusal.Error()})
			}
		}
		if v.Rows == previewRows {
			return errEnough
		}
		return nil
	})
	if errors.Is(err, errEnough) {
		err = nil
	}
	return v, err
}

// Read calls each with what a copy of a table should hold as of a time: its rows, filtered and
// hashed, as snapshot events in key order. They are binary, unless the table's sink asks for [Batch.Rows].
// It sends nothing, and leaves out rows that its shaping would reject.
//
// It refuses settings that shape the table otherwise than the feed does, and a table with a [Table.When],
// whose copy depends on its history.
func (p *Poller) Read(ctx context.Context, table string, at time.Time, each func(Batch) error) error {
	_, plan, err := p.planToEncode(ctx, table)
	if err != nil {
		return err
	} else if plan.Table.When.Bind != nil {
		return fmt.Errorf("table %s has a condition on its changes, so its rows do not tell what a copy should hold", table)
	}
	f, err := p.wiring.whole(ctx)
	if err != nil {
		return err
	}
	view, err := f.Open(ctx)
	if err == nil {
		err = f.Settings.Check(view)
	}
	if err == nil {
		plan, err = resend.Plan(ctx, plan.Table, view, at)
	}
	if err != nil {
		return err
	}
	if plan.Table.Format != event.Raw {
		plan.Table.Format = event.Binary // JSON cannot hold every value. The table is this call's own.
	}
	b, bytes := Batch{Schema: plan.Schema}, 0
	err = f.Rows(ctx, plan, at, func(it delivery.Item, keep bool) (err error) {
		if keep && it.Refusal == nil {
			b.Events, bytes = append(b.Events, it.Event), bytes+it.Bytes()
			if it.Target.Rows {
				b.Rows, b.Keys = append(b.Rows, it.Row()), append(b.Keys, it.Key)
			}
		}
		if len(b.Events) == maxBatchSize || bytes >= readBatchBytes {
			err = each(b)
			b, bytes = Batch{Schema: plan.Schema}, 0
		}
		return err
	})
	if err != nil || len(b.Events) == 0 {
		return err
	}
	return each(b)
}

func (p *Poller) planToEncode(ctx context.Context, table string) (*monitor.Feed, *tableplan.Plan, error) {
	if err := p.wiring.requireHashKeys(); err != nil {
		return nil, nil, err
	}
	return p.plan(ctx, table)
}
