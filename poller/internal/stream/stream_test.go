package stream

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Two transactions can share a commit time, which never happens on the emulator.
func TestPositionInsideTiedTransactions(t *testing.T) {
	at := time.Unix(1e9, 0)
	pos := state.Position{}.Within(at)
	// The releases stored these two, with fixed and with mutable key ranges.
	const stored = `[{"transaction":"fixed","record":10,"mods":1},{"transaction":"mutable9f","record":26,"mods":2}]`
	if err := json.Unmarshal([]byte(stored), &pos.Sent); err != nil {
		t.Fatal(err)
	}
	for _, s := range []state.Sent{
		{Transaction: "a", Sequence: "01", Mods: 3}, {Transaction: "b", Sequence: "c-0a-x", Mods: 1},
		{Transaction: "a", Sequence: "04", Mods: 2}, {Transaction: "unpadded", Sequence: "9", Mods: 3},
	} {
		pos.Sent = withSent(pos.Sent, s)
	}
	for _, c := range []struct {
		transaction, sequence string
		want                  int
	}{
		{"a", "01", 3}, {"a", "04", 2}, {"a", "05", 0}, {"c", "00", 0}, {"unpadded", "10", 0},
		{"b", "b-ff-x", 3}, {"b", "c-0a-x", 1}, {"b", "d-00", 0},
		{"fixed", "00000009", 3}, {"fixed", "00000010", 1}, {"fixed", "00000011", 0},
		{"mutable", "9f-00000019", 3}, {"mutable", "9f-0000001a", 2}, {"mutable", "9f-0000001b", 0},
	} {
		change := changerecord.Change{CommitTime: at, Transaction: c.transaction, Sequence: c.sequence, Mods: make([]changerecord.Mod, 3)}
		if got := sentMods(pos, &change); got != c.want {
			t.Errorf("record %s of %s: %d rows count as sent, want %d", c.sequence, c.transaction, got, c.want)
		}
		if change.CommitTime = at.Add(time.Microsecond); sentMods(pos, &change) != 0 {
			t.Errorf("a later record %s of %s counts as sent", c.sequence, c.transaction)
		}
	}
}

func TestStreamsThatCannotBeReadAreRefused(t *testing.T) {
	s := catalog.Stream{All: true, CaptureType: "NEW_ROW_SOMEDAY", Unknown: "value_capture_type is NEW_ROW_SOMEDAY"}
	if err := problems(dialect.GoogleSQL, &s, nil); !problem.IsFatal(err) || !strings.Contains(err.Error(), s.CaptureType) {
		t.Errorf("got %v", err)
	}
}

// A stream that is nearly as old as its retention has lost nothing, and must be read from its creation.
func TestOnlyAMovingEdgeIsTakenForRetention(t *testing.T) {
	const retention = 24 * time.Hour
	start := time.Unix(1e9, 0)
	for age, wantExpiring := range map[time.Duration]bool{time.Hour: false, retention - 5*time.Minute: false, retention + time.Second: true, 7 * retention: true} {
		now := start
		first, expiring, err := searchEdge(start, func(at time.Time) (bool, error) {
			now = now.Add(5 * time.Millisecond)
			return !at.Before(start.Add(-age)) && !at.Before(now.Add(-retention)), nil
		})
		if off := first.Sub(start.Add(-min(age, retention))); err != nil || expiring != wantExpiring || off < 0 || off > time.Second || !expiring && off != 0 {
			t.Errorf("a stream %v old begins %v late, expiring %t: %v", age, off, expiring, err)
		}
	}
}

// The emulator makes one record of a transaction's changes to a row, so these are built by hand.
func TestAVersionInsideATransactionIsMarked(t *testing.T) {
	shape := &recordShape{Layout: &tableplan.Layout{}, plan: &tableplan.Plan{Extra: []string{"loud"}}, columns: []recordColumn{{extra: true}}}
	change := func(key string, second, records int64) *partial {
		return &partial{record: &changerecord.Change{CommitTime: time.Unix(second, 0), Records: records}, shape: shape, key: key, after: make([]*structpb.Value, 1)}
	}
	changes := []*partial{change("a", 1, 1), change("a", 2, 2), change("b", 2, 2), change("a", 2, 2)}
	if alone, open := unfinished(changes[:1]), unfinished(changes[:3]); alone != 0 || open != 2 {
		t.Errorf("%d changes of a whole transaction wait, and %d of an open one", alone, open)
	}
	if large := slices.Repeat(changes[1:2], changesPerPart+1); unfinished(large) != len(large) {
		t.Error("a large transaction does not wait for its end")
	}
	markRepeats(changes)
	for i, p := range changes {
		if p.approximate != (i == 1) {
			t.Errorf("change %d has the mark: %v", i, p.approximate)
		}
	}
}
