package queue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/google/go-cmp/cmp"

	"github.com/spez/spez/speztest"
)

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
		{" @every 12h ", "Europe/Berlin", "2027-03-27T12:00:00Z", "28 00:00, 28 12:00, 29 00:00"},
	} {
		times := must(parseTimetable(c.cron, c.zone))
		first := times.next(at(c.from))
		if got, _ := times.due(first, MissedAll, never, time.Time{}, 3); utc(got) != c.want {
			t.Errorf("%s in %s from %s: %s, want %s", c.cron, c.zone, c.from, utc(got), c.want)
		}
	}
}

func TestMissedTicks(t *testing.T) {
	owed, now := at("2027-01-01T00:00:00Z"), at("2027-01-01T03:10:00Z")
	for _, cron := range []string{"@hourly", "@every 1h"} {
		for missed, want := range map[Missed]string{"": "01 03:00", MissedNone: "", MissedAll: "01 00:00, 01 01:00, 01 02:00, 01 03:00"} {
			times := must(parseTimetable(cron, ""))
			if got, next := times.due(owed, missed, now, now.Add(-time.Minute), 10); utc(got) != want || next.UTC().Hour() != 4 {
				t.Errorf("%s, %q: %s, then %v", cron, missed, utc(got), next)
			}
			if got, _ := times.due(owed, missed, now, owed, 10); len(got) != 4 {
				t.Errorf("%s, %q: a receiver that was only late sent %s", cron, missed, utc(got))
			}
		}
	}
	if last := must(parseTimetable("* * * * *", "")).last(at("1990-01-01T00:00:00Z"), now); !last.Equal(now) {
		t.Errorf("the last tick is %v", last)
	}
}

func TestSchedulesAreStored(t *testing.T) {
	bothDialects(t, func(g *rig) {
		for text, s := range map[string]Schedule{
			"five fields": {Key: "a", Cron: "* * *"}, "no time zone": {Key: "a", Cron: "@daily", TimeZone: "Mars/Olympus"},
			"needs a key": {Cron: "@daily"}, "whole seconds": {Key: "a", Cron: "@every 1500ms"}, "no tick": {Key: "a", Cron: "0 0 30 2 *"},
			"one, all or none": {Key: "a", Cron: "@daily", Missed: "some"}, "apart": {Key: "a", Cron: "CRON_TZ=UTC @daily"},
		} {
			if err := g.Schedule(g.ctx, s); err == nil || !strings.Contains(err.Error(), text) {
				g.Errorf("%+v: %v", s, err)
			}
		}
		want := Schedule{Key: "report", Cron: "@every 1h", TimeZone: "Asia/Tokyo", Kind: "k", Payload: []byte{0, 255}, Attributes: map[string]string{"a": "b"}, Group: "g"}
		g.ok(g.Schedule(g.ctx, want))
		g.send("", "report") // a message's key is another thing
		want.Next = time.Now().Add(-90 * time.Minute).Truncate(time.Second)
		must(g.client.Apply(g.ctx, []*spanner.Mutation{g.table.putSchedule(want, cells{})}))
		want.Cron = "@every 60m"
		g.ok(g.Schedule(g.ctx, want)) // a change must not drop the tick that is due
		if diff := cmp.Diff([]Schedule{want}, must(g.Schedules(g.ctx))); diff != "" {
			g.Fatal(diff)
		}
		g.has(Stats{Due: 1})

		tick := want.Next.Add(time.Hour).UTC().Format(time.RFC3339)
		d := g.claims(g.receiver(ReceiverConfig{}), "report", "report@"+tick)[1]
		if d.Kind != "k" || d.Group != "g" || string(d.Payload) != "\x00\xff" || d.Attributes[AttrScheduledAt] != tick || d.Attributes["a"] != "b" {
			g.Errorf("%+v", d.Envelope)
		}
		if n := must(g.Unschedule(g.ctx, "report", "unknown")); n != 1 || must(g.Schedules(g.ctx)) != nil {
			g.Errorf("removed %d", n)
		}
		g.has(Stats{InFlight: 2})
	})
}

// The receivers have no room for a message, and commits lose their replies.
func TestEachTickIsSentOnceByBusyReceivers(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Schedule(g.ctx, Schedule{Key: "s", Cron: "@every 1s", Missed: MissedAll}))
	first := must(g.Schedules(g.ctx))[0].Next
	g.send("", numbered("m", 3)...)
	g.env.Inject(speztest.Fault{Match: commitsOf("chores"), DropReply: true, Times: 1})
	for range 3 {
		g.run(ReceiverConfig{Concurrency: 1, GracePeriod: time.Millisecond}, func(ctx context.Context, _ *Delivery) error {
			<-ctx.Done()
			return ctx.Err()
		})
	}
	var want, got []string
	for i := range 3 {
		want = append(want, Schedule{Key: "s"}.message(first.Add(time.Duration(i)*time.Second)).Key)
	}
	errEnough := errors.New("enough")
	err := g.Watch(g.ctx, first.Add(-time.Millisecond), func(e Envelope) error {
		if e.Attributes[AttrScheduledAt] != "" {
			got = append(got, e.Key)
		}
		if len(got) == len(want) {
			return errEnough
		}
		return nil
	})
	if !errors.Is(err, errEnough) || !slices.Equal(got, want) {
		t.Errorf("sent %v, %v; want %v", got, err, want)
	}
}

func TestManyDueSchedulesKeepNoMessageWaiting(t *testing.T) {
	g := plainRig(t)
	var ms []*spanner.Mutation
	for _, key := range numbered("s", 300) {
		ms = append(ms, g.table.putSchedule(Schedule{Key: key, Cron: "@yearly", Next: at("2020-01-01T00:00:00Z")}, cells{}))
	}
	must(g.client.Apply(g.ctx, ms))
	g.send("", "plain")
	r := g.receiver(ReceiverConfig{})
	if ds := must(r.Claim(g.ctx, 1)); fmt.Sprint(keysOf(ds)) != "[plain]" {
		t.Errorf("claimed %v", keysOf(ds))
	}
	if ds := must(r.Claim(g.ctx, 1000)); len(ds) != 300 {
		t.Errorf("%d ticks", len(ds))
	}
}
