package queue

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/queue/internal/run"
	"github.com/spez/spez/speztest"
)

func TestLostClaimIsFenced(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	frozen, rival := g.receiver(ReceiverConfig{}), g.receiver(ReceiverConfig{})
	for what, try := range map[string]func(*Delivery) error{
		"AckTx":   func(d *Delivery) error { return g.inTx(d.AckTx) },
		"Ack":     func(d *Delivery) error { return frozen.Ack(g.ctx, d) },
		"Nack":    func(d *Delivery) error { return frozen.Nack(g.ctx, Permanent(errors.New("no")), d) },
		"Release": func(d *Delivery) error { return frozen.Release(g.ctx, d) },
		"Extend":  func(d *Delivery) error { return frozen.Extend(g.ctx, time.Hour, d) },
	} {
		old := g.claims(frozen, "a")[0]
		g.elapse("a")
		current := g.claims(rival, "a")[0]
		if current.Attempt != old.Attempt+1 || current.LastError != run.ErrLeaseExpired.Error() {
			g.Errorf("attempt %d after %d, because %q", current.Attempt, old.Attempt, current.LastError)
		}
		if err := try(old); !errors.Is(err, ErrClaimLost) {
			g.Fatalf("%s: %v", what, err)
		}
		g.ok(rival.Release(g.ctx, current))
	}
}

func TestAckTxFollowsItsTransactionAndWorksOnce(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	d, rollback := g.claims(g.receiver(ReceiverConfig{}), "a")[0], errors.New("roll back")
	if err := g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return errors.Join(d.AckTx(ctx, tx), rollback)
	}); !errors.Is(err, rollback) {
		t.Fatal(err)
	}
	g.has(Stats{InFlight: 1})

	g.env.Inject(speztest.Fault{Method: "Commit", Times: 1, DropReply: true})
	if err := g.inTx(d.AckTx); err == nil {
		t.Fatal("the reply was not dropped")
	}
	g.send("", "a") // another message under the same key
	if err := g.inTx(d.AckTx); !errors.Is(err, ErrClaimLost) {
		t.Fatalf("a second AckTx: %v", err)
	}
	g.ok(d.receiver.Ack(g.ctx, d))
	g.has(Stats{Due: 1})
}

func TestExtendNeverShortens(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	r := g.receiver(ReceiverConfig{})
	d := g.claims(r, "a")[0]
	g.elapse("a")
	g.ok(r.Extend(g.ctx, 2*time.Hour, d))
	g.ok(r.Extend(g.ctx, 0, d))
	if left := time.Until(g.job("a").Until); left < 110*time.Minute {
		t.Errorf("the lease has %v left", left)
	}
}

// The shorter one commits when the longer one has, and its caller has yet to hear of that.
func TestOverlappingExtendsKeepTheLongerLease(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	r := g.receiver(ReceiverConfig{})
	d := g.claims(r, "a")[0]
	g.env.Inject(speztest.Fault{
		Method: "Commit", Times: 1, DropReply: true, Err: status.Error(codes.Unknown, "lost"),
		Match: commitsOf("settle"),
	})
	if r.Extend(g.ctx, 2*time.Hour, d) == nil {
		t.Fatal("the reply was not lost")
	}
	g.ok(r.Extend(g.ctx, time.Minute, d))
	if left := time.Until(g.job("a").Until); left < 110*time.Minute {
		t.Errorf("the lease has %v left", left)
	}
}

func TestCrashesEndInADeadLetterAndSpareTheNeighbours(t *testing.T) {
	g := plainRig(t)
	g.send("", "a", "poison", "b")
	r := g.receiver(ReceiverConfig{MaxAttempts: 4})
	for g.counts().Pending() > 0 {
		r.run.SweepNext()
		ds := must(r.Claim(g.ctx, 10))
		if slices.Contains(keysOf(ds), "poison") {
			g.elapse(keysOf(ds)...)
		} else {
			g.ok(r.Ack(g.ctx, ds...))
		}
	}
	if dead := g.dead(); len(dead) != 1 || dead[0].Key != "poison" || dead[0].Attempts != 4 || dead[0].LastError != run.ErrLeaseExpired.Error() {
		t.Errorf("dead letters: %+v", dead)
	}
}

