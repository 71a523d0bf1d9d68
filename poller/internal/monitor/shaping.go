package monitor

import (
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

var errEnough = errors.New("the sample is complete")

func mixedShaping(t *tableplan.Table, replica, rival string) error {
	return problem.New("give all replicas the same settings; until then, what is sent depends on which of them reads a row",
		"replicas %s and %s filter, hash or route table %s differently", replica, rival, t.Name)
}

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
	if s := view.History[t.ID].Shaping; view.Live(s.Replica) && s.Digest != t.Digest() {
		found.warn(t.Name, "give all replicas the same settings", "replica %s filters, hashes or routes the table otherwise than these settings do", s.Replica)
	}
}

// Sample reads a table's first rows as a snapshot or a backfill would, and calls each with
// the item of every one that shaping keeps. It returns how many it read.
func (f *Feed) Sample(ctx context.Context, p *tableplan.Plan, most int, each func(delivery.Item)) (rows int, err error) {
	txn := f.Catalog.Client.Single()
	open := reading.Request{Tag: "spez-check", Priority: f.Catalog.Priority}.InRange(p, nil, nil)
	err = reading.Rows(ctx, txn, open, f.Catalog.Timeout, func(found *spanner.Row) (err error) {
		row, c := reading.Values(nil, found), tableplan.Change{Op: event.Snapshot}
		if p.Table.Streaming {
			c.Time, err = txn.Timestamp()
		} else if c.Time, err = time.Parse(time.RFC3339Nano, row[p.Timestamp].GetStringValue()); err != nil {
			return nil // a scan never sees a row whose timestamp is NULL
		} else {
			c.Op = event.Upsert
		}
		if it, _, keep := p.Encode(nil, row, c); keep {
			each(it)
		}
		if rows++; rows == most {
			return errEnough
		}
		return err
	})
	if errors.Is(err, errEnough) {
		err = nil
	}
	return rows, err
}
