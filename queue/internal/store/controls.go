package store

import (
	"context"
	"maps"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// Controls is a row of the table of controls.
type Controls struct {
	// Scope is empty for the whole queue. The other rows have only a Limit: see [EachTenant] and [OneTenant].
	Scope    string
	PausedAt time.Time // zero while the queue runs
	Keep     time.Duration
	claim.Limit
}

const (
	// EachTenant is the scope of the limit of every tenant that has none of its own.
	EachTenant = "each tenant"
	// OneTenant is, with a tenant after it, the scope of that one's own limit.
	OneTenant = "limit of "
	// spentBy, followed by a tenant, is the scope of a row that has only how far it has used its rate.
	spentBy = "spent by "
)

// noticeKey is the primary key of the row in the state [claim.Notice]. No message has the empty key.
var noticeKey = spanner.Key{2, ""}

// Scopes holds rows of controls by their scope.
type Scopes map[string]Controls

// Tenant returns the limit that holds for a tenant.
func (s Scopes) Tenant(name string) claim.Limit {
	c, own := s[OneTenant+name]
	if !own && name != "" {
		c = s[EachTenant]
	}
	return c.Limit
}

func (r Reader) scopes(ctx context.Context, keys ...spanner.KeySet) (Scopes, error) {
	all := Scopes{}
	q := query{table: r.controls, keys: spanner.KeySets(keys...), columns: namesOf(controlsColumns[:7])}
	q.tag, q.exclusive = "controls", true
	_, err := r.each(ctx, q, func(src *spanner.Row) error {
		var c Controls
		err := src.Columns(&c.Scope, &c.PausedAt, &c.Keep, &c.InFlight, &c.Rate, &c.Per, &c.Spent)
		all[c.Scope] = c
		return err
	})
	return all, err
}

// Controls returns those of the whole queue.
func (r Reader) Controls(ctx context.Context) (Controls, error) {
	all, err := r.scopes(ctx, spanner.Key{""})
	return all[""], err
}

// AllControls returns those of the queue and of its tenants.
func (r Reader) AllControls(ctx context.Context) (Scopes, error) {
	return r.scopes(ctx, spanner.KeyRange{Start: spanner.Key{""}, End: spanner.Key{spentBy}})
}

// LockControls returns the controls of some scopes after the transaction's own changes.
func (tx *Tx) LockControls(ctx context.Context, scopes ...string) (Scopes, error) {
	keys := make([]spanner.KeySet, len(scopes))
	for i, scope := range scopes {
		keys[i] = spanner.Key{scope}
	}
	all, err := tx.scopes(ctx, keys...)
	maps.Copy(all, tx.earlier.newControls)
	return all, err
}

// PutControls stores controls, and tells the receivers.
func (tx *Tx) PutControls(c Controls) {
	tx.putControls(c, nil)
	tx.newControls[c.Scope] = c
	tx.notify = true
}

func (tx *Tx) putControls(c Controls, expiresAt *time.Time) {
	values := []any{c.Scope, c.PausedAt, c.Keep, c.InFlight, c.Rate, c.Per, c.Spent, expiresAt}
	tx.write(spanner.InsertOrUpdate(tx.controls, namesOf(controlsColumns), values))
}

// RemoveControls deletes those of a scope, and tells the receivers.
func (tx *Tx) RemoveControls(scope string) {
	tx.write(spanner.Delete(tx.controls, spanner.Key{scope}))
	tx.notify = true
}

// Spend stores that a claim has been made under the queue's limit. The write also makes such claims take turns.
func (tx *Tx) Spend(c Controls) {
	tx.write(spanner.Update(tx.controls, []string{"scope", "rate_spent_until"}, []any{c.Scope, c.Spent}))
}

// LockTenants returns how far each of some tenants has used its rate.
func (tx *Tx) LockTenants(ctx context.Context, tenants []string) (map[string]time.Time, error) {
	scopes, spent := make([]string, len(tenants)), map[string]time.Time{}
	for i, tenant := range tenants {
		scopes[i] = spentBy + tenant
	}
	all, err := tx.LockControls(ctx, scopes...)
	for _, tenant := range tenants {
		spent[tenant] = all[spentBy+tenant].Spent
	}
	return spent, err
}

// SpendTenant is like [Tx.Spend] for a tenant's limit. The row is deleted once it no longer matters.
func (tx *Tx) SpendTenant(tenant string, l claim.Limit) {
	expiresAt := time.Now().Add(l.Per + 24*time.Hour)
	tx.putControls(Controls{Scope: spentBy + tenant, Limit: claim.Limit{Spent: l.Spent}}, &expiresAt)
}

// Held returns the keys of the messages under a lease, up to a limit unless that is zero. It takes no locks, and yet
// is safe to claim by while a limit is locked: no other claim under it can commit, and all else only frees places.
func (s *Store) Held(ctx context.Context, now time.Time, limit int) ([]*claim.Entry, error) {
	var ranges []spanner.KeySet
	for _, section := range sectionsOf(claim.Claimed) {
		ranges = append(ranges, section.between(now, Never))
	}
	q := query{index: s.byState, keys: spanner.KeySets(ranges...), columns: []string{"message_key"}, tag: "controls"}
	q.limit = limit
	rows, _, err := s.Latest().rows(ctx, q)
	return Entries(rows), err
}
