package run

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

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

	leases []*Lease
	// unfit are claimed only to be made dead letters.
	unfit     verdicts
	metARival bool
	// quotas are by tenant. denied has those that had no room for a message, by the ID of its lane.
	quotas map[string]*quota
	denied map[int64]*quota
}

func (t *taker) begin(v *view) *taking {
	until := time.Now().Add(t.lease)
	holder := store.Holder{Token: rand.Int64() | 1, Name: t.settler.name, Until: v.clock.At(until)}
	return &taking{taker: t, view: v, holder: holder, until: until, unfit: verdicts{}, denied: map[int64]*quota{}}
}

// take carries out as much of a plan as still holds.
func (t *taker) take(ctx context.Context, p claim.Plan, v *view) (*taking, error) {
	wanted, now := slices.Concat(p.Runs...), v.clock.Read
	c, began := t.begin(v), time.Now()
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
		c = t.begin(v)
		if c.quotas, err = lockQuotas(ctx, tx, rows, v); err != nil {
			return err
		}
		for _, run := range p.Runs {
			c.takeRun(tx, run[:min(len(run), room-c.count())], rows)
		}
		c.spend(tx, controls)
		if err := tx.Promote(ctx, p.Promotions, now); err != nil {
			return err
		}
		return tx.Park(ctx, p.Parkings, now)
	})
	if t.contended = c.metARival; err == nil {
		t.settler.size.Record(len(c.leases), time.Since(began), t.settler.commits.Quickest())
	}
	_, err = c.end(ctx, err)
	return c, err
}

// spend stores that the claim was made, and what it has used of each limit.
func (c *taking) spend(tx *store.Tx, controls store.Controls) {
	if c.count() == 0 {
		return
	}
	tx.MarkClaim()
	if controls.Set() {
		controls.Spend(c.count(), c.view.clock.Read)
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
	n, _, err := roomBeside(ctx, tx.Store, c.Limit, wanted, now)
	if n == 0 || !c.PausedAt.IsZero() {
		err = cmp.Or(err, errNoRoom)
	}
	return c, n, err
}

func (c *taking) count() int { return len(c.leases) + len(c.unfit) }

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
			c.unfit[l] = verdict{action: deadLetter, reason: fatal.Error()}
			tx.Claim(r, c.holder, i == 0)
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

// end follows the commit, and returns the leases in the order sent.
func (c *taking) end(ctx context.Context, err error) ([]*Lease, error) {
	s := c.settler
	if err != nil {
		// The commit may have taken effect. Undoing it saves each message an attempt and the wait for its lease.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), min(c.lease, shutdownTimeout))
		defer cancel()
		_ = s.settle(ctx, s.commits, each(c.leases, verdict{action: release}))
		return nil, err
	}
	if err := s.settle(ctx, s.commits, c.unfit); err != nil { // their leases run out, and a later claim does it
		s.Log.WarnContext(ctx, "could not make dead letters of messages that are out of attempts", "error", err)
	}
	attempts := make([]int64, len(c.leases))
	for i, l := range c.leases {
		attempts[i] = l.Row.Attempts
	}
	s.Telemetry.Claimed(ctx, attempts)
	slices.SortFunc(c.leases, sendOrder)
	return c.leases, nil
}

// handOver acknowledges the heads of busy groups, and claims the message behind each in the same transaction,
// since such a group moves at the pace of its round trips. Any head for which that fails is settled as usual.
//
// A read that has seen two messages of a group side by side has seen that none can ever come between them.
func (t *taker) handOver(
	ctx context.Context, behind map[*Lease][]*claim.Entry, bytes int64, v *view,
) ([]*Lease, error) {
	var heads []*Lease
	var wanted []*claim.Entry
	room := int64(store.CommitBytes)
	for l, next := range behind {
		if len(next) > 0 && next[0].Size <= bytes && len(heads) < t.settler.size.Get() && room > 0 {
			heads, wanted = append(heads, l), append(wanted, &l.Row.Entry, next[0])
			bytes -= next[0].Size
			room -= l.Row.Size + int64(len(l.status().value)) + next[0].Size
		}
	}
	if len(heads) == 0 {
		return nil, nil
	}
	c, acks := t.begin(v), t.settler.begin()
	err := t.settler.commit(ctx, "settle", len(heads), func(ctx context.Context, tx *store.Tx) error {
		rows, err := tx.Lock(ctx, wanted)
		c, acks = t.begin(v), t.settler.begin()
		for _, l := range heads {
			head, next := rows[l.Row.Key], rows[behind[l][0].Key]
			if head == nil || head.Claim != l.Row.Claim || !next.Is(behind[l][0]) || next.State.Timed() ||
				next.Tenant != "" || next.State == claim.InLane { // one of a lane must wait for its turn
				continue
			}
			acks.apply(tx, l, verdict{action: ack})
			tx.HandOver(l.Row)
			before := len(c.leases)
			if c.takeRun(tx, behind[l][:1], rows); len(c.leases) > before {
				c.leases[before].woken, c.leases[before].behind = true, behind[l][1:]
			}
		}
		tx.MarkClaim()
		return err
	})
	if err == nil {
		t.settler.record(ctx, acks)
	}
	return c.end(ctx, err)
}

// behind returns the messages behind each head that is to be acknowledged, if its group may be busy.
func (f *finder) behind(ctx context.Context, vs verdicts) (map[*Lease][]*claim.Entry, error) {
	const maxDepth = 256
	behind, unknown := map[*Lease][]*claim.Entry{}, []*Lease(nil)
	for l, v := range vs {
		if v.action == ack && len(l.behind) > 0 {
			behind[l] = l.behind
		} else if v.action == ack && l.woken {
			unknown = append(unknown, l)
		}
	}
	asked := map[string]claim.Front{}
	for _, l := range unknown {
		asked[l.Row.GroupID] = claim.Front{
			From: &l.Row.Entry, Depth: 1 + min(maxDepth, 4*claim.MaxBatch/len(unknown)+1),
		}
	}
	fronts, err := f.fronts(ctx, asked)
	for _, l := range unknown {
		if front := fronts[l.Row.GroupID]; len(front) > 0 && front[0].Is(&l.Row.Entry) {
			behind[l] = front[1:]
		}
	}
	return behind, err
}
