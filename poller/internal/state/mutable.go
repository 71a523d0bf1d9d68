package state

import (
	"slices"
	"time"
)

// In a stream with mutable key ranges a partition has no parents. Any other may name it,
// more than once, and keys move between partitions that both live on. One that has ended
// is kept as an [Ended] unit, so that it is neither read again nor waited for.

func endedID(token string) UnitID { return UnitID{Kind: Ended, Part: token} }

// partition finds a partition, live or ended.
func (v *View) partition(token string) (Unit, bool) {
	if u, live := v.Unit(PartitionID(token)); live {
		return u, true
	}
	return v.Unit(endedID(token))
}

// Knows reports whether a partition is stored, live or ended.
func (v *View) Knows(token string) bool {
	_, known := v.partition(token)
	return known
}

// Announce stores those of the partitions that are new, to be read from start. The unit itself goes on from pos.
func Announce(pos Position, start time.Time, tokens []string) Handover {
	h := Handover{Decide: func(self Unit, stored []Unit) Change {
		self.Position = pos
		c := Change{Reset: []Unit{self}}
		for _, token := range tokens {
			if token != self.Part && !(&View{Units: stored}).Knows(token) {
				c.Reset = append(c.Reset, Unit{UnitID: PartitionID(token), Position: Position{}.Within(start)})
			}
		}
		return c
	}}
	for _, token := range tokens {
		h.Reads = append(h.Reads, PartitionID(token), endedID(token))
	}
	return h
}

// End marks a partition as ended, and forgets the ended ones that every live one has passed.
func End(at time.Time) Handover {
	return Handover{All: true, Decide: func(self Unit, all []Unit) Change {
		c := Change{Delete: []UnitID{self.UnitID}, Reset: []Unit{{UnitID: endedID(self.Part), Position: Position{Time: at}}}}
		passed, _ := (&View{Units: all}).Watermark("")
		for _, u := range all {
			if u.Kind == Ended && u.Position.Time.Before(passed) {
				c.Delete = append(c.Delete, u.UnitID)
			}
		}
		return c
	}}
}

// MovedOut reports whether the partitions that gave keys to self at a time have sent
// their changes up to that time. With tied set it asks only whether self may send its own
// changes of that very time, for which two partitions that swap keys must not wait on each other.
func (v *View) MovedOut(self UnitID, sources []string, at time.Time, tied bool) bool {
	behind := func(u Unit) bool {
		return u.Kind == Partition && u.UnitID != self && u.Position.Time.Before(at) &&
			(!tied || !u.Position.MovingIn || !u.Position.Until.Equal(at))
	}
	return !slices.ContainsFunc(sources, func(token string) bool {
		if u, known := v.partition(token); known {
			return behind(u)
		}
		// Either it ended before the feed began, or a partition that is behind has yet to name it.
		return slices.ContainsFunc(v.Units, behind)
	})
}
