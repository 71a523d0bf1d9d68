package queue

import (
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/pace"
)

// Ack removes messages from the queue, in as few commits as Spanner allows.
//
// Like Nack, Release and Extend, it deals with every message that is still held,
// and returns [ErrClaimLost] if any was not. After any other error it is safe to
// call again.
func (r *Receiver) Ack(ctx context.Context, ds ...*Delivery) error {
	return r.settleAll(ctx, "ack", each(ds, verdict{action: ack}))
}

// Nack ends an attempt as a handler does by returning cause: the messages come
// again after a backoff, or become dead letters. The cause may be [Permanent] or
// a [Snooze].
func (r *Receiver) Nack(ctx context.Context, cause error, ds ...*Delivery) error {
	if cause == nil {
		cause = errors.New("no reason given")
	}
	vs := make(verdicts, len(ds))
	for _, d := range ds {
		vs[d] = d.policy().judge(int(d.row.attempts), cause)
	}
	return r.settleAll(ctx, "nack", vs)
}

// Release gives messages back at once, and does not count the attempt.
func (r *Receiver) Release(ctx context.Context, ds ...*Delivery) error {
	return r.settleAll(ctx, "release", each(ds, verdict{action: release}))
}

// Extend makes the messages' leases last for at least d from now. Handlers need
// not call it.
func (r *Receiver) Extend(ctx context.Context, d time.Duration, ds ...*Delivery) error {
	return r.settleAll(ctx, "extend", each(ds, verdict{action: extend, after: d}))
}

// AckTx is [Delivery.AckTx] for many messages, with the round trips of one. If
// any claim was lost, none is acknowledged.
func (r *Receiver) AckTx(ctx context.Context, tx *spanner.ReadWriteTransaction, ds ...*Delivery) error {
	vs := each(ds, verdict{action: ack})
	s, err := r.prepare(ctx, tx, vs.runs(), vs, r.q.table.changes(tx))
	if err != nil {
		return r.q.wrap("ack", err)
	}
	for d := range vs {
		if s.results[d].action != ack {
			return r.q.wrap("ack", ErrClaimLost)
		}
	}
	for d := range vs {
		if !s.changes.touched(d.row.key) {
			s.changes.put(d.row.key, d.row, d.keptKey(s.now))
		}
	}
	return r.q.wrap("ack", s.write(tx))
}

type verdicts map[*Delivery]verdict

func each(ds []*Delivery, v verdict) verdicts {
	vs := make(verdicts, len(ds))
	for _, d := range ds {
		vs[d] = v
	}
	return vs
}

func (vs verdicts) runs() []*run {
	var runs []*run
	seen := make(map[*run]bool, len(vs))
	for d := range vs {
		if !seen[d.run] {
			seen[d.run] = true
			runs = append(runs, d.run)
		}
	}
	return runs
}

func (r *Receiver) settleAll(ctx context.Context, what string, vs verdicts) error {
	p := &r.commits
	if what == "extend" {
		p = &r.renewals
	}
	// These two can be repeated unseen, and the lease runs out if they hang. The others
	// would take their own earlier commit for a lost claim, so they get the longest try.
	repeatable, began := what == "extend" || what == "ack", time.Now()
	if !repeatable {
		p = &pace.Pace{Least: callTimeout, Most: callTimeout}
	}
	err := r.settle(ctx, p, vs)
	for errors.Is(err, pace.ErrTimedOut) && repeatable && time.Since(began) < callTimeout {
		err = r.settle(ctx, p, vs)
	}
	if err != nil {
		return r.q.explain(ctx, what, err)
	}
	lost := 0
	for d, v := range vs {
		// Giving back a message that was given back along with its head is no loss.
		result := d.status().result
		if result != "" && result != v.action && (result != release || v.action == ack || v.action == extend) {
			lost++
		}
	}
	if lost > 0 {
		return r.q.wrap(what, fmt.Errorf("%d of %d messages: %w", lost, len(vs), ErrClaimLost))
	}
	return nil
}

// settle carries out verdicts and records the results in the deliveries.
func (r *Receiver) settle(ctx context.Context, p *pace.Pace, vs verdicts) error {
	for runs := vs.runs(); len(runs) > 0; {
		n, messages := r.fittingRuns(runs)
		var s *settlement
		err := r.transact(ctx, p, "settle", func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
			if s, err = r.prepare(ctx, tx, runs[:n], vs, nil); err != nil {
				return err
			}
			return s.write(tx)
		})
		if r.size.record(messages, err); err != nil {
			return err
		}
		r.record(ctx, s)
		runs = runs[n:]
	}
	return nil
}

// fittingRuns returns how many leading runs go into one commit, at least one, and how many messages they have.
func (r *Receiver) fittingRuns(runs []*run) (n, messages int) {
	var copied int64 // into the table of finished jobs
	for _, run := range runs {
		for _, d := range run.deliveries {
			if d.controls.Keep > 0 {
				copied += d.row.size
			}
		}
		if n > 0 && (messages+len(run.deliveries) > r.size.get() || copied > maxCommitBytes/2) {
			break
		}
		n, messages = n+1, messages+len(run.deliveries)
	}
	return n, messages
}

// transact runs a transaction within the time that a pace allows.
func (r *Receiver) transact(ctx context.Context, p *pace.Pace, what string, f func(context.Context, *spanner.ReadWriteTransaction) error) error {
	return p.Try(ctx, func(ctx context.Context) error { return r.q.transact(ctx, what, f) })
}

