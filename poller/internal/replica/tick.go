package replica

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
)

// round is the work of one commit.
type round struct {
	self    state.Replica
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
	// paused is read only by a round that could start sending: one that takes a unit, or renews a lapsed lease.
	paused, lapsedSelf bool
}

// tick is one round of a replica's loop: it reads the feed's state, decides what
// to take and give up, and in one commit renews its lease, stores its positions,
// and does so.
func (r *Replica) tick(ctx context.Context) error {
	view, err := r.currentView(ctx)
	if err != nil {
		return err
	}
	r.publish(view)
	rd := r.plan(view)
	if rd.idle() && r.lease.remaining() > rd.self.Lease*3/4 {
		return nil
	}
	rd.self.Health = r.health(rd, view)
	// A commit that fails may still store a lease shorter than the one that we count on.
	if r.lease.remaining() > rd.self.Lease {
		r.lease.extend(time.Now().Add(rd.self.Lease))
	}
	err = r.commits.Try(ctx, func(ctx context.Context) error { return r.commit(ctx, rd) })
	if lease := r.leaseDuration(); rd.self.Lease == r.cfg.Lease && lease > r.cfg.Lease {
		r.cfg.Log.WarnContext(ctx,
			"commits are slow, so this replica takes a longer lease, and a takeover from it will take longer too",
			"took", r.commits.Usual().Round(time.Millisecond).String(), "lease", lease.Round(time.Millisecond).String())
	}
	if err == nil {
		r.apply(ctx, rd, view)
	}
	return err
}

// leaseDuration returns the lease to ask for, which must outlast this tick and the next.
func (r *Replica) leaseDuration() time.Duration {
	return max(r.cfg.Lease, 3*(r.commits.Usual()+r.reads.Usual()))
}

func (r *Replica) read(ctx context.Context) (view *state.View, err error) {
	err = r.reads.Try(ctx, func(ctx context.Context) (err error) {
		view, err = r.cfg.Store.Brief(ctx)
		return err
	})
	return view, err
}

// currentView reads the state, and first brings it into line with the settings.
func (r *Replica) currentView(ctx context.Context) (view *state.View, err error) {
	for {
		if view, err = r.read(ctx); err != nil || r.Leaving() {
			return view, err
		} else if seen := r.View(); seen != nil && seen.Feed != nil && view.Feed == nil {
			return nil, state.ErrDeleted
		}
		if r.cfg.Outdated(view) {
			r.leaving.Store(true)
			return view, nil
		}
		if c, err := r.cfg.Adopt(view); err != nil || c.Empty() {
			return view, err
		}
		err = r.commits.Try(ctx, func(ctx context.Context) error {
			return r.cfg.Store.Change(ctx, "spez-adopt", view, r.cfg.Adopt)
		})
		if err != nil {
			return nil, err
		}
	}
}

func (r *Replica) reports() (reports []report) {
	for _, t := range r.tasks {
		reports = append(reports, t.report())
	}
	return reports
}

// plan stops the tasks that this replica is to give up or has lost, and returns what to commit.
func (r *Replica) plan(view *state.View) *round {
	disputed := slices.Collect(maps.Keys(view.Rivals(r.cfg.Shaping)))
	tokens := make(map[state.UnitID]int64, len(view.Units))
	var eligible []state.Unit
	for _, u := range view.Units {
		tokens[u.UnitID] = u.Token
		if r.cfg.CanRun(u.UnitID) && !slices.ContainsFunc(disputed, u.Reads) {
			eligible = append(eligible, u)
		}
	}
	for id, t := range r.tasks {
		if slices.ContainsFunc(disputed, id.Reads) {
			// What it has read may be just what the other replica is set to withhold.
			t.stop(Disputed)
			t.abort()
		} else if token, ok := tokens[id]; !ok || token != t.Unit.Token {
			t.abort()
		}
	}
	self := state.Replica{ID: r.id, Scope: r.cfg.Scope(), Shaping: r.cfg.Shaping, Lease: r.leaseDuration()}
	rd := &round{self: self, now: view.Time, reports: r.reports()}
	for _, peer := range view.Replicas {
		if peer.ID != r.id && !peer.LiveAt(view.Time) {
			rd.lapsed = append(rd.lapsed, peer.ID)
		}
	}
	if r.Leaving() {
		return rd
	} else if !view.Paused.IsZero() {
		r.standDown(rd, view)
		return rd
	}
	// A unit of ours with no task was rewound or split, or was taken by a commit
	// whose reply was lost. One whose task is still stopping waits for that, so
	// that this process never sends for a unit twice at once.
	share := state.Shares(rd.self, view.Replicas, eligible, view.Time)
	for _, u := range slices.Concat(share.Keep, share.Take) {
		if r.tasks[u.UnitID] == nil {
			rd.take = append(rd.take, u)
		}
	}
	for _, u := range share.Give {
		if t := r.tasks[u.UnitID]; t != nil {
			t.stop(Rebalanced)
		} else {
			rd.disown = append(rd.disown, u)
		}
	}
	return rd
}

