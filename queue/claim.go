package queue

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/pace"
)

// minScan is the fewest candidates that a claim looks at. Below that many due
// messages, even a claim of one takes the oldest.
const minScan = 64

// Claim takes up to n due messages, for callers who want a loop of their own.
// It does not wait: an empty result means that nothing is due. The messages come
// in the order sent, and total at most MaxBufferBytes unless there is only one.
//
// Each is the caller's for LeaseDuration. Settle it with [Receiver.Ack],
// [Receiver.AckTx], [Receiver.Nack] or [Receiver.Release], or keep it longer with
// [Receiver.Extend]. Otherwise the attempt fails, and it is delivered again.
func (r *Receiver) Claim(ctx context.Context, n int) ([]*Delivery, error) {
	if n < 1 {
		return nil, r.q.wrap("claim", fmt.Errorf("cannot claim %d messages: ask for at least 1", n))
	}
	b := budget{messages: n, bytes: int64(r.cfg.MaxBufferBytes), firstBytes: noByteLimit, perGroup: r.cfg.MaxPerGroup, crashSuspect: true}
	var all []*Delivery
	for began := time.Now(); ; {
		h, err := r.claim(ctx, b)
		if errors.Is(err, pace.ErrTimedOut) && len(all) == 0 && time.Since(began) < callTimeout {
			continue
		} else if err != nil && len(all) == 0 {
			return nil, err
		}
		for _, d := range h.deliveries {
			b.messages, b.bytes, b.firstBytes, b.crashSuspect = b.messages-1, b.bytes-d.row.size, 0, b.crashSuspect && !d.crashSuspect
		}
		// An error must not cost the caller the claims already made. If it lasts,
		// the next call reports it.
		if all = append(all, h.deliveries...); err != nil || !h.more || h.full || b.messages == 0 {
			slices.SortFunc(all, func(a, b *Delivery) int { return sendOrder(a.row, b.row) })
			return all, nil
		}
	}
}

// claimedBatch is what one claim has taken.
type claimedBatch struct {
	deliveries []*Delivery // in the order sent
	more       bool        // another claim right now may find something
	full       bool        // a due message did not fit into the bytes allowed
}

// claim finds candidates without locks, then takes them by key in one short
// transaction. Spanner has no SKIP LOCKED, and a range read inside a transaction
// would block senders.
func (r *Receiver) claim(ctx context.Context, b budget) (claimedBatch, error) {
	r.claiming.Lock()
	defer r.claiming.Unlock()
	b.messages = min(b.messages, maxBatch)
	limit := max(b.messages, minScan, r.parkedLast*2)
	candidates, err := r.scanner.scan(ctx, limit)
	if err != nil {
		return claimedBatch{}, r.q.explain(ctx, "claim", err)
	}
	asked, fronts := frontsToRead(candidates, b)
	if len(asked) > 0 {
		err = r.scanner.reads.Try(ctx, func(ctx context.Context) error {
			read, err := r.q.table.fronts(ctx, singleReads{r.q.client}, asked)
			maps.Copy(fronts, read)
			return err
		})
	}
	if err != nil {
		return claimedBatch{}, r.q.explain(ctx, "claim", err)
	}
	pl := makePlan(candidates, fronts, b, r.policy)
	r.parkedLast = len(pl.parkings)
	if len(pl.runs) == 0 && len(pl.parkings) == 0 {
		return claimedBatch{more: pl.stale, full: pl.full}, nil
	}
	c, err := r.execute(ctx, pl)
	if err != nil {
		return claimedBatch{}, r.q.explain(ctx, "claim", err)
	}
	if c.contended {
		r.scanner.moveAway()
	}
	// If this fails, their leases run out and a later claim does it.
	if err := r.settle(ctx, &r.commits, c.deadLetters); err != nil {
		r.log.WarnContext(ctx, "could not make dead letters of messages that are out of attempts", "error", err)
	}
	slices.SortFunc(c.deliveries, func(a, b *Delivery) int { return sendOrder(a.row, b.row) })
	r.q.tel.claimed(ctx, c.deliveries)
	more := c.contended || pl.stale || len(candidates) > len(c.deliveries) || len(candidates) == limit || len(c.deliveries) == b.messages
	return claimedBatch{deliveries: c.deliveries, more: more, full: pl.full}, nil
}

// singleReads makes each read in a snapshot of its own.
type singleReads struct{ client *spanner.Client }

func (s singleReads) ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator {
	return s.client.Single().ReadWithOptions(ctx, table, keys, columns, opts)
}

