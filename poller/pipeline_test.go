package poller

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/state"
)

// Item n has commit time n, and a chunk's position is the time of its last item.
func TestPositionNeverPassesAnUndeliveredItem(t *testing.T) {
	for seed := range uint64(40) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			const limit = 4000
			var mu sync.Mutex
			delivered, lastOf, pushed := map[int64]bool{}, map[string]int64{}, int64(0)
			l := &layout{table: &table{Table: Table{Name: "t", OrderingLanes: 4, BatchSize: 5}}}
			p := &pipeline{ctx: t.Context(), budget: &budget{free: limit}, lanes: map[laneID]*lane{}, serial: int(seed%2) * 5}
			p.deliver = func(_ context.Context, _ string, items []*item) error {
				time.Sleep(time.Duration(items[0].event.CommitTime.Unix()*7919%50) * time.Millisecond)
				mu.Lock()
				defer mu.Unlock()
				if last := items[len(items)-1]; len(items) > 5 || p.serial > 0 && !last.event.CommitTime.Equal(last.chunk.pos.Time) {
					t.Errorf("seed %d: a batch of %d items ends at %v", seed, len(items), last.event.CommitTime)
				}
				for _, it := range items {
					n := it.event.CommitTime.Unix()
					if n <= lastOf[it.event.ID] || (pushed-n)*100 > limit {
						t.Errorf("seed %d: item %d came after %d, with %d pushed", seed, n, lastOf[it.event.ID], pushed)
					}
					delivered[n], lastOf[it.event.ID] = true, n
				}
				return nil
			}
			p.advanced = func(_, after state.Position) {
				mu.Lock()
				defer mu.Unlock()
				for n := range after.Time.Unix() {
					if !delivered[n+1] {
						t.Errorf("seed %d: the position passed item %d", seed, n+1)
					}
				}
			}
			n := int64(0)
			for range 60 {
				c := &chunk{}
				for range random.IntN(6) {
					n++
					c.items = append(c.items, item{layout: l, event: event.Event{ID: fmt.Sprint("row", random.IntN(9)), CommitTime: time.Unix(n, 0)}})
				}
				c.pos.Time, c.size = time.Unix(n, 0), int64(len(c.items))*100
				if err := p.push(t.Context(), c, time.Duration(random.IntN(3))*backlogLinger, time.Hour); err != nil {
					t.Fatal(err)
				}
				mu.Lock()
				pushed = n
				mu.Unlock()
			}
			if err := p.drain(t.Context()); err != nil || p.mark().pos.Time.Unix() != n || p.budget.free != limit {
				t.Errorf("seed %d: drained to %v of %d with %d bytes free: %v", seed, p.mark().pos.Time.Unix(), n, p.budget.free, err)
			}
			p.close()
		})
	}
}

func TestLeaseGatesSending(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l lease
		start := time.Now()
		time.AfterFunc(time.Second, func() { l.extend(start.Add(3 * time.Second)) })
		time.AfterFunc(2*time.Second, func() { l.extend(start.Add(5 * time.Second)) })
		time.AfterFunc(9*time.Second, func() { l.extend(start.Add(12 * time.Second)) })
		var spans []string
		for range 2 {
			err := l.do(t.Context(), func(ctx context.Context) error {
				began := time.Since(start)
				<-ctx.Done()
				spans = append(spans, fmt.Sprint(began, time.Since(start)))
				return context.Cause(ctx)
			})
			if !errors.Is(err, errLapsed) {
				t.Fatal(err)
			}
		}
		if want := []string{"1s 5s", "9s 12s"}; !slices.Equal(spans, want) {
			t.Errorf("sent during %q, want %q", spans, want)
		}
	})
}

// Two transactions can share a commit time, which never happens on the emulator.
func TestPositionInsideTiedTransactions(t *testing.T) {
	at := time.Unix(1e9, 0)
	pos := state.Position{}.Within(at)
	for _, s := range []state.Sent{{Transaction: "a", Record: 1, Mods: 3}, {Transaction: "b", Record: 0, Mods: 1}, {Transaction: "a", Record: 4, Mods: 2}} {
		pos.Sent = withSent(pos.Sent, s)
	}
	for _, c := range []struct {
		change changerecord.Change
		want   int
	}{
		{changerecord.Change{CommitTime: at, Transaction: "a", Sequence: 1}, 3},
		{changerecord.Change{CommitTime: at, Transaction: "a", Sequence: 4}, 2},
		{changerecord.Change{CommitTime: at, Transaction: "a", Sequence: 5}, 0},
		{changerecord.Change{CommitTime: at, Transaction: "b", Sequence: 0}, 1},
		{changerecord.Change{CommitTime: at, Transaction: "c", Sequence: 0}, 0},
		{changerecord.Change{CommitTime: at.Add(time.Microsecond), Transaction: "a", Sequence: 1}, 0},
	} {
		c.change.Mods = make([]changerecord.Mod, 3)
		if got := sentMods(pos, &c.change); got != c.want {
			t.Errorf("record %d of %s: %d rows count as sent, want %d", c.change.Sequence, c.change.Transaction, got, c.want)
		}
	}
}

func TestMutableKeyRangesAreRefused(t *testing.T) {
	s := &catalog.Stream{Name: "s", All: true, Options: map[string]string{"partition_mode": "MUTABLE_KEY_RANGE", "value_capture_type": "NEW_ROW"}}
	if err := errors.Join(streamProblems(dialect.GoogleSQL, s, nil)...); !isFatal(err) || !strings.Contains(err.Error(), "MUTABLE_KEY_RANGE") {
		t.Errorf("got %v", err)
	}
}

func TestEdgeOfRetention(t *testing.T) {
	for _, c := range []struct {
		age       time.Duration
		retention string
		want      bool
	}{{day, "", true}, {7*day - time.Second, "", true}, {3 * day, "", false}, {3 * day, "3d", true}, {day, "3d", false}, {36 * time.Hour, "36h", true}} {
		if got := atEdge(c.age, c.retention); got != c.want {
			t.Errorf("atEdge(%v, %q) = %v", c.age, c.retention, got)
		}
	}
}
