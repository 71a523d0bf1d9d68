package stream

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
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
)

var errUnfinished = status.Error(codes.Unavailable, "the partition's query ended without naming its children")

// Partition is the [reading.Reader] of one partition of a change stream.
type Partition struct {
	Unit   state.UnitID
	Stream *Stream
	Tables tableplan.Tables
	Cursor *reading.Cursor
	// Silence is how long the partition may send nothing, not even a heartbeat.
	Silence time.Duration
	// Window is how far past the present a query of a stream with mutable key ranges reaches.
	Window time.Duration
	// Met is told of a new table before any change of it is passed over, and must end the reading.
	Met func(NewTable)

	// Change commits a decision about the feed's state, unless it comes to nothing on the view that is given.
	Change func(ctx context.Context, tag string, seen *state.View, decide func(*state.View) (state.Change, error)) error

	silences reading.Silences

	// The rest belongs to one query.
	from     state.Position   // where it began
	pos      state.Position   // how far it has got, flushed or not
	places   tableplan.Places // for the transactions at pos.Until
	children []state.Unit
	moves    moves
	// shapes and planned have each table's last shape, as made from a record and from a version.
	shapes, planned map[*tableplan.Table]*recordShape
	written         map[rowID]written
	documents       []*documents
}

// Step reads until the partition ends or passes the snapshot's barrier.
func (r *Partition) Step(ctx context.Context) (time.Duration, error) {
	view, err := r.Cursor.AwaitView(ctx, func(v *state.View) bool {
		return v.Barrier().IsZero() || r.Cursor.Position.Time.Before(v.Barrier())
	})
	if err != nil {
		return 0, err
	}
	info, err := r.Stream.known(ctx)
	if err != nil {
		return 0, err
	}
	r.from, r.children, r.moves = r.Cursor.Position, nil, moves{}
	if r.from.Time.IsZero() {
		if r.from.Time, err = r.Stream.Beginning(ctx, r.Tables); err != nil {
			return 0, err
		}
	}
	r.pos, r.places = r.from, tableplan.Places{}
	r.shapes, r.planned, r.written = map[*tableplan.Table]*recordShape{}, map[*tableplan.Table]*recordShape{}, map[rowID]written{}
	r.documents = nil
	for _, t := range r.Tables {
		if t.Embed != nil {
			r.documents = append(r.documents, newDocuments(t, r.Stream, r.Cursor))
		}
	}
	start, barrier := r.from.Latest(), view.Barrier()
	// The barrier does not end the query. Spanner can end a bounded query without naming
	// the children, and the barrier might then lie beyond the partition's end.
	var end time.Time
	if info.Mutable {
		end = r.windowEnd(start, view.Time)
	}
	q := &query{Partition: r, barrier: barrier, last: start}
	switch err := q.run(ctx, start, end); {
	case outOfRange(err) && start.Before(view.Time):
		return 0, r.explainRefusal(ctx, start)
	case err != nil:
		return 0, err
	}
	return 0, r.follow(ctx, q, end)
}

// follow does what is due after a query that has not failed. end is zero unless the key ranges are mutable.
func (r *Partition) follow(ctx context.Context, q *query, end time.Time) error {
	switch {
	case q.halt == pastBarrier:
		return r.Cursor.Flush(ctx, r.pos.Reached(q.barrier), 0)
	case q.halt == movingIn:
		return r.awaitSources(ctx)
	case q.halt == announcing:
		return r.Cursor.HandOver(ctx, state.Announce(r.pos, q.haltedAt.Time(), q.haltedAt.Start.Tokens))
	case q.halt == ending:
		return r.Cursor.HandOver(ctx, state.End(q.haltedAt.Time()))
	case len(r.children) > 0:
		return r.Cursor.HandOver(ctx, state.Finish(r.children...))
	case !end.IsZero() && r.Unit != state.FirstPartition:
		return r.endWindow(ctx, end)
	}
	return errUnfinished
}

// explainRefusal returns why Spanner has refused a past time as a query's start.
func (r *Partition) explainRefusal(ctx context.Context, start time.Time) error {
	if gap := r.Stream.CheckRetained(ctx, start); gap != nil {
		return gap
	}
	return problem.New("if this lasts, run `spez rewind --to TIME` with the feed's position in `spez status`",
		"a partition of change stream %s does not reach to its position, %s", r.Stream.Name, start.Format(time.RFC3339Nano))
}

// note takes a record that has no rows to send.
func (r *Partition) note(ctx context.Context, rec changerecord.Record) error {
	first := r.Unit == state.FirstPartition
	switch {
	case rec.Change != nil && rec.Change.CommitTime.After(r.from.Time):
		r.begin(ctx, rec.Change, "")
		return r.Cursor.Flush(ctx, r.pos, lingerFor(rec.Change))
	case rec.Children != nil:
		r.noteChildren(rec.Children)
	case rec.Start != nil && first:
		r.noteFirst(rec.Start)
	case rec.Change != nil, rec.Start != nil: // it has been sent, or its partitions are stored
	case rec.Move != nil:
		clear(r.written) // another partition may change these rows, and give them back
	case first && rec != changerecord.Record{}: // it must not move before its partitions are stored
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
		u := state.Unit{UnitID: state.PartitionID(child.Token)}
		if r.Unit == state.FirstPartition {
			u.Position.Time = r.from.Time
		} else {
			u.Position = u.Position.Within(c.Start)
			for _, parent := range child.Parents {
				if parent != "" {
					u.Position.Parents = append(u.Position.Parents, state.PartitionID(parent))
				}
			}
		}
		r.children = append(r.children, u)
	}
}

