package poller_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// churn writes random rows below n, and deletes some if asked, until stopped.
func (s stack) churn(seed uint64, n int, deletes bool) (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		random := rand.New(rand.NewPCG(seed, 0))
		for version := 0; ctx.Err() == nil; version++ {
			var mutations []*spanner.Mutation
			for _, id := range random.Perm(n)[:1+random.IntN(8)] {
				if deletes && random.IntN(4) == 0 {
					mutations = append(mutations, spanner.Delete(items, spanner.Key{id}))
				} else {
					mutations = append(mutations, item(items, id, fmt.Sprint("v", version)))
				}
			}
			if _, err := s.Spanner.Apply(context.WithoutCancel(ctx), mutations); err != nil {
				s.t.Errorf("write: %v", err)
			}
			time.Sleep(40 * time.Millisecond)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	s.t.Cleanup(stop)
	return stop
}

// counter counts the calls that match.
func (s stack) counter(match func(speztest.Call) bool) *atomic.Int64 {
	n := &atomic.Int64{}
	s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if match(c) {
			n.Add(1)
		}
		return false
	}})
	return n
}

// awaitMore waits until a counter has risen by n.
func awaitMore(t testing.TB, counter *atomic.Int64, n int) {
	t.Helper()
	want := counter.Load() + int64(n)
	proctest.Eventually(t, fmt.Sprint(n, " more calls"), func() bool { return counter.Load() >= want })
}

// sends matches the calls by which either sink delivers.
func sends(c speztest.Call) bool {
	return c.Method == "Publish" || c.Method == "Commit" && tagged("spez-send")(c)
}

// oneIn matches every nth of the calls that match.
func oneIn(n int64, match func(speztest.Call) bool) func(speztest.Call) bool {
	var calls atomic.Int64
	return func(c speztest.Call) bool { return match(c) && calls.Add(1)%n == 0 }
}

func (s stack) finish(j job) {
	s.t.Helper()
	j.Once = true
	equal(s.t, "exit code", s.spawn("last", j).Wait(), 0)
}

// newest orders events as a consumer of Pub/Sub must: it drops those older than
// the row's last, which may come after a crash.
func newest(events []seen) []seen {
	last := map[string]time.Time{}
	return slices.DeleteFunc(events, func(e seen) bool {
		if e.CommitTime.Before(last[e.RowID()]) {
			return true
		}
		last[e.RowID()] = e.CommitTime
		return false
	})
}

func TestKillsUnderWritersAndAFailingPubSub(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	out := s.outlet("pubsub")
	s.put(0, 2000, 500, "old")
	calls := s.counter(sends)
	s.Inject(speztest.Fault{Match: oneIn(7, sends), Err: status.Error(codes.Unavailable, "down")})
	s.Inject(speztest.Fault{Match: oneIn(11, sends), DropReply: true})
	s.Inject(speztest.Fault{Match: oneIn(3, sends), Delay: 60 * time.Millisecond})
	stopWriting := s.churn(1, 2100, false)

	j, random := s.job(), rand.New(rand.NewPCG(1, 1))
	j.Tables[0].BatchSize = 20
	for range 5 {
		p := s.spawn("victim", j)
		awaitMore(t, calls, 10+random.IntN(70))
		p.Kill()
	}
	stopWriting()
	s.finish(j)

	events := out.collect()
	idOf := map[[2]string]string{}
	for _, e := range events {
		version := [2]string{e.row["ID"], e.row["Timestamp"]}
		if id, repeat := idOf[version]; repeat && id != e.ID {
			t.Fatalf("row %s came as %s and again as %s", version, id, e.ID)
		}
		idOf[version] = e.ID
	}
	if len(idOf) == len(events) {
		t.Error("nothing was repeated, so the faults missed")
	}
	equal(t, "rows", fold(t, newest(events)), s.names())
}

