package monitor

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/document"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// checkShaping warns of what a table's shaping cannot promise. The view may be nil.
func checkShaping(t *tableplan.Table, view *state.View, found *findings) {
	if t.Streaming && t.Ordering != nil {
		found.warn(t.Name, "scan the table if rows must keep their order among themselves",
			"a change stream orders only each row's own changes, whatever orderingColumns says")
	}
	if !t.Streaming && t.Filter.Bind != nil {
		found.warn(t.Name, "set changeStream if consumers must hear of such rows", "a scan sends nothing for a row that stops matching the filter")
	}
	if view == nil {
		return
	}
	if rival, ok := view.Rivals(map[string]string{t.ID: t.Fingerprint()})[t.ID]; ok {
		found.warn(t.Name, "give all replicas the same settings",
			"replica %s would send other rows or columns than these settings, and beside it none sends the table", rival.ID)
	}
}

// Rows reads a table in key order, and calls each for every row, with its item if shaping keeps it.
// At [catalog.Latest] the items are those of a snapshot or a backfill. At any other time they are a snapshot's.
func (f *Feed) Rows(ctx context.Context, p *tableplan.Plan, at time.Time, each func(it delivery.Item, keep bool) error) error {
	txn := f.Catalog.Client.Single().WithTimestampBound(catalog.Bound(at))
	open := reading.Request{Tag: "spez-check", Priority: f.Catalog.Priority}.InRange(p, nil, nil)
	if p.Embeds != nil {
		return f.documents(ctx, document.Reader{Plan: p, At: at}, each)
	}
	var row []*structpb.Value
	return reading.Rows(ctx, txn, open, f.Catalog.Timeout, func(found *spanner.Row) (err error) {
		row = reading.Values(row, found)
		c := tableplan.Change{Op: event.Snapshot}
		if c.Time, err = txn.Timestamp(); err != nil {
			return err
		}
		if !p.Table.Streaming && at.IsZero() {
			c.Op = event.Upsert
			if c.Time, err = p.CommitTime(row); err != nil {
				return err
			}
		}
		it, _, keep := p.Encode(make([]byte, 0, 256), row, c)
		return each(it, keep)
	})
}

// documents is [Feed.Rows] for a table that embeds others.
func (f *Feed) documents(ctx context.Context, r document.Reader, each func(it delivery.Item, keep bool) error) (err error) {
	if r.At.IsZero() {
		if r.At, err = f.Catalog.Now(ctx); err != nil {
			return err
		}
	}
	for doc, err := range r.InRange(ctx, nil, nil) {
		if err == nil {
			it, _, keep := r.Plan.Encode(nil, doc.Row, doc.Change(event.Snapshot, r.At))
			err = each(it, keep)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
