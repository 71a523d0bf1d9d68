package queue

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/google/go-cmp/cmp"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestMessageArrivesAsSent(t *testing.T) {
	bothDialects(t, func(g *rig) {
		m := Message{Key: strings.Repeat("é", 512), Group: strings.Repeat("'", 1024), Payload: []byte{0, 0xff, '\n'}, Attributes: map[string]string{"": "<\x00>", "ü": ""}}
		ms := must(g.Mutations(g.ctx, m, Message{}, Message{}))
		want := Envelope{Key: m.Key, Group: m.Group, Payload: slices.Clone(m.Payload), Attributes: m.Attributes}
		clear(m.Payload) // the caller may reuse its buffer before the commit
		want.SentAt = must(g.client.Apply(g.ctx, ms))

		ds := must(g.receiver(ReceiverConfig{}).Claim(g.ctx, 10))
		if len(ds) != 3 || ds[1].Key == "" || ds[1].Key == ds[2].Key || ds[0].Attempt != 1 {
			g.Fatalf("claimed %q", keysOf(ds))
		}
		if diff := cmp.Diff(want, ds[0].Envelope); diff != "" {
			g.Error(diff)
		}
	})
}

func TestSendFollowsItsTransaction(t *testing.T) {
	g := plainRig(t)
	r, rollback := g.receiver(ReceiverConfig{}), errors.New("roll back")
	for key, outcome := range map[string]error{"rolled back": rollback, "committed": nil} {
		err := g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			g.ok(g.SendTx(ctx, tx, Message{Key: key}))
			return outcome
		})
		if !errors.Is(err, outcome) {
			t.Fatal(err)
		}
	}
	g.claims(r, "committed")
}

// callsOf counts the calls to Spanner that a transaction makes.
func (g *rig) callsOf(f func(context.Context, *spanner.ReadWriteTransaction) error) int {
	count := func() (n int) {
		for _, method := range []string{"BeginTransaction", "Commit", "Rollback", "Read", "StreamingRead", "ExecuteSql", "ExecuteStreamingSql", "ExecuteBatchDml"} {
			n += g.env.Count(method)
		}
		return n
	}
	before := count()
	g.ok(g.inTx(f))
	return count() - before
}

// roundTrips counts those of a transaction that reads and writes, with and
// without a send.
func (g *rig) roundTrips() (with, without int) {
	order := func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		_, err := tx.Update(ctx, spanner.NewStatement("UPDATE accounts SET balance = 1 WHERE id = 1"))
		return err
	}
	return g.callsOf(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return errors.Join(order(ctx, tx), g.SendTx(ctx, tx, Message{Group: "g"}, Message{Delay: time.Hour}))
	}), g.callsOf(order)
}

const accountsDDL = "CREATE TABLE accounts (id INT64 NOT NULL, balance INT64 NOT NULL, last_move INT64 NOT NULL) PRIMARY KEY (id)"

func TestSendAddsNoRoundTrip(t *testing.T) {
	with, without := newRig(t, speztest.Config{DDL: []string{accountsDDL}}).roundTrips()
	if with != without || without == 0 {
		t.Errorf("%d calls with a send, %d without", with, without)
	}
}

func TestSlowCommitAndSkewedClocks(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	sendAt := func(skew time.Duration, m Message) []*spanner.Mutation {
		return g.table.inserts([]*row{must(newRow(m, time.Now().Add(skew)))})
	}
	late := slices.Concat(
		sendAt(0, Message{Key: "slow commit"}),
		sendAt(-10*time.Minute, Message{Key: "clock behind"}),
		sendAt(10*time.Minute, Message{Key: "clock ahead"}),
		sendAt(-10*time.Minute, Message{Key: "delayed, clock behind", Delay: time.Minute}),
	)
	// The receiver's floors pass the time at which those messages were made.
	g.send("", numbered("early", 100)...)
	g.ok(r.Ack(g.ctx, g.claims(r, numbered("early", 100)...)...))
	g.claims(r)
	r.scanner.sweepAt = time.Now().Add(time.Hour)
	must(g.client.Apply(g.ctx, late))

	got := keysOf(must(r.Claim(g.ctx, 10)))
	if slices.Sort(got); !slices.Equal(got, []string{"clock ahead", "clock behind", "slow commit"}) {
		t.Fatalf("without a sweep, claimed %q", got)
	}
	r.scanner.sweepAt = time.Now().Add(minSweep / 10)
	arrived := make(chan string, 1)
	g.start(func(ctx context.Context) error {
		return r.Run(ctx, func(_ context.Context, d *Delivery) error { arrived <- d.Key; return nil })
	})
	if key := await(g, "the sweep", arrived); key != "delayed, clock behind" {
		t.Errorf("the sweep found %q", key)
	}
}

