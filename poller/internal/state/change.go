package state

import (
	"maps"
	"slices"
	"time"
)

// Change is the writes that a decision comes to.
type Change struct {
	// Feed and Bindings are nil if they stay, and Wanted is zero.
	Feed     *Feed
	Bindings map[string]Binding
	Wanted   time.Time
	// History has the tables whose history changes.
	History map[string]History
	// Delete comes first. Reset then writes units under new tokens, which stops
	// whoever works on them.
	Delete []UnitID
	Reset  []Unit
}

// Empty reports whether the change writes nothing.
func (c Change) Empty() bool {
	return c.Feed == nil && c.Bindings == nil && c.Wanted.IsZero() && len(c.History)+len(c.Delete)+len(c.Reset) == 0
}

// editHistory changes a table's history, as v and c leave it so far.
func (c *Change) editHistory(v *View, table string, edit func(History) History) {
	h, edited := c.History[table]
	if !edited {
		h = v.History[table]
	}
	if c.History == nil {
		c.History = map[string]History{}
	}
	c.History[table] = edit(h)
}

func (c *Change) addGap(v *View, table string, g Gap) {
	c.editHistory(v, table, func(h History) History { return h.withGap(g) })
}

// With returns the state as it would be after a change.
func (v *View) With(c Change) *View {
	after := *v
	if c.Feed != nil {
		after.Feed = c.Feed
	}
	if c.Bindings != nil {
		after.Bindings = c.Bindings
	}
	after.Wanted = Later(v.Wanted, c.Wanted)
	after.History = map[string]History{}
	maps.Copy(after.History, v.History)
	maps.Copy(after.History, c.History)
	after.Units = nil
	replaced := map[UnitID]bool{}
	for _, u := range slices.Backward(c.Reset) {
		if !replaced[u.UnitID] {
			u.Fence()
			after.Units, replaced[u.UnitID] = append(after.Units, u), true
		}
	}
	for _, id := range c.Delete {
		replaced[id] = true
	}
	for _, u := range v.Units {
		if !replaced[u.UnitID] {
			after.Units = append(after.Units, u)
		}
	}
	return &after
}

// Handover ends a unit's work under its token, and passes what is left to others.
type Handover struct {
	// Reads are the units that Decide must see, unless it needs them All.
	Reads []UnitID
	All   bool
	// Decide gets the unit itself, and those of the others that exist.
	Decide func(self Unit, others []Unit) Change
}

// Finish deletes a unit and strikes it off the parents of its successors, storing
// those that no other parent has stored yet.
func Finish(successors ...Unit) Handover {
	h := Handover{Decide: func(self Unit, stored []Unit) Change {
		c := Change{Delete: []UnitID{self.UnitID}}
		for _, u := range successors {
			if known, ok := (&View{Units: stored}).Unit(u.UnitID); ok {
				u = known
			}
			u.Position.Parents = without(u.Position.Parents, self.UnitID)
			c.Reset = append(c.Reset, u)
		}
		return c
	}}
	for _, u := range successors {
		h.Reads = append(h.Reads, u.UnitID)
	}
	return h
}

// Split makes a unit of each added shard value, starting at the scan's own time.
// The scan keeps the rows that rest picks.
func Split(at time.Time, rest Shards, added []string) Handover {
	return Handover{Decide: func(scan Unit, _ []Unit) (c Change) {
		existing := scan.Position.Reached(at).Existing
		for _, value := range added {
			c.Reset = append(c.Reset, Unit{
				UnitID: UnitID{Kind: Shard, Table: scan.Table, Part: value},
				Position: Position{
					Time: at, Existing: existing,
					Shards: &Shards{Column: rest.Column, Expression: rest.Expression, Values: []string{value}},
				},
			})
		}
		scan.Position = Position{Time: at, Existing: existing, Shards: &rest}
		c.Reset = append(c.Reset, scan)
		return c
	}}
}

// Merge takes a table's shards back into its scan, which stands at pos. They stand
// at different times, so each is told to stop at the latest of those, and the scan
// goes on from there when all have. Its own rows catch up likewise, as one more shard.
func Merge(pos Position) Handover {
	return Handover{All: true, Decide: func(scan Unit, all []Unit) (c Change) {
		shards := slices.DeleteFunc(slices.Clone(all), func(u Unit) bool { return u.Kind != Shard || u.Table != scan.Table })
		shards = append(shards, Unit{UnitID: UnitID{Kind: Shard, Table: scan.Table, Part: "rest"}, Position: pos})
		merged := Position{Time: latestOf(shards), Again: pos.Again}
		for _, u := range shards {
			merged.Existing = Later(merged.Existing, u.Position.Existing)
			if merged.Time.IsZero() { // none has sent anything, and a zero Stop is none
				c.Delete = append(c.Delete, u.UnitID)
				continue
			}
			u.Position.Stop, u.Position.Again = merged.Time, nil
			c.Reset, merged.Parents = append(c.Reset, u), append(merged.Parents, u.UnitID)
		}
		c.Reset = append(c.Reset, Unit{UnitID: scan.UnitID, Position: merged})
		return c
	}}
}
