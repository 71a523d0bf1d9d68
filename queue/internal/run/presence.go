package run

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/queue/internal/store"
)

// lookPeriod is the time between two looks at an idle queue, by all its receivers together.
const lookPeriod = 55 * time.Millisecond

// maxTurns bounds the time between one receiver's looks, by which it learns of a pause or an abort.
const maxTurns = 128

// turn is a receiver's place among the idle ones, which look in turn by Spanner's clock.
type turn struct{ place, of int }

func turnOf(id int64, workers []store.Worker) turn {
	t := turn{of: 1}
	for _, w := range workers {
		if w.Idle && w.Shares && w.ID != id {
			t.of++
		}
		if w.Idle && w.Shares && w.ID < id {
			t.place++
		}
	}
	return turn{t.place % maxTurns, min(t.of, maxTurns)}
}

// wait returns the time from now until the receiver's next look.
func (t turn) wait(now time.Time) time.Duration {
	round := time.Duration(t.of) * lookPeriod
	return round - (time.Duration(now.UnixNano())-time.Duration(t.place)*lookPeriod)%round
}

// presence says that a loop is alive, and learns its turn.
type presence struct {
	worker store.Worker
	busy   atomic.Bool
	turn   atomic.Pointer[turn]
}

// run beats often at first, since receivers tend to start together. A beat that fails costs only looks.
func (p *presence) run(ctx context.Context, s *store.Store) {
	for pause := time.Second; ctx.Err() == nil; pause = min(2*pause, store.HeartbeatPeriod) {
		p.worker.Idle = !p.busy.Load()
		if s.Heartbeat(ctx, p.worker) == nil && p.worker.Shares {
			if workers, err := s.Latest().Workers(ctx); err == nil {
				p.turn.Store(new(turnOf(p.worker.ID, workers)))
			}
		} else {
			pause = store.HeartbeatPeriod
		}
		_ = gax.Sleep(ctx, pause)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = s.Retire(ctx, p.worker.ID) // or else it soon counts as gone
}