func TestLongBackfillOf300MBGoesOnAfterAKill(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	const rows = 300
	s := itemsStack(t, googleSQL)
	must(t, s.Subscribe(t.Context(), items, "unused"))
	s.put(0, rows, 20, strings.Repeat("x", 1<<20))

	// The rows are noted as they pass, which spares pulling them.
	var mu sync.Mutex
	sent := map[string]map[int]int{"first": {}, "last": {}} // bytes by row, by process
	stall := s.Inject(speztest.Fault{Method: "Publish", Stall: true, Match: func(c speztest.Call) bool {
		mu.Lock()
		defer mu.Unlock()
		if c.Caller == "first" && len(sent["first"]) >= rows/2 {
			return true
		}
		for _, m := range c.Request.(*pubsubpb.PublishRequest).Messages {
			id, _ := strconv.Atoi(string(m.Data[len(`{"ID":`):strings.IndexByte(string(m.Data[:20]), ',')]))
			sent[c.Caller][id] = len(m.Data)
		}
		return false
	}})
	j := s.job()
	j.Lease, j.Tables[0].Format = 3*time.Second, event.Plain
	first := s.spawn("first", j)
	proctest.Eventually(t, "half of the rows", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return len(sent["first"]) >= rows/2
	})
	awaitMore(t, s.counter(func(c speztest.Call) bool { return c.Method == "Commit" && c.Caller == "first" }), 2)
	first.Kill()
	s.apply(item(items, 0, "updated"), item(items, rows-2, "updated"), spanner.Delete(items, spanner.Key{rows - 1}))
	s.finish(j)
	stall()

	for id := range rows - 1 {
		if updated := id == 0 || id == rows-2; updated && (sent["last"][id] == 0 || sent["last"][id] > 1000) || sent["first"][id]+sent["last"][id] == 0 {
			t.Errorf("row %d: %d bytes were sent before the kill and %d after", id, sent["first"][id], sent["last"][id])
		}
	}
	if n := len(sent["last"]); n > rows*2/3 {
		t.Errorf("%d of %d rows were sent after a kill halfway", n, rows)
	}
}

func TestFrozenOwnerIsFenced(t *testing.T) {
	t.Parallel()
	for _, kind := range sinkKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			s := itemsStack(t, googleSQL)
			out := s.outlet(kind)
			s.put(0, 200, 200, "a")
			j := s.job()
			j.Queue, j.Tables[0].OrderingLanes, j.Tables[0].BatchSize = kind == "queue", 1, 10

			// The owner freezes with all rows read, and its first batch not yet sent.
			trying := func(c speztest.Call) bool {
				return c.Caller == "frozen" && (c.Method == "Publish" || tagged("spez-send")(c))
			}
			tries := s.counter(trying)
			mend := s.Inject(speztest.Fault{Match: trying, Err: status.Error(codes.DeadlineExceeded, "down")})
			frozen := s.spawn("frozen", j)
			awaitMore(t, tries, 1)
			frozen.Freeze()
			j.Lease = time.Minute // a lapse of the successor's own would repeat a publish
			s.finish(j)
			mend()
			exactlyOnce(t, out.collect(), 200)

			p := s.poller(s.config(nil))
			position := s.status(p).Units[0].Position
			frozen.Thaw()
			frozen.Await("gave up scan " + items + " fenced")
			if now := s.status(p).Units[0].Position; now.Before(position) {
				t.Errorf("the position went back from %v to %v", position, now)
			}
			s.awaitPast(p, s.put(200, 201, 1, "b")) // the same process has taken the table anew
			exactlyOnce(t, out.collect(), 201)
		})
	}
}

// The owner's lease still holds and it has not heard of the rewind, so only the token stops its commit.
func TestASendThatARewindHasOvertakenIsFenced(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	out := s.outlet("queue")
	to, last := s.put(0, 1, 1, "a"), s.put(1, 2, 1, "a")
	j := s.job()
	j.Queue, j.Lease = true, time.Minute
	s.spawn("owner", j)
	p := s.poller(s.config(nil))
	s.awaitPast(p, last)
	out.collect()

	looking := func(c speztest.Call) bool {
		read, ok := c.Request.(*spannerpb.ReadRequest)
		return ok && c.Caller == "owner" && tagged("spez-state")(c) && read.RequestOptions.TransactionTag == ""
	}
	looks := s.counter(looking)
	release := s.Inject(speztest.Fault{Match: looking, Stall: true})
	awaitMore(t, looks, 1)
	_, err := p.Feed().Rewind(t.Context(), to)
	must(t, err)
	ended := s.counter(func(c speztest.Call) bool { return c.Caller == "owner" && (sends(c) || c.Method == "Rollback") })
	last = s.put(2, 3, 1, "a")
	proctest.Eventually(t, "its send ends", func() bool { return ended.Load() > 0 })
	release()
	s.awaitPast(p, last)
	equal(t, "sent", slices.Sorted(slices.Values(column(out.collect(), "ID"))), []string{"0", "1", "1", "2"})
}

