package poller

import (
	"context"
	"errors"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/internal/state"
)

const (
	// liveLinger is how long a fresh change waits for others to share its request.
	liveLinger = 2 * time.Millisecond
	// liveAge is the age from which a record is taken for part of a backlog. It
	// is judged by this machine's clock, and so affects only the size of batches.
	liveAge = time.Second
)

var (
	errUnfinished  = status.Error(codes.Unavailable, "the partition's query ended without naming its children")
	errPastBarrier = errors.New("the partition has passed the snapshot's barrier")
)

// partitionReader reads one partition of a change stream.
type partitionReader struct {
	*worker
	shapes map[*table]*recordShape

	// The rest belongs to one query.
	from     state.Position // where it began
	pos      state.Position // how far it has got, pushed or not
	places   map[string]int // for the transactions at pos.Until
	children []state.Unit
	values   changerecord.Values
}

func (r *partitionReader) step(ctx context.Context) (time.Duration, error) {
	view, err := r.awaitView(ctx, func(v *state.View) bool {
		barrier := barrierOf(v)
		return barrier.IsZero() || r.out.pos.Time.Before(barrier)
	})
	if err != nil {
		return 0, err
	}
	r.from, r.children = r.out.pos, nil
	if r.from.Time.IsZero() {
		if r.from.Time, err = r.earliest(ctx); err != nil {
			return 0, err
		}
	}
	r.pos, r.places, r.values = r.from, map[string]int{}, changerecord.Values{}
	start, barrier := r.from.Latest(), barrierOf(view)
	// The query has no end even with a barrier. Spanner can end a bounded query without
	// naming the children, and the barrier might then lie beyond the partition's end.
	open, err := r.streamQuery(ctx, r.unit.Part, start, time.Time{})
	if err != nil {
		return 0, err
	}
	err = readRows(ctx, r.cfg.Source.Single(), open, r.turn.patience(max(3*heartbeat, r.cfg.LeaseDuration/2)), func(row *spanner.Row) error {
		r.turn.heard(nil)
		records, err := changerecord.Decode(row.ColumnType(0), row.ColumnValue(0))
		for i := 0; err == nil && i < len(records); i++ {
			if !barrier.IsZero() && records[i].Time().After(barrier) {
				return errPastBarrier
			}
			err = r.record(ctx, records[i])
		}
		return err
	})
	switch r.turn.heard(err); {
	case errors.Is(err, errPastBarrier):
		return 0, r.out.push(ctx, r.pos.Reached(barrier), 0)
	case outOfRange(err) && start.Before(view.Time):
		if gap := r.checkRetained(ctx, start); gap != nil {
			return 0, gap
		}
		return 0, err
	case err != nil:
		return 0, err
	case len(r.children) > 0:
		return 0, r.finish(ctx, r.children...)
	}
	return 0, errUnfinished
}

func (r *partitionReader) record(ctx context.Context, rec changerecord.Record) error {
	switch {
	case rec.Change != nil:
		return r.change(ctx, rec.Change)
	case rec.Children != nil:
		r.noteChildren(rec.Children)
	case rec.Heartbeat != nil && !rec.Heartbeat.Time.Before(r.pos.Latest()):
		r.readOutage.Succeeded(ctx)
		r.pos = r.pos.Reached(rec.Heartbeat.Time)
		return r.out.push(ctx, r.pos, 0)
	}
	return nil
}

func (r *partitionReader) noteChildren(c *changerecord.Children) {
	for _, child := range c.Partitions {
		u := state.Unit{UnitID: state.UnitID{Kind: state.Partition, Part: child.Token}}
		if r.unit.UnitID == firstPartition {
			u.Position.Time = r.from.Time
		} else {
			u.Position = u.Position.Within(c.Start)
			for _, parent := range without(child.Parents, "") {
				u.Position.Parents = append(u.Position.Parents, state.UnitID{Kind: state.Partition, Part: parent})
			}
		}
		r.children = append(r.children, u)
	}
}

// change sends a record's rows. A record does not close its commit time, so a
// query resumes at that time, and passes over what the position says was sent.
func (r *partitionReader) change(ctx context.Context, c *changerecord.Change) error {
	if !c.CommitTime.After(r.from.Time) {
		return nil
	}
	if !c.CommitTime.Equal(r.pos.Until) {
		r.readOutage.Succeeded(ctx)
		r.pos = r.pos.Within(c.CommitTime)
		if clear(r.places); len(c.Mods) > maxBatchSize {
			r.places = map[string]int{} // a map never shrinks
		}
	}
	linger := liveLinger
	if time.Since(c.CommitTime) > liveAge {
		linger = backlogLinger
	}
	t := r.byID[catalog.Fold(c.Table)]
	if t == nil {
		return r.out.push(ctx, r.pos, linger)
	}
	shape, op, err := r.shapeOf(ctx, t, c)
	if err != nil {
		return err
	}
	what := change{op: op, time: c.CommitTime, transaction: c.Transaction, tag: c.Tag, places: r.places}
	sent := sentMods(r.from, c)
	for i, mod := range c.Mods {
		row, err := shape.row(r.values, mod, what)
		if err != nil {
			return err
		}
		if i < sent {
			what.count(t, shape.appendKey(nil, row)) // later changes to the row keep their IDs
			continue
		}
		if r.out.add(shape.layout, row, what) || i == len(c.Mods)-1 {
			r.pos.Sent = withSent(r.pos.Sent, state.Sent{Transaction: c.Transaction, Record: c.Sequence, Mods: i + 1})
			if err := r.out.push(ctx, r.pos, linger); err != nil {
				return err
			}
		}
	}
	return nil
}

// sentMods returns how many of a record's rows lie before a position.
func sentMods(pos state.Position, c *changerecord.Change) int {
	i := slices.IndexFunc(pos.Sent, func(s state.Sent) bool { return s.Transaction == c.Transaction })
	switch {
	case i < 0 || !c.CommitTime.Equal(pos.Until) || c.Sequence > pos.Sent[i].Record:
		return 0
	case c.Sequence == pos.Sent[i].Record:
		return pos.Sent[i].Mods
	}
	return len(c.Mods)
}

// withSent returns a copy of list in which s stands for its transaction.
func withSent(list []state.Sent, s state.Sent) []state.Sent {
	return append(slices.DeleteFunc(slices.Clone(list), func(old state.Sent) bool { return old.Transaction == s.Transaction }), s)
}
