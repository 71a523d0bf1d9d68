package feed

import (
	"testing"
	"time"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/poller"
)

func TestAChangeOfOwnerIsNeitherAStopNorACure(t *testing.T) {
	const late = 20 * time.Second
	for _, c := range []struct {
		unit  poller.UnitStatus
		table poller.TableStatus
		want  string
	}{
		{poller.UnitStatus{Lag: late}, poller.TableStatus{}, admin.Starting},
		{poller.UnitStatus{}, poller.TableStatus{Omitted: true}, admin.Stopped},
		{poller.UnitStatus{Owner: "a", Lag: late, Position: time.Now()}, poller.TableStatus{Unmoved: true}, admin.Starting},
		{poller.UnitStatus{Owner: "a", Lag: late}, poller.TableStatus{}, admin.Running},
		{poller.UnitStatus{Owner: "a", Position: time.Now()}, poller.TableStatus{Unmoved: true}, admin.Running},
		{poller.UnitStatus{Owner: "a"}, poller.TableStatus{Unmoved: true}, admin.Starting},
		{poller.UnitStatus{Owner: "a", Lag: late, Backfilling: true}, poller.TableStatus{Unmoved: true}, admin.Starting},
		{poller.UnitStatus{Owner: "a", Backfilling: true}, poller.TableStatus{Unmoved: true, Rate: 1}, admin.Backfilling},
	} {
		c.unit.Table = "T"
		stored := poller.Status{
			Tables: []string{"T"}, Units: []poller.UnitStatus{c.unit}, ByTable: map[string]poller.TableStatus{"T": c.table},
		}
		if got := statusOf("f", stored, stored.Tables).Tables[0].State; got != c.want {
			t.Errorf("%+v with %+v is %s, want %s", c.unit, c.table, got, c.want)
		}
	}
}
