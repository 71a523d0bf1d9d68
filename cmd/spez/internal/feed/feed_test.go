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
	table := func(state string, position time.Time, lag float64, owners ...string) Table {
		return Table{SharedTable: admin.SharedTable{Name: "T", LagSeconds: lag, Owners: append([]string{}, owners...)}, Position: position, State: state}
	}
	for _, c := range []struct {
		units []Unit
		want  Table
	}{
		{[]Unit{{Table: "Other", Owner: "a"}}, table("not started", time.Time{}, 0)},
		{[]Unit{{Table: "T", Position: late, LagSeconds: 9}}, table("stopped", late, 9)},
		{[]Unit{{Table: "T", Owner: "b", Position: late}, {Table: "T", Owner: "a", Position: early, LagSeconds: 1}}, table("running", early, 1, "a", "b")},
		{[]Unit{{Kind: "partition", Owner: "a", Position: late}, {Kind: "snapshot", Owner: "a", Position: late, Backfilling: true}}, table("backfilling", late, 0, "a")},
	} {
		if diff := cmp.Diff(c.want, summarize("T", c.units)); diff != "" {
			t.Error(diff)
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
		if _, err := newRegistry(address); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v", address, err)
		}
	}
}
