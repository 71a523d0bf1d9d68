package queue

import (
	"cmp"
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
			slices.SortFunc(all, deliveryOrder)
			return all, nil
		}
	}
}

// claimedBatch is what one claim has taken.
type claimedBatch struct {
	deliveries []*Delivery // in the order sent
	more       bool        // another claim right now may find something
	full       bool        // a due message did not fit into the bytes allowed
	capped     bool        // it is as much as one commit takes, and less than was asked for
	// wait is set if a limit holds due messages back, and is about for how long.
	wait time.Duration
	// took is the time of its transaction.
	took time.Duration
}

// claim finds candidates without locks, then takes them by key in one short
// transaction. Spanner has no SKIP LOCKED, and a range read inside a transaction
// would block senders. With a budget of no messages it only looks, and does chores.
func (r *Receiver) claim(ctx context.Context, b budget) (h claimedBatch, err error) {
	r.claiming.Lock()
	defer r.claiming.Unlock()
	defer func() { err = r.q.explain(ctx, "claim", err) }()
	asked := b.messages
	b.messages = min(asked, r.size.get())
	candidates, limit, err := r.candidates(ctx, b)
	if err != nil {
		return h, err
	}
	h.more = len(r.scanner.chores) > 0
	if v := r.latest.Load(); len(candidates) > 0 && b.messages > 0 && v.controls.limits() {
		err = r.scanner.reads.Try(ctx, func(ctx context.Context) (err error) {
			b.messages, h.wait, err = r.q.table.room(ctx, singleReads{r.q.client}, v.controls, min(b.messages, len(candidates)*b.perGroup), v.clock.spanner)
			return err
		})
	}
	if err != nil || b.messages == 0 {
		return h, err
	}
	pl, err := r.plan(ctx, candidates, b)
	if err != nil {
		return h, err
	} else if len(candidates) >= limit {
		pl = r.planPast(ctx, pl, candidates, b)
	}
	if r.parkedLast, h.full, h.more = len(pl.parkings), pl.full, h.more || pl.stale; len(pl.runs) == 0 && len(pl.parkings) == 0 {
		return h, nil
	}
	var c *claimTxn
	began := time.Now()
	if b.backToBack && len(pl.runs) >= limit && !r.contended && !r.latest.Load().controls.limits() {
		c, err = r.executeAndLook(ctx, pl, b.messages)
	} else {
		c, err = r.execute(ctx, pl)
	}
	h.took = time.Since(began)
	if errors.Is(err, errNoRoom) {
		return claimedBatch{wait: grantPeriod / 2}, nil
	} else if err != nil {
		return claimedBatch{}, err
	}
	if r.contended = c.contended; c.contended {
		r.scanner.moveAway()
	}
	h.deliveries = c.committed(ctx)
	n := len(h.deliveries)
	h.more = h.more || c.contended || len(candidates) > n || len(candidates) >= limit || n == b.messages
	h.capped = n == b.messages && n < asked
	return h, nil
}

// view is what a receiver learnt at its last look. It never changes.
type view struct {
	clock    clock
	controls *controls
	nudge    int64 // see table.nudge
}

