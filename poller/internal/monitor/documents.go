package monitor

import (
	"context"

	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// redocument starts a resync of each table whose documents are now made otherwise.
// The plans have nil for a table that has none.
func (f *Feed) redocument(ctx context.Context, view *state.View, plans []*tableplan.Plan) error {
	digests, rivals := map[string]string{}, view.Rivals(f.Shaping())
	for _, p := range planned(plans) {
		if _, disputed := rivals[p.Table.ID]; !disputed { // or two replicas would take turns at it
			digests[p.Table.ID] = p.Document
		}
	}
	var after *state.View
	err := f.Store.Change(ctx, "spez-history", view, func(v *state.View) (state.Change, error) {
		c := f.Settings.Redocument(v, digests, view.Time)
		after = v.With(c)
		return c, f.Settings.Check(v)
	})
	if err != nil {
		return err
	}
	for _, t := range f.Tables {
		if d := after.History[t.ID].Document; d.Replaced {
			t.SetReshaped(d.Seen)
		}
	}
	return nil
}
