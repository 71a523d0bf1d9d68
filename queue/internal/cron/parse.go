package cron

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // so that every receiver can fire every schedule, in any image
)

var (
	shorthands = map[string]string{
		"@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *", "@monthly": "0 0 1 * *", "@weekly": "0 0 * * 0",
		"@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@hourly": "0 * * * *",
	}
	monthNames   = strings.Fields("- jan feb mar apr may jun jul aug sep oct nov dec")
	weekdayNames = strings.Fields("sun mon tue wed thu fri sat")
)

// Parse takes five fields, a shorthand such as @daily, or "@every 90s". An empty zone is UTC.
func Parse(expression, timeZone string) (Timetable, error) {
	zone, err := time.LoadLocation(timeZone)
	if err != nil || zone == time.Local {
		return Timetable{}, fmt.Errorf(
			"%.80q is no time zone that this program knows: use a name such as Europe/Berlin", timeZone)
	}
	expression = strings.ToLower(strings.TrimSpace(expression))
	if strings.Contains(expression, "tz=") {
		return Timetable{}, errors.New("give the time zone apart from the cron expression")
	}
	if period, ok := strings.CutPrefix(expression, "@every "); ok {
		every, err := time.ParseDuration(strings.TrimSpace(period))
		if err != nil || every < time.Second || every%time.Second != 0 {
			return Timetable{}, errors.New("@every takes whole seconds, and at least one")
		}
		return Timetable{every: every}, nil
	}
	words := strings.Fields(cmp.Or(shorthands[expression], expression))
	if len(words) != 5 {
		return Timetable{}, errors.New(`write five fields, as in "30 2 * * MON", or @daily or "@every 90s"`)
	}
	t := Timetable{zone: zone}
	return t, errors.Join(
		t.minute.parse(words[0], 0, 59, nil), t.hour.parse(words[1], 0, 23, nil), t.day.parse(words[2], 1, 31, nil),
		t.month.parse(words[3], 1, 12, monthNames), t.weekday.parse(words[4], 0, 6, weekdayNames))
}

// field is the values that one field of an expression allows.
type field struct {
	values [60]bool
	// any says that it was written as *. last says that it has L, the last day of the month.
	any, last bool
}

func (f *field) parse(text string, least, most int, names []string) error {
	for item := range strings.SplitSeq(text, ",") {
		if item == "l" && most == 31 {
			f.last = true
		} else if !f.add(item, least, most, names) {
			return fmt.Errorf("%.40q is no value, range or step from %d to %d", item, least, most)
		}
	}
	return nil
}

// add takes an item such as 5, mon-fri or */15, and reports whether it is one.
func (f *field) add(item string, least, most int, names []string) bool {
	number := func(word string) int {
		if n, err := strconv.Atoi(word); err == nil {
			return n
		}
		return slices.Index(names, word)
	}
	span, stepText, stepped := strings.Cut(item, "/")
	fromText, toText, ranged := strings.Cut(span, "-")
	from, to, step := number(fromText), number(toText), 1
	if stepped {
		step = number(stepText)
	}
	switch {
	case span == "*" || span == "?":
		from, to = least, most
		f.any = f.any || step == 1
	case !ranged && stepped:
		to = most
	case !ranged:
		to = from
	}
	period := most + 1
	if most == 6 { // Sunday is both 0 and 7, so that a range can end with it
		most++
		if to == 0 && from > 0 {
			to = 7
		}
	}
	if from < least || to > most || from > to || step < 1 {
		return false
	}
	for n := from; n <= to; n += min(step, period) {
		f.values[n%period] = true
	}
	return true
}