// look returns up to limit candidates, renews the view and does the chores.
func (r *Receiver) look(ctx context.Context, limit int) ([]*row, error) {
	candidates, err := r.scanner.scan(ctx, limit)
	if err != nil {
		return nil, err
	}
	entry, c := cmp.Or(r.scanner.control, &row{}), new(*r.latest.Load().controls)
	if c.spent = time.Unix(0, entry.size); !entry.sentAt.Equal(c.editedAt) {
		err = r.scanner.reads.Try(ctx, func(ctx context.Context) (err error) {
			c, err = r.q.readControls(ctx, singleReads{r.q.client})
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	r.latest.Store(&view{r.scanner.clock, c, entry.attempts})
	return candidates, r.doChores(ctx)
}

// plan reads the fronts of the candidates' groups, and chooses.
func (r *Receiver) plan(ctx context.Context, candidates []*row, b budget) (_ plan, err error) {
	asked, fronts := frontsToRead(candidates, b)
	if len(asked) > 0 {
		err = r.scanner.reads.Try(ctx, func(ctx context.Context) error {
			read, err := r.q.table.fronts(ctx, singleReads{r.q.client}, asked)
			maps.Copy(fronts, read)
			return err
		})
	}
	return makePlan(candidates, fronts, b, r.policy), err
}

var errNoRoom = errors.New("another receiver has used up the limit")

// singleReads makes each read in a snapshot of its own.
type singleReads struct{ client *spanner.Client }

func (s singleReads) ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator {
	return s.client.Single().ReadWithOptions(ctx, table, keys, columns, opts)
}

// claimTxn is one try at claiming some messages.
type claimTxn struct {
	*Receiver
	*view
	token int64
	until time.Time // the end of the lease, on the host's clock

	mutations   []*spanner.Mutation
	deliveries  []*Delivery
	deadLetters verdicts // claimed only to be made dead letters
	contended   bool
}

func (r *Receiver) newClaim(v *view) *claimTxn {
	return &claimTxn{Receiver: r, view: v, token: rand.Int64() | 1, until: time.Now().Add(r.cfg.LeaseDuration), deadLetters: verdicts{}}
}

// lock reads messages that are about to be claimed. With shared locks, two rivals would both read and then deadlock.
func (t table) lock(ctx context.Context, tx reader, wanted []*row, c *controls, more ...string) (map[string]*row, error) {
	if c.upgraded {
		more = append(more, "errors")
	}
	return t.get(ctx, tx, wanted, slices.Concat(messageColumns, more), spanner.ReadOptions{LockHint: sppb.ReadRequest_LOCK_HINT_EXCLUSIVE})
}

func (r *Receiver) execute(ctx context.Context, pl plan) (*claimTxn, error) {
	toClaim := slices.Concat(pl.runs...)
	var toCheck []*row
	for _, p := range pl.parkings {
		toCheck = append(toCheck, p.message, p.head)
	}
	t, v := r.q.table, r.latest.Load()
	c := r.newClaim(v)
	err := r.transact(ctx, &r.commits, "claim", func(ctx context.Context, tx *spanner.ReadWriteTransaction) (err error) {
		room, limits, now := len(toClaim), v.controls, v.clock.spanner
		if limits.limits() && room > 0 {
			if limits, err = r.q.readControls(ctx, tx); err == nil {
				room, _, err = t.room(ctx, tx, limits, room, now)
			}
			if err != nil || room == 0 {
				return cmp.Or(err, errNoRoom)
			}
		}
		messages, err := t.lock(ctx, tx, toClaim, v.controls)
		if err != nil {
			return err
		}
		others, err := t.get(ctx, tx, toCheck, controlColumns, spanner.ReadOptions{})
		if err != nil {
			return err
		}
		c = r.newClaim(v)
		for _, run := range pl.runs {
			c.take(run[:min(len(run), room-len(c.mutations))], messages)
		}
		if len(c.mutations) > 0 && limits.Rate > 0 {
			c.mutations = append(c.mutations, t.spend(limits, len(c.mutations), now))
		}
		if len(c.mutations) > 0 {
			c.mutations = append(c.mutations, t.markClaim())
		}
		c.park(pl.parkings, others)
		return tx.BufferWrite(c.mutations)
	})
	if r.size.record(len(toClaim), err); err != nil {
		c.undo(ctx)
	}
	return c, err
}

// undo follows a commit that failed, and yet may have taken effect. It saves each message an attempt and the wait for its lease.
func (c *claimTxn) undo(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), min(c.cfg.LeaseDuration, shutdownTimeout))
	defer cancel()
	_ = c.settle(ctx, &c.commits, each(c.deliveries, verdict{action: release}))
}

// committed follows a commit that succeeded, and returns the deliveries in the order sent.
func (c *claimTxn) committed(ctx context.Context) []*Delivery {
	// If this fails, their leases run out and a later claim does it.
	if err := c.settle(ctx, &c.commits, c.deadLetters); err != nil {
		c.log.WarnContext(ctx, "could not make dead letters of messages that are out of attempts", "error", err)
	}
	slices.SortFunc(c.deliveries, deliveryOrder)
	c.q.tel.claimed(ctx, c.deliveries)
	return c.deliveries
}

func deliveryOrder(a, b *Delivery) int { return sendOrder(a.row, b.row) }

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
		d.controls, d.kind, d.woken = c.controls, c.worker.kindOf(d.Kind), m.isHead
		if text := d.Attributes[attrUniqueFor]; text != "" {
			d.uniqueFor, _ = time.ParseDuration(text) // anything else keeps no key
		}
		change := cells{"claim": c.token}
		if c.controls.upgraded {
			change["worker"] = workerCell(c.token, c.cfg.Name)
		}
		switch {
		case m.state != claimed:
			m.attempts++
		case i > 0: // it never had its turn, so this is still the same attempt
		case (c.worker == nil || d.kind != nil) && d.policy().Exhausted(int(m.attempts)): // an unknown kind has unknown attempts
			fatal = errLeaseExpired
		default:
			m.lastError = errLeaseExpired.Error()
			m.errors, _ = d.failed(m.lastError, m.attempts, change)["errors"].(string)
			m.attempts++
		}
		change["attempts"] = m.attempts
		if m.isHead = i == 0 && m.groupID != ""; m.isHead {
			change["is_head"] = true
		}
		m.claim, d.Attempt, d.LastError = c.token, int(m.attempts), m.lastError
		c.mutations = append(c.mutations, c.q.table.move(m.key, claimed, c.clock.at(c.until), change))
		run.deliveries = append(run.deliveries, d)
		if d.unfit = fatal != nil; d.unfit {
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
