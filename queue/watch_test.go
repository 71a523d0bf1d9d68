package queue

import (
	"context"
	"slices"
	"testing"
)

func TestWatchSeesWhatIsLongGone(t *testing.T) {
	g := plainRig(t)
	g.send("", "before")
	since := must(g.Stats(g.ctx)).Time
	r := g.receiver(ReceiverConfig{MaxPerGroup: 2})
	var want []string
	for _, batch := range [][]string{{"same"}, {"same"}, {"c", "b", "a"}, {"d"}} {
		g.send("g", batch...)
		want = append(want, batch...)
		g.ok(r.Ack(g.ctx, must(r.Claim(g.ctx, 10))...))
	}
	seen := make(chan string, 10)
	g.start(func(ctx context.Context) error {
		return g.Watch(ctx, since, func(e Envelope) error { seen <- string(e.Payload); return nil })
	})
	var got []string
	for range want {
		got = append(got, await(g, "a message", seen))
	}
	g.send("", "live")
	if got = append(got, await(g, "a new message", seen)); !slices.Equal(got, append(want, "live")) {
		g.Errorf("saw %q", got)
	}
	g.has(Stats{Due: 1})
}
