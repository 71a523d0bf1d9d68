package queue

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

const maxInFlight = 10_000

// Limit bounds one tenant's messages over all receivers. Its fields are as in [Controls], and zero is no limit.
type Limit struct {
	Rate     int
	Per      time.Duration
	InFlight int
}

func limitOf(l claim.Limit) Limit { return Limit{int(l.Rate), l.Per, int(l.InFlight)} }

func (l Limit) stored(spent time.Time) claim.Limit {
	return claim.Limit{Rate: int64(l.Rate), Per: l.Per, InFlight: int64(l.InFlight), Spent: spent}
}

func (l Limit) check() error {
	if l.Rate < 0 || l.Per < 0 || l.InFlight < 0 || l.InFlight > maxInFlight {
		return errors.New("no control may be negative, and the limit on messages in flight is at most 10,000")
	}
	return nil
}

func checkTenant(tenant string) error {
	if strings.Contains(tenant, "\n") || !utf8.ValidString(tenant) {
		return errors.New("the tenant is not one line of UTF-8")
	}
	return checkSize("tenant", len(tenant), store.MaxLaneText)
}

// SetTenantLimit gives a tenant a limit in place of [Controls.PerTenant]. A nil limit takes that away again.
func (q *Queue) SetTenantLimit(ctx context.Context, tenant string, limit *Limit) error {
	return q.commit(ctx, "control", func(_ context.Context, tx *store.Tx) error {
		if err := checkTenant(tenant); err != nil || tenant == "" {
			return cmp.Or(err, errors.New("name a tenant"))
		}
		if limit == nil {
			tx.RemoveControls(store.OneTenant + tenant)
			return nil
		}
		tx.PutControls(store.Controls{Scope: store.OneTenant + tenant, Limit: limit.stored(time.Time{})})
		return limit.check()
	})
}

// TenantLimits returns what [Queue.SetTenantLimit] has set, by tenant.
func (q *Queue) TenantLimits(ctx context.Context) (map[string]Limit, error) {
	scopes, err := q.scopes(ctx)
	limits := map[string]Limit{}
	for scope, c := range scopes {
		if tenant, ok := strings.CutPrefix(scope, store.OneTenant); ok {
			limits[tenant] = limitOf(c.Limit)
		}
	}
	return limits, err
}

// Backlog is a tenant or a kind that has due messages.
type Backlog struct {
	Name string
	// OldestDue is how long the first of them has waited for its turn.
	OldestDue time.Duration
}

// Tenants returns the tenants that have messages waiting for their turn, the longest wait first.
func (q *Queue) Tenants(ctx context.Context) (all []Backlog, err error) {
	v, err := q.view(ctx, true)
	if err == nil {
		all, err = backlogs(ctx, v, func(l *claim.Lane) (string, bool) { return l.Tenant, l.Tenant != "" })
	}
	return all, q.store.Explain(ctx, "list tenants", err)
}

// UnknownKinds returns the kinds whose messages a [Worker] has set aside, and that no live receiver
// has a handler for. The longest wait comes first.
func (q *Queue) UnknownKinds(ctx context.Context) (all []Backlog, err error) {
	var workers []store.Worker
	v, err := q.view(ctx, true)
	if err == nil {
		workers, err = v.Workers(ctx)
	}
	if err == nil {
		all, err = unknownKinds(ctx, v, workers)
	}
	return all, q.store.Explain(ctx, "list unknown kinds", err)
}

func unknownKinds(ctx context.Context, v store.View, workers []store.Worker) ([]Backlog, error) {
	return backlogs(ctx, v, func(l *claim.Lane) (string, bool) {
		knows := func(w store.Worker) bool { return w.Kinds == nil || slices.Contains(w.Kinds, l.Kind) }
		return l.Kind, l.ByKind && !slices.ContainsFunc(workers, knows)
	})
}

// backlogs returns one for each name that pick gives to a lane with messages.
func backlogs(ctx context.Context, v store.View, pick func(*claim.Lane) (string, bool)) (all []Backlog, err error) {
	lanes := slices.DeleteFunc(slices.Clone(v.Lanes), func(l *claim.Lane) bool {
		_, picked := pick(l)
		return !picked
	})
	heads, err := v.LaneHeads(ctx, lanes, func(*claim.Lane) int { return 1 }, v.At)
	waits := map[string]time.Duration{}
	for _, l := range lanes {
		if name, _ := pick(l); len(heads[l.ID]) > 0 {
			waits[name] = max(waits[name], v.At.Sub(heads[l.ID][0].ChangedAt))
		}
	}
	for name, wait := range waits {
		all = append(all, Backlog{name, wait})
	}
	slices.SortFunc(all, func(a, b Backlog) int {
		return cmp.Or(cmp.Compare(b.OldestDue, a.OldestDue), cmp.Compare(a.Name, b.Name))
	})
	return all, err
}
