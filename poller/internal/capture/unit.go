package capture

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/replica"
	"github.com/spez/spez/poller/internal/scan"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/stream"
)

// unit joins a task's reader to its pipeline. It is the reader's [reading.Output].
type unit struct {
	run        *Capture
	task       *replica.Task
	pipe       *delivery.Pipeline[state.Position]
	readOutage *outage.Tracker
	watch      *health.Watch
	totals     totals
	commitSize pace.Size      // for a transactional sink
	watched    bool           // its commits write a user's tables
	hurriedTo  time.Time      // the last wanted time that cut a pause short
	confirmed  state.Position // belongs to the pipeline's lock
}

// work reads and sends for a task until it is stopped.
func (c *Capture) work(task *replica.Task) {
	id := task.Unit.UnitID
	log := c.cfg.Log.With("unit", c.cfg.Name(id))
	log.DebugContext(task.Reading, "took a unit")
	c.cfg.OnTake(id)

	u := &unit{run: c, task: task, readOutage: outage.New(log, "read"), confirmed: task.Unit.Position}
	u.totals = totals{table: id.Table, pushed: task.Unit.Position, rows: map[string]int64{}}
	// A snapshot puts a table that it cannot read last. Any other trouble in a stream holds up all its tables.
	u.watch = c.cfg.Health.Watch(func(a problem.Activity) bool {
		return c.cfg.Feed.Stream != nil && (a == problem.Sending || id.Kind == state.Partition)
	})
	defer u.watch.Close()
	cursor := &reading.Cursor{Output: u, Gate: c.gate, ChunkRows: math.MaxInt, Position: task.Unit.Position}
	cfg := delivery.Config[state.Position]{
		Budget: c.budget, Start: task.Unit.Position, Timeout: c.cfg.Timeout, Patience: c.cfg.patience(), Log: log,
		Record: u.record, Guard: task.WhileLeased, Failed: u.sendFailed, Confirmed: u.confirm,
		Doubt: true, Trace: u.sending, Delivered: c.cfg.Health.Delivered,
	}
	commitEvents := math.MaxInt
	for _, t := range c.cfg.Feed.Tables {
		if !id.Reads(t.ID) {
			continue
		}
		if cursor.ChunkRows = min(cursor.ChunkRows, t.Target.BatchEvents); t.Target.Mutations != nil {
			commitEvents = min(commitEvents, t.Target.CommitEvents, 10*cursor.ChunkRows)
			u.commitSize.Least, u.commitSize.Most = cursor.ChunkRows, commitEvents
			cfg.Serial, cfg.SerialBacklog = cursor.ChunkRows, u.commitSize.Get
			u.watched = u.watched || !t.Target.ExcludeFromStreams
			task.SelfFenced()
		}
	}
	u.pipe = delivery.New(task.Sending, cfg)
	u.read(task.Reading, c.newReader(id, cursor, log), cursor)
	_ = u.pipe.Finish() // if it is cut short, the position stays before what is left

	log.DebugContext(task.Reading, "gave up a unit", "reason", string(task.Reason()))
	c.cfg.OnRelease(id, task.Reason())
}

func (c *Capture) newReader(id state.UnitID, cursor *reading.Cursor, log *slog.Logger) reading.Reader {
	feed, turn := c.cfg.Feed, min(2*c.cfg.Lease, 10*time.Minute)
	switch t := feed.Tables.Find(id.Table); {
	case id.Kind == state.Partition:
		return &stream.Partition{
			Unit: id, Stream: feed.Stream, Tables: feed.Tables, Cursor: cursor,
			Silence: max(3*stream.Heartbeat, c.cfg.Lease/2), Window: 12 * c.cfg.Lease,
			Met: func(t stream.NewTable) { c.restart(t) }, Change: feed.Store.Change,
		}
	case id.Kind == state.FanOut:
		return &stream.FanOut{Table: t, Stream: feed.Stream, Cursor: cursor, Ranges: c.ranges, Turn: turn}
	case id.Kind == state.Snapshot:
		return &stream.Snapshot{Tables: feed.Tables, Catalog: feed.Catalog, Cursor: cursor, Ranges: c.ranges, Turn: turn}
	case feed.Stream != nil:
		return &stream.Range{Unit: id, Table: t, Cursor: cursor, Ranges: c.ranges, Turn: turn}
	default:
		r := &scan.Reader{
			Unit: id, Table: t, Cursor: cursor, Ranges: c.ranges, NoRepeats: t.Target.Mutations != nil, Log: log,
			Account: c.monitor.Account,
		}
		if c.cfg.Probe {
			r.Probes = &c.probes
		}
		return r
	}
}

