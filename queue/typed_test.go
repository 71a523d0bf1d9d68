package queue

import (
	"context"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/wrapperspb"
)

func TestUndecodablePayloadIsADeadLetter(t *testing.T) {
	g := plainRig(t)
	r := g.receiver(ReceiverConfig{Once: true, Concurrency: 1})
	var got []int64

	numbers := NewTyped(g.Queue, JSON[int64]())
	g.send("g", "not JSON")
	g.ok(numbers.Send(g.ctx, Item[int64]{Value: 1<<63 - 1, Group: "g"}))
	g.ok(r.Run(g.ctx, numbers.Handler(func(_ context.Context, _ *Delivery, n int64) error {
		got = append(got, n)
		return nil
	})))

	protos := NewTyped(g.Queue, Proto[*wrapperspb.Int64Value]())
	g.send("", "not a protocol buffer")
	must(g.store.Client.Apply(g.ctx, must(protos.Mutations(g.ctx, Item[*wrapperspb.Int64Value]{Key: "k", Value: wrapperspb.Int64(7)}))))
	g.ok(r.RunBatch(g.ctx, protos.BatchHandler(func(_ context.Context, ds []*Delivery, values []*wrapperspb.Int64Value) error {
		if got = append(got, values[0].GetValue()); len(values) != 1 || !slices.Equal(keysOf(ds), []string{"k"}) {
			t.Errorf("the batch has %q", keysOf(ds))
		}
		return nil
	})))

	if !slices.Equal(got, []int64{1<<63 - 1, 7}) {
		t.Errorf("handled %v", got)
	}
	g.has(Stats{Dead: 2})
	for _, d := range g.dead() {
		if d.Attempts != 1 || !strings.HasPrefix(d.LastError, "decode the payload as") {
			t.Errorf("dead letter: %+v", d)
		}
	}
}