func TestDelayedMessageComesNoSooner(t *testing.T) {
	g := plainRig(t)
	at := time.Now().Add(300 * time.Millisecond)
	g.ok(g.Send(g.ctx, Message{Key: "soon", DeliverAt: at}, Message{Key: "later", Delay: time.Hour}))
	arrived := make(chan time.Time, 2)
	g.run(ReceiverConfig{}, func(ctx context.Context, _ *Delivery) error {
		now, err := g.now(ctx)
		arrived <- now.spanner
		return err
	})
	if got := await(g, "the message", arrived); got.Before(at) {
		t.Errorf("it came %v early", at.Sub(got))
	}
	g.reaches(Stats{Delayed: 1})
}

func TestDuplicateKeyFailsTheCommit(t *testing.T) {
	g := newRig(t, speztest.Config{DDL: []string{accountsDDL}})
	g.send("", "a")
	if err := g.Send(g.ctx, Message{Key: "b"}, Message{Key: "a"}); !errors.Is(err, ErrDuplicate) || !g.IsDuplicate(err) {
		t.Errorf("a second send: %v", err)
	}
	account := spanner.Insert("accounts", []string{"id", "balance", "last_move"}, []any{1, 0, 0})
	if _, err := g.client.Apply(g.ctx, []*spanner.Mutation{account, account}); err == nil || g.IsDuplicate(err) {
		t.Errorf("another table's duplicate: %v", err)
	}
	r := g.receiver(ReceiverConfig{})
	g.ok(r.Ack(g.ctx, g.claims(r, "a")...))
	g.send("", "a")
}

func TestBadMessagesSendNothing(t *testing.T) {
	g := plainRig(t)
	for text, m := range map[string]Message{
		"1025 bytes of key":       {Key: strings.Repeat("k", 1025)},
		"1025 bytes of group":     {Group: strings.Repeat("g", 1025)},
		"bytes of payload":        {Payload: make([]byte, 10<<20+1)},
		"bytes of attributes":     {Attributes: map[string]string{"a": strings.Repeat("v", 1<<20)}},
		"key or the group is not": {Key: "\xff"},
		"attribute is not UTF-8":  {Attributes: map[string]string{"a": "\xff"}},
		"choose one":              {Delay: time.Second, DeliverAt: time.Now()},
		"year 9999":               {DeliverAt: time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)},
	} {
		err := g.Send(g.ctx, Message{}, m)
		if err == nil || !strings.Contains(err.Error(), text) || !strings.Contains(err.Error(), "message 2 of 2") ||
			errors.Is(err, ErrTooLarge) != strings.Contains(text, "bytes of") {
			t.Errorf("want %q, got %v", text, err)
		}
	}
	if _, err := g.Mutations(g.ctx, make([]Message, 2001)...); err == nil || errors.Is(err, ErrTooLarge) {
		t.Errorf("too many for one commit: %v", err)
	}
	if n := g.env.Count("Commit"); n != 0 {
		t.Errorf("%d commits", n)
	}
}

func TestLargestPayload(t *testing.T) {
	g := plainRig(t)
	payload := bytes.Repeat([]byte{0xfe}, 10<<20)
	g.ok(g.Send(g.ctx, Message{Key: "large", Payload: payload}))
	if d := g.claims(g.receiver(ReceiverConfig{MaxBufferBytes: 1}), "large")[0]; !bytes.Equal(d.Payload, payload) {
		t.Error("the payload changed")
	}
}

// inOwnGroups returns the messages that take the most mutations.
func inOwnGroups(keys []string) (msgs []Message) {
	for _, key := range keys {
		msgs = append(msgs, Message{Key: key, Group: key})
	}
	return msgs
}

// The local stack refuses a commit over Spanner's limits.
func TestALargeSendIsSplit(t *testing.T) {
	g := plainRig(t)
	partial, ok := errors.AsType[*PartialSendError](g.Send(g.ctx, inOwnGroups(append(numbered("m", 2100), "m000000"))...))
	if !ok || partial.Sent != 2000 || !errors.Is(partial, ErrDuplicate) {
		t.Fatalf("got %v", partial)
	}
	g.has(Stats{Due: 2000})
}

func TestLongALargeNackAndRedriveAreSplit(t *testing.T) {
	proctest.Long(t)
	g, keys := plainRig(t), numbered("m", maxBatch+1)
	g.ok(g.Send(g.ctx, inOwnGroups(keys)...))
	r := g.receiver(ReceiverConfig{})
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), g.claims(r, keys...)...))
	if n := must(g.RedriveAll(g.ctx)); n != maxBatch+1 {
		t.Errorf("redrove %d", n)
	}
	g.has(Stats{Due: maxBatch + 1})
}

func TestFitting(t *testing.T) {
	rows := []*row{{size: 6}, {size: 4}, {size: 1}}
	if got := []int{fitting(rows, 9, 11), fitting(rows, 9, 10), fitting(rows, 9, 1), fitting(rows, 2, 99)}; !slices.Equal(got, []int{3, 2, 1, 2}) {
		t.Errorf("got %v", got)
	}
}
