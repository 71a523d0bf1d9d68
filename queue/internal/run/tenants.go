package run

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

const (
	// While there are lanes, one claim takes at most turnSize messages, and a receiver claims ahead only what it
	// expects to start within turnTime. So a tenant that has just come soon gets its turn.
	turnSize = 100
	turnTime = 50 * time.Millisecond
	// maxSavedLanes bounds the lanes that one transaction stores.
	maxSavedLanes = 500
)

// ring notes the lanes that have got messages, of those that this receiver can serve.
func (f *finder) ring(rung []claim.Lane) {
	for _, l := range rung {
		if !l.ByKind || f.rules.For(l.Kind) != nil {
			f.lanes.Ring(l.ID, l.LaneName, l.RungAt)
		}
	}
	f.servingLanes.Store(f.lanes.Active() > 0)
}

// interleaveLanes merges the scan's candidates with those of the lanes, so that each tenant gets its turn.
// It leaves out, and returns for promotion, those of the scan that belong in a lane.
func (f *finder) interleaveLanes(
	ctx context.Context, plain []*claim.Entry, n int, contended bool,
) (t turns, err error) {
	reader, v := f.Store.Latest(), f.latest.Load()
	tenants, err := reader.Tenants(ctx, plain)
	if err != nil {
		return t, err
	}
	plain = slices.DeleteFunc(slices.Clone(plain), func(e *claim.Entry) bool {
		astray := tenants[e.Key] != "" && e.State != claim.Claimed
		if astray && len(t.promotions) < claim.MaxParkings {
			t.promotions = append(t.promotions, e)
		}
		return astray
	})
	if f.freed.Swap(false) {
		f.lanes.Freed()
	}
	spread := 1
	if contended { // rivals all see the same heads, so each takes a different part of a longer front
		spread = 4
	}
	read := func(lanes []*claim.Lane, depth int) (map[int64][]*claim.Entry, error) {
		wanted := func(l *claim.Lane) int { return min(depth, v.scopes.Tenant(l.Tenant).Burst()) }
		heads, err := reader.LaneHeads(ctx, lanes, func(l *claim.Lane) int { return spread * wanted(l) }, v.clock.Read)
		for _, l := range lanes {
			if parts := len(heads[l.ID]) / wanted(l); parts > 0 {
				heads[l.ID] = heads[l.ID][rand.N(parts)*wanted(l):][:wanted(l)]
			}
		}
		return heads, err
	}
	t.candidates, t.wait, err = f.lanes.Interleave(plain, n, time.Now(), read)
	return t, err
}

// turns is the result of [finder.interleaveLanes]. wait is set if a tenant's limit holds messages back.
type turns struct {
	candidates, promotions []*claim.Entry
	wait                   time.Duration
}

// saveLanes now and then stores what has been learnt of the lanes. If it fails, some later read takes longer.
func (f *finder) saveLanes(ctx context.Context) {
	if time.Since(f.lanesSavedAt) < store.FloorPeriod {
		return
	}
	moved, empty := f.lanes.Unsaved(f.latest.Load().clock.Read.Add(-store.FloorPeriod), maxSavedLanes)
	if len(moved)+len(empty) < maxSavedLanes {
		f.lanesSavedAt = time.Now()
	}
	if len(moved)+len(empty) > 0 {
		_ = f.commit(ctx, "floors", 0, func(ctx context.Context, tx *store.Tx) error {
			return tx.SaveLanes(ctx, moved, empty)
		})
	}
}

// quota is what a tenant's limit allows one transaction.
type quota struct {
	claim.Limit
	room, taken int
	// If it has no room for all, full says that too many are in flight, and wait is about when its rate has.
	full bool
	wait time.Duration
}

// lockQuotas returns the quota of each tenant that has a limit and messages among the rows.
func lockQuotas(ctx context.Context, tx *store.Tx, rows map[string]*store.Row, v *view) (map[string]*quota, error) {
	wanted, inFlight, now := map[string]int{}, false, v.clock.Read
	for _, r := range rows {
		if limit := v.scopes.Tenant(r.Tenant); limit.Set() {
			wanted[r.Tenant]++
			inFlight = inFlight || limit.InFlight > 0
		}
	}
	if len(wanted) == 0 {
		return nil, nil //nolint:nilnil // an empty map
	}
	spent, err := tx.LockTenants(ctx, slices.Collect(maps.Keys(wanted)))
	var held map[string]int
	if err == nil && inFlight {
		held, err = heldByTenant(ctx, tx.Store, now)
	}
	quotas := map[string]*quota{}
	for tenant, n := range wanted {
		q := &quota{Limit: v.scopes.Tenant(tenant)}
		q.Spent = spent[tenant]
		q.room, q.wait = q.Room(n, held[tenant], now)
		q.full = q.InFlight > 0 && held[tenant]+q.room >= int(q.InFlight)
		quotas[tenant] = q
	}
	return quotas, err
}

func heldByTenant(ctx context.Context, s *store.Store, now time.Time) (map[string]int, error) {
	keys, err := s.Held(ctx, now, 0)
	if err != nil {
		return nil, err
	}
	tenants, err := s.Latest().Tenants(ctx, keys)
	held := map[string]int{}
	for _, tenant := range tenants {
		held[tenant]++
	}
	return held, err
}
