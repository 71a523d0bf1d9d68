package replica

import (
	"testing"
	"time"

	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
)

// A replica can freeze between a tick's view and its commit, so that only the commit sees who has a unit now.
func TestARoundYieldsAUnitThatWasTakenSinceItsView(t *testing.T) {
	for name, taken := range map[string]bool{"kept": false, "taken": true} {
		t.Run(name, func(t *testing.T) {
			r := New(Config{Work: func(task *Task) { <-task.Sending.Done() }})
			running := state.Unit{UnitID: state.PartitionID("running"), Owner: r.id, Token: 1}
			unwanted := state.Unit{UnitID: state.PartitionID("unwanted"), Owner: r.id, Token: 1}
			view := &state.View{Units: []state.Unit{running, unwanted}}
			task := r.start(t.Context(), running)
			task.Confirm(1, state.Position{})
			rd := &round{
				self: state.Replica{Lease: time.Minute}, asked: time.Now(), reports: []report{task.report()},
				disown: []state.Unit{unwanted}, stored: map[state.UnitID]state.Unit{},
			}
			for _, u := range view.Units {
				if taken {
					u.Owner, u.Token = "successor", 2
				}
				rd.stored[u.UnitID] = u
			}

			rd.checkpoint(new(store.Tx))
			r.apply(t.Context(), rd, view)
			if sending := task.Sending.Err() == nil; sending == taken {
				t.Errorf("its task may send = %v", sending)
			}
			if stored := rd.stored[running.UnitID].Seq == 1; stored == taken {
				t.Errorf("its position is stored = %v", stored)
			}
			if freed := rd.stored[unwanted.UnitID].Owner == ""; freed == taken {
				t.Errorf("the unit that it does not want is freed = %v", freed)
			}
		})
	}
}
