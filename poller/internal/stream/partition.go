package stream

import (
	"context"
	"errors"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	// liveLinger is how long a fresh change waits for others to share its request.
	liveLinger = 2 * time.Millisecond
	// liveAge is the age from which a record is taken for part of a backlog. It
	// is judged by this machine's clock, and so affects only the size of batches.
	liveAge = time.Second
	// manyMods is the size of record after which the counts of rows get a new map.
	manyMods = 1000
)

var (
	errUnfinished  = status.Error(codes.Unavailable, "the partition's query ended without naming its children")
	errPastBarrier = errors.New("the partition has passed the snapshot's barrier")
)

// Partition is the [reading.Reader] of one partition of a change stream.
type Partition struct {
	Unit   state.UnitID
	Stream *Stream
	Tables tableplan.Tables
	Cursor *reading.Cursor
	// Silence is how long the partition may send nothing, not even a heartbeat.
	Silence time.Duration

	shapes   map[*tableplan.Table]*recordShape
	silences reading.Silences

	// The rest belongs to one query.
	from     state.Position // where it began
	pos      state.Position // how far it has got, flushed or not
	places   map[string]int // for the transactions at pos.Until
	children []state.Unit
	values   changerecord.Values
}

// Step reads until the partition ends or passes the snapshot's barrier.
func (r *Partition) Step(ctx context.Context) (time.Duration, error) {
	view, err := r.Cursor.AwaitView(ctx, func(v *state.View) bool {
		return v.Barrier().IsZero() || r.Cursor.Position.Time.Before(v.Barrier())
	})
	if err != nil {
		return 0, err
	}
	r.from, r.children = r.Cursor.Position, nil
	if r.from.Time.IsZero() {
		if r.from.Time, err = r.Stream.Earliest(ctx); err != nil {
			return 0, err
		}
	}
	r.pos, r.places, r.values = r.from, map[string]int{}, changerecord.Values{}
	start, barrier := r.from.Latest(), view.Barrier()
	// The query has no end even with a barrier. Spanner can end a bounded query without
	// naming the children, and the barrier might then lie beyond the partition's end.
	err = r.Stream.read(ctx, r.Unit.Part, start, time.Time{}, r.silences.Limit(r.Silence), func(row *spanner.Row) error {
		r.silences.Note(nil)
		records, err := changerecord.Decode(row.ColumnType(0), row.ColumnValue(0))
		for i := 0; err == nil && i < len(records); i++ {
			if !barrier.IsZero() && records[i].Time().After(barrier) {
				return errPastBarrier
			}
			err = r.record(ctx, records[i])
		}
		return err
	})
	switch r.silences.Note(err); {
	case errors.Is(err, errPastBarrier):
		return 0, r.Cursor.Flush(ctx, r.pos.Reached(barrier), 0)
	case outOfRange(err) && start.Before(view.Time):
		if gap := r.Stream.CheckRetained(ctx, start); gap != nil {
			return 0, gap
		}
		return 0, err
	case err != nil:
		return 0, err
	case len(r.children) > 0:
		return 0, r.Cursor.HandOver(ctx, state.Finish(r.children...))
	}
	return 0, errUnfinished
}

func (r *Partition) record(ctx context.Context, rec changerecord.Record) error {
	switch {
	case rec.Change != nil:
		return r.change(ctx, rec.Change)
	case rec.Children != nil:
		r.noteChildren(rec.Children)
	case rec.Heartbeat == nil:
		return problem.Fatal("upgrade Spez", "change stream %s sent a kind of record that this release does not know", r.Stream.Name)
	case !rec.Heartbeat.Time.Before(r.pos.Latest()):
		r.Cursor.Progressed(ctx)
		r.pos = r.pos.Reached(rec.Heartbeat.Time)
		return r.Cursor.Flush(ctx, r.pos, 0)
	}
	return nil
}

func (r *Partition) noteChildren(c *changerecord.Children) {
	for _, child := range c.Partitions {
		u := state.Unit{UnitID: state.UnitID{Kind: state.Partition, Part: child.Token}}
		if r.Unit == state.FirstPartition {
			u.Position.Time = r.from.Time
		} else {
			u.Position = u.Position.Within(c.Start)
			for _, parent := range child.Parents {
				if parent != "" {
					u.Position.Parents = append(u.Position.Parents, state.UnitID{Kind: state.Partition, Part: parent})
				}
			}
		}
		r.children = append(r.children, u)
	}
}

// change sends a record's rows. A record does not close its commit time, so a
// query resumes at that time, and passes over what the position says was sent.
func (r *Partition) change(ctx context.Context, c *changerecord.Change) error {
	if !c.CommitTime.After(r.from.Time) {
		return nil
	}
	if !c.CommitTime.Equal(r.pos.Until) {
		r.Cursor.Progressed(ctx)
		r.pos = r.pos.Within(c.CommitTime)
		if clear(r.places); len(c.Mods) > manyMods {
			r.places = map[string]int{} // a map never shrinks
		}
	}
	linger := liveLinger
	if time.Since(c.CommitTime) > liveAge {
		linger = reading.BacklogLinger
	}
	t := r.Tables.Find(c.Table)
	if t == nil {
		return r.Cursor.Flush(ctx, r.pos, linger)
	}
	shape, op, err := r.shapeOf(ctx, t, c)
	if err != nil {
		return err
	}
	what := tableplan.Change{Op: op, Time: c.CommitTime, Transaction: c.Transaction, Tag: c.Tag, Places: r.places}
	sent := sentMods(r.from, c)
	for i, mod := range c.Mods {
		row, err := shape.row(r.values, mod, what)
		if err != nil {
			return err
		}
		if i < sent {
			what.Count(t, shape.AppendKey(nil, row)) // later changes to the row keep their IDs
			continue
		}
		if r.Cursor.Add(shape.Layout, row, what) || i == len(c.Mods)-1 {
			r.pos.Sent = withSent(r.pos.Sent, state.Sent{Transaction: c.Transaction, Record: c.Sequence, Mods: i + 1})
			if err := r.Cursor.Flush(ctx, r.pos, linger); err != nil {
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
