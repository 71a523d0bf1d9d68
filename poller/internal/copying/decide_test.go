package copying

import (
	"slices"
	"testing"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/state"
)

func at(second int) time.Time { return time.Unix(int64(second), 0) }

// Each case begins with a table that was resynced at 10 and is filled. It is now 50. The
// actions are those until it needs only its changes, if the feed does each thing at once.
func TestWhatATableNeeds(t *testing.T) {
	mend := []action{note, reshape, resync, note, sweep}
	for name, c := range map[string]struct {
		befall func(*facts)
		want   []action
	}{
		"nothing":                {func(*facts) {}, nil},
		"no record":              {func(f *facts) { f.record = nil }, mend[1:]},
		"damage":                 {func(f *facts) { f.damage = "emptied" }, mend},
		"an outdated record":     {func(f *facts) { f.outdated = true }, mend[:1]},
		"with damage":            {func(f *facts) { f.outdated, f.damage = true, "emptied" }, mend},
		"other settings":         {func(f *facts) { f.settings = "other" }, mend},
		"a rival":                {func(f *facts) { f.settings, f.rivals = "other", true }, mend[:1]},
		"an open gap":            {func(f *facts) { f.gap = true }, mend[:1]},
		"a feed made anew":       {func(f *facts) { f.began = time.Time{} }, mend},
		"a resync by hand":       {func(f *facts) { f.began = at(20) }, []action{note, sweep}},
		"an unfinished snapshot": {func(f *facts) { f.began, f.reading = at(20), true }, []action{note}},
		"a rewind behind it":     {func(f *facts) { f.began, f.through = at(20), at(19) }, []action{note}},
		"a new column":           {func(f *facts) { f.changed = true }, []action{reshape}},
		"with a default":         {func(f *facts) { f.changed, f.drift = true, "default" }, mend[1:]},
		"a restore":              {func(f *facts) { f.restored = true }, nil},
		"to before a resync":     {func(f *facts) { f.restored, f.began = true, at(20) }, mend},
		"to before a resend":     {func(f *facts) { f.restored, f.resent = true, true }, mend},
		"to within a snapshot":   {func(f *facts) { f.restored, f.record.Filled = true, false }, mend},
		"a migration":            {func(f *facts) { f.record, f.began = &copysink.Record{}, time.Time{} }, []action{reshape, sweep}},
		"of an old backup":       {func(f *facts) { f.record = &copysink.Record{} }, mend[1:]},
		"ahead of the positions": {func(f *facts) { f.record, f.began, f.through = &copysink.Record{}, time.Time{}, at(49) }, mend[1:2]},
	} {
		f := facts{
			feed: "feed", settings: "settings", now: at(50), begun: true, began: at(10), through: at(60),
			record: &copysink.Record{Feed: "feed", Settings: "settings", Since: at(10), Filled: true},
		}
		c.befall(&f)
		var got []action
		for next, record := decide(f); next != follow && len(got) < 10; next, record = decide(f) {
			got = append(got, next)
			switch next {
			case resync:
				f.began = at(51)
			case sweep:
				record.Filled = true
			}
			f.record, f.damage, f.restored, f.changed, f.drift, f.outdated = &record, "", false, false, "", false
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestWhichChangesOfSchemaNeedAResync(t *testing.T) {
	with := func(c catalog.Column) *catalog.Table {
		c.Name = "c"
		return &catalog.Table{Columns: []catalog.Column{c}}
	}
	none, text, bytes := &catalog.Table{}, with(catalog.Column{Type: "STRING(9)"}), with(catalog.Column{Type: "BYTES(9)"})
	longer, defaulted := with(catalog.Column{Type: "STRING(MAX)"}), with(catalog.Column{Type: "STRING(9)", Default: true})
	computed := func(from string) *catalog.Table { return with(catalog.Column{Type: "STRING(9)", Expression: from}) }
	columns := []avro.Column{{Name: "c", Type: "STRING(9)"}}
	for name, c := range map[string]struct {
		copied   bool
		versions []*catalog.Table
		resync   bool
	}{
		"longer":                    {true, []*catalog.Table{text, longer}, false},
		"given a default later":     {true, []*catalog.Table{text, defaulted}, false},
		"added":                     {false, []*catalog.Table{none, text}, false},
		"added with a default":      {false, []*catalog.Table{none, defaulted, text}, true},
		"there before, and unsent":  {false, []*catalog.Table{text, text}, true},
		"dropped and added":         {true, []*catalog.Table{text, none, text}, true},
		"added, dropped and added":  {false, []*catalog.Table{none, text, none, text}, true},
		"of another type meanwhile": {true, []*catalog.Table{text, bytes, text}, true},
		"computed in another way":   {true, []*catalog.Table{computed("a"), computed("b")}, true},
		"its table made anew":       {true, []*catalog.Table{text, nil, text}, true},
	} {
		var r copysink.Record
		if c.copied {
			r.Columns = copysink.Tags(columns)
		}
		if reason := drift(r, columns, c.versions, true); (reason != "") != c.resync {
			t.Errorf("%s: the reason is %q", name, reason)
		}
	}
}

func TestNothingAtASnapshotsBarrierIsConfirmed(t *testing.T) {
	partition := func(t time.Time) state.Unit {
		return state.Unit{UnitID: state.PartitionID(t.String()), Position: state.Position{Time: t}}
	}
	v := &state.View{Units: []state.Unit{partition(at(30)), partition(at(20).Add(1999))}}
	if got := confirmed(v); !got.Equal(at(20).Add(time.Microsecond)) {
		t.Errorf("confirmed %v", got)
	}
	v.Units = append(v.Units, state.Unit{UnitID: state.SnapshotID, Position: state.Position{Barrier: at(20)}})
	if got := confirmed(v); !got.Equal(at(20).Add(-time.Microsecond)) {
		t.Errorf("with a barrier, confirmed %v", got)
	}
}
