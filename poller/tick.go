package poller

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/internal/share"
	"github.com/spez/spez/internal/state"
)

// tick is one round of a replica's loop: it reads the feed's state, decides what
// to take and give up, and in one commit renews its lease, stores its positions,
// and does so.
func (r *replica) tick(ctx context.Context) error {
	view, err := r.currentView(ctx)
	if err != nil {
		return err
	}
	r.publish(view)
	stored := make(map[state.UnitID]state.Unit, len(view.Units))
	var eligible []state.Unit
	for _, u := range view.Units {
		if stored[u.UnitID] = u; r.canRun(u.UnitID) {
			eligible = append(eligible, u)
		}
	}
	r.abortFenced(stored)

	round := r.newRound(view.Time)
	if !r.quitting.Load() {
		r.planRound(&round, share.Decide(r.self, view.Replicas, eligible, view.Time))
	}
	for _, peer := range view.Replicas {
		if peer.ID != r.self.ID && !peer.LiveAt(view.Time) {
			round.lapsed = append(round.lapsed, peer.ID)
		}
	}
	if round.idle() && r.lease.remaining() > r.cfg.LeaseDuration*3/4 {
		return nil
	}
	if err := r.commitRound(ctx, &round); err != nil {
		return err
	}
	r.applyRound(ctx, &round, view)
	return nil
}