// tableOf returns the table of a record that has rows of its own to send, or nil.
func (r *Partition) tableOf(rec changerecord.Record) *tableplan.Table {
	if rec.Change == nil || !rec.Change.CommitTime.After(r.from.Time) {
		return nil
	}
	if t := r.Tables.Find(rec.Change.Table); t != nil && t.Embed == nil {
		return t
	}
	return nil
}

// sendWhole sends a record's rows, unless the record may lack columns.
func (r *Partition) sendWhole(ctx context.Context, t *tableplan.Table, c *changerecord.Change) (sent bool, err error) {
	op, err := r.operation(c)
	if err = cmp.Or(err, planGone(ctx, t, c)); err != nil || NeedsReads(c.CaptureType, t.Plan()) {
		return false, err
	}
	shape, err := r.shapeOf(ctx, t, c, op)
	if err != nil || shape.widened && (op != event.Delete || shape.NeedsBefore(op)) {
		return false, err
	}
	return true, r.sendMods(ctx, shape, c, op)
}

func (r *Partition) sendMods(ctx context.Context, shape *recordShape, c *changerecord.Change, op event.Op) error {
	if shape.after == nil {
		shape.after, shape.before = make([]*structpb.Value, len(shape.columns)), make([]*structpb.Value, len(shape.columns))
	}
	what := r.begin(ctx, c, op)
	if shape.NeedsBefore(op) {
		what.Before = shape.before
	}
	for i := range c.Mods {
		if err := shape.fill(c, i, op, shape.after, what.Before); err != nil {
			return err
		}
		if lacking := max(slices.Index(shape.after, nil), slices.Index(what.Before, nil)); lacking >= 0 {
			return problem.Fatal("make the stream watch whole rows"+skipAdvice, "the change to %s at %s lacks column %s, which would look NULL",
				shape.Table.Name, c.CommitTime.Format(time.RFC3339Nano), shape.columns[lacking].Name)
		}
		if err := r.send(ctx, shape, c, i, shape.after, what); err != nil {
			return err
		}
	}
	return nil
}

// begin moves the position to a record's commit time, and returns what its rows have in common.
func (r *Partition) begin(ctx context.Context, c *changerecord.Change, op event.Op) tableplan.Change {
	if !c.CommitTime.Equal(r.pos.Until) {
		r.Cursor.Progressed(ctx)
		r.pos = r.pos.Within(c.CommitTime)
		r.places.Reset()
	}
	return tableplan.Change{
		Op: op, Time: c.CommitTime, Transaction: c.Transaction, Tag: c.Tag, Places: &r.places,
		Record: event.Part{Number: r.recordNumber(c), Of: int(c.Records)},
	}
}

// send sends one of a record's rows. A record does not close its commit time, so a
// query resumes at that time, and passes over what the position says was sent.
func (r *Partition) send(ctx context.Context, shape *recordShape, c *changerecord.Change, mod int, row []*structpb.Value, what tableplan.Change) error {
	sent, full := mod < sentMods(r.from, c), false
	add := func(row []*structpb.Value, what tableplan.Change) {
		if sent {
			what.Count(shape.Table, shape.AppendKey(nil, row)) // later changes to the row keep their IDs
		} else {
			full = r.Cursor.Add(shape.Layout, row, what)
		}
	}
	if what.Row = (event.Part{Number: mod, Of: len(c.Mods)}); shape.LeavesTopic(row, what) {
		what.Op = event.Delete
		add(shape.KeyOnly(shape.AppendKey(nil, row)), what)
		what.Op, what.Before = event.Insert, nil
	}
	if add(row, what); sent || !full && mod < len(c.Mods)-1 {
		return nil
	}
	r.pos.Sent = withSent(r.pos.Sent, state.Sent{Transaction: c.Transaction, Sequence: c.Sequence, Mods: mod + 1})
	return r.Cursor.Flush(ctx, r.pos, lingerFor(c))
}

func lingerFor(c *changerecord.Change) time.Duration {
	if time.Since(c.CommitTime) > liveAge {
		return reading.BacklogLinger
	}
	return liveLinger
}

// sentMods returns how many of a record's rows lie before a position.
func sentMods(pos state.Position, c *changerecord.Change) (mods int) {
	if !c.CommitTime.Equal(pos.Until) {
		return 0
	}
	for _, sent := range pos.Sent {
		transaction, order := c.Transaction, changerecord.CompareSequences(c.Sequence, sent.Sequence)
		if sent.Sequence == "" {
			series, number := c.Number()
			transaction, order = transaction+series, cmp.Compare(number, sent.Record)
		}
		switch {
		case transaction != sent.Transaction:
		case order < 0:
			return len(c.Mods)
		case order == 0:
			mods = max(mods, sent.Mods)
		}
	}
	return mods
}

// withSent returns a copy of list in which s stands for its transaction.
func withSent(list []state.Sent, s state.Sent) []state.Sent {
	return append(slices.DeleteFunc(slices.Clone(list), func(old state.Sent) bool { return old.Transaction == s.Transaction }), s)
}
