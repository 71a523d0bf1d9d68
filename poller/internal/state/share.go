package state

import (
	"cmp"
	"slices"
	"time"
)

// Share is one replica's next move.
//
// There is no leader. Replicas that see the same state reach the same shares, and
// where they see different states the tokens settle it. Nobody steals from a
// live owner: one that has too much finishes what it has sent and lets go, so
// rebalancing repeats nothing.
type Share struct {
	// Take are units that have no live owner and fall to this replica.
	Take []Unit
	// Keep are units that are stored as this replica's, within its share.
	Keep []Unit
	// Give are units beyond its share.
	Give []Unit
}

// FairShare plans for the replica self, which can work on the given units. Only
// replicas of its scope share them, but any live owner's lease is respected.
func FairShare(self Replica, replicas []Replica, units []Unit, now time.Time) Share {
	peers := []string{self.ID}
	held := map[string]int{self.ID: 0} // by every live replica
	for _, r := range replicas {
		if r.ID != self.ID && r.LiveAt(now) {
			held[r.ID] = 0
			if r.Scope == self.Scope {
				peers = append(peers, r.ID)
			}
		}
	}
	var free, mine []Unit
	for i := range units {
		u := &units[i]
		n, live := held[u.Owner]
		switch {
		case len(u.Position.Parents) > 0:
		case !live:
			free = append(free, *u)
		case u.Owner == self.ID:
			mine = append(mine, *u)
			fallthrough
		default:
			held[u.Owner] = n + 1
		}
	}
	total := len(free)
	for _, id := range peers {
		total += held[id]
	}

	// The remainder goes to those who hold most, so a settled feed stays still.
	// Free units are dealt out in the same order, so replicas do not race.
	slices.SortFunc(peers, func(a, b string) int { return cmp.Or(held[b]-held[a], cmp.Compare(a, b)) })
	var share Share
	for rank, id := range peers {
		quota := total / len(peers)
		if rank < total%len(peers) {
			quota++
		}
		dealt := min(max(quota-held[id], 0), len(free))
		if id == self.ID {
			keep := min(quota, len(mine))
			share = Share{Take: free[:dealt], Keep: mine[:keep], Give: mine[keep:]}
		}
		free = free[dealt:]
	}
	return share
}

// Shares is [FairShare] with ranges dealt apart from the other units, so that each replica has some of both.
func Shares(self Replica, replicas []Replica, units []Unit, now time.Time) Share {
	var ranges []Unit
	others := slices.DeleteFunc(slices.Clone(units), func(u Unit) bool {
		if u.Kind == Range {
			ranges = append(ranges, u)
		}
		return u.Kind == Range
	})
	a, b := FairShare(self, replicas, others, now), FairShare(self, replicas, ranges, now)
	return Share{
		Take: slices.Concat(a.Take, b.Take), Keep: slices.Concat(a.Keep, b.Keep), Give: slices.Concat(a.Give, b.Give),
	}
}

// MayTake is the check inside the claiming transaction. seen is the unit as it
// was planned on, at time now; stored and owner are as the transaction reads
// them, and owner is nil if it has no lease.
func MayTake(self string, seen, stored Unit, owner *Replica, now time.Time) bool {
	return stored.Token == seen.Token && len(stored.Position.Parents) == 0 &&
		(stored.Owner == self || owner == nil || !owner.LiveAt(now))
}
