package queue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/speztest"
)

func TestGroupIsHandledOneAtATimeInCommitOrder(t *testing.T) {
	bothDialects(t, func(g *rig) {
		// Made first and committed last; and two calls that share a commit.
		last := must(g.Mutations(g.ctx, Message{Key: "a", Group: "g"}))
		first, second := must(g.Mutations(g.ctx, Message{Key: "z", Group: "g"})), must(g.Mutations(g.ctx, Message{Key: "m", Group: "g"}))
		must(g.client.Apply(g.ctx, slices.Concat(second, first)))
		must(g.client.Apply(g.ctx, last))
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
	})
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
	rival := g.receiver(ReceiverConfig{})
	candidates := must(rival.scanner.scan(g.ctx, 10))
	g.ok(r.Ack(g.ctx, head...))
	must(rival.execute(g.ctx, plan{parkings: []parking{{message: candidates[0], head: head[0].row}}}))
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
	must(g.client.Apply(g.ctx, must(g.Mutations(g.ctx, msgs...))))
	r := g.receiver(ReceiverConfig{})
	for turn := range 3 {
		g.ok(r.Ack(g.ctx, g.claims(r, byTurn[turn]...)...))
	}
}

func TestUngroupedMessagesPayNothingForGroups(t *testing.T) {
	g := plainRig(t)
	g.env.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if req, ok := c.Request.(interface{ GetIndex() string }); ok && req.GetIndex() == g.table.byGroup {
			t.Error("the group index was read")
		}
		return false
	}})
	g.send("", "a", "b")
	r := g.receiver(ReceiverConfig{MaxPerGroup: 10})
	g.ok(r.Ack(g.ctx, g.claims(r, "a", "b")...))
}

// rowsPerClaim counts the rows that a new receiver reads to claim ten messages,
// and then removes them.
func (g *rig) rowsPerClaim() int {
	g.send("", numbered("u", 5)...)
	for _, key := range numbered("v", 5) {
		g.send(key, key)
	}
	r, before := g.receiver(ReceiverConfig{}), g.env.Rows()
	ds := g.claims(r, append(numbered("u", 5), numbered("v", 5)...)...)
	rows := g.env.Rows() - before
	g.ok(r.Ack(g.ctx, ds...))
	return rows
}

// clutter adds n messages that are not due: delayed, dead and blocked in thirds.
func (g *rig) clutter(n int) {
	g.ok(g.Send(g.ctx, Message{Group: "stuck", Delay: time.Hour}))
	for keys := range slices.Chunk(numbered("c", n), 999) {
		var rows []*row
		for i, key := range keys {
			r := must(newRow([]Message{{Key: key, Delay: time.Hour}, {Key: key}, {Key: key, Group: "stuck"}}[i%3], time.Now()))
			r.state, r.seq = []string{waiting, dead, parked}[i%3], reserveSeq(1)
			rows = append(rows, r)
		}
		must(g.client.Apply(g.ctx, g.table.inserts(rows)))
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
