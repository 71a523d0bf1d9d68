package queue

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

func TestGroupIsHandledOneAtATimeInCommitOrder(t *testing.T) {
	g := plainRig(t)
	// Made first and committed last; and two calls that share a commit.
	last := must(g.Mutations(g.ctx, Message{Key: "a", Group: "g"}))
	first, second := must(g.Mutations(g.ctx, Message{Key: "z", Group: "g"})), must(g.Mutations(g.ctx, Message{Key: "m", Group: "g"}))
	must(g.store.Client.Apply(g.ctx, slices.Concat(second, first)))
	must(g.store.Client.Apply(g.ctx, last))
	g.send("other", "x")

	r, rival := g.receiver(ReceiverConfig{MinBackoff: time.Hour}), g.receiver(ReceiverConfig{})
	z := g.claims(r, "z", "x")[0]
	g.claims(rival)
	g.has(Stats{InFlight: 2, Blocked: 2})

	g.ok(r.Nack(g.ctx, errors.New("not now"), z))
	g.claims(rival)
	g.elapse("z")
	g.ok(rival.Nack(g.ctx, Permanent(errors.New("never")), g.claims(rival, "z")...))
	must(g.Redrive(g.ctx, "z"))
	must(g.Cancel(g.ctx, "m"))
	g.ok(r.Ack(g.ctx, g.claims(r, "a")...))
	g.claims(r, "z")
}

func TestDelayedMessageHoldsUpItsGroup(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, Message{Key: "a", Group: "g"}, Message{Key: "b", Group: "g", Delay: time.Hour}, Message{Key: "c", Group: "g"}))
	r := g.receiver(ReceiverConfig{MaxPerGroup: 10})
	g.ok(r.Ack(g.ctx, g.claims(r, "a")...))
	g.claims(r)
	g.elapse("b")
	g.claims(r, "b", "c")
}

// The head leaves between the read that finds it and the transaction that would
// park its follower. Nothing would ever wake that follower.
func TestFollowerIsNotParkedBehindAHeadThatLeft(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	g.send("g", "head")
	head := g.claims(r, "head")
	g.send("g", "follower")
	follower := must(g.store.Latest().Messages(g.ctx, store.Keyed("follower"), false))[0]
	g.ok(r.Ack(g.ctx, head...))
	g.ok(g.store.Transact(g.ctx, "claim", func(ctx context.Context, tx *store.Tx) error {
		return tx.Park(ctx, []claim.Parking{{Message: &follower.Entry, Head: &head[0].lease.Row.Entry}}, time.Now())
	}))
	g.claims(r, "follower")
}

func TestFollowerIsFencedWithItsHead(t *testing.T) {
	g := plainRig(t)
	g.send("g", "a", "b")
	frozen, rival := g.receiver(ReceiverConfig{MaxPerGroup: 10}), g.receiver(ReceiverConfig{})
	old := g.claims(frozen, "a", "b")
	g.elapse("a")
	a := g.claims(rival, "a")
	if err := g.inTx(old[1].AckTx); !errors.Is(err, ErrClaimLost) {
		t.Fatalf("b was acknowledged ahead of a: %v", err)
	}
	if err := frozen.Ack(g.ctx, old...); !errors.Is(err, ErrClaimLost) {
		t.Fatal(err)
	}
	g.ok(rival.Ack(g.ctx, a...))
	if b := g.claims(rival, "b")[0]; b.Attempt != 1 {
		t.Errorf("b is at attempt %d", b.Attempt)
	}
}

// A transaction does not see its own buffered deletes.
func TestSeparateAcksInOneTransactionWakeTheGroup(t *testing.T) {
	g := plainRig(t)
	g.send("g", "a", "b", "c", "d", "e")
	r := g.receiver(ReceiverConfig{MaxPerGroup: 2})
	for _, order := range [][]string{{"a", "b"}, {"d", "c"}} {
		ds := g.claims(r, slices.Sorted(slices.Values(order))...)
		g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			first := slices.Index(keysOf(ds), order[0])
			return errors.Join(ds[first].AckTx(ctx, tx), ds[1-first].AckTx(ctx, tx))
		}))
	}
	g.claims(r, "e")
}

