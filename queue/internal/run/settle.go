package run

import (
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/attempt"
	"github.com/spez/spez/internal/pace"
	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

// Ack removes messages. Like the three that follow, it returns [ErrClaimLost] if any was no longer held.
func (r *Receiver) Ack(ctx context.Context, leases []*Lease) error {
	return r.settler.settleAll(ctx, "ack", r.settler.commits, each(leases, verdict{action: ack}))
}

// Extend makes leases last for at least d from now.
func (r *Receiver) Extend(ctx context.Context, d time.Duration, leases []*Lease) error {
	return r.settler.settleAll(ctx, "extend", r.settler.renewals, each(leases, verdict{action: extend, after: d}))
}

// Nack ends attempts as a handler does by returning cause.
func (r *Receiver) Nack(ctx context.Context, cause error, leases []*Lease) error {
	vs := make(verdicts, len(leases))
	for _, l := range leases {
		vs[l] = l.judge(attempt.Safe(cause))
	}
	return r.settler.settleAll(ctx, "nack", nil, vs)
}

// Release gives messages back, and does not count the attempt.
func (r *Receiver) Release(ctx context.Context, leases []*Lease) error {
	return r.settler.settleAll(ctx, "release", nil, each(leases, verdict{action: release}))
}

// AckTx acknowledges all the messages in a caller's transaction, or none if a claim was lost.
func (r *Receiver) AckTx(ctx context.Context, rw *spanner.ReadWriteTransaction, leases []*Lease) error {
	vs, s := each(leases, verdict{action: ack}), r.settler.begin()
	return s.Store.Wrap("ack", s.Store.Within(ctx, rw, func(ctx context.Context, tx *store.Tx) error {
		if err := s.decide(ctx, tx, vs.runs(), vs); err != nil {
			return err
		}
		for l := range vs {
			if s.results[l].action != ack {
				return ErrClaimLost
			}
		}
		return nil
	}))
}

// Report stores how far a handler has got, if its claim holds.
func (r *Receiver) Report(ctx context.Context, l *Lease, progress string) error {
	s := r.queue.Store
	return s.Explain(ctx, "report progress", s.Transact(ctx, "progress", func(ctx context.Context, tx *store.Tx) error {
		tx.Report(l.Row, progress)
		return l.checkClaim(ctx, tx)
	}))
}

// settler stores verdicts. Claims commit through it too, and so share its sizes and time limits.
type settler struct {
	Queue
	name string
	// These set the time limits of claims and settlements, and of the renewals of leases.
	commits, renewals *pace.Pace
	// size is how many messages to claim at a time. A settlement's commit takes up to twice as many.
	size *pace.Size
}

// commit runs a transaction for some messages. If it runs out of time, or Spanner refuses it for its size, the next
// is smaller. A change stream can make it too large, by recording the whole of each row that it wakes.
func (s *settler) commit(ctx context.Context, what string, messages int, f store.Func) error {
	return s.commitWithin(ctx, s.commits, what, messages, f)
}

func (s *settler) commitWithin(
	ctx context.Context, p *pace.Pace, what string, messages int, f store.Func,
) error {
	messages = min(messages, s.size.Get())
	err := p.Try(ctx, func(ctx context.Context) error { return s.Store.Transact(ctx, what, f) })
	if errors.Is(err, pace.ErrTimedOut) || spanner.ErrCode(err) == codes.InvalidArgument {
		s.size.Halve(messages)
	}
	return err
}

// settleAll repeats a settlement that runs out of the time which p allows. One that would take its own
// earlier commit for a lost claim has no p, and gets one long try.
func (s *settler) settleAll(ctx context.Context, what string, p *pace.Pace, vs verdicts) error {
	if p == nil {
		p = &pace.Pace{Least: store.CallTimeout, Most: store.CallTimeout}
	}
	began := time.Now()
	err := s.settle(ctx, p, vs)
	for errors.Is(err, pace.ErrTimedOut) && time.Since(began) < store.CallTimeout/2 {
		err = s.settle(ctx, p, vs)
	}
	if err != nil {
		return s.Store.Explain(ctx, what, err)
	}
	lost := 0
	for l, v := range vs {
		// Giving back a message that was given back along with its head is no loss.
		result := l.status().result
		if result != "" && result != v.action && (result != release || v.action == ack || v.action == extend) {
			lost++
		}
	}
	if lost > 0 {
		return s.Store.Wrap(what, fmt.Errorf("%d of %d messages: %w", lost, len(vs), ErrClaimLost))
	}
	return nil
}

// runs returns the runs that the messages belong to.
func (vs verdicts) runs() (runs [][]*Lease) {
	seen := make(map[*[]*Lease]bool, len(vs))
	for l := range vs {
		if !seen[l.run] {
			seen[l.run] = true
			runs = append(runs, *l.run)
		}
	}
	return runs
}

// settle carries out verdicts, and records the results in the leases. Those with a hook come last, since it may hang.
func (s *settler) settle(ctx context.Context, p *pace.Pace, vs verdicts) error {
	plain, hooked := vs.splitByHook()
	if err := s.settleTogether(ctx, p, plain); err != nil {
		return err
	}
	reprieves, err := s.buryWithHooks(ctx, hooked)
	if err != nil {
		return err
	}
	return s.settleTogether(ctx, p, reprieves)
}

// settleTogether settles in as few transactions as will do.
func (s *settler) settleTogether(ctx context.Context, p *pace.Pace, vs verdicts) error {
	// Commits go side by side only once those of claims do, which shows that they mostly wait for Spanner.
	commits, failed := errgroup.WithContext(ctx)
	if commits.SetLimit(1); s.size.Get() > claim.MaxBatch {
		commits.SetLimit(2 * claim.MaxClaim / claim.MaxBatch)
	}
	for runs := vs.runs(); len(runs) > 0; {
		n, messages := fitting(runs, min(2*s.size.Get(), claim.MaxBatch))
		part := runs[:n]
		runs = runs[n:]
		commits.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			return s.settlePart(ctx, p, part, messages, vs)
		})
	}
	return commits.Wait()
}

