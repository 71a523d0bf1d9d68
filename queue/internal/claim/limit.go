package claim

import (
	"cmp"
	"time"
)

// GrantPeriod is how much of a rate a claim waits for, so that messages share commits.
const GrantPeriod = 100 * time.Millisecond

// Limit bounds the claims of all receivers together. Zero is no limit.
type Limit struct {
	Rate, InFlight int64
	Per            time.Duration
	// Spent is the time up to which the rate has been used.
	Spent time.Time
}

// Set reports whether l limits anything.
func (l Limit) Set() bool { return l.Rate > 0 || l.InFlight > 0 }

// Room returns how many of the wanted messages may be claimed beside those held, or else when to ask again.
func (l Limit) Room(wanted, held int, now time.Time) (n int, wait time.Duration) {
	if l.InFlight > 0 {
		wanted = min(wanted, int(l.InFlight)-held)
	}
	if wanted <= 0 {
		return 0, GrantPeriod
	}
	if l.Rate == 0 {
		return wanted, 0
	}
	each, have := l.interval(), now.Sub(l.unspent(now))
	if need := max(min(GrantPeriod/each, time.Duration(wanted)), 1) * each; have < need {
		return 0, need - have
	}
	return min(wanted, int(have/each)), 0
}

// Burst returns the most messages that one claim could be allowed.
func (l Limit) Burst() int {
	most := int(cmp.Or(l.InFlight, MaxBatch))
	if l.Rate > 0 {
		most = min(most, max(int(2*GrantPeriod/l.interval()), 1))
	}
	return most
}

// Spend uses the rate for n messages.
func (l *Limit) Spend(n int, now time.Time) {
	if l.Rate > 0 {
		l.Spent = l.unspent(now).Add(time.Duration(n) * l.interval())
	}
}

// interval returns the time that one message takes of the rate.
func (l Limit) interval() time.Duration {
	return max(cmp.Or(l.Per, time.Second)/time.Duration(l.Rate), 1)
}

// unspent returns the time from which the rate can be used. What is older is lost, which bounds a burst.
func (l Limit) unspent(now time.Time) time.Time {
	if oldest := now.Add(-max(2*GrantPeriod, l.interval())); oldest.After(l.Spent) {
		return oldest
	}
	return l.Spent
}
