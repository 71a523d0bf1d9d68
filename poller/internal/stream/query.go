package stream

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/state"
)

// halt says why a query was ended at a record, which was not passed on.
type halt int

const (
	notHalted   halt = iota
	pastBarrier      // the record lies beyond the snapshot's barrier
	movingIn         // it could overtake changes in a partition that has given keys to this one
	announcing       // it names partitions that are not stored yet
	ending           // it is the partition's last
)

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
	// Once a record has halted the query or has failed, no other may pass.
	halt     halt
	haltedAt changerecord.Record
	err      error
}

// run reads until Spanner ends the query, or it halts. All that came before has then been flushed.
func (q *query) run(ctx context.Context, start, end time.Time) error {
	open, stop := context.WithCancel(ctx)
	var hurrying sync.WaitGroup
	if q.stop = stop; q.barrier.IsZero() && q.Unit != state.FirstPartition {
		hurrying.Go(func() { q.hurry(ctx, open) })
	}
	for rec, err := range q.Stream.records(open, q.Unit.Part, start, end, q.silences.Limit(q.Silence)) {
		q.silences.Note(err)
		q.mu.Lock()
		goesOn := q.offer(ctx, rec, err)
		q.mu.Unlock()
		if !goesOn {
			break
		}
	}
	stop()
	hurrying.Wait()
	if q.ahead == nil {
		return q.err
	}
	// A query that broke off may have left more of the last transaction, which the next reads from its start.
	if err := cmp.Or(q.ahead.finish(), q.err); err != nil {
		return err
	}
	return q.completeAll(ctx, q.held)
}

// offer takes a record or the query's error, and reports whether more may follow. The caller holds the lock.
func (q *query) offer(ctx context.Context, rec changerecord.Record, err error) bool {
	if q.halt != notHalted || q.err != nil {
		return false
	}
	if q.err = err; err != nil {
		return false
	}
	if q.halt, q.haltedAt = q.haltAt(ctx, rec), rec; q.halt != notHalted {
		return false
	}
	q.err = q.take(ctx, rec)
	return q.err == nil
}

func (q *query) haltAt(ctx context.Context, rec changerecord.Record) halt {
	switch {
	case q.awaitsMoves(ctx, rec):
		return movingIn
	case !q.barrier.IsZero() && rec.Time().After(q.barrier) && rec.Start == nil:
		return pastBarrier
	case q.Unit == state.FirstPartition:
	case rec.Start != nil && !q.knowsAll(ctx, rec.Start.Tokens):
		return announcing
	case rec.End != nil:
		return ending
	}
	return notHalted
}

func (q *query) take(ctx context.Context, rec changerecord.Record) error {
	if q.isNew(rec.Change) {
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
		if passed, err := q.passAtOnce(ctx, rec); passed || err != nil {
			return err
		}
		q.ahead = startLookahead(ctx, func(batch []changerecord.Record) (err error) {
			if err = q.passBatch(ctx, batch); err != nil {
				q.stop()
			}
			return err
		})
	}
	return q.ahead.add(rec)
}

// passAtOnce passes a record on, unless it needs reads.
func (q *query) passAtOnce(ctx context.Context, rec changerecord.Record) (passed bool, err error) {
	if q.touchesDocuments(rec) {
		return false, nil
	}
	if t := q.tableOf(rec); t != nil {
		return q.sendWhole(ctx, t, rec.Change)
	}
	return true, q.note(ctx, rec)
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
		heartbeat := changerecord.Record{Heartbeat: &changerecord.Heartbeat{Time: until}}
		if q.last.Equal(last) && q.ties == ties && len(q.moves.sources) == 0 && !q.offer(ctx, heartbeat, nil) {
			q.stop()
		}
		q.mu.Unlock()
	}
}

// quiet reports whether two short queries show that the partition has nothing from last
// to until but so many changes at last. A query can end without naming the partition's
// children, so only a heartbeat proves that it lived until then.
func (q *query) quiet(ctx context.Context, last time.Time, ties int, until time.Time) bool {
	var alive bool
	var asking sync.WaitGroup
	defer asking.Wait()
	asking.Go(func() {
		for rec, err := range q.Stream.records(ctx, q.Unit.Part, until, until.Add(time.Microsecond), Heartbeat) {
			alive = err == nil && (alive || rec.Heartbeat != nil && !rec.Time().Before(until))
		}
	})
	for rec, err := range q.Stream.records(ctx, q.Unit.Part, last, until, Heartbeat) {
		if rec.Change != nil && rec.Time().Equal(last) {
			ties--
		} else if err != nil || rec.Heartbeat == nil {
			return false
		}
	}
	asking.Wait()
	return ties == 0 && alive
}
