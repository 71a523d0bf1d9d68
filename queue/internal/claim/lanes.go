package claim

import (
	"cmp"
	"slices"
	"time"
)

// LaneName says which due messages wait in a lane, apart from all others: those of a tenant. If ByKind is set it
// has those of one kind, which some receiver did not know, and Tenant may be empty.
type LaneName struct {
	Tenant, Kind string
	ByKind       bool
}

// Lane is what a receiver knows of a lane.
type Lane struct {
	LaneName
	ID int64
	// RungAt is when it was last known to get a message. None of its messages is older than Floor.
	RungAt, Floor time.Time
	// Saved is the Floor that is stored. It is zero until that has been read.
	Saved time.Time

	active    bool
	notBefore time.Time
	// denials counts the claims in a row that its limit in flight has turned down.
	denials int
}

// Lanes serves lanes in turn. The messages that are in no lane take their turn as one more, which is nil.
type Lanes struct {
	all map[int64]*Lane
	// rotation has the lanes that may have messages, the next to be served first.
	rotation []*Lane
}

// Ring notes that a lane has got a message.
func (ls *Lanes) Ring(id int64, name LaneName, at time.Time) {
	if ls.all == nil {
		ls.all, ls.rotation = map[int64]*Lane{}, []*Lane{nil}
	}
	l := cmp.Or(ls.all[id], &Lane{LaneName: name, ID: id})
	ls.all[id] = l
	if at.After(l.RungAt) {
		l.RungAt = at
	}
	if !l.active {
		l.active = true
		ls.rotation = append(ls.rotation, l)
	}
}

// Used reports whether the queue has ever been seen to have a lane.
func (ls *Lanes) Used() bool { return ls.all != nil }

// Active returns how many lanes may have messages.
func (ls *Lanes) Active() int { return max(len(ls.rotation)-1, 0) }

// Heads reads up to depth messages of each lane, longest due first.
type Heads func(lanes []*Lane, depth int) (map[int64][]*Entry, error)

// Interleave returns about n candidates: one from each lane whose turn it is, then a second from each, and so on. plain
// are the due messages of no lane. If there is nothing but what limits hold back, it says about for how long.
//
// It starts with a few lanes and reads them deep, since each long lane takes a call. Short ones share a call.
func (ls *Lanes) Interleave(plain []*Entry, n int, now time.Time, read Heads) ([]*Entry, time.Duration, error) {
	defer ls.dropEmpty()
	var fronts [][]*Entry
	var wait time.Duration
	unvisited, found := len(ls.rotation), 0
	for width := 8; found < n && unvisited > 0; width *= 4 {
		var turn []*Lane
		for ; unvisited > 0 && len(turn) < min(width, n-found); unvisited-- {
			l := ls.rotation[0]
			ls.rotation = append(ls.rotation[1:], l)
			if l != nil && l.notBefore.After(now) {
				wait = min(cmp.Or(wait, time.Hour), l.notBefore.Sub(now))
			} else if l != nil || len(plain) > 0 {
				turn = append(turn, l)
			}
		}
		if len(turn) == 0 {
			break
		}
		depth := (n - found + len(turn) - 1) / len(turn)
		heads, err := read(slices.DeleteFunc(slices.Clone(turn), func(l *Lane) bool { return l == nil }), depth)
		if err != nil {
			return nil, 0, err
		}
		for _, l := range turn {
			front := plain[:min(depth, len(plain))]
			if l == nil {
				plain = plain[len(front):]
			} else {
				front = heads[l.ID]
				l.active = len(front) > 0
			}
			fronts = append(fronts, front)
			found += len(front)
		}
	}
	var chosen []*Entry
	for i := 0; len(chosen) < found; i++ {
		for _, front := range fronts {
			if i < len(front) {
				chosen = append(chosen, front[i])
			}
		}
	}
	return append(chosen, plain...), wait, nil
}

func (ls *Lanes) dropEmpty() {
	ls.rotation = slices.DeleteFunc(ls.rotation, func(l *Lane) bool { return l != nil && !l.active })
}

// Deny passes over a lane whose tenant's limit has no room: until a time if it is the rate that has none,
// and otherwise for longer each time, up to a second.
func (ls *Lanes) Deny(id int64, now time.Time, wait time.Duration, inFlight bool) {
	if l := ls.all[id]; l != nil && inFlight {
		l.notBefore = now.Add(min(GrantPeriod<<l.denials, time.Second))
		l.denials = min(l.denials+1, 4)
	} else if l != nil {
		l.notBefore, l.denials = now.Add(wait), 0
	}
}

// Freed notes that messages in flight have been settled, so that their tenants may have room again.
func (ls *Lanes) Freed() {
	for _, l := range ls.rotation {
		if l != nil && l.denials > 0 {
			l.notBefore, l.denials = time.Time{}, 0
		}
	}
}

// Unsaved returns up to n lanes that have something to store: a floor that has moved, or that they are empty and have
// had no message since a time. It forgets the empty ones.
func (ls *Lanes) Unsaved(quietSince time.Time, n int) (moved, empty []*Lane) {
	for id, l := range ls.all {
		switch {
		case len(moved)+len(empty) == n:
		case !l.active && l.RungAt.Before(quietSince):
			empty = append(empty, l)
			delete(ls.all, id)
		case l.active && l.Floor.After(l.Saved):
			moved = append(moved, l)
			l.Saved = l.Floor
		}
	}
	return moved, empty
}