// claimTxn is one try at carrying out a plan.
type claimTxn struct {
	*Receiver
	token int64
	clock clock
	until time.Time // the end of the lease, on the host's clock

	mutations   []*spanner.Mutation
	deliveries  []*Delivery
	deadLetters verdicts // claimed only to be made dead letters
	contended   bool
}

func (r *Receiver) execute(ctx context.Context, pl plan) (*claimTxn, error) {
	var toClaim, toCheck []*row
	for _, run := range pl.runs {
		toClaim = append(toClaim, run...)
	}
	for _, p := range pl.parkings {
		toCheck = append(toCheck, p.message, p.head)
	}
	t, c := r.q.table, new(claimTxn)
	err := r.transact(ctx, &r.commits, "claim", func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		// With shared locks, two rivals would both read and then deadlock.
		messages, err := t.get(ctx, tx, toClaim, messageColumns, spanner.ReadOptions{LockHint: sppb.ReadRequest_LOCK_HINT_EXCLUSIVE})
		if err != nil {
			return err
		}
		others, err := t.get(ctx, tx, toCheck, controlColumns, spanner.ReadOptions{})
		if err != nil {
			return err
		}
		c = &claimTxn{Receiver: r, token: rand.Int64() | 1, clock: r.scanner.clock, until: time.Now().Add(r.cfg.LeaseDuration), deadLetters: verdicts{}}
		for _, run := range pl.runs {
			c.take(run, messages)
		}
		if len(c.mutations) > 0 {
			c.mutations = append(c.mutations, t.markClaim())
		}
		c.park(pl.parkings, others)
		return tx.BufferWrite(c.mutations)
	})
	if err != nil && len(c.deliveries) > 0 {
		// The commit may have taken effect. Undoing it saves each message an attempt
		// and the wait for its lease.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), min(r.cfg.LeaseDuration, shutdownTimeout))
		defer cancel()
		_ = r.settle(ctx, &r.commits, each(c.deliveries, verdict{action: release}))
	}
	return c, err
}

// take claims a run up to its first message that is gone or not due.
func (c *claimTxn) take(planned []*row, current map[string]*row) {
	run := new(run)
	for i, seen := range planned {
		m := current[seen.key]
		if !m.is(seen) || !m.due(c.clock.spanner) {
			c.contended = c.contended || i == 0
			return
		}
		d := &Delivery{receiver: c.Receiver, row: m, run: run, clock: c.clock, current: status{until: c.until}, crashSuspect: c.policy.crashSuspect(m)}
		var fatal error
		d.Envelope, fatal = m.envelope()
		change := cells{"claim": c.token}
		switch {
		case m.state != claimed:
			m.attempts++
		case i > 0: // it never had its turn, so this is still the same attempt
		case c.policy.Exhausted(int(m.attempts)):
			fatal = errLeaseExpired
		default:
			m.attempts++
			m.lastError = errLeaseExpired.Error()
			change["last_error"] = m.lastError
		}
		change["attempts"] = m.attempts
		if m.isHead = i == 0 && m.groupID != ""; m.isHead {
			change["is_head"] = true
		}
		m.claim, d.Attempt, d.LastError = c.token, int(m.attempts), m.lastError
		c.mutations = append(c.mutations, c.q.table.move(m.key, claimed, c.clock.at(c.until), change))
		run.deliveries = append(run.deliveries, d)
		if fatal != nil {
			c.deadLetters[d] = verdict{action: deadLetter, reason: fatal.Error()}
			return
		}
		c.deliveries = append(c.deliveries, d)
	}
}

// park moves messages out of the receivers' sight while their head is there.
func (c *claimTxn) park(parkings []parking, current map[string]*row) {
	touched := map[string]bool{}
	for _, p := range parkings {
		m := current[p.message.key]
		if !m.is(p.message) || !m.due(c.clock.spanner) || m.state == parked || !current[p.head.key].is(p.head) {
			continue
		}
		change := cells{}
		if m.state == claimed { // it never had its turn
			change["attempts"] = m.attempts - 1
		}
		c.mutations = append(c.mutations, c.q.table.move(m.key, parked, untimed, change))
		// The head may be acknowledged under repeatable read, where only a write
		// makes that transaction start again and see what it has to wake.
		if !touched[p.head.key] {
			touched[p.head.key] = true
			c.mutations = append(c.mutations, c.q.table.update(p.head.key, cells{"is_head": true}))
		}
	}
}
