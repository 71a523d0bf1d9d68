package stream

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/state"
)

var errNotQuiet = errors.New("the partition has changes that its query has yet to give")

// query is one query of a partition. It passes the records on, one at a time.
type query struct {
	*Partition
	barrier time.Time
	stop    context.CancelFunc

	mu    sync.Mutex
	ahead *lookahead // from the first record that needs reads
	held  []*partial // by ahead's goroutine, until that has finished
	// last is the time of the last record, and ties counts the changes of that time.
	last time.Time
	ties int
	err  error // once a record has failed, no other may pass
}

func (q *query) run(ctx context.Context, start, end time.Time) error {
	open, stop := context.WithCancel(ctx)
	var hurrying sync.WaitGroup
	if q.stop = stop; q.barrier.IsZero() && q.Unit != state.FirstPartition {
		hurrying.Go(func() { q.hurry(ctx, open) })
	}
	err := q.Stream.read(open, q.Unit.Part, start, end, q.silences.Limit(q.Silence), func(row *spanner.Row) error {
		q.silences.Note(nil)
		q.mu.Lock()
		defer q.mu.Unlock()
		return eachRecord(row, func(rec changerecord.Record) error {
			if q.err == nil {
				q.err = q.take(ctx, rec)
			}
			return q.err
		})
	})
	stop()
	hurrying.Wait()
	if err = cmp.Or(q.err, err); q.ahead != nil {
		failed := q.ahead.finish()
		if failed == nil { // the caller may go on from the query's end
			failed = q.completeAll(ctx, q.held)
		}
		err = cmp.Or(failed, err)
	}
	return err
}

func eachRecord(row *spanner.Row, do func(changerecord.Record) error) error {
	records, err := changerecord.Decode(row.ColumnType(0), row.ColumnValue(0))
	for i := 0; err == nil && i < len(records); i++ {
		err = do(records[i])
	}
	return err
}

func (q *query) take(ctx context.Context, rec changerecord.Record) error {
	if err := q.awaitMoves(ctx, rec); err != nil {
		return err
	} else if !q.barrier.IsZero() && rec.Time().After(q.barrier) && rec.Start == nil {
		return errPastBarrier
	} else if q.isNew(rec.Change) {
		q.Met(NewTable{Name: rec.Change.Table, At: rec.Change.CommitTime})
		<-ctx.Done()
		return ctx.Err()
	}
	if rec.Time().After(q.last) && rec.Start == nil {
		q.last, q.ties = rec.Time(), 0
	}
	if rec.Change != nil {
		q.ties++
	}
	if q.ahead == nil {
		if err := q.record(ctx, rec); !errors.Is(err, errNeedsReads) {
			return err
		}
		q.ahead = startLookahead(ctx, func(batch []changerecord.Record) (err error) {
			if q.held, err = q.complete(ctx, q.held, batch); err != nil {
				q.stop()
			}
			return err
		})
	}
	return q.ahead.add(rec)
}

// hurry spares someone who waits the second until a quiet partition's next heartbeat, while open lasts.
func (q *query) hurry(ctx, open context.Context) {
	for tried := (time.Time{}); ; {
		view, err := q.Cursor.AwaitView(open, func(v *state.View) bool { return v.Wanted.After(tried) })
		if err != nil {
			return
		}
		tried = view.Wanted
		q.mu.Lock()
		last, ties := q.last, q.ties
		q.mu.Unlock()
		until := tried.Truncate(time.Microsecond).Add(time.Microsecond)
		if behind := tried.Sub(last); behind < 0 || behind > 2*Heartbeat || !q.quiet(open, last, ties, until) {
			continue
		}
		q.mu.Lock()
		if q.err == nil && q.last.Equal(last) && q.ties == ties && len(q.moves.sources) == 0 {
			if q.err = q.take(ctx, changerecord.Record{Heartbeat: &changerecord.Heartbeat{Time: until}}); q.err != nil {
				q.stop()
			}
		}
		q.mu.Unlock()
	}
}

// quiet reports whether two short queries show that the partition has nothing from last
// to until but so many changes at last. A query can end without naming the partition's
// children, so only a heartbeat proves that it lived until then.
func (q *query) quiet(ctx context.Context, last time.Time, ties int, until time.Time) bool {
	var alive bool
	group, ctx := errgroup.WithContext(ctx)
	ask := func(start, end time.Time, each func(changerecord.Record) error) {
		group.Go(func() error {
			return q.Stream.read(ctx, q.Unit.Part, start, end, Heartbeat, func(row *spanner.Row) error { return eachRecord(row, each) })
		})
	}
	ask(last, until, func(rec changerecord.Record) error {
		if rec.Change != nil && rec.Time().Equal(last) {
			ties--
		} else if rec.Heartbeat == nil {
			return errNotQuiet
		}
		return nil
	})
	ask(until, until.Add(time.Microsecond), func(rec changerecord.Record) error {
		alive = alive || rec.Heartbeat != nil && !rec.Time().Before(until)
		return nil
	})
	return group.Wait() == nil && ties == 0 && alive
}