func TestManyLongGroups(t *testing.T) {
	g := plainRig(t)
	// Lengths vary, so that some reads serve many groups and some few.
	var msgs []Message
	byTurn := map[int][]string{}
	for group := range 40 {
		for turn := range 1 + group%7*group%11*2 {
			key := fmt.Sprintf("%d.%d", group, turn)
			msgs, byTurn[turn] = append(msgs, Message{Key: key, Group: fmt.Sprint(group)}), append(byTurn[turn], key)
		}
	}
	must(g.store.Client.Apply(g.ctx, must(g.Mutations(g.ctx, msgs...))))
	r := g.receiver(ReceiverConfig{})
	for turn := range 3 {
		g.ok(r.Ack(g.ctx, g.claims(r, byTurn[turn]...)...))
	}
}

func TestUngroupedMessagesPayNothingForGroups(t *testing.T) {
	g := plainRig(t)
	g.env.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if req, ok := c.Request.(interface{ GetIndex() string }); ok && req.GetIndex() == "jobs_by_group" {
			t.Error("the group index was read")
		}
		return false
	}})
	g.send("", "a", "b")
	r := g.receiver(ReceiverConfig{MaxPerGroup: 10})
	g.ok(r.Ack(g.ctx, g.claims(r, "a", "b")...))
}

// rowsPerClaim counts the rows that a receiver reads to claim ten messages,
// and then removes them.
func (g *rig) rowsPerClaim() int {
	r := g.receiver(ReceiverConfig{})
	g.claims(r)
	g.send("", numbered("u", 5)...)
	for _, key := range numbered("v", 5) {
		g.send(rand.Text(), key) // a group that was used before may have a floor to read
	}
	before := g.env.Rows()
	ds := g.claims(r, append(numbered("u", 5), numbered("v", 5)...)...)
	rows := g.env.Rows() - before
	g.ok(r.Ack(g.ctx, ds...))
	return rows
}

// clutter adds n messages that are not due: delayed, dead and blocked in thirds.
func (g *rig) clutter(n int) {
	g.ok(g.Send(g.ctx, Message{Group: "stuck", Delay: time.Hour}))
	for keys := range slices.Chunk(numbered("c", n), 999) {
		var ms []*spanner.Mutation
		for i, key := range keys {
			m := must([]Message{{Key: key, Delay: time.Hour}, {Key: key}, {Key: key, Group: "stuck"}}[i%3].outgoing(time.Now()))
			m.State = []claim.State{claim.Waiting, claim.Dead, claim.Parked}[i%3]
			ms = append(ms, g.store.Inserts(m.Row)...)
		}
		must(g.store.Client.Apply(g.ctx, ms))
	}
}

func TestClaimReadsOnlyWhatIsDue(t *testing.T) {
	g := plainRig(t)
	clean := g.rowsPerClaim()
	g.clutter(300)
	g.has(Stats{Delayed: 101, Dead: 100, Blocked: 100})
	if cluttered := g.rowsPerClaim(); cluttered != clean || clean == 0 {
		t.Errorf("%d rows with clutter, %d without", cluttered, clean)
	}
}

// The next message is cancelled between the read that finds it and the one that locks it.
func TestAGroupIsWokenPastAMessageThatLeavesMeanwhile(t *testing.T) {
	g := plainRig(t)
	g.send("g", "a", "b", "c")
	r := g.receiver(ReceiverConfig{})
	a := g.claims(r, "a")
	var once sync.Once
	g.env.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if requestsOf("read")(c) {
			once.Do(func() {
				other := must(g.env.NewClient(g.ctx, "other"))
				must(other.Apply(g.ctx, []*spanner.Mutation{spanner.Delete("jobs", spanner.Key{keyHash("b"), "b"})}))
			})
		}
		return false
	}})
	g.ok(r.Ack(g.ctx, a...))
	g.claims(r, "c")
}

func TestRetryNamesTheMessageAhead(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, Message{Key: "a", Group: "g", Delay: time.Hour}, Message{Key: "b", Group: "g", Delay: time.Hour}))
	if n, err := g.Retry(g.ctx, "b"); n != 0 || !errors.Is(err, ErrBlocked) || !strings.HasSuffix(err.Error(), `"a"`) {
		t.Errorf("retried %d: %v", n, err)
	}
	g.has(Stats{Delayed: 2})
	if n := must(g.Retry(g.ctx, "b", "a")); n != 2 {
		t.Errorf("retried %d", n)
	}
}
