package delivery

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
)

// picky is a destination that refuses each batch which has a row that it does not like.
type picky struct {
	refuses func(n int) bool
	// latency is that of each request, and slowRefusal what a refusal adds.
	latency, slowRefusal time.Duration
	// size is that of a row which is alone in its chunk, or zero for small ones.
	size int

	mu             sync.Mutex
	taken, blamed  []int
	requests, held int
}

// run sends rows 1 to n, each with a key of its own and committed at a time.
func (d *picky) run(ctx context.Context, n, lanes int, committed time.Time) {
	target := &Target{Lanes: lanes, BatchEvents: 20, Send: func(_ context.Context, b Batch) error {
		if time.Sleep(d.latency); d.slowRefusal > 0 && d.refuses(number(b.Events[0])) {
			time.Sleep(d.slowRefusal)
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.requests++
		if slices.ContainsFunc(b.Events, func(e event.Event) bool { return d.refuses(number(e)) }) {
			return failure.Permanent(errAway)
		}
		for _, e := range b.Events {
			d.taken = append(d.taken, number(e))
		}
		return nil
	}}
	s := &source{target: target, n: n, size: 100, chunkLen: func() int { return 20 }, edit: func(it *Item) {
		it.Event.ID, it.Event.CommitTime = event.NewID(event.Change{Key: it.Event.Data}), committed
	}}
	if d.size > 0 {
		s.size, s.chunkLen = d.size, func() int { return 1 }
	}
	s.run(ctx, Config[int]{
		Budget: NewBudget(1 << 20), Doubt: true,
		Failed: func(_ context.Context, _ *Target, err error) bool {
			d.mu.Lock()
			defer d.mu.Unlock()
			if errors.Is(err, ErrRefusesAll) {
				d.held++
			}
			return false
		},
		Record: func(_ context.Context, r Receipt[int]) error {
			d.mu.Lock()
			defer d.mu.Unlock()
			for _, it := range r.Refused {
				d.blamed = append(d.blamed, number(it.Event))
			}
			return nil
		},
	})
}

func (d *picky) check(t *testing.T, n int, bad func(int) bool) {
	t.Helper()
	var taken, blamed []int
	for i := 1; i <= n; i++ {
		if bad(i) {
			blamed = append(blamed, i)
		} else {
			taken = append(taken, i)
		}
	}
	slices.Sort(d.taken)
	slices.Sort(d.blamed)
	if !slices.Equal(d.taken, taken) || !slices.Equal(d.blamed, blamed) {
		t.Errorf("took %d rows, want %d once each; blamed %v, want %v", len(d.taken), len(taken), d.blamed, blamed)
	}
}

func TestABadRowIsBlamedWhereverItStands(t *testing.T) {
	for name, bad := range map[string]func(int) bool{
		"first":       func(n int) bool { return n == 1 },
		"last few":    func(n int) bool { return n > 595 },
		"every third": func(n int) bool { return n%3 == 1 },
		"a long run":  func(n int) bool { return n > 10 && n < 500 },
	} {
		for _, lanes := range []int{1, 16} {
			for _, latency := range []time.Duration{time.Millisecond, time.Second} {
				t.Run(name, func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						ctx, cancel := context.WithTimeout(t.Context(), 2*time.Hour)
						defer cancel()
						d := &picky{refuses: bad, latency: latency}
						d.run(ctx, 600, lanes, time.Now().Add(-time.Second))
						d.check(t, 600, bad)
					})
				})
			}
		}
	}
}

func TestABadRowIsBlamedAfterTheRowsBehindItHaveFilledTheRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Hour)
		defer cancel()
		bad := func(n int) bool { return n == 20 }
		d := &picky{refuses: bad, latency: time.Millisecond, slowRefusal: time.Second, size: 100_000}
		d.run(ctx, 100, 1000, time.Now().Add(-time.Second))
		d.check(t, 100, bad)
	})
}

func TestAFirstRowThatIsLargerThanTheBudgetIsBlamedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		bad := func(n int) bool { return n == 1 }
		d := &picky{refuses: bad, latency: time.Second, size: 2 << 20}
		d.run(ctx, 3, 1, time.Now())
		if d.check(t, 3, bad); d.held > 0 {
			t.Errorf("the destination was said %d times to take no row", d.held)
		}
	})
}

func TestNoRowIsBlamedForABrokenDestination(t *testing.T) {
	for name, c := range map[string]struct {
		rows, before, size int
		committed          time.Duration
	}{
		"from the start":             {rows: 2000},
		"in a backlog":               {rows: 2000, before: 300},
		"in a backlog of large rows": {rows: 200, before: 50, size: 100_000},
		"a few that came since":      {rows: 3, committed: time.Second},
		"the only one of its day":    {rows: 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				mended := time.Now().Add(10 * time.Minute)
				d := &picky{latency: time.Millisecond, size: c.size}
				d.refuses = func(int) bool { return len(d.taken) >= c.before && time.Now().Before(mended) }
				d.run(t.Context(), c.rows, 16, time.Now().Add(c.committed))
				d.check(t, c.rows, func(int) bool { return false })
				if perSecond := d.requests / 600; d.held == 0 || perSecond > 20 {
					t.Errorf("it was reported %d times, and got %d requests a second", d.held, perSecond)
				}
			})
		})
	}
}
