package replica

import (
	"slices"

	"github.com/spez/spez/poller/internal/state"
)

// health returns what a round stores beside the lease. With it, a reader can tell a table that
// is between owners from one that nobody will take, and a new owner from one that makes progress.
func (r *Replica) health(rd *round, view *state.View) state.Health {
	h := r.cfg.Health()
	h.Stopping, h.Paused = r.Leaving(), !view.Paused.IsZero()
	for _, u := range view.Units {
		if u.Kind == state.Scan && !r.cfg.CanRun(u.UnitID) {
			h.Omitted = append(h.Omitted, u.Table)
		}
	}
	for _, u := range rd.take {
		h.Unmoved = append(h.Unmoved, u.Table)
	}
	for _, rp := range rd.reports {
		if !rp.ended && !rp.position.Beyond(rp.task.Unit.Position) {
			h.Unmoved = append(h.Unmoved, rp.task.Unit.Table)
		}
	}
	slices.Sort(h.Unmoved)
	h.Unmoved = slices.Compact(h.Unmoved)
	return h
}
