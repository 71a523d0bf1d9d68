package poller_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// manyTables is a stack with tables t0, t1 and so on.
func manyTables(t testing.TB, n int) (stack, []string) {
	var names, ddl []string
	for i := range n {
		names = append(names, fmt.Sprint("t", i))
		ddl = append(ddl, itemsDDL(googleSQL, names[i]))
	}
	return newStack(t, speztest.Config{}, ddl...), names
}

// shares returns how many units each owner holds, fewest first.
func shares(status poller.Status) []int {
	held := map[string]int{}
	for _, u := range status.Units {
		if u.Owner != "" {
			held[u.Owner]++
		}
	}
	return slices.Sorted(maps.Values(held))
}

func (s stack) awaitShares(p *poller.Poller, want ...int) {
	s.t.Helper()
	s.awaitStatus(p, fmt.Sprint("shares of ", want), func(st poller.Status) bool { return slices.Equal(shares(st), want) })
}

func TestReplicasShareAndHandBackWithoutRepeats(t *testing.T) {
	t.Parallel()
	s, tables := manyTables(t, 5)
	rec, rows := &recorder{before: func(context.Context, poller.Batch) error {
		time.Sleep(20 * time.Millisecond) // so that there is something in flight to hand over
		return nil
	}}, 0
	write := func() (last time.Time) {
		for _, table := range tables {
			var mutations []*spanner.Mutation
			for range 40 {
				mutations, rows = append(mutations, item(table, rows, "a")), rows+1
			}
			last = s.apply(mutations...)
		}
		return last
	}
	var mu sync.Mutex
	held, reasons := map[poller.Unit]bool{}, map[poller.ReleaseReason]int{}
	cfg := s.config(rec, tables...)
	cfg.LeaseDuration = time.Hour // nothing below can come of a lapse
	for i := range cfg.Tables {
		cfg.Tables[i].OrderingLanes, cfg.Tables[i].BatchSize, cfg.Tables[i].PollInterval = 2, 3, 200*time.Millisecond
	}
	cfg.OnTake = func(u poller.Unit) {
		mu.Lock()
		defer mu.Unlock()
		if held[u] {
			t.Errorf("%v was taken while held", u)
		}
		held[u] = true
	}
	cfg.OnRelease = func(u poller.Unit, reason poller.ReleaseReason) {
		mu.Lock()
		defer mu.Unlock()
		delete(held, u)
		reasons[reason]++
	}

	a := s.start(cfg)
	s.awaitShares(a.Poller, 5)
	write()
	b := s.start(cfg)
	write()
	s.awaitShares(a.Poller, 2, 3)
	write()
	a.stop()
	s.awaitShares(a.Poller, 5)
	s.awaitPast(a.Poller, write())
	b.stop()

	exactlyOnce(t, rec.all(), rows)
	equal(t, "reasons", reasons, map[poller.ReleaseReason]int{poller.Rebalanced: 2, poller.Stopped: 8})
	equal(t, "replicas left", s.status(a.Poller).Replicas, nil)
}

func TestDeploymentsWithOtherTablesLeaveEachOtherAlone(t *testing.T) {
	t.Parallel()
	s, tables := manyTables(t, 4)
	rec := &recorder{}
	a := s.start(s.config(rec, tables[:3]...))
	s.start(s.config(rec, tables[3]))
	s.awaitShares(a.Poller, 1, 3)
}

