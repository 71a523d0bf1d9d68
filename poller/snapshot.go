package poller

import (
	"context"
	"errors"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/state"
)

var errTimeUp = errors.New("the snapshot's turn is over")

// barrierOf returns the time that a stream's partitions must not pass, or zero.
// A stale view is safe: the barrier only rises, and a new one fences every unit.
func barrierOf(view *state.View) time.Time {
	snapshot, _ := view.Unit(snapshotID)
	return snapshot.Position.Barrier
}

// atBarrier reports whether the barrier is stored and every partition has sent
// all changes up to it. A child that waits for a parent begins after the parent.
func atBarrier(view *state.View, barrier time.Time) bool {
	return barrierOf(view).Equal(barrier) && !slices.ContainsFunc(view.Units, func(u state.Unit) bool {
		return u.Kind == state.Partition && len(u.Position.Parents) == 0 && u.Position.Time.Before(barrier)
	})
}

// snapshotReader sends the rows that a stream's tables already hold.
//
// It takes turns with the partitions. They send every change up to the barrier
// and wait. It reads at exactly that time, for a while, and then moves the
// barrier to the present. So a row gets its changes up to some barrier, its
// snapshot as of that barrier, and then the rest: it never goes backwards, and
// the snapshot never needs a version older than one turn.
type snapshotReader struct {
	*worker
	// turnEnds is when to move the barrier, or zero while it is the stream's turn.
	turnEnds time.Time
}

func (s *snapshotReader) step(ctx context.Context) (time.Duration, error) {
	pos := s.out.pos
	if len(pos.Tables) == 0 {
		return 0, s.finish(ctx)
	}
	t := s.byID[pos.Tables[0]]
	if t == nil { // the feed has dropped it
		return 0, s.nextTable(ctx)
	}
	if _, err := s.awaitView(ctx, func(v *state.View) bool { return atBarrier(v, pos.Barrier) }); err != nil {
		return 0, err
	}
	if s.turnEnds.IsZero() {
		s.turnEnds = time.Now().Add(s.cfg.snapshotTurn())
	}
	err := s.readTable(ctx, t, pos)
	if errors.Is(err, errTimeUp) {
		return 0, s.moveBarrier(ctx)
	}
	// The version has expired, or the table did not exist or fit yet.
	if status.Code(err) == codes.FailedPrecondition || isLasting(err) {
		return 0, errors.Join(err, s.moveBarrier(ctx))
	}
	if err != nil {
		return 0, err
	}
	return 0, s.nextTable(ctx)
}

func (s *snapshotReader) readTable(ctx context.Context, t *table, pos state.Position) (err error) {
	ctx, done := s.telemetry.polling(ctx, t)
	defer func() { done(err) }()
	describeCtx, cancel := context.WithTimeout(ctx, s.cfg.sendTimeout())
	defer cancel()
	pl, err := s.describe(describeCtx, t, pos.Barrier)
	if err != nil {
		return err
	}
	rows := 0
	s.turn.large = true
	return s.pass(ctx, pass{
		plan: pl,
		txn:  s.cfg.Source.Single().WithTimestampBound(spanner.ReadTimestamp(pos.Barrier)),
		open: request{"spez-snapshot", s.cfg.Priority}.allAfter(pl, pos.Key),
		classify: func([]*structpb.Value) (change, bool, error) {
			// A turn ends only between chunks, and never before it has sent one.
			if rows++; rows > 1 && len(s.out.items) == 0 && time.Now().After(s.turnEnds) {
				return change{}, false, errTimeUp
			}
			return change{op: event.Snapshot, time: pos.Barrier}, true, nil
		},
		cursor: func(_ change, key []byte) state.Position {
			pos.Key = key
			return pos
		},
	})
}

func (s *snapshotReader) nextTable(ctx context.Context) error {
	pos := s.out.pos
	pos.Tables, pos.Key = pos.Tables[1:], nil
	return s.out.push(ctx, pos, 0)
}

// moveBarrier gives the stream its turn. The new barrier is stored, like any
// position, only once the sink has confirmed the rows before it.
func (s *snapshotReader) moveBarrier(ctx context.Context) error {
	now, err := s.now(ctx)
	if err != nil {
		return err
	}
	pos := s.out.pos
	pos.Barrier, s.turnEnds = later(pos.Barrier, now), time.Time{}
	return s.out.push(ctx, pos, 0)
}
