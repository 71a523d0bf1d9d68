package state

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

func at(second int) time.Time { return time.Unix(int64(second), 0).UTC() }

func settings(stream string, snapshot bool, tables ...string) Settings {
	s := Settings{Name: "f", Stream: stream, Snapshot: snapshot}
	for _, t := range tables {
		id, destination, _ := strings.Cut(t, ">")
		s.Tables = append(s.Tables, Table{ID: id, Start: at(10), Binding: Binding{Destination: destination}})
	}
	return s
}

// adopt returns both of an adoption's steps as one.
func adopt(s Settings, v *View) (Change, error) {
	ready := func(string) bool { return true }
	c, err := s.Adopt(v, ready)
	next, _ := s.Adopt(v.With(c), ready)
	if next.Bindings != nil {
		c.Bindings = next.Bindings
	}
	return c, err
}

// show words the units, ties and gaps of a view, with times as seconds.
func show(v *View) string {
	var parts []string
	for _, u := range v.Units {
		text := fmt.Sprint(u.Kind, " ", u.Table, u.Part, "@", max(0, u.Position.Time.Unix()))
		if u.Kind == Snapshot {
			text = fmt.Sprint("snapshot ", u.Position.Tables, "@", u.Position.Barrier.Unix())
		}
		parts = append(parts, text)
	}
	for table, b := range v.Bindings {
		if b.Destination != "" {
			parts = append(parts, "tie "+table+">"+b.Destination)
		}
	}
	for table, h := range v.History {
		for _, g := range h.Gaps {
			parts = append(parts, fmt.Sprint("gap ", table, " ", g.From.Unix(), "-", g.To.Unix()))
		}
	}
	slices.Sort(parts)
	return strings.Join(parts, ", ")
}

func TestACopyFromTheMiddleOfAResendMayLackItsRows(t *testing.T) {
	s := settings("changes", false, "a")
	v := &View{
		Time: at(20), Feed: &Feed{Stream: "changes", Tables: []string{"a"}}, Units: []Unit{{UnitID: FirstPartition}},
		Bindings: map[string]Binding{"a": {Copy: true}},
	}
	step := func(second int, decide func(*View) (Change, error)) {
		v.Time = at(second)
		c, err := decide(v)
		if err != nil {
			t.Fatal(err)
		}
		v = v.With(c)
	}
	step(20, func(v *View) (Change, error) { return s.ResendWhere(v, "a", "TRUE") })
	step(25, NoteEndedResends)
	step(40, func(*View) (Change, error) { return Change{Delete: []UnitID{SnapshotID}}, nil })
	for _, second := range []int{41, 60} {
		if !v.History["a"].MayLackResent(at(30)) {
			t.Errorf("before second %d, a copy from between two turns passes for whole", second)
		}
		step(second, NoteEndedResends)
	}
	if v.History["a"].MayLackResent(at(50)) {
		t.Error("a copy from after the resend is doubted")
	}
}

