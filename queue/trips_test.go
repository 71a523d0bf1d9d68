package queue

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

// A handler must never see a message before the ack of the one ahead is stored.
func TestABusyGroupTakesOneCommitAMessage(t *testing.T) {
	g := plainRig(t)
	want := numbered("m", 30)
	g.send("g", want...)
	before := g.env.Count("Commit")
	var got []string
	g.ok(g.receiver(ReceiverConfig{Once: true, PollInterval: time.Minute}).Run(g.ctx, func(ctx context.Context, d *Delivery) error {
		ahead, err := g.store.Latest().Messages(ctx, store.Keyed(got...), false)
		if got = append(got, d.Key); len(ahead) > 0 || d.Attempt != 1 {
			g.Errorf("attempt %d of %s ran beside %v", d.Attempt, d.Key, ahead)
		}
		return err
	}))
	if commits := g.env.Count("Commit") - before; !slices.Equal(got, want) || commits > len(want)*3/2 {
		g.Errorf("%d commits for %v", commits, got)
	}
}

func TestABusyGroupSurvivesWhatHappensBehindItsHead(t *testing.T) {
	g := plainRig(t)
	since := must(g.store.Now(g.ctx)).Read
	g.send("g", numbered("m", 12)...)
	var got []string
	g.ok(g.receiver(ReceiverConfig{Once: true, PollInterval: time.Minute}).Run(g.ctx, func(ctx context.Context, d *Delivery) (err error) {
		switch got = append(got, d.Key[5:]); d.Key {
		case "m000003":
			_, err = g.Cancel(ctx, "m000004")
		case "m000006":
			err = g.Send(ctx, Message{Key: "m000007", Group: "g", IfExists: IfExistsReplace})
		case "m000009":
			g.env.Inject(speztest.Fault{Match: commitsOf("settle"), DropReply: true, Times: 1})
		case "m000002": // the client runs this one's transaction again
			reset := status.Error(codes.Internal, "stream terminated by RST_STREAM")
			g.env.Inject(speztest.Fault{Match: commitsOf("settle"), DropReply: true, Times: 1, Err: reset})
		}
		if d.Attempt != 1 {
			t.Errorf("%s lost an attempt", d.Key)
		}
		return err
	}))
	if !slices.Equal(got, []string{"00", "01", "02", "03", "05", "06", "08", "09", "10", "11", "07"}) {
		t.Errorf("handled %v", got)
	}
	if seen := g.watched(since); len(seen) != 13 {
		t.Errorf("a watcher saw %d", len(seen))
	}
	g.has(Stats{})
}

// sendLongGroup sends a group as the poller does, with none of it parked.
func (g *rig) sendLongGroup(n int) {
	for keys := range slices.Chunk(numbered("long", n), 1000) {
		var msgs []Message
		for _, key := range keys {
			msgs = append(msgs, Message{Key: key, Group: "long"})
		}
		must(g.store.Client.Apply(g.ctx, must(g.Mutations(g.ctx, msgs...))))
	}
}

func TestLongALongGroupKeepsNoOtherWaiting(t *testing.T) {
	proctest.Long(t)
	bothDialects(t, func(g *rig) {
		g.ok(Create(g.ctx, g.env.Admin, g.store.Client, "sales.jobs"))
		g.Queue = must(New(Config{Client: g.store.Client, Name: "sales.jobs"}))
		g.sendLongGroup(300)
		g.send("", numbered("plain", 10)...)
		g.send("short", "a", "b")
		want := append(numbered("plain", 10), "a")
		got := keysOf(must(g.receiver(ReceiverConfig{}).Claim(g.ctx, 12)))
		if got = slices.DeleteFunc(got, func(key string) bool { return key == "long000000" }); !slices.Equal(got, want) {
			g.Errorf("claimed %v", got)
		}
		if s := g.counts(); s.Blocked > 200 {
			g.Errorf("they waited until the group had been parked: %+v", s)
		}
	})
}

func TestWhatWasClaimedAheadAndDoesNotStartGoesBack(t *testing.T) {
	g := plainRig(t)
	g.send("", numbered("m", 40)...)
	var handled atomic.Int32
	g.run(ReceiverConfig{Concurrency: 1, GracePeriod: time.Millisecond}, func(ctx context.Context, _ *Delivery) error {
		if handled.Add(1) > 5 {
			<-ctx.Done()
		}
		return ctx.Err()
	})
	g.reaches(Stats{InFlight: 1, Due: 34})
}

