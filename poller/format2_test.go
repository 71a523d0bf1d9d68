package poller_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spez/spez/poller/internal/state"
)

// format2 loads the fixture, which is state as it was first stored in format 2. Never edit it.
func format2(t *testing.T) state.Store {
	t.Helper()
	script, err := os.ReadFile("testdata/state-v2.sql")
	must(t, err)
	s := itemsStack(t, googleSQL)
	s.exec(strings.Split(string(script), ";\n")...)
	return state.Store{Client: s.Spanner, Feed: "default", Timeout: time.Minute}
}

func TestStateOfFormat2(t *testing.T) {
	t.Parallel()
	store := format2(t)
	v, err := store.View(t.Context())
	must(t, err)
	day := func(n int) time.Time { return time.Date(2026, 1, n, 0, 0, 0, 0, time.UTC) }
	equal(t, "ties", v.Ties, state.Ties{HashKeys: map[string]string{"a": "key1"}})
	equal(t, "wanted", v.Wanted, day(3))
	equal(t, "history", v.History["a"], state.History{Name: "A", Shaping: state.Shaping{Digest: "d1", Replica: "r1", Rival: "r2"}})
	equal(t, "removal", v.History["gone"].Removed, day(1))
	equal(t, "units", v.Units, []state.Unit{
		{UnitID: state.UnitID{Kind: state.Ended, Part: "old"}, Position: state.Position{Time: day(1)}},
		{UnitID: state.PartitionID("new"), Position: state.Position{Time: day(1), Until: day(2), MovingIn: true}},
		{
			UnitID:   state.UnitID{Kind: state.Range, Table: "a", Part: "000"},
			Position: state.Position{Key: []byte{1}, Read: 7, Range: &state.KeyRange{Last: []byte{2}, Rows: 10, Total: 20}, Barrier: day(1)},
		},
		{UnitID: state.UnitID{Kind: state.Range, Table: "c"}, Position: state.Position{Range: &state.KeyRange{Cutting: true}}},
		{
			UnitID:   state.SnapshotID,
			Position: state.Position{Barrier: day(2), Tables: []string{"b", "d"}, Deferred: map[string][]byte{"d": {3}}, Where: map[string]string{"b": "ID = 1"}},
		},
	})

	store.Feed = "scanning"
	v, err = store.View(t.Context())
	must(t, err)
	equal(t, "scan", v.Units, []state.Unit{
		{UnitID: state.ScanID("a"), Position: state.Position{Time: day(1), Again: &state.Again{Where: "ID > 1", Key: []byte{4}}}},
	})
}

// Only the format keeps a replica of the first release from misreading ranges.
func TestFormatStaysWhileAFeedHasRanges(t *testing.T) {
	t.Parallel()
	store := format2(t)
	formatAfter := func(decide func(*state.View) (state.Change, error)) int64 {
		v, err := store.View(t.Context())
		must(t, err)
		must(t, store.Change(t.Context(), "test", v, decide))
		v, err = store.View(t.Context())
		must(t, err)
		return v.Format
	}
	more := state.Settings{Name: "default", Stream: "changes", Tables: []state.Table{{ID: "a", HashKey: "key1"}, {ID: "b"}, {ID: "e"}}}
	equal(t, "format once a table is added", formatAfter(func(v *state.View) (state.Change, error) {
		return more.Adopt(v, func(string) bool { return true })
	}), 2)
	equal(t, "format once the ranges are gone", formatAfter(func(v *state.View) (state.Change, error) {
		c := state.Change{Feed: v.Feed}
		for _, u := range v.Units {
			c.Delete = append(c.Delete, u.UnitID)
		}
		return c, nil
	}), 1)
}
