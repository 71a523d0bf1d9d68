package run

import (
	"context"
	"slices"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

// handOver acknowledges the heads of busy groups, and claims the message behind each in the same transaction,
// since such a group moves at the pace of its round trips. Any head for which that fails is settled as usual.
//
// A read that has seen two messages of a group side by side has seen that none can ever come between them.
func (t *taker) handOver(
	ctx context.Context, behind map[*Lease][]*claim.Entry, bytes int64, v *view,
) ([]*Lease, error) {
	var heads []*Lease
	var wanted []*claim.Entry
	most, room := min(t.settler.size.Get(), claim.MaxBatch), int64(store.CommitBytes)
	for l, next := range behind {
		if len(next) > 0 && next[0].Size <= bytes && len(heads) < most && room > 0 {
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
		if err != nil || c.committed(rows) {
			return err
		}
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
		return nil
	})
	if err == nil {
		t.settler.record(ctx, acks)
	}
	err = c.end(ctx, err)
	slices.SortFunc(c.leases, sendOrder)
	return c.leases, err
}

// behind returns the messages behind each head that is to be acknowledged, if its group may be busy.
func (f *finder) behind(ctx context.Context, vs verdicts) (map[*Lease][]*claim.Entry, error) {
	const maxDepth = 256
	behind, unknown := map[*Lease][]*claim.Entry{}, []*Lease(nil)
	for l, v := range vs {
		if v.action == ack && len(l.behind) > 0 {
			behind[l] = l.behind
		} else if v.action == ack && l.woken && len(unknown) < claim.MaxBatch {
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
