package state

import (
	"slices"
	"testing"
	"time"
)

func TestRowsThatExpireBeforeAScanComesToThemAreAGap(t *testing.T) {
	const lifetime = 7 * 24 * time.Hour
	day := func(n int) time.Time { return time.Date(2026, 1, n, 0, 0, 0, 0, time.UTC) }
	gap := func(from, to int) Gap { return Gap{From: day(from), To: day(to), Reason: expiredReason} }
	var h History
	for _, step := range []struct {
		what          string
		position, now time.Time
		want          []Gap
	}{
		{"a new feed", time.Time{}, day(1), nil},
		{"its first read, among old rows", day(-100), day(2), nil},
		{"a short outage", day(3), day(10), nil},
		{"a long one", day(10), day(19), []Gap{gap(10, 12)}},
		{"which goes on", day(10), day(20), []Gap{gap(10, 13)}},
		{"having caught up", day(20), day(20), []Gap{gap(10, 13)}},
		{"a rewind", day(1), day(21), []Gap{gap(10, 13)}},
		{"another outage", day(21), day(30), []Gap{gap(10, 13), gap(21, 23)}},
	} {
		if h = h.Expire(step.position, step.now, lifetime); !slices.Equal(h.Gaps, step.want) {
			t.Fatalf("after %s: %v", step.what, h.Gaps)
		}
	}
}
