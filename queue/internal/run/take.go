package run

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

var errNoRoom = errors.New("another receiver has used up the limit")

// taker claims messages by key.
type taker struct {
	settler *settler
	rules   Rules
	lease   time.Duration
	// contended says that the last plan met a rival.
	contended bool
}

// taking is one try at a transaction that claims.
type taking struct {
	*taker
	view   *view
	holder store.Holder
	until  time.Time // on the host's clock

	leases    []*Lease
	metARival bool
	// quotas are by tenant. denied has those that had no room for a message, by the ID of its lane.
	quotas map[string]*quota
	denied map[int64]*quota
}

func (t *taker) begin(v *view) *taking {
	until := time.Now().Add(t.lease)
	holder := store.NewHolder(t.settler.name, v.clock.At(until))
	return &taking{taker: t, view: v, holder: holder, until: until, denied: map[int64]*quota{}}
}

// take carries out as much of a plan as still holds, and returns the leases in the order sent, and the
// quotas that had no room. It fails only if it has claimed nothing: an error that lasts will come again.
// hold gets the leases of each transaction as that commits, so that none runs out while another hangs.
func (t *taker) take(
	ctx context.Context, p claim.Plan, v *view, hold func([]*Lease),
) (leases []*Lease, denied map[int64]*quota, _ error) {
	parts, began := p.Split(store.CommitBytes/2), time.Now()
	taken := make([]*taking, len(parts))
	var commits errgroup.Group
	for i, part := range parts {
		commits.Go(func() (err error) {
			taken[i], err = t.takePart(ctx, part, v)
			hold(taken[i].leases)
			return err
		})
	}
	err := commits.Wait()
	t.contended, denied = false, map[int64]*quota{}
	for _, c := range taken {
		leases, t.contended = append(leases, c.leases...), t.contended || c.metARival
		maps.Copy(denied, c.denied)
	}
	switch {
	case err == nil:
		t.settler.size.Record(len(leases), time.Since(began), t.settler.commits.Quickest())
	case len(leases) == 0:
		return nil, nil, err
	case !errors.Is(err, errNoRoom):
		t.settler.Telemetry.Failed(ctx)
		t.settler.Log.WarnContext(ctx, "part of a claim failed, and its messages wait for the next", "error", err)
	}
	slices.SortFunc(leases, sendOrder)
	return leases, denied, nil
}

// takePart claims in one transaction.
func (t *taker) takePart(ctx context.Context, p claim.Plan, v *view) (*taking, error) {
	wanted, now, c := slices.Concat(p.Runs...), v.clock.Read, t.begin(v)
	err := t.settler.commit(ctx, "claim", len(wanted), func(ctx context.Context, tx *store.Tx) (err error) {
		room, controls := len(wanted), store.Controls{}
		if v.limited() && room > 0 {
			if controls, room, err = lockRoom(ctx, tx, room, now); err != nil {
				return err
			}
		}
		rows, err := tx.Lock(ctx, wanted)
		if err != nil {
			return err
		}
		if c.committed(rows) {
			return nil
		}
		c = t.begin(v)
		if c.quotas, err = lockQuotas(ctx, tx, rows, v); err != nil {
			return err
		}
		for _, run := range p.Runs {
			c.takeRun(tx, run[:min(len(run), room-len(c.leases))], rows)
		}
		c.spend(tx, controls)
		if err := tx.Promote(ctx, p.Promotions, now); err != nil {
			return err
		}
		return tx.Park(ctx, p.Parkings, now)
	})
	return c, c.end(ctx, err)
}

// committed reports whether the locked rows show this try's claim. The client tries a transaction
// again after some errors that follow its commit.
func (c *taking) committed(rows map[string]*store.Row) bool {
	return slices.ContainsFunc(c.leases, func(l *Lease) bool {
		r := rows[l.Row.Key]
		return r != nil && r.Claim == c.holder.Token
	})
}

// spend stores that the claim was made, and what it has used of each limit.
func (c *taking) spend(tx *store.Tx, controls store.Controls) {
	if len(c.leases) == 0 {
		return
	}
	tx.MarkClaim()
	if controls.Set() {
		controls.Spend(len(c.leases), c.view.clock.Read)
		tx.Spend(controls)
	}
	for tenant, q := range c.quotas {
		if q.taken > 0 {
			q.Spend(q.taken, c.view.clock.Read)
			tx.SpendTenant(tenant, q.Limit)
		}
	}
}

