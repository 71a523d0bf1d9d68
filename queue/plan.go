package queue

// budget limits one claim.
type budget struct {
	messages   int
	bytes      int64
	firstBytes int64 // for the first message, so that a large one gets its turn
	perGroup   int
	// suspect allows one suspect: see policy.suspect.
	crashSuspect bool
	// backToBack says that the claim before this one has only just ended.
	backToBack bool
}

// plan is what a claim sets out to do, decided from read-only reads. The
// claim's transaction checks each step again.
type plan struct {
	// runs are the messages to claim. A run is one ungrouped message, or a group's
	// head and those right behind it.
	runs [][]*row
	// parkings are messages that are due but not their group's head.
	parkings []parking
	// full says that a due message did not fit into the bytes allowed.
	full bool
	// stale says that a rival got to a candidate first.
	stale bool
}

type parking struct{ message, head *row }

// maxParkings keeps a claim with all its parkings within one commit.
const maxParkings = maxBatch / 2

// makePlan chooses among candidates, in their order. fronts holds the leading
// messages of their groups.
func makePlan(candidates []*row, fronts map[string][]*row, b budget, p policy) plan {
	var pl plan
	taken := map[string]bool{}
	fits := func(r *row) bool {
		if len(taken) == b.messages || pl.full {
			return false
		}
		// Once one does not fit, smaller ones must not pass it, or it could starve.
		if pl.full = r.size > b.bytes && (len(taken) > 0 || r.size > b.firstBytes); pl.full {
			return false
		}
		taken[r.key], b.bytes = true, b.bytes-r.size
		return true
	}
	for _, c := range candidates {
		run := []*row{c}
		if c.groupID != "" {
			run = fronts[c.groupID]
		}
		if len(run) == 0 || !run[0].is(c) || p.crashSuspect(c) && !b.crashSuspect || !fits(c) {
			continue
		}
		b.crashSuspect = b.crashSuspect && !p.crashSuspect(c)
		n := 1
		// A message that has failed goes alone, in case a follower was the cause.
		for c.attempts == 0 && n < min(len(run), b.perGroup) && fits(run[n]) {
			n++
		}
		pl.runs = append(pl.runs, run[:n])
	}
	for _, c := range candidates {
		switch front := fronts[c.groupID]; {
		case c.groupID == "" || taken[c.key]:
		case len(front) == 0:
			pl.stale = true
		case front[0].key != c.key && len(pl.parkings) < maxParkings:
			pl.parkings = append(pl.parkings, parking{message: c, head: front[0]})
		}
	}
	return pl
}

// frontsToRead says what must be read to plan for candidates, and returns the
// fronts that need no read.
func frontsToRead(candidates []*row, b budget) (asked map[string]front, known map[string][]*row) {
	heads := map[string]*row{}
	for _, c := range candidates {
		if _, seen := heads[c.groupID]; c.groupID != "" && !seen {
			heads[c.groupID] = nil
		}
		if c.groupID != "" && c.isHead {
			heads[c.groupID] = c
		}
	}
	// Look deeper into each group the fewer groups there are to fill the claim.
	depth := max(1, min(b.perGroup, b.messages, 8*b.messages/max(1, len(heads))))
	asked, known = map[string]front{}, map[string][]*row{}
	for id, head := range heads {
		if head != nil && depth == 1 {
			known[id] = []*row{head}
		} else {
			asked[id] = front{from: head, depth: depth}
		}
	}
	return asked, known
}
