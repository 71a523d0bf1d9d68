package delivery

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
)

var errAway = errors.New("away")

// source is rows 1 to n, in chunks whose position is their last row.
type source struct {
	target   *Target
	n, size  int
	chunkLen func() int
	edit     func(*Item)  // may be nil
	reads    atomic.Int64 // of chunks
}

// numbered returns change n, which is to one of nine rows.
func numbered(n int, target *Target) Item {
	return Item{Target: target, Event: event.Event{ID: event.NewID(event.Change{Key: []byte{byte(n % 9)}, Place: n}), Data: []byte(strconv.Itoa(n))}}
}

func number(e event.Event) int {
	n, _ := strconv.Atoi(string(e.Data))
	return n
}

// run reads the source as a unit does, until all is confirmed or ctx ends.
func (s *source) run(ctx context.Context, cfg Config[int]) {
	cfg.Timeout, cfg.Patience, cfg.Log = time.Minute, 5*time.Second, slog.New(slog.DiscardHandler)
	p := New(ctx, cfg)
	defer p.Close()
	for at := 0; ctx.Err() == nil; at, _ = p.Resume(ctx) {
		step, cancel := p.Step(ctx)
		var err error
		for err == nil && at < s.n {
			c := Chunk[int]{Position: min(at+s.chunkLen(), s.n), Linger: time.Duration(at%3) * time.Millisecond}
			for ; at < c.Position; at++ {
				c.Items, c.Size = append(c.Items, numbered(at+1, s.target)), c.Size+int64(s.size)
				if s.edit != nil {
					s.edit(&c.Items[len(c.Items)-1])
				}
			}
			s.reads.Add(1)
			err = p.Push(step, c)
		}
		if err == nil {
			err = p.Drain(step)
		}
		if cancel(); err == nil {
			return
		}
	}
}

func TestPositionNeverPassesAnUndeliveredItem(t *testing.T) {
	for seed := range uint64(60) {
		synctest.Test(t, func(t *testing.T) {
			const rows, poison = 150, 77
			random, serial := rand.New(rand.NewPCG(seed, 0)), int(seed%2)*5
			var mu sync.Mutex
			draw := func(n int) int { mu.Lock(); defer mu.Unlock(); return random.IntN(n) }
			done, lastOf, confirmed, stored := map[int]int{}, map[int]int{}, 0, int64(0)
			deliver := func(n int) {
				if done[n]++; n < lastOf[n%9] && done[n] == 1 && n != poison {
					t.Errorf("seed %d: item %d came after %d", seed, n, lastOf[n%9])
				}
				lastOf[n%9] = max(lastOf[n%9], n)
			}
			try := func(b Batch) error {
				time.Sleep(time.Duration(draw(50)) * time.Millisecond)
				switch {
				case len(b.Events) > 5:
					t.Errorf("seed %d: a batch of %d", seed, len(b.Events))
				case draw(10) < int(seed%5):
					return errAway
				case slices.ContainsFunc(b.Events, func(e event.Event) bool { return number(e) == poison }):
					return failure.Permanent(errAway)
				}
				return nil
			}
			writes := map[*spanner.Mutation]int{}
			target := &Target{Lanes: 4, BatchEvents: 5}
			target.Send = func(_ context.Context, b Batch) error {
				err := try(b)
				mu.Lock()
				defer mu.Unlock()
				for _, e := range b.Events {
					if err == nil {
						deliver(number(e))
					}
				}
				return err
			}
			target.Mutations = func(_ context.Context, b Batch) (all []*spanner.Mutation, err error) {
				for _, e := range b.Events {
					all = append(all, &spanner.Mutation{})
					writes[all[len(all)-1]] = number(e)
				}
				return all, try(b)
			}
			budget := NewBudget(4 * smallChunk)
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Hour)
			defer cancel()
			s := &source{target: target, n: rows, size: smallChunk / 10, chunkLen: func() int { return draw(6) }}
			s.run(ctx, Config[int]{
				Budget: budget, Serial: serial, Doubt: true,
				Record: func(_ context.Context, r Receipt[int]) error {
					lostReply := draw(4) == 0
					mu.Lock()
					defer mu.Unlock()
					if r.Mark == nil || r.Mark.Seq > stored {
						for _, m := range r.Writes {
							deliver(writes[m])
						}
						for _, it := range r.Refused {
							deliver(number(it.Event))
						}
					}
					if r.Mark != nil {
						if stored = r.Mark.Seq; done[r.Mark.Position] == 0 || done[r.Mark.Position+1] > 0 {
							t.Errorf("seed %d: position %d was not committed with just the items before it", seed, r.Mark.Position)
						}
					}
					if lostReply {
						return errAway
					}
					return nil
				},
				Confirmed: func(m Mark[int]) {
					mu.Lock()
					defer mu.Unlock()
					for confirmed < m.Position {
						if confirmed++; done[confirmed] == 0 || serial > 0 && done[confirmed] > 1 {
							t.Errorf("seed %d: the position passed item %d, which was delivered %d times", seed, confirmed, done[confirmed])
						}
					}
				},
			})
			if confirmed != rows || budget.free != budget.limit {
				t.Errorf("seed %d: confirmed %d of %d, with %d of %d bytes free", seed, confirmed, rows, budget.free, budget.limit)
			}
		})
	}
}