// settlePart settles runs in one transaction.
func (s *settler) settlePart(ctx context.Context, p *pace.Pace, runs [][]*Lease, messages int, vs verdicts) error {
	var st *settlement
	var woke *bool
	err := s.commitWithin(ctx, p, "settle", messages, func(ctx context.Context, tx *store.Tx) error {
		st, woke = s.begin(), &tx.Woke
		return st.decide(ctx, tx, runs, vs)
	})
	if err != nil {
		return err
	}
	s.size.Regain(messages) // no claim may come to do so before all is settled
	late := st.loseLateRenewals()
	s.record(ctx, st)
	if *woke {
		Wake(s.Store)
	}
	return s.settleTogether(ctx, s.commits, late)
}

// fitting returns how many leading runs go into one commit, at least one, and how many messages they have.
func fitting(runs [][]*Lease, limit int) (n, messages int) {
	var bytes int64
	for _, run := range runs {
		for _, l := range run {
			bytes += l.Row.Size + int64(len(l.status().value))
		}
		if n > 0 && (messages+len(run) > limit || bytes > store.CommitBytes) {
			break
		}
		n++
		messages += len(run)
	}
	return n, messages
}

// settlement is what one try at a transaction does about some verdicts.
type settlement struct {
	*settler
	now      time.Time // on the host's clock
	results  verdicts
	vanished map[*Lease]bool // lost because the message is no longer there
}

func (s *settler) begin() *settlement {
	return &settlement{settler: s, now: time.Now(), results: verdicts{}, vanished: map[*Lease]bool{}}
}

