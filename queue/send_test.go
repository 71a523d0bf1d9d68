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
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/speztest"
)

func TestMessageArrivesAsSent(t *testing.T) {
	bothDialects(t, func(g *rig) {
		m := Message{Key: strings.Repeat("é", 512), Group: strings.Repeat("'", 1024), Payload: []byte{0, 0xff, '\n'}, Attributes: map[string]string{"": "<\x00>", "ü": ""}}
		ms := must(g.Mutations(g.ctx, m, Message{}, Message{}))
		want := Envelope{Key: m.Key, Group: m.Group, Payload: slices.Clone(m.Payload), Attributes: m.Attributes}
		clear(m.Payload) // the caller may reuse its buffer before the commit
		want.SentAt = must(g.store.Client.Apply(g.ctx, ms))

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
		return g.store.Inserts(must(m.outgoing(time.Now().Add(skew))).Row)
	}
	late := slices.Concat(
		sendAt(0, Message{Key: "slow commit"}),
		sendAt(-10*time.Minute, Message{Key: "clock behind"}),
		sendAt(10*time.Minute, Message{Key: "clock ahead"}),
		sendAt(-10*time.Minute, Message{Key: "delayed, clock behind", Delay: time.Minute}),
		sendAt(-24*time.Hour, Message{Key: "delayed, a day behind", Delay: time.Minute}),
	)
	// The floors pass the time at which those messages were made.
	g.send("", "early")
	g.ok(r.Ack(g.ctx, g.claims(r, "early")...))
	g.claims(r)
	must(g.store.Client.Apply(g.ctx, late))
	g.claims(r, "slow commit", "clock behind", "clock ahead", "delayed, clock behind")

	// An hour passes.
	g.ok(g.exec(spanner.NewStatement("UPDATE jobs_spez_floors SET floor_at = TIMESTAMP_SUB(floor_at, INTERVAL 1 HOUR) WHERE TRUE")))
	g.claims(g.receiver(ReceiverConfig{}), "delayed, a day behind")
}

func TestDelayedMessageComesNoSooner(t *testing.T) {
	g := plainRig(t)
	at := time.Now().Add(300 * time.Millisecond)
	g.ok(g.Send(g.ctx, Message{Key: "soon", DeliverAt: at}, Message{Key: "later", Delay: time.Hour}))
	arrived := make(chan time.Time, 2)
	g.run(ReceiverConfig{}, func(ctx context.Context, _ *Delivery) error {
		now, err := g.store.Now(ctx)
		arrived <- now.Read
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
	if _, err := g.store.Client.Apply(g.ctx, []*spanner.Mutation{account, account}); err == nil || g.IsDuplicate(err) {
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
func TestLongALargeSendIsSplit(t *testing.T) {
	proctest.Long(t)
	g := plainRig(t)
	partial, ok := errors.AsType[*PartialSendError](g.Send(g.ctx, inOwnGroups(append(numbered("m", 2100), "m000000"))...))
	if !ok || partial.Sent != 2000 || !errors.Is(partial, ErrDuplicate) {
		t.Fatalf("got %v", partial)
	}
	g.has(Stats{Due: 2000})
}

func TestLongALargeNackAndRedriveAreSplit(t *testing.T) {
	proctest.Long(t)
	g, keys := plainRig(t), numbered("m", claim.MaxBatch+1)
	g.ok(g.Send(g.ctx, inOwnGroups(keys)...))
	r := g.receiver(ReceiverConfig{})
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), g.claims(r, keys...)...))
	if n := must(g.RedriveAll(g.ctx)); n != claim.MaxBatch+1 {
		t.Errorf("redrove %d", n)
	}
	g.has(Stats{Due: claim.MaxBatch + 1})
}

func TestAWatchedQueueHasSmallerCommits(t *testing.T) {
	bothDialects(t, func(g *rig) {
		msgs := slices.Repeat([]Message{{Payload: make([]byte, 10<<20)}}, 4)
		for _, c := range []struct {
			ddl     string
			commits int
		}{
			{"CREATE CHANGE STREAM idle", 1}, {"CREATE CHANGE STREAM named FOR jobs", 2},
			{"DROP CHANGE STREAM named", 1}, {"CREATE CHANGE STREAM everything FOR ALL", 2},
		} {
			g.ok(g.env.ApplyDDL(g.ctx, c.ddl))
			if commits := must(g.prepare(g.ctx, msgs)); len(commits) != c.commits {
				g.Errorf("after %s: %d commits", c.ddl, len(commits))
			}
		}
	})
}