// read takes steps until ctx ends. Its waits fail only then, so their errors are dropped.
func (u *unit) read(ctx context.Context, reader reading.Reader, cursor *reading.Cursor) {
	for ctx.Err() == nil {
		step, endStep := u.pipe.Step(ctx)
		pause, err := reader.Step(step)
		cursor.Drop()
		switch {
		case step.Err() != nil, errors.Is(err, delivery.ErrStalled):
		case err == nil:
			u.Progressed(ctx)
			u.pause(step, pause, cursor.Position.Time)
		case u.readFailed(ctx, err):
			<-ctx.Done()
		default:
			_ = u.readOutage.Wait(step, err)
		}
		if step.Err() != nil || errors.Is(err, delivery.ErrStalled) {
			if cursor.Position, err = u.pipe.Resume(ctx); err != nil {
				<-ctx.Done()
			}
		}
		endStep()
	}
}

// pause pauses between two steps, until someone begins to wait for a later time than the unit has reached.
func (u *unit) pause(ctx context.Context, d time.Duration, reached time.Time) {
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	wanted := func(v *state.View) bool { return v.Wanted.After(state.Later(reached, u.hurriedTo)) }
	if view, err := u.AwaitView(ctx, wanted); err == nil {
		u.hurriedTo = view.Wanted
	}
}

// readFailed notes a reader's error, and reports whether it ends the run.
func (u *unit) readFailed(ctx context.Context, err error) (fatal bool) {
	table := u.task.Unit.Table
	if e, ok := errors.AsType[*reading.TableError](err); ok {
		table = e.Table
	}
	u.watch.Failed(table, problem.Reading, err)
	u.run.failed(ctx, table, err, problem.IsLasting(err))
	return problem.IsFatal(err)
}

func (u *unit) sending(ctx context.Context, t *delivery.Target, items int) (context.Context, func(error)) {
	ctx, done := u.run.cfg.Health.Sending(ctx, t, items)
	sent := u.watch.Sending(t.Table)
	return ctx, func(err error) {
		sent()
		done(err)
	}
}

const refusalFix = "mend the destination, whose answer is in the log; nothing is lost meanwhile. " +
	"If the row itself is at fault, mend it, or skip its change with `spez rewind --to TIME`, given the time in the log"

func (u *unit) sendFailed(ctx context.Context, t *delivery.Target, err error) (giveUp bool) {
	if errors.Is(err, delivery.ErrRefusesAll) {
		err = fmt.Errorf("%w: %w", problem.New(refusalFix, "the destination of table %s refuses every row", t.Table), err)
	}
	lasting := t.Lasting(err) || errors.Is(err, delivery.ErrRefusesAll)
	if e, ok := errors.AsType[stateError](err); ok {
		lasting = problem.IsLasting(e.error)
	}
	u.watch.Failed(t.Table, problem.Sending, err)
	u.run.failed(ctx, t.Table, err, lasting)
	u.run.cfg.Health.Retried(ctx, t.Table)
	return lasting && u.run.replica.Leaving() // waiting out the grace period cannot help
}

// stateError is an error of the state database, which is not the sink's to judge.
type stateError struct{ error }

