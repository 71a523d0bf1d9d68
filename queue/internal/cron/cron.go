// Package cron turns an expression and a time zone into ticks.
//
// A reading is what a wall clock shows, held as a time in UTC. When clocks change, an expression that names its
// hours ticks when the clock first reaches or passes its reading. One with * for the hour ticks whenever it is shown.
package cron

import (
	"sort"
	"time"
)

const (
	day = 24 * time.Hour
	// horizon is the longest time between two leap days.
	horizon = 8 * 366 * day
)

// Timetable is the ticks of an expression.
type Timetable struct {
	// every is the period of an @every, whose ticks depend on where it began.
	every time.Duration

	zone                              *time.Location
	minute, hour, day, month, weekday field
}

// Next returns the first tick after a time, or zero if there will be none.
func (t *Timetable) Next(after time.Time) time.Time {
	if t.every > 0 {
		return after.Truncate(time.Second).Add(t.every)
	}
	from := after.UTC().Truncate(time.Second).Add(time.Second)
	// Each round looks at most a day ahead, in which the offset changes at most once.
	for end := from.Add(horizon); from.Before(end); {
		offset := t.offset(from)
		until := t.offsetEnds(from)
		// A named reading that the clock has jumped over is reached at the jump, and a repeated one has been reached.
		first := from.Add(offset)
		if !t.hour.any {
			first = t.highestReading(from).Add(time.Second)
		}
		if reading, ok := t.firstMatch(first, until.Add(offset)); ok {
			return from.Add(max(reading.Sub(from.Add(offset)), 0))
		}
		from = until
	}
	return time.Time{}
}

func (t *Timetable) offset(at time.Time) time.Duration {
	_, seconds := at.In(t.zone).Zone()
	return time.Duration(seconds) * time.Second
}

// offsetEnds returns when the zone's offset next changes, or the time a day later if that is sooner.
func (t *Timetable) offsetEnds(from time.Time) time.Time {
	offset := t.offset(from)
	if t.offset(from.Add(day)) == offset {
		return from.Add(day)
	}
	after := func(seconds int) time.Time { return from.Add(time.Duration(seconds) * time.Second) }
	return after(sort.Search(int(day/time.Second), func(s int) bool { return t.offset(after(s)) != offset }))
}

// highestReading returns the highest reading that the clock has shown before a time.
func (t *Timetable) highestReading(before time.Time) time.Time {
	last := before.Add(-time.Second)
	highest := last.Add(t.offset(last))
	beforeChange := t.offsetEnds(before.Add(-day)).Add(-time.Second)
	if reading := beforeChange.Add(t.offset(beforeChange)); reading.After(highest) {
		return reading
	}
	return highest
}

// firstMatch returns the first reading of a span that the expression matches.
func (t *Timetable) firstMatch(from, until time.Time) (time.Time, bool) {
	for r := from.Add(time.Minute - time.Second).Truncate(time.Minute); r.Before(until); {
		switch {
		case !t.matchesDate(r):
			r = r.Truncate(day).Add(day)
		case !t.hour.values[r.Hour()] || !t.minute.values[r.Minute()]:
			r = r.Add(time.Minute)
		default:
			return r, true
		}
	}
	return time.Time{}, false
}

// matchesDate follows cron's rule: if both the day and the weekday are named, either will do.
func (t *Timetable) matchesDate(r time.Time) bool {
	byDay := t.day.values[r.Day()] || t.day.last && r.Add(day).Day() == 1
	byWeekday := t.weekday.values[r.Weekday()]
	if t.day.any || t.weekday.any {
		return t.month.values[r.Month()] && byDay && byWeekday
	}
	return t.month.values[r.Month()] && (byDay || byWeekday)
}

// Last returns the last tick up to now, given an earlier one. It does not step through all between.
func (t *Timetable) Last(tick, now time.Time) time.Time {
	if t.every > 0 {
		return tick.Add(now.Sub(tick).Truncate(t.every))
	}
	passed := func(tick time.Time) bool { return !tick.IsZero() && !tick.After(now) }
	for back := time.Minute; now.Add(-back).After(tick); back *= 2 {
		if recent := t.Next(now.Add(-back)); passed(recent) {
			tick = recent
		}
	}
	for later := t.Next(tick); passed(later); later = t.Next(later) {
		tick = later
	}
	return tick
}