// standDown gives up every unit of a paused feed.
func (r *Replica) standDown(rd *round, view *state.View) {
	for _, t := range r.tasks {
		t.stop(Paused)
	}
	for _, u := range view.Units {
		if u.Owner == r.id && r.tasks[u.UnitID] == nil {
			rd.disown = append(rd.disown, u)
		}
	}
}

func (rp report) hasNews() bool { return rp.ended || rp.seq > rp.saved }

func (rd *round) idle() bool {
	return len(rd.take)+len(rd.disown)+len(rd.lapsed) == 0 && !slices.ContainsFunc(rd.reports, report.hasNews)
}

func (r *Replica) commit(ctx context.Context, rd *round) error {
	rd.reports = slices.DeleteFunc(rd.reports, func(rp report) bool { return rp.selfFenced && !rp.hasNews() })
	var ids []state.UnitID
	for _, rp := range rd.reports {
		ids = append(ids, rp.task.Unit.UnitID)
	}
	for _, u := range slices.Concat(rd.take, rd.disown) {
		ids = append(ids, u.UnitID)
	}
	return r.cfg.Store.Update(ctx, "spez-checkpoint", func(ctx context.Context, tx *store.Tx) (err error) {
		if rd.stored, err = tx.Units(ctx, ids...); err != nil {
			return err
		}
		if rd.lapsedSelf = !rd.last && r.lease.remaining() <= 0; rd.lapsedSelf || len(rd.take) > 0 {
			if rd.paused, err = tx.Paused(ctx); err != nil {
				return err
			}
		}
		rd.checkpoint(tx)
		if err := rd.claim(ctx, tx); err != nil {
			return err
		}
		if rd.asked = time.Now(); rd.last {
			tx.DeleteReplica(r.id)
		} else {
			tx.Renew(rd.self)
		}
		return nil
	})
}

// checkpoint stores the positions of the units whose tokens we still hold, and
// frees those that we are done with.
func (rd *round) checkpoint(tx *store.Tx) {
	put := func(u state.Unit, free bool) {
		if free {
			u.Owner = ""
			u.Fence()
		}
		rd.stored[u.UnitID] = u
		tx.PutUnit(u)
	}
	for _, rp := range rd.reports {
		u, ok := rd.stored[rp.task.Unit.UnitID]
		if !ok || u.Token != rp.task.Unit.Token {
			continue
		}
		moved := rp.seq > u.Seq
		if moved {
			u.Seq, u.Position = rp.seq, rp.position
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
func (rd *round) claim(ctx context.Context, tx *store.Tx) error {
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
		if owners[l.ID] = &leases[i]; l.ID != rd.self.ID && !l.LiveAt(rd.now) {
			tx.DeleteReplica(l.ID)
		}
	}
	rd.granted = nil
	for _, seen := range rd.take {
		if u, ok := rd.stored[seen.UnitID]; ok && !rd.paused && state.MayTake(rd.self.ID, seen, u, owners[u.Owner], rd.now) {
			u.Owner = rd.self.ID
			u.Fence()
			tx.PutUnit(u)
			rd.stored[u.UnitID], rd.granted = u, append(rd.granted, u)
		}
	}
	return nil
}

// apply acts on a round that has committed.
func (r *Replica) apply(ctx context.Context, rd *round, before *state.View) {
	for _, rp := range rd.reports { // before the lease lets anyone send again
		if u, ok := rd.stored[rp.task.Unit.UnitID]; !ok || u.Token != rp.task.Unit.Token {
			rp.task.abort()
		}
	}
	if rd.paused && rd.lapsedSelf { // whoever paused the feed has waited only for live replicas
		for _, t := range r.tasks {
			t.stop(Paused)
			t.abort()
		}
	}
	r.lease.extend(rd.asked.Add(rd.self.Lease))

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
		if rp.task.Saved(rp.seq); rp.ended {
			delete(r.tasks, rp.task.Unit.UnitID)
			r.Wake()
		}
	}
	for _, u := range rd.granted {
		r.tasks[u.UnitID] = r.start(ctx, u)
	}
}
