package event_test

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/spez/spez/event"
)

var change = event.Change{
	Database: "projects/p/instances/i/databases/d", Table: "orders", Key: []byte("42"),
	CommitTime: time.Date(2026, 3, 1, 12, 0, 0, 123456000, time.UTC),
}

func changed(edit func(*event.Change)) *event.Event {
	c := change
	edit(&c)
	return &event.Event{ID: event.NewID(c)}
}

// Consumers store IDs to drop repeats, and a row that changed lanes would lose
// its order during an upgrade. So these values must never change.
func TestIDsAndLanesAreFixed(t *testing.T) {
	for want, edit := range map[string]func(*event.Change){
		"a9nf96cml2andge7d70a1rgjc8a03lnig0000000": func(c *event.Change) { c.CommitTime = c.CommitTime.In(time.FixedZone("", 3600)) },
		"a9nf96cml2andge7d70a1rgjc8a03lnig003b9hv": func(c *event.Change) { c.TransactionID, c.Place = "txn", 3 },
		"a9nf96cml2andge7d70a1rgjc8a03lnig0vv0000": func(c *event.Change) { c.Snapshot = true },
	} {
		e := changed(edit)
		if e.ID != want || e.RowID() != want[:20] {
			t.Errorf("ID %s of row %s, want %s", e.ID, e.RowID(), want)
		}
		for n, lane := range map[int]int{-1: 0, 0: 0, 1: 0, 2: 0, 16: 4, 1000: 264} {
			if got := e.Lane(n); got != lane {
				t.Errorf("lane %d of %d, want %d", got, n, lane)
			}
		}
	}
	if got := event.OrderingKey("orders", 4); got != "orders/4" {
		t.Errorf("ordering key %s", got)
	}
}

func TestIDsOfARowSortInCommitOrder(t *testing.T) {
	var ids []string
	for _, at := range []time.Time{{}, time.Unix(-1, 0), time.Unix(0, 0), time.Unix(0, 1), time.Unix(0, 999999999), time.Unix(1, 0), time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)} {
		for _, place := range []int{0, 1, 32} {
			ids = append(ids, changed(func(c *event.Change) { c.CommitTime, c.Place, c.TransactionID = at, place, at.String() }).ID)
		}
		ids = append(ids, changed(func(c *event.Change) { c.CommitTime, c.Snapshot = at, true }).ID)
	}
	if !slices.IsSorted(ids) || len(slices.Compact(slices.Clone(ids))) != len(ids) {
		t.Errorf("not strictly rising:\n%s", strings.Join(ids, "\n"))
	}
}

func TestRowsDifferAndFillLanesEvenly(t *testing.T) {
	rows := make(map[string]bool)
	for _, edit := range []func(*event.Change){
		func(*event.Change) {},
		func(c *event.Change) { c.Database += "2" },
		func(c *event.Change) { c.Table = "orders4" },
		func(c *event.Change) { c.Table, c.Key = "orders4", []byte("2") },
	} {
		rows[changed(edit).RowID()] = true
	}
	if len(rows) != 4 {
		t.Errorf("4 rows have %d IDs", len(rows))
	}
	var lanes [16]int
	for i := range 16000 {
		lanes[changed(func(c *event.Change) { c.Key = []byte(strconv.Itoa(i)) }).Lane(len(lanes))]++
	}
	if slices.Min(lanes[:]) < 850 || slices.Max(lanes[:]) > 1150 {
		t.Errorf("rows per lane: %v", lanes)
	}
}

func TestParse(t *testing.T) {
	sent := event.Event{
		ID: event.NewID(change), Table: "orders", Op: event.Delete, CommitTime: change.CommitTime,
		SchemaName: "s", Format: event.Binary, TransactionID: "txn", TransactionTag: "tag", Data: []byte{2},
	}
	parse := func(name, value string) (event.Event, error) {
		attrs := maps.Clone(sent.Attributes())
		if attrs[name] = value; value == "" {
			delete(attrs, name)
		}
		return event.Parse(attrs, sent.Data)
	}
	for name, value := range map[string]string{"added_later": "x", event.AttrVersion: "", event.AttrCommitTime: "2026-03-01T13:00:00.123456+01:00"} {
		got, err := parse(name, value)
		if diff := cmp.Diff(sent, got); diff != "" {
			t.Errorf("%s=%q: error %v (-sent +parsed):\n%s", name, value, err, diff)
		}
	}
	for _, bad := range [][2]string{
		{event.AttrID}, {event.AttrTable}, {event.AttrOp}, {event.AttrCommitTime}, {event.AttrSchema}, {event.AttrFormat},
		{event.AttrOp, "merge"}, {event.AttrFormat, "xml"}, {event.AttrCommitTime, "today"}, {event.AttrVersion, "0"},
	} {
		if _, err := parse(bad[0], bad[1]); err == nil || !strings.Contains(err.Error(), bad[0]) || errors.Is(err, event.ErrNewerVersion) {
			t.Errorf("%s=%q gave %v", bad[0], bad[1], err)
		}
	}
	if _, err := parse(event.AttrVersion, "3"); !errors.Is(err, event.ErrNewerVersion) {
		t.Errorf("version 3 gave %v", err)
	}
}
