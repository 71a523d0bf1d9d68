package state

import (
	"cmp"
	"slices"
	"time"
)

const expiredReason = "its row deletion policy may have removed rows before the scan came to them"

// Expire returns the history of a table whose scan stands at position, and whose rows may be deleted once
// they are as old as lifetime, unless that is zero. A scan cannot see what is gone, so that is a gap.
func (h History) Expire(position, now time.Time, lifetime time.Duration) History {
	if lifetime == 0 {
		h.Accounted = time.Time{}
		return h
	}
	from, expired := cmp.Or(Later(position, h.Accounted), now), now.Add(-lifetime)
	if !from.Before(expired) {
		if from.Sub(h.Accounted) > lifetime/4 { // it is stored only now and then
			h.Accounted = from
		}
		return h
	}
	grows := slices.IndexFunc(h.Gaps, func(g Gap) bool { return g.Reason == expiredReason && !g.To.Before(h.Accounted) })
	if h.Accounted = expired; grows < 0 {
		return h.withGap(Gap{From: from, To: expired, Reason: expiredReason})
	}
	h.Gaps = slices.Clone(h.Gaps)
	h.Gaps[grows].To = expired
	return h
}
