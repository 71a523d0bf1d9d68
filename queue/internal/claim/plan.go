package claim

import (
	"maps"
	"slices"
)

const (
	// MaxParkings keeps a claim with all its parkings and promotions within one commit.
	MaxParkings = MaxBatch / 2
	// maxBlockers is the most groups that one query looks past.
	maxBlockers = 32
)

// Budget limits one claim.
type Budget struct {
	Messages, PerGroup int
	// FirstBytes replaces Bytes for the first message, so that a large one gets its turn.
	Bytes, FirstBytes int64
	// Suspects is how many messages that may have crashed a receiver can be taken. A receiver holds one
	// at most, so that another crash points at it.
	Suspects int
}

// Plan is what a claim sets out to do, decided from reads without locks. Its transaction checks each step again.
type Plan struct {
	// Runs are the messages to claim. A run is one ungrouped message, or a group's head and those right behind it.
	Runs [][]*Entry
	// Parkings are messages that are due but not their group's head.
	Parkings []Parking
	// Promotions are messages of tenants that have fallen due outside their lanes.
	Promotions []*Entry
	// Full says that a due message did not fit into the bytes allowed.
	Full bool
	// Stale says that a rival got to a candidate first, so another look may find more.
	Stale bool
}

// Parking is a message to set aside until Head has left their group.
type Parking struct{ Message, Head *Entry }

// Choose plans a claim from candidates, in their order. fronts has the leading messages of their groups.
func Choose(candidates []*Entry, fronts map[string][]*Entry, b Budget, suspect func(*Entry) bool) Plan {
	var p Plan
	taken := map[string]bool{}
	take := func(e *Entry) bool {
		if len(taken) == b.Messages || p.Full {
			return false
		}
		// Once one does not fit, smaller ones must not pass it, or it could starve.
		p.Full = e.Size > b.Bytes && (len(taken) > 0 || e.Size > b.FirstBytes)
		if !p.Full {
			taken[e.Key] = true
			b.Bytes -= e.Size
		}
		return !p.Full
	}
	for _, c := range candidates {
		run := []*Entry{c}
		if c.GroupID != "" {
			run = fronts[c.GroupID]
		}
		if len(run) == 0 || !run[0].Is(c) || taken[c.Key] || suspect(c) && b.Suspects <= 0 || !take(c) {
			continue
		}
		if suspect(c) {
			b.Suspects--
		}
		n := 1
		// A message that has failed goes alone, in case a follower was the cause.
		for c.Attempts == 0 && n < min(len(run), b.PerGroup) && take(run[n]) {
			n++
		}
		p.Runs = append(p.Runs, run[:n])
	}
	for _, c := range candidates {
		switch front := fronts[c.GroupID]; {
		case c.GroupID == "" || taken[c.Key]:
		case len(front) == 0:
			p.Stale = true
		case front[0].Key != c.Key && len(p.Parkings) < MaxParkings:
			p.Parkings = append(p.Parkings, Parking{Message: c, Head: front[0]})
		}
	}
	return p
}

// Promote adds promotions, as many as fit. It leaves out the messages that the plan already moves, since
// each step of a transaction sees a message as it was before all the others.
func (p *Plan) Promote(entries []*Entry) {
	moved := map[string]bool{}
	for _, e := range slices.Concat(p.Runs...) {
		moved[e.Key] = true
	}
	for _, parking := range p.Parkings {
		moved[parking.Message.Key] = true
	}
	for _, e := range entries {
		if !moved[e.Key] && len(p.Promotions)+len(p.Parkings) < MaxParkings {
			p.Promotions = append(p.Promotions, e)
		}
	}
}

// Split divides a plan into parts that each fit one transaction. They may go side by side, as the claims of
// several receivers do. It leaves to later claims the parkings and promotions whose rows are over so many bytes,
// since a change stream may record the whole of each.
func (p Plan) Split(bytes int64) []Plan {
	parts, room, heads := make([]Plan, 1), MaxBatch, map[string]bool{}
	for ; len(p.Parkings) > 0 && bytes > 0; p.Parkings = p.Parkings[1:] {
		next := p.Parkings[0]
		if bytes -= next.Message.Size; !heads[next.Head.Key] {
			heads[next.Head.Key], bytes = true, bytes-next.Head.Size
		}
		parts[0].Parkings = append(parts[0].Parkings, next)
	}
	for ; len(p.Promotions) > 0 && bytes > 0; p.Promotions = p.Promotions[1:] {
		bytes -= p.Promotions[0].Size
		parts[0].Promotions = append(parts[0].Promotions, p.Promotions[0])
	}
	for _, run := range p.Runs {
		if len(run) > room {
			parts, room = append(parts, Plan{}), MaxBatch
		}
		last := &parts[len(parts)-1]
		last.Runs, room = append(last.Runs, run), room-len(run)
	}
	return parts
}

// Blockers returns the few groups that take up most of the candidates, if there are such.
func (p Plan) Blockers(candidates int) []string {
	groups := map[string]bool{}
	for _, parking := range p.Parkings {
		groups[parking.Message.GroupID] = true
	}
	if p.Full || len(groups) > maxBlockers || len(p.Parkings) < min(candidates/2, MaxParkings) {
		return nil
	}
	return slices.Collect(maps.Keys(groups))
}

// Front asks for the first Depth messages of a group, from a message of it if From is set.
type Front struct {
	From  *Entry
	Depth int
}

// FrontsToRead returns, by group, what [Choose] needs to have read, and the fronts that need no read.
func FrontsToRead(candidates []*Entry, b Budget) (asked map[string]Front, known map[string][]*Entry) {
	heads := map[string]*Entry{}
	for _, c := range candidates {
		if c.GroupID != "" && c.IsHead {
			heads[c.GroupID] = c
		} else if c.GroupID != "" && heads[c.GroupID] == nil {
			heads[c.GroupID] = nil
		}
	}
	// The fewer groups there are to fill the claim, the deeper it looks into each.
	depth := max(1, min(b.PerGroup, b.Messages, 8*b.Messages/max(1, len(heads))))
	asked, known = map[string]Front{}, map[string][]*Entry{}
	for id, head := range heads {
		if head != nil && depth == 1 {
			known[id] = []*Entry{head}
		} else {
			asked[id] = Front{From: head, Depth: depth}
		}
	}
	return asked, known
}