func TestASendIntoAQueueThatFailsIsMadeAgain(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	out := s.outlet("queue")
	s.put(0, 10, 10, "a")
	calls := s.counter(tagged("spez-send"))
	s.Inject(speztest.Fault{Match: tagged("spez-send"), Times: 1, Err: status.Error(codes.DeadlineExceeded, "down")})
	p := s.start(s.config(out.sink))
	proctest.Eventually(t, "its first send fails", func() bool { return calls.Load() > 0 })
	s.awaitPast(p.Poller, s.put(10, 11, 1, "a"))
	exactlyOnce(t, out.collect(), 11)
}

func TestQueueSinkIsExactlyOnceThroughKillsAndLostReplies(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	out := s.outlet("queue")
	s.put(0, 1000, 500, "a")
	commits := s.counter(sends)
	s.Inject(speztest.Fault{Match: oneIn(4, sends), DropReply: true})
	j := s.job()
	j.Queue, j.Tables[0].OrderingLanes, j.Tables[0].BatchSize = true, 1, 2 // ten batches share a commit
	for i := range 4 {
		p := s.spawn("victim", j)
		var receiver sync.WaitGroup
		receiver.Go(func() { out.collect() })
		awaitMore(t, commits, 2+i)
		p.Kill()
		receiver.Wait()
	}
	s.finish(j)
	exactlyOnce(t, out.collect(), 1000)
}

func TestReplicasFollowAStreamThroughKillsAndFreezes(t *testing.T) {
	followStream(t, googleSQL, "pubsub")
}

func TestLongReplicasFollowAPostgreSQLStreamIntoAQueue(t *testing.T) {
	proctest.Long(t)
	followStream(t, postgreSQL, "queue")
}

func followStream(t *testing.T, d databasepb.DatabaseDialect, kind string) {
	t.Parallel()
	s := newStack(t, speztest.Config{Dialect: d, PartitionLifetime: time.Second}, itemsDDL(d, items))
	out := s.outlet(kind)
	s.put(0, 150, 150, "old")
	p := s.poller(s.streamConfig(nil))
	calls, stopWriting := s.counter(sends), s.churn(uint64(d), 200, true)

	j := s.job()
	j.Stream, j.Snapshot, j.Queue, j.Checkpoint, j.Tables[0].BatchSize, j.Tables[0].OrderingLanes = "changes", true, kind == "queue", 250*time.Millisecond, 10, 2
	replicas := []*proctest.Process{s.spawn("r0", j), s.spawn("r1", j), s.spawn("r2", j)}
	for round := range 3 {
		awaitMore(t, calls, 8)
		replicas[round].Kill()
		replicas[round] = s.spawn(fmt.Sprint("r", round), j)
		if round == 1 {
			s.ddl("ALTER TABLE " + items + " ADD COLUMN extra " + []string{"INT64", "bigint"}[d-googleSQL])
			replicas[0].Freeze()
			s.awaitPast(p, s.status(p).Time)
			replicas[0].Thaw()
		}
	}
	awaitMore(t, calls, 8)
	stopWriting()
	s.awaitPast(p, s.status(p).Time)

	events := out.collect()
	if kind == "queue" {
		noRepeats(t, events)
	}
	equal(t, "rows", fold(t, events), s.names())
	if partitions := unitNames(s.status(p), poller.KindPartition); len(partitions) > 8 {
		t.Errorf("%d partitions are stored, so finished ones are not cleaned away", len(partitions))
	}
}