// lockRoom returns the controls, and how many of the wanted messages they allow this transaction.
func lockRoom(ctx context.Context, tx *store.Tx, wanted int, now time.Time) (store.Controls, int, error) {
	scopes, err := tx.LockControls(ctx, "")
	c := scopes[""]
	if err != nil {
		return c, 0, err
	}
	n, _, err := roomUnder(ctx, tx.Store, c.Limit, wanted, now)
	if n == 0 || !c.PausedAt.IsZero() {
		err = cmp.Or(err, errNoRoom)
	}
	return c, n, err
}

// takeRun claims consecutive messages of a group, up to the first that is gone, not due or not to be had now.
func (c *taking) takeRun(tx *store.Tx, planned []*claim.Entry, rows map[string]*store.Row) {
	run, now := new([]*Lease), c.view.clock.Read
	for i, seen := range planned {
		r := rows[seen.Key]
		if !r.Is(seen) || !r.Due(now) {
			c.metARival = c.metARival || i == 0
			return
		}
		l, fatal := c.newLease(tx, r)
		// A follower whose lease ran out never had its turn, so it is still at the same attempt.
		expired := r.State == claim.Claimed && i == 0
		switch {
		case fatal != nil || l.Rule == nil:
		case r.Dying:
			fatal = errors.New(r.LastError)
		case expired && l.Rule.Exhausted(int(r.Attempts)):
			fatal = ErrLeaseExpired
		}
		if expired && fatal == nil {
			r.Expire(ErrLeaseExpired.Error(), now)
		}
		if fatal == nil && !c.admit(tx, l, i == 0) {
			return
		}
		if fatal != nil {
			l.Rule, l.run = cmp.Or(l.Rule, &Rule{}), &[]*Lease{l}
			l.doom = &verdict{action: deadLetter, reason: fatal.Error()}
			tx.Claim(r, c.holder, i == 0)
			c.leases = append(c.leases, l)
			return
		}
		if expired || r.State != claim.Claimed {
			r.Attempts++
		}
		tx.Claim(r, c.holder, i == 0)
		l.run = run
		*run = append(*run, l)
		c.leases = append(c.leases, l)
	}
}

// newLease gives no Rule to a message of a kind that the receiver does not know.
func (c *taking) newLease(tx *store.Tx, r *store.Row) (*Lease, error) {
	attributes, err := r.Attributes()
	l := &Lease{
		Row: r, Attributes: attributes, Rule: c.rules.For(attributes[store.AttrKind]), queue: tx.Address(),
		view:      c.view,
		claimedAt: time.Now(), suspect: c.rules.suspect(&r.Entry), woken: r.IsHead, current: status{until: c.until},
	}
	if text := attributes[store.AttrUniqueFor]; text != "" {
		l.uniqueFor, _ = time.ParseDuration(text) // anything else keeps no key
	}
	return l, err
}

// admit reports whether a message may be claimed now. If not, and it leads its run, it is left in or moved to a
// lane, where it waits for a receiver that knows its kind, for its tenant's turn, or for room under that one's limit.
func (c *taking) admit(tx *store.Tx, l *Lease, leads bool) bool {
	r, lane := l.Row, claim.LaneName{Tenant: l.Row.Tenant}
	q := c.quotas[r.Tenant]
	switch {
	case l.Rule == nil:
		lane.Kind, lane.ByKind = l.Attributes[store.AttrKind], true
	case leads && r.Tenant != "" && r.State != claim.InLane && r.State != claim.Claimed:
		// It has fallen due outside its lane, and must wait there for its tenant's turn.
	case q != nil && q.taken == q.room && r.State == claim.InLane:
		c.denied[r.Shard] = q
		return false
	case q != nil && q.taken == q.room:
		// Its tenant has no room, and outside a lane it would come up at every look.
	case q != nil:
		q.taken++
		return true
	default:
		return true
	}
	if leads {
		tx.MoveToLane(r, lane)
	}
	return false
}

// end follows the commit. If that has failed, it leaves no leases.
func (c *taking) end(ctx context.Context, err error) error {
	s, attempts := c.settler, slices.DeleteFunc(slices.Clone(c.leases), (*Lease).doomed)
	if err != nil {
		// The commit may have taken effect. Undoing it saves each message an attempt and the wait for its lease.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), min(c.lease, shutdownTimeout))
		defer cancel()
		_ = s.settle(ctx, s.commits, each(attempts, verdict{action: release}))
		c.leases = nil
		return err
	}
	numbers := make([]int64, len(attempts))
	for i, l := range attempts {
		numbers[i] = l.Row.Attempts
	}
	s.Telemetry.Claimed(ctx, numbers)
	return nil
}