func TestStuckPipelinesKeepToTheBudgetAndHoldUpNoOther(t *testing.T) {
	for name, hangs := range map[string]bool{"errors": false, "silence": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const stuck, size, limit = 400, 2_500_000, 32 << 20
				var back atomic.Bool
				var open, sends, sent atomic.Int64
				budget := NewBudget(limit)
				failing := &Target{Lanes: 1, BatchEvents: 1, Send: func(ctx context.Context, _ Batch) error {
					defer open.Add(-1)
					if sends.Add(1); open.Add(1) > limit/size+1 {
						t.Errorf("%d rows are held at once", open.Load())
					}
					if back.Load() {
						sent.Add(1)
						return nil
					} else if hangs {
						<-ctx.Done()
					}
					return errAway
				}}
				var running sync.WaitGroup
				for range stuck {
					running.Go(func() {
						(&source{target: failing, n: 1, size: size, chunkLen: func() int { return 1 }}).run(t.Context(), Config[int]{Budget: budget})
					})
				}
				time.Sleep(time.Minute)
				before, began := sends.Load(), time.Now()
				healthy := &Target{Lanes: 4, BatchEvents: 100, Send: func(context.Context, Batch) error { return nil }}
				(&source{target: healthy, n: 5000, size: 400, chunkLen: func() int { return 100 }}).run(t.Context(), Config[int]{Budget: budget})
				if took := time.Since(began); took > time.Second {
					t.Errorf("the healthy table took %v", took)
				}
				time.Sleep(time.Minute)
				if n := sends.Load() - before; n > 125 {
					t.Errorf("the stuck tables made %d requests in a minute", n)
				}
				back.Store(true)
				running.Wait()
				if sent.Load() != stuck || budget.free != limit {
					t.Errorf("%d rows came in the end, and %d bytes are free", sent.Load(), budget.free)
				}
			})
		})
	}
}

func TestAStuckLaneDoesNotMakeTheOthersRepeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		counts, mended := map[int]int{}, time.Now().Add(time.Minute)
		s := &source{n: 90, size: 100, chunkLen: func() int { return 30 }}
		s.target = &Target{Lanes: 4, BatchEvents: 100, Send: func(_ context.Context, b Batch) error {
			mu.Lock()
			defer mu.Unlock()
			if time.Now().Before(mended) && slices.ContainsFunc(b.Events, func(e event.Event) bool { return number(e) == 40 }) {
				return errAway
			}
			for _, e := range b.Events {
				if counts[number(e)]++; counts[number(e)] > 1 {
					t.Errorf("item %d came twice", number(e))
				}
			}
			return nil
		}}
		s.run(t.Context(), Config[int]{Budget: NewBudget(1 << 20)})
		if len(counts) != s.n || s.reads.Load() < 6 {
			t.Errorf("%d items came, in %d reads", len(counts), s.reads.Load())
		}
	})
}

func TestATargetsLimitsHold(t *testing.T) {
	var sizes []int
	var refused []string
	target := &Target{Lanes: 1, BatchEvents: 3, BatchBytes: 4, EventBytes: 3, Send: func(_ context.Context, b Batch) error {
		sizes = append(sizes, len(b.Events))
		return nil
	}}
	p := New(t.Context(), Config[int]{Budget: NewBudget(1), Timeout: time.Minute, Record: func(_ context.Context, r Receipt[int]) error {
		refused = append(refused, string(r.Refused[0].Event.Data))
		return nil
	}})
	var c Chunk[int]
	for _, n := range []int{1, 2, 3, 10, 20, 30, 4000, 4, 5} {
		c.Items = append(c.Items, numbered(n, target))
	}
	if err := errors.Join(p.Push(t.Context(), c), p.Finish()); err != nil || !slices.Equal(sizes, []int{3, 2, 1, 2}) || !slices.Equal(refused, []string{"4000"}) {
		t.Errorf("batches of %v, refused %v: %v", sizes, refused, err)
	}
}