func TestWhatEachStepDoesToTheUnits(t *testing.T) {
	scans := &View{Time: at(100), Feed: &Feed{}, Bindings: map[string]Binding{"a": {Destination: "x"}}, Units: []Unit{
		{UnitID: ScanID("a"), Position: Position{Time: at(90)}}, {UnitID: UnitID{Shard, "a", "1"}, Position: Position{Time: at(70)}},
		{UnitID: ScanID("b"), Position: Position{Time: at(80)}},
	}}
	stream := &View{Time: at(100), Feed: &Feed{Stream: "s", Tables: []string{"a", "b"}, Snapshotted: []string{"a", "b"}}, Units: []Unit{
		{UnitID: UnitID{Partition, "", "p"}, Position: Position{Time: at(90)}}, {UnitID: UnitID{Partition, "", "q"}, Position: Position{Time: at(60)}},
	}}
	backfill := func(hashed string) *View {
		return &View{
			Time: at(100), Feed: &Feed{}, Bindings: map[string]Binding{"a": {HashKey: "old", Hashed: []string{hashed}}},
			History: map[string]History{"a": {Outline: Outline{Fields: []Field{{Name: "ID", Key: true}, {Name: "Email"}}}}},
			Units:   []Unit{{UnitID: ScanID("a"), Position: Position{Time: at(10)}}, {UnitID: UnitID{Range, "a", "1"}}},
		}
	}
	rewind := func(to int, tables ...string) func(Settings, *View) (Change, error) {
		return func(s Settings, v *View) (Change, error) { return s.Rewind(v, at(to), tables) }
	}
	switchFrom := func(earliest time.Time) func(Settings, *View) (Change, error) {
		return func(s Settings, v *View) (Change, error) { return s.SwitchSource(v, earliest), nil }
	}
	switchSource := switchFrom(time.Time{})
	for name, c := range map[string]struct {
		before   *View
		settings Settings
		step     func(Settings, *View) (Change, error)
		want     string
	}{
		"a first scan":                {&View{Time: at(100)}, settings("", false, "a>x"), adopt, "scan a@10, tie a>x"},
		"a first snapshot":            {&View{Time: at(100)}, settings("s", true, "a"), adopt, "partition @100, snapshot [a]@100"},
		"a new table in a stream":     {stream, settings("s", true, "a", "b", "c"), adopt, "partition p@90, partition q@60, snapshot [c]@100"},
		"a table too few":             {stream, settings("s", false, "a"), adopt, "also reads b"},
		"another source":              {scans, settings("s", false, "a", "b"), adopt, "reads table scans"},
		"another destination":         {scans, settings("", false, "a>y"), adopt, "spez switch-sink"},
		"a destination with no name":  {scans, settings("", false, "a"), adopt, show(scans)},
		"switching the destination":   {scans, settings("", false, "a>y"), Settings.SwitchSink, "scan a@90, scan b@80, shard a1@70, tie a>y"},
		"rewinding a sharded table":   {scans, settings("", false, "a", "b"), rewind(50, "a"), "scan a@50, scan b@80, tie a>x"},
		"rewinding past a backfill":   {backfill("id"), settings("", false, "a"), rewind(50, "a"), "gap a 10-50, scan a@50"},
		"rewinding before it":         {backfill("id"), settings("", false, "a"), rewind(5, "a"), "scan a@5"},
		"a new key for sealed ranges": {backfill("id"), settings("", false, "a"), Settings.SwitchSink, "scan a@10"},
		"a new key for other ranges":  {backfill("email"), settings("", false, "a"), Settings.SwitchSink, "range a1@0, scan a@10"},
		"rewinding a stream":          {stream, settings("s", true, "a", "b"), rewind(50), "partition @50"},
		"scans to a stream":           {scans, settings("s", false, "a", "b"), switchSource, "partition @70, tie a>x"},
		"a stream to scans":           {stream, settings("", false, "a", "b", "c"), switchSource, "scan a@60, scan b@60, scan c@10"},
		"a stream to a snapshot":      {stream, settings("t", true, "a", "b"), switchSource, "partition @60"},
		"a lost stream to a snapshot": {stream, settings("t", true, "a"), switchFrom(at(95)), "gap a 60-95, partition @95"},
	} {
		change, err := c.step(c.settings, c.before)
		if got := show(c.before.With(change)); err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %q and %v, want %q", name, got, err, c.want)
		}
	}
}

// Operators and replicas with any settings take turns. Every second, each table gets one
// change. Whatever they do, a table's changes are sent with no hole from the time at
// which it last joined the feed, and only to the destination that the feed is tied to.
func TestNoSeriesOfStepsSkipsAChange(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
		v, sentUpTo, tied := &View{}, map[string]time.Time{}, map[string]string{}
		for second := 20; second < 120; second++ {
			v.Time = at(second)
			s := settings(pick("", "s", "t"), false, strings.Fields(pick("a", "a b", "b c", "a b c"))...)
			for i := range s.Tables {
				s.Tables[i].Destination = pick("x", "x", "x", "x", "x", "x", "x", "y")
			}
			var c Change
			var err error
			switch step := pick("run", "run", "run", "rewind", "source", "sink"); step {
			case "rewind":
				from, read := v.Watermark(s.Tables[0].ID)
				if !read {
					continue
				}
				c, err = s.Rewind(v, from.Add(-time.Duration(random.IntN(5))*time.Second), s.IDs()[:1])
			case "source":
				if c = s.SwitchSource(v, time.Time{}); !c.Empty() { // it gives up the tables that it does not name
					maps.DeleteFunc(sentUpTo, func(table string, _ time.Time) bool { return !slices.Contains(s.IDs(), table) })
					maps.DeleteFunc(tied, func(table, _ string) bool { return !slices.Contains(s.IDs(), table) })
				}
			case "sink":
				if c, err = s.SwitchSink(v); err == nil {
					for _, table := range s.Tables {
						delete(tied, table.ID)
					}
				}
			default:
				if c, err = adopt(s, v); err != nil {
					continue
				}
				v, c = v.With(c), Change{}
				i := random.IntN(len(v.Units))
				for _, table := range s.Tables {
					u := v.Units[i]
					if !u.Reads(table.ID) {
						continue
					}
					if sent, begun := sentUpTo[table.ID]; begun && u.Position.Time.After(sent) {
						t.Fatalf("seed %d: at %d, %s was sent up to %d and goes on from %d", seed, second, table.ID, sent.Unix(), u.Position.Time.Unix())
					}
					if to, ok := tied[table.ID]; ok && to != table.Destination {
						t.Fatalf("seed %d: at %d, %s goes to %s and is tied to %s", seed, second, table.ID, table.Destination, to)
					}
					sentUpTo[table.ID], tied[table.ID] = v.Time, table.Destination
					u.Position = u.Position.Reached(v.Time)
					c.Reset = []Unit{u}
				}
			}
			if err == nil {
				v = v.With(c)
			}
		}
	}
}

