package queue

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
)

func (g *rig) enqueues(want []bool, msgs ...Message) {
	g.Helper()
	sent, err := g.Enqueue(g.ctx, msgs...)
	g.ok(err)
	var got []bool
	for _, s := range sent {
		got = append(got, s.New)
	}
	if !slices.Equal(got, want) {
		g.Fatalf("sent %+v, want them new as in %v", sent, want)
	}
}

func TestIfExists(t *testing.T) {
	g := plainRig(t)
	text := func(key, payload string, ifExists IfExists) Message {
		return Message{Key: key, Payload: []byte(payload), Group: "g", IfExists: ifExists}
	}
	g.enqueues([]bool{true, true, false}, text("a", "first", ""), text("b", "first", IfExistsSkip), text("b", "second", IfExistsSkip))
	g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return g.SendTx(ctx, tx, text("a", "second", IfExistsSkip), text("c", "first", IfExistsSkip))
	}))
	r := g.receiver(ReceiverConfig{MaxPerGroup: 1})
	running := g.claims(r, "a")
	g.enqueues([]bool{false, false}, text("a", "third", IfExistsReplace), text("a", "fourth", IfExistsReplace))
	if err := r.Ack(g.ctx, running...); !errors.Is(err, ErrClaimLost) && g.counts().Pending() != 3 {
		g.Fatalf("the ack of a replaced message took its successor: %v", err)
	}
	for _, want := range [][2]string{{"b", "first"}, {"c", "first"}, {"a", "fourth"}} {
		d := g.claims(r, want[0])[0]
		if g.ok(r.Ack(g.ctx, d)); string(d.Payload) != want[1] {
			g.Errorf("%s has %s", d.Key, d.Payload)
		}
	}
	if key := must(g.Enqueue(g.ctx, Message{}))[0].Key; g.job(key).State != StateDue {
		g.Errorf("the generated key is not %q", key)
	}
	for _, bad := range []Message{{IfExists: IfExistsSkip}, {Key: "x", IfExists: "merge"}, {Key: "x", UniqueFor: -1}} {
		if _, err := g.Mutations(g.ctx, bad); err == nil || bad.Validate() == nil {
			g.Errorf("%+v was taken", bad)
		}
	}
}

func TestUniqueForOutlastsTheAck(t *testing.T) {
	g := plainRig(t)
	r, reminder := g.receiver(ReceiverConfig{}), Message{Key: "a", IfExists: IfExistsSkip, UniqueFor: time.Hour}
	g.enqueues([]bool{true}, reminder)
	g.ok(g.inTx(g.claims(r, "a")[0].AckTx))
	g.has(Stats{})
	g.enqueues([]bool{false, false}, reminder, Message{Key: "a", IfExists: IfExistsReplace})
	if _, err := g.Get(g.ctx, "a"); !errors.Is(err, ErrNoJob) || must(g.Cancel(g.ctx, "a")) != 0 || !errors.Is(g.Send(g.ctx, Message{Key: "a"}), ErrDuplicate) {
		g.Errorf("a kept key passes for a message, or for a free key: %v", err)
	}
	g.claims(r)

	g.elapse("a")
	g.enqueues([]bool{true}, reminder)
	g.ok(r.Ack(g.ctx, g.claims(r, "a")...))
	g.elapse("a")
	g.claims(r) // a sweep frees it for a send that does not read
	g.send("", "a")
}

func TestCallsInOneTransactionSeeEachOther(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{})
	type step = func(context.Context, *spanner.ReadWriteTransaction) error
	all := func(steps ...step) {
		t.Helper()
		g.ok(g.inTx(func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
			for _, s := range steps {
				err = errors.Join(err, s(ctx, tx))
			}
			return err
		}))
	}
	send := func(m Message) step {
		return func(ctx context.Context, tx *spanner.ReadWriteTransaction) error { return g.SendTx(ctx, tx, m) }
	}
	cancel := func(key string) step {
		return func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			_, err := g.CancelTx(ctx, tx, key)
			return err
		}
	}
	g.send("", "a")
	all(send(Message{Key: "a", IfExists: IfExistsReplace}), g.claims(r, "a")[0].AckTx)
	all(g.claims(r, "a")[0].AckTx, send(Message{Key: "a", IfExists: IfExistsSkip}))
	all(cancel("a"), send(Message{Key: "a", IfExists: IfExistsSkip}), send(Message{Key: "a", IfExists: IfExistsSkip}))
	g.ok(r.Ack(g.ctx, g.claims(r, "a")...))

	g.send("g", "a", "b", "c", "d")
	all(send(Message{Key: "b", Group: "g", IfExists: IfExistsReplace, Delay: time.Hour}), cancel("c"), g.claims(r, "a")[0].AckTx)
	g.ok(r.Ack(g.ctx, g.claims(r, "d")...))
	g.has(Stats{Delayed: 1})

	retry := func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		_, err := g.RetryTx(ctx, tx, "b", "x")
		return err
	}
	g.send("", "x")
	g.ok(r.Nack(g.ctx, Permanent(errors.New("no")), g.claims(r, "x")...))
	all(retry, cancel("b"), cancel("x"), send(Message{Key: "y"}), cancel("y"))
	all(send(Message{Key: "x", Delay: time.Hour}), retry, send(Message{Key: "x", IfExists: IfExistsSkip}))
	g.ok(r.Ack(g.ctx, g.claims(r, "x")...))
	all(func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return errors.Join(g.SendTx(ctx, tx, Message{Key: "1", Group: "h"}, Message{Key: "2", Group: "h"}),
			g.ScheduleTx(ctx, tx, Schedule{Key: "s", Cron: "@daily"}))
	}, cancel("1"), func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		_, err := g.UnscheduleTx(ctx, tx, "s")
		return err
	})
	g.ok(r.Ack(g.ctx, g.claims(r, "2")...))
	if g.has(Stats{}); must(g.Schedules(g.ctx)) != nil {
		t.Error("the schedule was not removed")
	}

	control := func(edit func(*Controls)) step {
		return func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			return g.UpdateControlsTx(ctx, tx, edit)
		}
	}
	all(control(func(c *Controls) { c.Rate = 5 }), control(func(c *Controls) { c.Paused = true }))
	if c := must(g.Controls(g.ctx)); c.Rate != 5 || !c.Paused {
		t.Errorf("%+v", c)
	}
}
