package cron

import (
	"archive/zip"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	robfig "github.com/robfig/cron/v3"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func at(text string) time.Time { return must(time.Parse(time.RFC3339, text)) }

func utc(times []time.Time) string {
	var all []string
	for _, t := range times {
		all = append(all, t.UTC().Format("02 15:04"))
	}
	return strings.Join(all, ", ")
}

func TestTicksWhenClocksChange(t *testing.T) {
	for _, c := range []struct{ cron, zone, from, want string }{
		// Berlin jumps from 02:00 to 03:00 at 01:00 UTC on 28 March 2027, and from 03:00 back to 02:00 at 01:00 UTC on 31 October.
		{"30 2 * * *", "Europe/Berlin", "2027-03-27T00:00:00Z", "27 01:30, 28 01:00, 29 00:30"},
		{"*/20 2 * * *", "Europe/Berlin", "2027-03-27T12:00:00Z", "28 01:00, 29 00:00, 29 00:20"},
		{"30 2 * * *", "Europe/Berlin", "2027-10-30T00:00:00Z", "30 00:30, 31 00:30, 01 01:30"},
		{"30 2 * * *", "Europe/Berlin", "2027-10-31T01:10:00Z", "01 01:30, 02 01:30, 03 01:30"},
		{"30 * * * *", "Europe/Berlin", "2027-10-31T00:00:00Z", "31 00:30, 31 01:30, 31 02:30"},
		{"30 * * * *", "Europe/Berlin", "2027-03-28T00:00:00Z", "28 00:30, 28 01:30, 28 02:30"},
		{"30 2 * * *", "America/New_York", "2027-03-13T00:00:00Z", "13 07:30, 14 07:00, 15 06:30"},
		{"30 1 * * *", "America/New_York", "2027-11-06T00:00:00Z", "06 05:30, 07 05:30, 08 06:30"},
		{"@daily", "America/Santiago", "2027-09-04T00:00:00Z", "04 04:00, 05 04:00, 06 03:00"}, // midnight itself is skipped
		{"0 6 * * *", "Europe/Berlin", "2040-12-30T00:00:00Z", "30 05:00, 31 05:00, 01 05:00"}, // a leap year, after the zone's listed changes
		{"45 1 * * *", "Australia/Lord_Howe", "2027-04-02T00:00:00Z", "02 14:45, 03 14:45, 04 15:15"},
		{"0 * 30 4 *", "Africa/Cairo", "2027-01-01T00:00:00Z", "29 22:00, 29 23:00, 30 00:00"}, // that day has no midnight
		{"0 9 * * 7", "", "2027-01-01T00:00:00Z", "03 09:00, 10 09:00, 17 09:00"},
		{"0 9 * * fri-sun", "", "2027-01-02T00:00:00Z", "02 09:00, 03 09:00, 08 09:00"},
		{"0 9 L * *", "", "2028-01-01T00:00:00Z", "31 09:00, 29 09:00, 31 09:00"},
		{"0 0 29 2 *", "", "2096-03-01T00:00:00Z", "29 00:00, 29 00:00, 29 00:00"},
		{" @every 12h ", "Europe/Berlin", "2027-03-27T12:00:00Z", "28 00:00, 28 12:00, 29 00:00"},
	} {
		times := must(Parse(c.cron, c.zone))
		got := []time.Time{times.Next(at(c.from))}
		for len(got) < 3 {
			got = append(got, times.Next(got[len(got)-1]))
		}
		if utc(got) != c.want {
			t.Errorf("%s in %s from %s: %s, want %s", c.cron, c.zone, c.from, utc(got), c.want)
		}
	}
}

func TestMistakesAreRefused(t *testing.T) {
	for _, text := range []string{
		"", "* * * *", "60 * * * *", "* * 0 * *", "* * * 13 *", "* * * * 8", "*/0 * * * *", "5-1 * * * *", "L * * * *",
		"1,,2 * * * *", "* * * - *", "@reboot", "@every 0s", "1-2-3 * * * *",
	} {
		if _, err := Parse(text, ""); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func TestLastDoesNotStepThroughAllBetween(t *testing.T) {
	times, now := must(Parse("* * * * *", "")), at("2027-01-01T03:10:00Z")
	if last := times.Last(at("1990-01-01T00:00:00Z"), now); !last.Equal(now) {
		t.Errorf("the last tick is %v", last)
	}
}

// Stored schedules were checked by that parser, and must keep their meaning.
func TestExpressionsMeanWhatTheyDoElsewhere(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	choices := [][]string{
		{"*", "0", "*/7", "5/20", "10-40/9,59"}, {"*", "?", "3", "*/5", "9-17"}, {"*", "1,15", "*/2", "*/1", "31"},
		{"*", "JAN-mar", "*/5", "12"}, {"*", "0", "MON-FRI", "*/2", "1/2", "sat,sun"},
	}
	for range 500 {
		var fields []string
		for _, c := range choices {
			fields = append(fields, c[random.IntN(len(c))])
		}
		text := strings.Join(fields, " ")
		ours, theirs := must(Parse(text, "")), must(robfig.ParseStandard(text))
		from := time.Unix(1.8e9+random.Int64N(1e8), 0).UTC()
		if got, want := ours.Next(from), theirs.Next(from); !got.Equal(want) {
			t.Fatalf("%q from %v: %v, want %v", text, from, got, want)
		}
	}
}

// The search looks at the wall clock once a minute, around each change of every zone in a year.
func TestTicksAgainstASearchOfEveryZone(t *testing.T) {
	zones := must(zip.OpenReader(filepath.Join(strings.TrimSpace(string(must(exec.Command("go", "env", "GOROOT").Output()))), "lib/time/zoneinfo.zip")))
	defer zones.Close()
	changes := 0
	for _, file := range zones.File {
		zone := must(time.LoadLocation(file.Name))
		for from := at("2027-01-01T00:00:00Z"); from.Year() == 2027; from = from.Add(day) {
			_, before := from.In(zone).Zone()
			if _, after := from.Add(day).In(zone).Zone(); after == before {
				continue
			}
			changes++
			date := from.Add(day / 2).In(zone)
			for _, text := range []string{"0,30 0-4,23 * * *", fmt.Sprintf("15,45 * %d,L * *", date.Day())} {
				compare(t, must(Parse(text, file.Name)), from.Add(-day/2), from.Add(3*day/2))
			}
		}
	}
	if changes < 200 {
		t.Errorf("only %d changes were checked", changes)
	}
}

func compare(t *testing.T, times Timetable, from, until time.Time) {
	t.Helper()
	shown := func(at time.Time) time.Time {
		_, offset := at.In(times.zone).Zone()
		return at.Add(time.Duration(offset) * time.Second)
	}
	matches := func(r time.Time) bool {
		return times.matchesDate(r) && times.hour.values[r.Hour()] && times.minute.values[r.Minute()]
	}
	next, highest := times.Next(from), shown(from)
	for now := from.Add(time.Minute); now.Before(until); now = now.Add(time.Minute) {
		ticks := times.hour.any && matches(shown(now))
		for !times.hour.any && highest.Before(shown(now)) {
			highest = highest.Add(time.Minute)
			ticks = ticks || matches(highest)
		}
		if ticks != now.Equal(next) {
			t.Fatalf("%v: a tick at %v is %v, and the next is %v", times.zone, now, ticks, next)
		} else if ticks {
			next = times.Next(now)
		}
	}
}