func TestGapsOpenAndCloseWithTheirCause(t *testing.T) {
	seen := func(second int, blind ...string) Observation {
		return Observation{From: at(second), At: at(second), Unwatched: blind}
	}
	h := History{}.Observe(seen(1, "by choice"), seen(2, "by choice", "unwatched"), seen(2), seen(3, "by choice"), Observation{At: at(9), Expired: true}, seen(10, "gone"))
	v := &View{Time: at(20), Feed: &Feed{}, History: map[string]History{"a": h}}
	if got, want := show(v), fmt.Sprint("gap a 10-", time.Time{}.Unix(), ", gap a 2-3, gap a 3-9"); got != want {
		t.Fatalf("got %s, want %s", got, want)
	}
	c, closed, err := settings("", false, "a").CloseGaps(v, []string{"a"}, true)
	if got, want := show(v.With(c)), fmt.Sprint("gap a 10-", time.Time{}.Unix(), ", scan a@0"); got != want || closed != 2 || err != nil {
		t.Errorf("a resend closed %d and left %s: %v", closed, got, err)
	}
}

func TestDealGivesNoKeyToATableThatIsListedTwice(t *testing.T) {
	pos := Position{Tables: []string{"b", "a", "a"}, Where: map[string]string{"a": "ID = 1"}, Deferred: map[string][]byte{"a": {7}}}
	reset := SplitByTable(pos).Decide(Unit{UnitID: SnapshotID}, nil).Reset
	if whole := reset[len(reset)-1].Position.NextTable(false); len(whole.Tables) != 1 || len(whole.Where) != 0 || whole.Key != nil {
		t.Errorf("the resend of the whole table begins at %+v", whole)
	}
}

// split returns a scan of existing rows that has just been split, and has sent none.
func split() (*View, Unit) {
	scan := Unit{UnitID: ScanID("a"), Position: Position{Existing: at(50)}}
	v := &View{Time: at(60), Feed: &Feed{}, Units: []Unit{scan}}
	v = v.With(Split(time.Time{}, Shards{Values: []string{"1"}, Except: true}, []string{"1"}).Decide(scan, nil))
	scan, _ = v.Unit(scan.UnitID)
	return v, scan
}

func TestShardsThatHaveSentNothingMergeAtOnce(t *testing.T) {
	v, scan := split()
	scan.Position.Again = &Again{Where: "TRUE"}
	v = v.With(Merge(scan.Position).Decide(scan, v.Units))
	want := Position{Existing: at(50), Again: scan.Position.Again}
	if len(v.Units) != 1 || !reflect.DeepEqual(v.Units[0].Position, want) {
		t.Errorf("the units are %+v", v.Units)
	}
}

func TestARewindPastRowsThatAShardHasYetToSendLeavesAGap(t *testing.T) {
	v, scan := split()
	scan.Position = scan.Position.Reached(at(55))
	v = v.With(Change{Reset: []Unit{scan}})
	if c, err := settings("", false, "a").Rewind(v, at(40), []string{"a"}); err != nil || len(c.History["a"].Gaps) != 1 {
		t.Errorf("got %+v, %v", c.History, err)
	}
}

func TestNoUnsureLookLetsAColumnOut(t *testing.T) {
	known := Columns{"color": {Withheld: true}}
	for _, unsure := range []bool{false, true} {
		after, _ := known.With(Look{At: at(1), Sent: map[string]bool{"Color": true}, Unsure: unsure}, at(1))
		if after["color"].Withheld != unsure {
			t.Errorf("with Unsure %t: %+v", unsure, after)
		}
	}
}