// decide checks the claims in tx, and applies the verdicts on those that hold.
func (s *settlement) decide(ctx context.Context, tx *store.Tx, runs [][]*Lease, vs verdicts) error {
	var wanted []*claim.Entry
	fence := tx.Fence
	for _, run := range runs {
		if run[0].queue != tx.Address() {
			return errors.New("a delivery was not claimed from this queue")
		}
		for _, l := range run {
			if l.status().result != ack {
				wanted = append(wanted, &l.Row.Entry)
			}
			if vs[l].action == extend {
				fence = tx.FenceLeases
			}
		}
	}
	rows, err := fence(ctx, wanted)
	if err != nil {
		return err
	}
	for _, run := range runs {
		s.decideRun(tx, run, vs, rows)
	}
	return nil
}

// decideRun walks a run in order. Once a message stays in the queue without being ours, it will be
// handled again, and so must all behind it.
func (s *settlement) decideRun(tx *store.Tx, run []*Lease, vs verdicts, rows map[string]*store.Row) {
	broken := false
	for _, l := range run {
		v, asked := vs[l]
		switch r := rows[l.Row.Key]; {
		case r == nil || r.Claim != l.Row.Claim:
			broken = broken || r.Is(&l.Row.Entry)
			if asked {
				s.results[l] = verdict{action: lose}
				s.vanished[l] = r == nil || !r.SentAt.Equal(l.Row.SentAt)
			}
		case broken:
			s.apply(tx, l, verdict{action: release})
		case v.action == extend && l.displaced(s.now):
			if r.DueAt.After(l.view.clock.At(s.now)) { // a renewal has landed unheard of, or too late
				s.apply(tx, l, verdict{action: release})
			}
			s.results[l], broken = verdict{action: lose}, true
		case v.action == extend:
			s.results[l] = v
			tx.Renew(r, l.view.clock.At(s.now).Add(v.after))
		case asked:
			s.apply(tx, l, v)
			broken = v.action == retry || v.action == snooze || v.action == release
		}
	}
}

func (s *settlement) apply(tx *store.Tx, l *Lease, v verdict) {
	s.results[l] = v
	now := l.view.clock.At(s.now)
	switch v.action {
	case ack:
		l.change(func(st *status) { st.mayAck = true })
		tx.Ack(l.Row, store.Finish{
			Now: now, Worker: s.name, Result: l.status().value, Keep: l.view.controls.Keep, UniqueFor: l.uniqueFor,
		})
	case reprieve:
		tx.Reprieve(l.Row, v.reason, now, v.after)
	case deadLetter:
		tx.Bury(l.Row, v.reason, now)
	default:
		tx.GiveBack(l.Row, v.action == retry, v.reason, now, v.after)
	}
}

// loseLateRenewals follows the commit. It returns the releases of the leases that it may have renewed too late.
func (s *settlement) loseLateRenewals() (late verdicts) {
	now := time.Now()
	for l, v := range s.results {
		if v.action == extend && l.displaced(now) {
			if late == nil {
				late = verdicts{}
			}
			s.results[l], late[l] = verdict{action: lose}, verdict{action: release}
		}
	}
	return late
}

// record notes the results of a settlement that has committed.
func (s *settler) record(ctx context.Context, st *settlement) {
	counts := map[string]int64{}
	for l, v := range st.results {
		if st.vanished[l] && l.status().mayAck {
			v.action = ack
		}
		l.change(func(now *status) {
			if until := st.now.Add(v.after); v.action == extend && until.After(now.until) {
				now.until = until
			} else if v.action != extend && now.result == "" {
				now.result = v.action
				counts[string(v.action)]++
			}
		})
		if v.action == deadLetter {
			s.Log.ErrorContext(ctx, "a message became a dead letter; `spez queue dead` shows why",
				"key", l.Row.Key, "attempts", l.Row.Attempts)
		}
	}
	if n := counts[string(lose)]; n > 0 {
		s.Log.WarnContext(ctx, "claims were lost, so another receiver may repeat the work", "messages", n)
	}
	s.Telemetry.Settled(ctx, counts)
}
