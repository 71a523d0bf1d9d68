package queue

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

func (g *rig) sendFor(tenant string, n int, m Message) {
	g.Helper()
	var msgs []Message
	for _, key := range numbered(tenant, n) {
		m.Key, m.Tenant = key, tenant
		msgs = append(msgs, m)
	}
	g.ok(g.Send(g.ctx, msgs...))
}

func byTenant(ds []*Delivery) map[string]int {
	counts := map[string]int{}
	for _, d := range ds {
		counts[d.Tenant]++
	}
	return counts
}

func TestTenantsAreServedInTurn(t *testing.T) {
	g := plainRig(t)
	since := must(g.store.Now(g.ctx)).Read
	g.sendFor("large", 100, Message{})
	g.sendFor("", 20, Message{})
	must(g.store.Client.Apply(g.ctx, must(g.Mutations(g.ctx, Message{Key: "s1", Tenant: "small"}, Message{Key: "s2", Tenant: "small"}))))
	g.has(Stats{Due: 122})
	if got := must(g.Tenants(g.ctx)); len(got) != 2 || got[0].Name != "large" || must(g.Count(g.ctx, ListOptions{Tenant: "small"})) != 2 {
		g.Errorf("tenants: %+v", got)
	}
	r := g.receiver(ReceiverConfig{})
	var ds []*Delivery
	for range 6 {
		ds = append(ds, must(r.Claim(g.ctx, 1))...)
	}
	if got := byTenant(ds); !maps.Equal(got, map[string]int{"": 2, "large": 2, "small": 2}) {
		g.Errorf("one at a time, it claimed %v", got)
	}
	if got := byTenant(must(r.Claim(g.ctx, 24))); got[""] < 8 || got["large"] < 8 || got[""]+got["large"] != 24 {
		g.Errorf("then it claimed %v", got)
	}
	if seen := g.watched(since); len(seen) != 122 {
		g.Errorf("a watcher saw %d", len(seen))
	}
}

func TestJobsThatFallDueTogetherWaitForTheirTenantsTurn(t *testing.T) {
	g := plainRig(t)
	g.sendFor("large", 100, Message{Delay: time.Millisecond})
	g.sendFor("small", 1, Message{Delay: time.Millisecond})
	g.reaches(Stats{Due: 101})
	r := g.receiver(ReceiverConfig{})
	if got := byTenant(slices.Concat(must(r.Claim(g.ctx, 5)), must(r.Claim(g.ctx, 5)), must(r.Claim(g.ctx, 5)))); got["small"] != 1 {
		t.Errorf("claimed %v", got)
	}
}

func TestLongManyTenantsAreAllFound(t *testing.T) {
	proctest.Long(t)
	g := plainRig(t)
	var msgs []Message
	for _, key := range numbered("t", 300) {
		msgs = append(msgs, Message{Key: key, Tenant: key})
	}
	g.ok(g.Send(g.ctx, msgs...))
	before := g.calls()
	g.ok(g.receiver(ReceiverConfig{Once: true, Concurrency: 100}).Run(g.ctx, nothing))
	if calls := g.calls() - before; calls > 150 {
		t.Errorf("%d calls", calls)
	}
	g.has(Stats{})
}

func TestTenantLimitsHoldOverAllReceivers(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{PerTenant: Limit{InFlight: 2}})
	g.ok(errors.Join(g.SetTenantLimit(g.ctx, "slow", &Limit{Rate: 1, Per: time.Hour}), g.SetTenantLimit(g.ctx, "free", &Limit{})))
	for _, tenant := range []string{"usual", "slow", "free", ""} {
		g.sendFor(tenant, 5, Message{})
	}
	claims := func(want map[string]int) []*Delivery {
		g.Helper()
		ds := must(g.receiver(ReceiverConfig{}).Claim(g.ctx, 100))
		if got := byTenant(ds); !maps.Equal(got, want) {
			g.Fatalf("claimed %v, want %v", got, want)
		}
		return ds
	}
	ds := claims(map[string]int{"usual": 2, "slow": 1, "free": 5, "": 5})
	claims(nil)
	g.ok(ds[0].receiver.Ack(g.ctx, ds[1:]...))
	claims(map[string]int{"usual": 1})
	g.ok(g.SetTenantLimit(g.ctx, "slow", nil))
	if d := claims(map[string]int{"slow": 2})[0]; d.Attempt != 1 || len(must(g.TenantLimits(g.ctx))) != 1 {
		g.Errorf("%+v", d)
	}
	for _, bad := range []string{"two\nlines", strings.Repeat("t", 257)} {
		if g.Send(g.ctx, Message{Tenant: bad}) == nil || g.SetTenantLimit(g.ctx, bad, &Limit{}) == nil {
			g.Errorf("%.20q was taken", bad)
		}
	}
}

func TestRivalsKeepATenantsLimit(t *testing.T) {
	g := plainRig(t)
	g.control(Controls{PerTenant: Limit{InFlight: 2}})
	g.sendFor("a", 12, Message{})
	g.sendFor("b", 4, Message{Group: "g"})
	for range 3 {
		g.run(ReceiverConfig{}, func(ctx context.Context, d *Delivery) error {
			held, err := g.Count(ctx, ListOptions{State: StateInFlight, Tenant: d.Tenant})
			if held > 2 {
				t.Errorf("%s has %d in flight", d.Tenant, held)
			}
			return err
		})
	}
	g.reaches(Stats{})
}

func TestALaneIsForgottenOnlyWhileItIsEmpty(t *testing.T) {
	g := plainRig(t)
	g.sendFor("a", 1, Message{})
	g.sendFor("b", 1, Message{})
	r := g.receiver(ReceiverConfig{})
	g.ok(r.Ack(g.ctx, g.claims(r, "a000000", "b000000")...))
	v := must(g.view(g.ctx, true))
	must(v.LaneHeads(g.ctx, v.Lanes, func(*claim.Lane) int { return 1 }, v.At))
	g.sendFor("b", 1, Message{})
	g.ok(g.store.Transact(g.ctx, "floors", func(ctx context.Context, tx *store.Tx) error { return tx.SaveLanes(ctx, nil, v.Lanes) }))
	if lanes := must(g.view(g.ctx, true)).Lanes; len(lanes) != 1 || lanes[0].Tenant != "b" {
		t.Errorf("%d lanes are left", len(lanes))
	}
	g.claims(g.receiver(ReceiverConfig{}), "b000000")
}
