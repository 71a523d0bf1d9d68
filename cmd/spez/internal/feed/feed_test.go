package feed

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
)

func TestSettingsReachThePoller(t *testing.T) {
	start := time.Unix(5, 0)
	got := pollerTable(config.Table{Name: "T", AvroNamespace: "n", TimestampColumn: "At", Format: event.Binary, PollRate: time.Minute,
		RecordLimit: 7, Start: start, ExcludeColumns: []string{"Card"}, ShardIndex: "none"})
	want := poller.Table{Name: "T", Namespace: "n", TimestampColumn: "At", Format: event.Binary, PollInterval: time.Minute,
		BatchSize: 7, Start: start, ExcludeColumns: []string{"Card"}, ShardIndex: poller.NoShards, Unordered: true}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestATableIsAsFarAsItsSlowestUnit(t *testing.T) {
	early, late := time.Unix(1, 0), time.Unix(2, 0)
	unit := func(table, owner string, position time.Time, lag time.Duration) poller.UnitStatus {
		return poller.UnitStatus{Unit: poller.Unit{Table: table}, Owner: owner, Position: position, Lag: lag}
	}
	for _, c := range []struct {
		units    []poller.UnitStatus
		state    string
		position time.Time
		owners   string
	}{
		{[]poller.UnitStatus{unit("Other", "a", late, 0)}, admin.NotStarted, time.Time{}, ""},
		{[]poller.UnitStatus{unit("T", "", late, time.Second)}, admin.Starting, late, ""},
		{[]poller.UnitStatus{unit("T", "leaving", late, 0)}, admin.Stopping, late, "leaving"},
		{[]poller.UnitStatus{unit("T", "a", late, time.Hour)}, admin.Behind, late, "a"},
		{[]poller.UnitStatus{unit("T", "leaving", late, 0), unit("T", "a", early, time.Second)}, admin.Running, early, "a leaving"},
		{[]poller.UnitStatus{unit("", "a", late, 0), {Owner: "a", Position: late, Backfilling: true}}, admin.Backfilling, late, "a"},
	} {
		stored := poller.Status{Tables: []string{"T"}, Units: c.units, Replicas: []string{"a", "leaving"}, ByReplica: map[string]poller.ReplicaStatus{"leaving": {Stopping: true}}}
		if got := statusOf("f", stored, stored.Tables).Tables[0]; got.State != c.state || !got.Position.Equal(c.position) || strings.Join(got.Owners, " ") != c.owners {
			t.Errorf("want %s, got %+v", c.state, got)
		}
	}
}

func TestBackfillLine(t *testing.T) {
	all := []poller.Progress{{Table: "Idle", Rows: 99}, {Table: "Orders", Rows: 3000, Bytes: 1_500_000, Backfilling: true}}
	before := map[string]int64{"Orders": 1000}
	if got := describeBackfill(all, before, 2*time.Second); got != "backfilling Orders: 3000 rows, 1.5 MB, 1000 rows/s" {
		t.Errorf("got %q", got)
	}
	if got := describeBackfill(all[:1], before, time.Second); got != "" {
		t.Errorf("with no backfill, got %q", got)
	}
}

func TestARegistrysSecretStaysOutOfErrors(t *testing.T) {
	for _, address := range []string{"http://localhost?token=hunter2", "http://u:123?hunter2@localhost", "http://u:123#hunter2@localhost", "http://u:123/hunter2@localhost"} {
		if _, err := registryOptions(nil, config.Kafka{Registry: address}); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v", address, err)
		}
	}
}