func TestDeadLetters(t *testing.T) {
	g := plainRig(t)
	g.send("g", "c", "b", "a")
	g.send("", "x", "y")
	r := g.receiver(ReceiverConfig{MaxPerGroup: 3})
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), g.claims(r, "c", "b", "a", "x", "y")...))
	g.send("g", "pending")
	for d, err := range g.DeadLetters(g.ctx) {
		if err != nil || d.Key != "c" || d.Group != "g" || string(d.Payload) != "c" || !d.DiedAt.After(d.SentAt) {
			g.Errorf("the first dead letter is %+v, %v", d, err)
		}
		break
	}
	if got := []int{must(g.Cancel(g.ctx, "x")), must(g.Purge(g.ctx, "x", "x", "pending", "", "unknown")), must(g.RedriveAll(g.ctx))}; !slices.Equal(got, []int{0, 1, 4}) {
		g.Errorf("cancelled, purged and redrove %v", got)
	}
	ds := g.claims(g.receiver(ReceiverConfig{MaxPerGroup: 9}), "pending", "c", "b", "a", "y")
	if ds[1].Attempt != 1 {
		g.Errorf("attempt %d", ds[1].Attempt)
	}
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), ds[4]))
	if n := must(g.PurgeAll(g.ctx)); n != 1 {
		g.Errorf("purged %d", n)
	}
	g.has(Stats{InFlight: 4})
}

func TestCancelAndReschedule(t *testing.T) {
	g := plainRig(t)
	g.send("", "held")
	g.claims(g.receiver(ReceiverConfig{}), "held")
	g.ok(g.Send(g.ctx, Message{Key: "reminder", Delay: time.Hour}))
	if _, err := g.Cancel(g.ctx, "reminder", "held"); !errors.Is(err, ErrInFlight) {
		t.Fatal(err)
	}
	g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		n, err := g.CancelTx(ctx, tx, "reminder")
		if n != 1 {
			t.Errorf("cancelled %d", n)
		}
		return errors.Join(err, g.SendTx(ctx, tx, Message{Key: "reminder"}))
	}))
	g.has(Stats{Due: 1, InFlight: 1})
	g.elapse("held")
	if n := must(g.Cancel(g.ctx, "held")); n != 1 {
		t.Errorf("cancelled %d whose lease had run out", n)
	}
}

func TestOldestDue(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, Message{Key: "a", Delay: time.Hour}))
	if s := must(g.Stats(g.ctx)); s.OldestDue != 0 {
		g.Errorf("with nothing due: %+v", s)
	}
	sent := must(g.store.Client.Apply(g.ctx, must(g.Mutations(g.ctx, Message{}))))
	if s := must(g.Stats(g.ctx)); s.OldestDue != s.Time.Sub(sent) {
		g.Errorf("sent at %v: %+v", sent, s)
	}
	g.elapse("a")
	if s := must(g.Stats(g.ctx)); s.Due != 2 || s.OldestDue < 59*time.Second {
		g.Errorf("after the delay: %+v", s)
	}
}

func TestOnlyTheDeadLettersThatWereCountedAreChanged(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	g.send("", "later", "counted")
	ds := g.claims(r, "later", "counted")
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), ds[1]))
	counted := must(g.StatsUpTo(g.ctx, 10)).Time
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), ds[0]))
	if got := []int{must(g.PurgeUpTo(g.ctx, counted)), must(g.RedriveUpTo(g.ctx, counted))}; got[0] != 1 || got[1] != 0 {
		t.Errorf("purged and redrove %v", got)
	}
	if dead := g.dead(); len(dead) != 1 || dead[0].Key != "later" {
		t.Errorf("%+v", dead)
	}
}

func TestPurgeAllSparesAKeyThatDiesAgainMeanwhile(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	die := func() { g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), g.claims(r, "a")...)) }
	g.send("", "a")
	die()
	var overtaken atomic.Bool
	g.env.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if callsOf("dead")(c) && !overtaken.Swap(true) {
			must(g.Redrive(g.ctx, "a"))
			die()
		}
		return false
	}})
	if n := must(g.PurgeAll(g.ctx)); n != 0 || len(g.dead()) != 1 {
		t.Errorf("it purged %d", n)
	}
}

func TestAPurgeThatIsTooLargeIsMadeSmaller(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	g.send("", "a", "b", "c")
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), g.claims(r, "a", "b", "c")...))
	tooLarge := status.Error(codes.InvalidArgument, "The transaction contains too many mutations")
	g.env.Inject(speztest.Fault{Err: tooLarge, Match: func(c speztest.Call) bool {
		return commitsOf("dead")(c) && len(c.Request.(*spannerpb.CommitRequest).GetMutations()) > 2
	}})
	if n := must(g.PurgeAll(g.ctx)); n != 3 {
		t.Errorf("it purged %d", n)
	}
}

func TestAClaimThatTheClientRepeatsIsKept(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	reset := status.Error(codes.Internal, "stream terminated by RST_STREAM")
	g.env.Inject(speztest.Fault{Match: commitsOf("claim"), Times: 1, DropReply: true, Err: reset})
	r := g.receiver(ReceiverConfig{})
	g.ok(r.Ack(g.ctx, g.claims(r, "a")...))
	g.has(Stats{})
}
