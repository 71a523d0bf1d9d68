package queue

import (
	"context"
	"slices"

	"cloud.google.com/go/spanner"
)

// A busy group moves at the pace of its round trips, so one transaction acknowledges its head and claims the next message.
//
// A group's order is commit order. So a read that has seen two of its messages side by side has seen that none can
// ever come between them, and the transaction needs only to read those two by key.

// maxLookahead is how many messages behind a head one read learns of.
const maxLookahead = 256

// handOver acknowledges the heads of busy groups among vs, and claims the messages behind them up to a total size.
// It leaves every other verdict, and every head for which that did not work out, to be settled as usual.
func (r *Receiver) handOver(ctx context.Context, vs verdicts, bytes int64) ([]*Delivery, error) {
	behind, err := r.lookBehind(ctx, vs)
	var heads []*Delivery
	var wanted []*row
	for d, rows := range behind {
		if len(rows) > 0 && rows[0].size <= bytes && len(wanted) < r.size.get() {
			heads, wanted, bytes = append(heads, d), append(wanted, d.row, rows[0]), bytes-rows[0].size
		}
	}
	if err != nil || len(heads) == 0 {
		return nil, err
	}
	v := r.latest.Load()
	c, s := r.newClaim(v), r.newSettlement()
	err = r.transact(ctx, &r.commits, "settle", func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		current, err := r.q.table.lock(ctx, tx, wanted, v.controls, "claim")
		if err != nil {
			return err
		}
		c, s = r.newClaim(v), r.newSettlement()
		for _, d := range heads {
			head, next := current[d.row.key], current[behind[d][0].key]
			if head == nil || head.claim != d.row.claim || !next.is(behind[d][0]) || next.state != parked && next.state != ready {
				continue
			}
			s.apply(d, verdict{action: ack})
			before := len(c.deliveries)
			if c.take([]*row{next}, current); len(c.deliveries) > before {
				c.deliveries[before].woken, c.deliveries[before].behind = true, behind[d][1:]
			}
		}
		if len(c.mutations) > 0 {
			s.mutations = slices.Concat(s.mutations, c.mutations, []*spanner.Mutation{r.q.table.markClaim()})
		}
		return s.write(tx)
	})
	if r.size.record(len(wanted), err); err != nil {
		c.undo(ctx)
		return nil, err
	}
	r.record(ctx, s)
	return c.committed(ctx), nil
}

// lookBehind returns the messages behind each head that is to be acknowledged, if its group may be busy.
func (r *Receiver) lookBehind(ctx context.Context, vs verdicts) (map[*Delivery][]*row, error) {
	behind, unknown := map[*Delivery][]*row{}, []*Delivery(nil)
	for d, v := range vs {
		switch {
		case v.action != ack || !d.woken || d.controls.Keep > 0 && d.row.size > maxCommitBytes/maxBatch: // large copies would not fit one commit
		case len(d.behind) > 0:
			behind[d] = d.behind
		default:
			unknown = append(unknown, d)
		}
	}
	asked := map[string]front{}
	for _, d := range unknown {
		asked[d.row.groupID] = front{from: d.row, depth: 1 + min(maxLookahead, 4*maxBatch/len(unknown)+1)}
	}
	if len(asked) == 0 {
		return behind, nil
	}
	return behind, r.scanner.reads.Try(ctx, func(ctx context.Context) error {
		fronts, err := r.q.table.fronts(ctx, singleReads{r.q.client}, asked)
		for _, d := range unknown {
			if rows := fronts[d.row.groupID]; len(rows) > 0 && rows[0].is(d.row) {
				behind[d] = rows[1:]
			}
		}
		return err
	})
}
