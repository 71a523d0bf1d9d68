package queue

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// A handler must never see a message before the ack of the one ahead is stored.
func TestABusyGroupTakesOneCommitAMessage(t *testing.T) {
	bothDialects(t, func(g *rig) {
		want := numbered("m", 30)
		g.send("g", want...)
		before := g.env.Count("Commit")
		var got []string
		g.ok(g.receiver(ReceiverConfig{Once: true, PollInterval: time.Minute}).Run(g.ctx, func(ctx context.Context, d *Delivery) error {
			ahead, err := g.table.get(ctx, g.client.Single(), rowsWithKeys(got), fenceColumns, spanner.ReadOptions{})
			if got = append(got, d.Key); len(ahead) > 0 || d.Attempt != 1 {
				g.Errorf("attempt %d of %s ran beside %v", d.Attempt, d.Key, ahead)
			}
			return err
		}))
		if commits := g.env.Count("Commit") - before; !slices.Equal(got, want) || commits > len(want)*3/2 {
			g.Errorf("%d commits for %v", commits, got)
		}
	})
}

func TestABusyGroupSurvivesWhatHappensBehindItsHead(t *testing.T) {
	g := plainRig(t)
	since := must(g.now(g.ctx)).spanner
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
		}
		if d.Attempt != 1 {
			t.Errorf("%s lost an attempt", d.Key)
		}
		return err
	}))
	if !slices.Equal(got, []string{"00", "01", "02", "03", "05", "06", "08", "09", "10", "11", "07"}) {
		t.Errorf("handled %v", got)
	}
	if seen := must(g.sentBetween(g.ctx, since, must(g.now(g.ctx)).spanner)); len(seen) != 13 {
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
		must(g.client.Apply(g.ctx, must(g.Mutations(g.ctx, msgs...))))
	}
}

func TestALongGroupKeepsNoOtherWaiting(t *testing.T) {
	bothDialects(t, func(g *rig) {
		g.ok(Create(g.ctx, g.env.Admin, g.client, "sales.jobs"))
		g.Queue = must(New(Config{Client: g.client, Name: "sales.jobs"}))
		g.sendLongGroup(500)
		g.send("", numbered("plain", 10)...)
		g.send("short", "a", "b")
		h := must(g.receiver(ReceiverConfig{}).claim(g.ctx, budget{messages: 20, bytes: noByteLimit, perGroup: 1}))
		if got := slices.DeleteFunc(keysOf(h.deliveries), func(key string) bool { return key == "long000000" }); !slices.Equal(got, append(numbered("plain", 10), "a")) {
			g.Errorf("the first claim took %v", got)
		}
	})
}

func TestCandidatesFoundAheadAreCheckedWhenTheyAreClaimed(t *testing.T) {
	g := plainRig(t)
	g.fill(1200, noGroup)
	r, b := g.receiver(ReceiverConfig{}), budget{messages: minScan, bytes: noByteLimit, perGroup: 1, backToBack: true}
	must(r.claim(g.ctx, b))
	var ahead []string
	for _, m := range r.scanner.ahead {
		ahead = append(ahead, m.key)
	}
	if len(ahead) < minScan/2 {
		t.Fatalf("it found %d candidates ahead", len(ahead))
	}
	must(g.Cancel(g.ctx, ahead[0]))
	got := keysOf(must(r.claim(g.ctx, b)).deliveries)
	if want := slices.Sorted(slices.Values(ahead[1:min(len(ahead), minScan)])); !slices.Equal(slices.Sorted(slices.Values(got)), want) {
		t.Errorf("claimed %v, want %v", got, want)
	}
}

func TestACommitThatTimesOutIsHalved(t *testing.T) {
	g := plainRig(t)
	g.send("", numbered("m", 100)...)
	g.env.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool {
		req, _ := c.Request.(*sppb.CommitRequest)
		return len(req.GetMutations()) > 60
	}})
	// On a machine that stalls, the halves can time out too. The round's leases then run out.
	proctest.Eventually(t, "one call claims them all", func() bool {
		if g.counts().Due < 100 {
			return false
		}
		ds, _ := g.receiver(ReceiverConfig{LeaseDuration: 6 * time.Second, MaxAttempts: Unlimited}).Claim(g.ctx, 100)
		return len(ds) == 100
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
	for i, key := range numbered("m", 300) {
		msgs = append(msgs, Message{Key: key, Group: string(rune('a' + i%20))})
	}
	g.ok(g.Send(g.ctx, msgs...))
	var mu sync.Mutex
	last, handled := map[string]string{}, 0
	g.ok(g.receiver(ReceiverConfig{Once: true, BatchSize: 10, MaxPerGroup: 4}).RunBatch(g.ctx, func(_ context.Context, ds []*Delivery) error {
		mu.Lock()
		defer mu.Unlock()
		for _, d := range ds {
			if whole := func(other *Delivery) bool { return slices.Contains(ds, other) }; len(ds) > 10 || last[d.Group] >= d.Key || !whole(d.run.deliveries[0]) {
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
	must(g.client.Apply(g.ctx, []*spanner.Mutation{g.table.nudge()}))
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
	release := g.env.Inject(speztest.Fault{Stall: true, Times: 1, Match: func(c speztest.Call) bool {
		if requestsOf("scan")(c) {
			signal(hung)
		}
		return requestsOf("scan")(c)
	}})
	await(g, "a look", hung)
	go stop()
	close(finish)
	g.reaches(Stats{})
	release()
}