// settlement is what one transaction does about some verdicts.
type settlement struct {
	table     table
	changes   *txChanges // nil in the receiver's own transactions
	now       time.Time  // on the host's clock
	mutations []*spanner.Mutation
	results   verdicts
	vanished  map[*Delivery]bool // lost because the message is no longer there
	acked     []spanner.Key      // deleted by one mutation
	leaving   []*row
	woke      bool
}

func (r *Receiver) newSettlement() *settlement {
	return &settlement{table: r.q.table, now: time.Now(), results: verdicts{}, vanished: map[*Delivery]bool{}}
}

// prepare checks the claims in tx and works out the mutations. Reading the claim
// in the transaction that acts on it is the fence.
func (r *Receiver) prepare(ctx context.Context, tx *spanner.ReadWriteTransaction, runs []*run, vs verdicts, changes *txChanges) (*settlement, error) {
	var rows []*row
	for _, run := range runs {
		if run == nil || run.deliveries[0].receiver.q.address() != r.q.address() {
			return nil, errors.New("a delivery was not claimed from this queue")
		}
		for _, d := range run.deliveries {
			if d.status().result != ack {
				rows = append(rows, d.row)
			}
		}
	}
	current, err := r.q.table.get(ctx, tx, rows, fenceColumns, spanner.ReadOptions{RequestTag: "spez-queue-fence"})
	if err != nil {
		return nil, err
	}
	s := r.newSettlement()
	s.changes = changes
	for _, run := range runs {
		s.decide(run, vs, current)
	}
	wakes, err := r.q.table.wakeNext(ctx, tx, s.leaving)
	s.mutations, s.woke = append(s.mutations, wakes...), s.woke || len(wakes) > 0
	return s, err
}

// decide walks a run in order. Once a message stays in the queue without being
// ours, it will be handled again, and so must all behind it.
func (s *settlement) decide(run *run, vs verdicts, current map[string]*row) {
	broken := false
	for _, d := range run.deliveries {
		v, asked := vs[d]
		m := current[d.row.key]
		switch {
		case m == nil || m.claim != d.row.claim:
			broken = broken || m.is(d.row)
			if asked {
				s.results[d], s.vanished[d] = verdict{action: lose}, m == nil || !m.sentAt.Equal(d.row.sentAt)
			}
		case broken:
			s.apply(d, verdict{action: release})
		case v.action == extend && d.controls.InFlight > 0 && d.status().until.Before(s.now):
			// Its place under the limit may have gone to another since its lease ran out.
			s.results[d], broken = verdict{action: lose}, true
		case asked:
			s.apply(d, v)
			broken = v.action == retry || v.action == snooze || v.action == release
		}
	}
}

func (s *settlement) apply(d *Delivery, v verdict) {
	t, key, later := s.table, d.row.key, s.now.Add(v.after)
	var m *spanner.Mutation
	switch v.action {
	case ack:
		if d.controls.Keep > 0 {
			s.mutations = append(s.mutations, t.finish(d, d.clock.at(s.now)))
		}
		kept := d.keptKey(s.now)
		if s.results[d] = v; s.changes != nil && s.changes.touched(key) { // an earlier call in this transaction has removed it
			return
		} else if s.leaving = append(s.leaving, d.row); kept == nil {
			s.acked = append(s.acked, primaryKey(key))
			return
		}
		m = t.keepKey(kept)
	case deadLetter:
		m = t.move(key, dead, d.row.sentAt, d.failed(v.reason, d.row.attempts, cells{"group_id": nil, "is_head": false}))
		s.leaving = append(s.leaving, d.row)
	case extend:
		if until := d.status().until; until.After(later) {
			later = until
		}
		m = t.update(key, cells{"due_at": d.clock.at(later)})
	default:
		change := cells{"attempts": d.row.attempts - 1}
		if v.action == retry {
			change = d.failed(v.reason, d.row.attempts, cells{})
		}
		if v.after > 0 {
			m = t.move(key, waiting, d.clock.at(later), change)
		} else {
			m, s.woke = t.move(key, ready, untimed, change), true
		}
	}
	s.mutations, s.results[d] = append(s.mutations, m), v
}

// write adds the mutations to tx, and notes that the acks may take effect without our hearing of it.
func (s *settlement) write(tx *spanner.ReadWriteTransaction) error {
	for d, v := range s.results {
		if v.action == ack {
			d.change(func(st *status) { st.mayAck = true })
		}
	}
	if len(s.acked) > 0 {
		s.mutations = append(s.mutations, spanner.Delete(s.table.name, spanner.KeySetFromKeys(s.acked...)))
	}
	return tx.BufferWrite(s.mutations)
}

// record notes the results of a settlement that has committed.
func (r *Receiver) record(ctx context.Context, s *settlement) {
	counts := map[action]int{}
	for d, v := range s.results {
		d.change(func(st *status) {
			switch {
			case st.result != "":
				v.action = ""
			case v.action == extend:
				if until := s.now.Add(v.after); until.After(st.until) {
					st.until = until
				}
			case s.vanished[d] && st.mayAck:
				v.action, st.result = ack, ack
			default:
				st.result = v.action
			}
		})
		counts[v.action]++
		if v.action == deadLetter {
			r.log.ErrorContext(ctx, "a message became a dead letter; `spez queue dead` shows why", "key", d.row.key, "attempts", d.row.attempts)
		}
	}
	if counts[lose] > 0 {
		r.log.WarnContext(ctx, "claims were lost, so another receiver may repeat the work", "messages", counts[lose])
	}
	r.q.tel.settled(ctx, counts)
	if s.woke {
		r.q.wakeReceivers()
	}
}