func (e stateError) Unwrap() error { return e.error }

// record stores a batch's rejected rows, and a transactional sink's writes with their position.
func (u *unit) record(ctx context.Context, r delivery.Receipt[state.Position]) error {
	tag := "spez-reject"
	if r.Mark != nil {
		tag = "spez-send"
	}
	// A pause and a rollout wait only for live replicas, and leave the tokens as they are.
	if err := u.task.AwaitLease(ctx); err != nil {
		return stateError{err}
	}
	began := time.Now()
	err := u.task.Commit(ctx, tag, u.watched, func(_ context.Context, tx *store.Tx, stored state.Unit) error {
		if r.Mark != nil {
			if stored.Seq >= r.Mark.Seq {
				return nil // this commit is a repeat of one whose reply was lost
			}
			stored.Seq, stored.Position = r.Mark.Seq, u.totals.in(r.Mark.Position)
			tx.PutUnit(stored)
			tx.Write(r.Writes...)
		}
		for _, it := range r.Refused {
			tx.PutReject(state.Reject{
				Table: catalog.Fold(it.Event.Table), ID: it.Event.ID, Key: it.Key,
				KeyText:    u.run.cfg.Feed.Tables.Find(it.Event.Table).Plan().KeyText(it.Key),
				CommitTime: it.Event.CommitTime, Reason: fmt.Sprintf("%.1000s", strings.ToValidUTF8(it.Refusal.Error(), "?")),
			})
		}
		return nil
	})
	if u.commitSize.Record(r.Events, time.Since(began), u.run.replica.QuickestCommit()); err != nil {
		return stateError{err}
	} else if r.Mark != nil {
		u.task.Saved(r.Mark.Seq)
	}
	return nil
}

// confirm passes a position on to the replica, and hurries one that someone is waiting for.
func (u *unit) confirm(m delivery.Mark[state.Position]) {
	before, after := u.confirmed, m.Position
	u.confirmed = after
	u.task.Confirm(m.Seq, u.totals.in(after))
	// Only a position that moves ends a trouble: one lane may work while another does not.
	u.watch.Ended(func(table string, a problem.Activity) bool {
		putLast := slices.Index(after.Tables, table) > 0 || slices.Index(before.Tables, table) > 0
		return after.Beyond(before) && (a != problem.Reading || !putLast)
	})
	crossed := func(t time.Time) bool { return before.Time.Before(t) && !after.Time.Before(t) }
	view := u.run.replica.View()
	if u.run.cfg.Once && crossed(u.run.began) || crossed(view.Barrier()) || crossed(view.Wanted) ||
		!after.Barrier.Equal(before.Barrier) || after.MovingIn && !before.MovingIn {
		u.run.replica.Wake()
	}
}

func (u *unit) Push(ctx context.Context, c delivery.Chunk[state.Position]) error {
	u.totals.push(len(c.Items), c.Position)
	return u.pipe.Push(ctx, c)
}

// HandOver keeps trying, since the reader must not read on while a handover is in doubt.
func (u *unit) HandOver(ctx context.Context, h state.Handover) error {
	u.totals.end()
	err := u.pipe.Drain(ctx)
	for err == nil {
		if err = u.task.HandOver(ctx, h); err == nil || ctx.Err() != nil {
			break
		}
		u.readFailed(ctx, err)
		err = u.readOutage.Wait(ctx, err)
	}
	return err
}

func (u *unit) AwaitView(ctx context.Context, ok func(*state.View) bool) (*state.View, error) {
	return u.run.replica.AwaitView(ctx, ok)
}

func (u *unit) Trace(ctx context.Context, table string) (context.Context, func(error)) {
	ctx, done := u.run.cfg.Health.Polling(ctx, table)
	return ctx, func(err error) {
		if !reading.IsFault(err) {
			err = nil
		}
		done(err)
	}
}

func (u *unit) Progressed(ctx context.Context) { u.readOutage.Succeeded(ctx) }
