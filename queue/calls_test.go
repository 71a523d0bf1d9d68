package queue

import "testing"

// Two to send; a look, a read and a commit to claim; a read and a commit to acknowledge. The few calls
// that keep floors round away, and one more for each message does not.
func TestCallsForEachMessage(t *testing.T) {
	const n = 40
	g := plainRig(t)
	r := must(g.NewReceiver(ReceiverConfig{}))
	must(r.Claim(g.ctx, 1))
	before := g.calls()
	for _, key := range numbered("m", n) {
		g.send("", key)
		g.ok(r.Ack(g.ctx, must(r.Claim(g.ctx, 1))...))
	}
	if calls := g.calls() - before; calls/n != 7 {
		t.Errorf("%d messages took %d calls, want 7 each", n, calls)
	}
}