func TestBatchesThatShareAClaimShareNoGroup(t *testing.T) {
	g := plainRig(t)
	var msgs []Message
	for i, key := range numbered("m", 160) {
		msgs = append(msgs, Message{Key: key, Group: string(rune('a' + i%20))})
	}
	g.ok(g.Send(g.ctx, msgs...))
	var mu sync.Mutex
	last, handled := map[string]string{}, 0
	g.ok(g.receiver(ReceiverConfig{Once: true, BatchSize: 10, MaxPerGroup: 4}).RunBatch(g.ctx, func(_ context.Context, ds []*Delivery) error {
		mu.Lock()
		defer mu.Unlock()
		for _, d := range ds {
			ahead, err := g.Get(g.ctx, last[d.Group])
			if elsewhere := err == nil && !slices.Contains(keysOf(ds), ahead.Key); len(ds) > 10 || last[d.Group] >= d.Key || elsewhere {
				t.Errorf("%s came after %s, in the batch %v", d.Key, last[d.Group], keysOf(ds))
			}
			last[d.Group], handled = d.Key, handled+1
		}
		return nil
	}))
	if handled != len(msgs) {
		t.Errorf("handled %d", handled)
	}
}

func TestAClaimThatYieldsNothingLeavesRoomForTheNext(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, Message{Key: "spent", Payload: make([]byte, 600)}))
	g.claims(g.receiver(ReceiverConfig{}), "spent")
	g.elapse("spent")
	g.ok(g.Send(g.ctx, Message{Key: "next", Payload: make([]byte, 600)}))
	g.run(ReceiverConfig{MaxBufferBytes: 1000, MaxAttempts: 1}, nothing)
	g.reaches(Stats{Dead: 1})
}

func TestBusyGroupsGiveWay(t *testing.T) {
	g := plainRig(t)
	for _, group := range numbered("g", 12) {
		g.send(group, numbered(group, 30)...)
	}
	g.control(Controls{})
	handled, passed := 0, make(chan int, 1)
	g.run(ReceiverConfig{Concurrency: 1, BatchSize: 12, PollInterval: 200 * time.Millisecond}, func(ctx context.Context, d *Delivery) error {
		if d.Group == "" {
			passed <- handled
		} else if handled++; handled == 36 {
			return g.Send(ctx, Message{})
		}
		time.Sleep(20 * time.Millisecond) // so that jobs wait
		return nil
	})
	if n := await(g, "the message with no group", passed); n > 300 {
		t.Errorf("it waited for %d others", n)
	}
}

func TestAHungClaimCostsAStopNoAck(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	started, hung, finish := make(chan bool), make(chan struct{}, 1), make(chan bool)
	stop := g.run(ReceiverConfig{}, func(context.Context, *Delivery) error { close(started); <-finish; return nil })
	await(g, "the handler", started)
	look := sync.OnceFunc(func() { close(hung) })
	release := g.env.Inject(speztest.Fault{Stall: true, Times: 1, Match: func(c speztest.Call) bool {
		if requestsOf("scan")(c) {
			look()
		}
		return requestsOf("scan")(c)
	}})
	await(g, "a look", hung)
	go stop()
	close(finish)
	g.reaches(Stats{})
	release()
}

func TestACommitThatTimesOutIsHalved(t *testing.T) {
	g := plainRig(t)
	g.send("", numbered("m", 100)...)
	var stalled atomic.Bool
	g.env.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
		req, _ := c.Request.(*sppb.CommitRequest)
		large := commitsOf("claim")(c) && slices.ContainsFunc(req.GetMutations(), func(m *sppb.Mutation) bool {
			return len(m.GetUpdate().GetValues()) > 60
		})
		stalled.CompareAndSwap(false, large)
		return large
	}})
	ds := must(g.receiver(ReceiverConfig{LeaseDuration: 4 * time.Second}).Claim(g.ctx, 100))
	if len(ds) == 0 || !stalled.Load() {
		t.Errorf("%d were claimed, and a commit stalled: %t", len(ds), stalled.Load())
	}
}
