package stream

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/spez/spez/internal/changerecord"
)

const (
	lookaheadRecords = 2048
	lookaheadBytes   = 1 << 20
)

// lookahead lets a partition's query run on while earlier records wait for reads, so
// that those which have piled up meanwhile can share the next.
type lookahead struct {
	records chan changerecord.Record
	room    *semaphore.Weighted
	ctx     context.Context // ends when handle has failed
	done    chan error
}

// startLookahead calls handle, on a goroutine of its own, with as many records as are waiting.
func startLookahead(ctx context.Context, handle func([]changerecord.Record) error) *lookahead {
	ctx, stop := context.WithCancelCause(ctx)
	l := &lookahead{records: make(chan changerecord.Record, lookaheadRecords), room: semaphore.NewWeighted(lookaheadBytes), ctx: ctx, done: make(chan error, 1)}
	go func() {
		var err error
		for first := range l.records {
			batch := []changerecord.Record{first}
			for range len(l.records) {
				batch = append(batch, <-l.records)
			}
			for _, rec := range batch {
				l.room.Release(weight(rec))
			}
			if err = handle(batch); err != nil {
				break
			}
		}
		stop(err)
		l.done <- err
	}()
	return l
}

func weight(rec changerecord.Record) (bytes int64) {
	if rec.Change != nil {
		for _, m := range rec.Change.Mods {
			bytes += int64(len(m.Keys) + len(m.NewValues) + len(m.OldValues))
		}
	}
	return min(bytes, lookaheadBytes)
}

func (l *lookahead) add(rec changerecord.Record) error {
	if l.room.Acquire(l.ctx, weight(rec)) == nil {
		select {
		case l.records <- rec:
			return nil
		case <-l.ctx.Done():
		}
	}
	return context.Cause(l.ctx)
}

// finish waits until all that was added has been handled, or that has failed.
func (l *lookahead) finish() error {
	close(l.records)
	return <-l.done
}