func TestSendingStopsWhenTheLeaseLapses(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	var hold atomic.Bool
	entered, cancelled := make(chan struct{}), make(chan struct{})
	rec := &recorder{before: func(ctx context.Context, _ poller.Batch) error {
		if hold.CompareAndSwap(true, false) {
			close(entered)
			<-ctx.Done()
			close(cancelled)
		}
		return ctx.Err()
	}}
	cfg := s.config(rec)
	cfg.LeaseDuration = 2 * time.Second
	p := s.start(cfg)
	hold.Store(true)
	s.put(0, 1, 1, "a")
	<-entered
	mend := s.Inject(speztest.Fault{Match: tagged("spez-checkpoint"), Err: status.Error(codes.DeadlineExceeded, "down")})
	<-cancelled
	s.put(1, 2, 1, "b")
	proctest.Eventually(t, "lag grows", func() bool { return p.Progress()[0].Lag > 3*time.Second })
	equal(t, "events sent without a lease", rec.len(), 0)

	mend()
	rec.await(t, 2)
	proctest.Eventually(t, "lag falls", func() bool { return p.Progress()[0].Lag < time.Second })
	exactlyOnce(t, rec.all(), 2)
}

func TestAFailingTableHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	s, tables := manyTables(t, 7)
	for _, table := range tables {
		var mutations []*spanner.Mutation
		for id := range 40 {
			mutations = append(mutations, item(table, id, string(make([]byte, 10_000))))
		}
		s.apply(mutations...)
	}
	var mended atomic.Bool
	rec := &recorder{before: func(_ context.Context, b poller.Batch) error {
		if b.Events[0].Table != "t6" && !mended.Load() {
			return errors.New("no")
		}
		return nil
	}}
	cfg := s.config(rec, append(tables, "late")...)
	cfg.MaxBufferBytes, cfg.LeaseDuration = 1<<20, time.Second
	p := s.start(cfg)
	rec.await(t, 40)
	p.awaitError(t, 7, "table late does not exist")

	mended.Store(true)
	s.ddl(itemsDDL(googleSQL, "late"))
	s.apply(item("late", 0, "a"))
	rec.await(t, 7*40+1)
	noRepeats(t, rec.all())
}

func TestRewindUnderLiveReplicas(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"scan", "shards", "stream"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			s := itemsStack(t, googleSQL)
			rec := &recorder{}
			cfg := s.config(rec)
			switch source {
			case "shards":
				s.addShards()
			case "stream":
				cfg = s.streamConfig(rec)
			}
			cfg.Tables[0].PollInterval = 300 * time.Millisecond
			to := s.put(0, 3, 3, "a")
			last := s.put(3, 6, 1, "b")
			p := s.start(cfg)
			s.start(cfg)
			s.awaitPast(p.Poller, last)
			before := rec.len()

			// A checkpoint that read its position before the rewind commits after it.
			held := make(chan struct{})
			var once sync.Once
			release := s.Inject(speztest.Fault{Method: "StreamingRead", Stall: true, Times: 1, Match: func(c speztest.Call) bool {
				if tagged("spez-checkpoint")(c) {
					once.Do(func() { close(held) })
				}
				return tagged("spez-checkpoint")(c)
			}})
			<-held
			moves, err := p.Feed().Rewind(t.Context(), to)
			must(t, err)
			release()
			if len(moves) != 1 || moves[0].From.Before(last) || !moves[0].To.Equal(to) {
				t.Errorf("moves = %v, want one from after %v to %v", moves, last, to)
			}
			rec.await(t, before+3)
			s.awaitPast(p.Poller, last)
			equal(t, "sent again", slices.Compact(slices.Sorted(slices.Values(column(rec.all()[before:], "ID")))), []string{"3", "4", "5"})

			_, err = p.Feed().Rewind(t.Context(), last.Add(time.Hour))
			wantError(t, err, "in the future")
		})
	}
}

func TestStateDatabaseLeavesTheSourceReadOnly(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.put(0, 10, 10, "a")
	state, err := s.NewDatabase(t.Context(), postgreSQL, poller.DDL(postgreSQL)...)
	must(t, err)
	s.Inject(speztest.ReadOnly(s.Database))
	rec := &recorder{}
	cfg := s.config(rec)
	wantError(t, s.poller(cfg).Run(t.Context()), "stateDatabase", "roles/spanner.databaseUser")
	cfg.State = state
	s.once(cfg)
	s.once(cfg)
	exactlyOnce(t, rec.all(), 10)
}
