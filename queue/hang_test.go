package queue

import (
	"context"
	"sync"
	"testing"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

func requestsOf(what string) func(speztest.Call) bool {
	return func(c speztest.Call) bool {
		req, ok := c.Request.(interface{ GetRequestOptions() *sppb.RequestOptions })
		return ok && req.GetRequestOptions().GetRequestTag() == "spez-queue-"+what
	}
}

func TestLongNoHungCallIdlesAReceiver(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for name, match := range map[string]func(speztest.Call) bool{"scan": requestsOf("scan"), "claim": commitsOf("claim"), "ack": commitsOf("settle")} {
		t.Run(name, func(t *testing.T) {
			g := plainRig(t)
			g.send("", "a")
			g.env.Inject(speztest.Fault{Match: match, Stall: true, Times: 1})
			ctx, cancel := context.WithTimeout(g.ctx, store.CallTimeout/2)
			defer cancel()
			g.ok(g.receiver(ReceiverConfig{Once: true, LeaseDuration: 6 * time.Second}).Run(ctx, func(context.Context, *Delivery) error { return nil }))
			g.ok(ctx.Err())
			g.has(Stats{})
		})
	}
}

func TestAHungClaimOrExtendIsTriedAgain(t *testing.T) {
	g := plainRig(t)
	g.send("", "a")
	r := g.receiver(ReceiverConfig{LeaseDuration: 6 * time.Second})
	g.env.Inject(speztest.Fault{Match: commitsOf("claim"), Stall: true, Times: 1})
	ds := g.claims(r, "a")
	g.env.Inject(speztest.Fault{Match: commitsOf("settle"), Stall: true, Times: 1})
	ctx, cancel := context.WithTimeout(g.ctx, store.CallTimeout/2)
	defer cancel()
	g.ok(r.Extend(ctx, time.Minute, ds...))
}

func TestLongGaugesOutlastASlowCount(t *testing.T) {
	proctest.Long(t)
	g := plainRig(t)
	reader := sdkmetric.NewManualReader()
	g.Queue = must(New(Config{Client: g.store.Client, Name: "jobs", MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}))
	g.send("", "a")
	release := sync.OnceFunc(g.env.Inject(speztest.Fault{Match: requestsOf("stats"), Stall: true}))
	defer release()
	defer must(g.ObserveDepth())()
	collect(g, reader) // it gives up waiting, and the count goes on
	release()
	g.env.Inject(speztest.Fault{Match: requestsOf("stats"), Stall: true}) // no later count can stand in for it
	proctest.Eventually(t, "the gauge shows the message", func() bool { return collect(g, reader)["spez.queue.depth due"] == 1 })
}