// currentView reads the state, and first brings it into line with the settings.
func (r *replica) currentView(ctx context.Context) (*state.View, error) {
	ctx, cancel := context.WithTimeout(ctx, r.cfg.callTimeout())
	defer cancel()
	for {
		view, err := r.store.View(ctx)
		if err != nil || r.quitting.Load() {
			return view, err
		}
		fit := slices.DeleteFunc(slices.Clone(r.tables), func(t *table) bool { return r.unfit(t) != nil })
		if adoption, err := r.adopt(view.Feed, view.Units, fit, view.Time); err != nil || adoption.empty() {
			return view, err
		}
		err = r.store.Update(ctx, "spez-adopt", func(ctx context.Context, tx *state.Tx) error {
			feed, units, err := readAll(ctx, tx)
			if err != nil {
				return err
			}
			adoption, err := r.adopt(feed, units, fit, view.Time)
			adoption.write(tx)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
}

// publish shows a view to the workers.
func (r *replica) publish(view *state.View) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if old := r.view.Swap(view); old == nil || !old.Time.Equal(view.Time) {
		r.viewAt = time.Now()
	}
	r.viewed.raise()
}

// awaitView waits until the feed's state meets a condition, and returns it.
func (r *replica) awaitView(ctx context.Context, ok func(*state.View) bool) (*state.View, error) {
	for {
		r.mu.Lock()
		view, changed := r.view.Load(), r.viewed.next()
		r.mu.Unlock()
		if ok(view) {
			return view, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// canRun reports whether this replica has what it takes to work on a unit.
func (r *replica) canRun(id state.UnitID) bool {
	t := r.byID[id.Table]
	return r.streaming() || t != nil && t.plan.Load() != nil
}

// abortFenced stops the workers whose tokens are not the stored ones.
func (r *replica) abortFenced(stored map[state.UnitID]state.Unit) {
	for id, w := range r.workers {
		if u, ok := stored[id]; !ok || u.Token != w.unit.Token {
			w.abort()
		}
	}
}

// round is the work of one commit.
type round struct {
	now     time.Time // Spanner's, from before the commit
	reports []report
	take    []state.Unit
	// disown are units stored as ours that we neither run nor want.
	disown []state.Unit
	lapsed []string
	// last ends the lease in place of renewing it.
	last bool

	// The transaction's results.
	asked   time.Time
	stored  map[state.UnitID]state.Unit // as the commit leaves them
	granted []state.Unit
}

// report is where a worker stood when a round began.
type report struct {
	*worker
	mark  mark
	ended bool
}

func (r *replica) newRound(now time.Time) round {
	rd := round{now: now}
	for _, w := range r.workers {
		ended := w.ended() // first, so that an ended worker's mark is its last
		rd.reports = append(rd.reports, report{w, w.out.pipe.mark(), ended})
	}
	return rd
}

func (r *replica) planRound(rd *round, plan share.Plan) {
	// A unit of ours with no worker was rewound or split, or was taken by a commit
	// whose reply was lost. One whose worker is still stopping waits for that, so
	// that this process never sends for a unit twice at once.
	for _, u := range slices.Concat(plan.Keep, plan.Take) {
		if r.workers[u.UnitID] == nil {
			rd.take = append(rd.take, u)
		}
	}
	for _, u := range plan.Give {
		if w := r.workers[u.UnitID]; w != nil {
			w.stop(Rebalanced)
		} else {
			rd.disown = append(rd.disown, u)
		}
	}
}

func (rd *round) idle() bool {
	return len(rd.take)+len(rd.disown)+len(rd.lapsed) == 0 &&
		!slices.ContainsFunc(rd.reports, func(rp report) bool { return rp.ended || rp.mark.seq > rp.saved })
}

func (r *replica) commitRound(ctx context.Context, rd *round) error {
	ctx, cancel := context.WithTimeout(ctx, r.cfg.callTimeout())
	defer cancel()
	var ids []state.UnitID
	for _, rp := range rd.reports {
		ids = append(ids, rp.unit.UnitID)
	}
	for _, u := range slices.Concat(rd.take, rd.disown) {
		ids = append(ids, u.UnitID)
	}
	return r.store.Update(ctx, "spez-checkpoint", func(ctx context.Context, tx *state.Tx) (err error) {
		if rd.stored, err = tx.Units(ctx, ids...); err != nil {
			return err
		}
		rd.checkpoint(tx)
		if err := r.claim(ctx, tx, rd); err != nil {
			return err
		}
		if rd.asked = time.Now(); rd.last {
			tx.DeleteReplica(r.self.ID)
		} else {
			tx.Renew(r.self)
		}
		return nil
	})
}

// checkpoint stores the positions of the units whose tokens we still hold, and
// frees those that we are done with.
func (rd *round) checkpoint(tx *state.Tx) {
	put := func(u state.Unit, free bool) {
		if free {
			u.Owner = ""
			u.Fence()
		}
		rd.stored[u.UnitID] = u
		tx.PutUnit(u)
	}
	for _, rp := range rd.reports {
		u, ok := rd.stored[rp.unit.UnitID]
		if !ok || u.Token != rp.unit.Token {
			continue
		}
		moved := rp.mark.seq > u.Seq
		if moved {
			u.Seq, u.Position = rp.mark.seq, rp.mark.pos
		}
		if moved || rp.ended {
			put(u, rp.ended)
		}
	}
	for _, seen := range rd.disown {
		if u, ok := rd.stored[seen.UnitID]; ok && u.Token == seen.Token {
			put(u, true)
		}
	}
}

// claim takes the planned units. It reads their owners' leases in the
// transaction, so a renewal and a takeover cannot both succeed unseen.
func (r *replica) claim(ctx context.Context, tx *state.Tx, rd *round) error {
	ids := slices.Clone(rd.lapsed)
	for _, u := range rd.take {
		if owner := rd.stored[u.UnitID].Owner; owner != "" && !slices.Contains(ids, owner) {
			ids = append(ids, owner)
		}
	}
	leases, err := tx.Replicas(ctx, ids...)
	if err != nil {
		return err
	}
	owners := map[string]*state.Replica{}
	for i, l := range leases {
		if owners[l.ID] = &leases[i]; l.ID != r.self.ID && !l.LiveAt(rd.now) {
			tx.DeleteReplica(l.ID)
		}
	}
	rd.granted = nil
	for _, seen := range rd.take {
		if u, ok := rd.stored[seen.UnitID]; ok && share.MayTake(r.self.ID, seen, u, owners[u.Owner], rd.now) {
			u.Owner = r.self.ID
			u.Fence()
			tx.PutUnit(u)
			rd.stored[u.UnitID], rd.granted = u, append(rd.granted, u)
		}
	}
	return nil
}

// applyRound acts on a round that has committed.
func (r *replica) applyRound(ctx context.Context, rd *round, before *state.View) {
	r.abortFenced(rd.stored) // before the lease lets anyone send again
	r.lease.extend(rd.asked.Add(r.cfg.LeaseDuration))

	after := *before
	after.Units = slices.Clone(before.Units)
	for i, u := range after.Units {
		// A unit under a token that the view has not seen is shown at the next
		// tick, together with whatever else changed with it.
		if stored, ok := rd.stored[u.UnitID]; ok && stored.Token == u.Token {
			after.Units[i] = stored
		}
	}
	r.publish(&after)

	r.mu.Lock()
	defer r.mu.Unlock()
	for _, rp := range rd.reports {
		if rp.saved = rp.mark.seq; rp.ended {
			delete(r.workers, rp.unit.UnitID)
			r.nudge()
		}
	}
	for _, u := range rd.granted {
		r.workers[u.UnitID] = r.start(ctx, u)
	}
}

// handBack stores the last positions and ends the lease, which frees every unit
// that still names this replica. All workers have ended.
func (r *replica) handBack(ctx context.Context) error {
	rd := r.newRound(time.Time{})
	rd.last = true
	err := r.commitRound(ctx, &rd)
	if isOutage(err) {
		err = r.commitRound(ctx, &rd) // one more try is cheaper than repeats
	}
	return err
}

// localPositions returns the positions that this process has confirmed and the
// source's time now, as near as it can tell without asking.
func (r *replica) localPositions() (map[state.UnitID]state.Position, time.Time) {
	r.mu.Lock()
	workers, now := maps.Clone(r.workers), time.Now()
	if view := r.view.Load(); view != nil {
		now = view.Time.Add(time.Since(r.viewAt))
	}
	r.mu.Unlock()
	positions := make(map[state.UnitID]state.Position, len(workers))
	for id, w := range workers {
		if !w.ended() {
			positions[id] = w.out.pipe.mark().pos
		}
	}
	return positions, now
}
