package queue

import (
	"cmp"
	"errors"
	"fmt"
	"sort"
	"strings"
	"time"
	_ "time/tzdata" // so that every receiver can fire every schedule, in any image

	"github.com/robfig/cron/v3"
)

// timetable is the ticks of a schedule.
type timetable struct {
	// next returns the first tick after a time, or zero if there is none in five years.
	next func(time.Time) time.Time
	// every is the period of an @every, whose ticks depend on where it began.
	every time.Duration
}

// anyHour is the bit that the parser sets for *.
const anyHour = 1 << 63

func parseTimetable(expression, timeZone string) (timetable, error) {
	zone, err := time.LoadLocation(timeZone)
	if err != nil || zone == time.Local {
		return timetable{}, fmt.Errorf("%.80q is no time zone that this program knows: use a name such as Europe/Berlin", timeZone)
	} else if strings.Contains(expression, "TZ=") {
		return timetable{}, errors.New("give the time zone apart from the cron expression")
	}
	expression = strings.TrimSpace(expression)
	parsed, err := cron.ParseStandard(expression)
	if err != nil {
		return timetable{}, fmt.Errorf("write five fields, as in \"30 2 * * MON\", or @daily or \"@every 90s\": %w", err)
	}
	spec, calendar := parsed.(*cron.SpecSchedule)
	if !calendar {
		every := parsed.(cron.ConstantDelaySchedule).Delay
		if asked, _ := time.ParseDuration(strings.TrimPrefix(expression, "@every ")); asked != every { // the parser rounds it without a word
			return timetable{}, errors.New("@every takes whole seconds, and at least one")
		}
		return timetable{next: parsed.Next, every: every}, nil
	} else if spec.Location = zone; spec.Hour&anyHour != 0 {
		return timetable{next: spec.Next}, nil
	}
	// Stepping through the wall clock's readings, as if it never changed, visits each once.
	spec.Location = time.UTC
	return timetable{next: func(after time.Time) time.Time {
		for reading := spec.Next(readingAt(after.In(zone))); !reading.IsZero(); reading = spec.Next(reading) {
			if tick := firstReached(reading, zone); tick.After(after) {
				return tick
			}
		}
		return time.Time{}
	}}, nil
}

// readingAt returns what the wall clock shows at t, as a time in UTC.
func readingAt(t time.Time) time.Time {
	_, offset := t.Zone()
	return t.UTC().Add(time.Duration(offset) * time.Second)
}

// firstReached returns when a zone's clock first shows a reading, or jumps past it. [time.Date] leaves both open.
func firstReached(reading time.Time, zone *time.Location) time.Time {
	offsetAt := func(t time.Time) time.Duration { return readingAt(t.In(zone)).Sub(t) }
	before, after := offsetAt(reading.Add(-24*time.Hour)), offsetAt(reading.Add(24*time.Hour))
	first := reading.Add(-max(before, after))
	if readingAt(first.In(zone)).Equal(reading) {
		return first
	}
	return first.Add(time.Second * time.Duration(sort.Search(int((after-before).Abs()/time.Second), func(seconds int) bool {
		return !readingAt(first.Add(time.Duration(seconds) * time.Second).In(zone)).Before(reading)
	})))
}

// due returns up to limit of the ticks to send now, from the first that is owed, and the tick
// after them. If that first one is before missedBefore, no receiver ran, and all that are due were missed.
func (t timetable) due(owed time.Time, missed Missed, now, missedBefore time.Time, limit int) (ticks []time.Time, following time.Time) {
	if owed.Before(missedBefore) && missed != MissedAll {
		if owed = t.last(owed, now); missed == MissedNone {
			owed = t.next(owed)
		}
	}
	for ; !owed.IsZero() && !owed.After(now) && len(ticks) < limit; owed = t.next(owed) {
		ticks = append(ticks, owed)
	}
	return ticks, cmp.Or(owed, never)
}

// last returns the last tick up to now, given one that is, and does not step through all between.
func (t timetable) last(tick, now time.Time) time.Time {
	if t.every > 0 {
		return tick.Add(now.Sub(tick).Truncate(t.every))
	}
	passed := func(tick time.Time) bool { return !tick.IsZero() && !tick.After(now) }
	for back := time.Minute; now.Add(-back).After(tick); back *= 2 {
		if recent := t.next(now.Add(-back)); passed(recent) {
			tick = recent
		}
	}
	for later := t.next(tick); passed(later); later = t.next(later) {
		tick = later
	}
	return tick
}
