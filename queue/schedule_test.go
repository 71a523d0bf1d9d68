package queue

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue/internal/store"
	"github.com/spez/spez/speztest"
)

func at(text string) time.Time { return must(time.Parse(time.RFC3339, text)) }

func TestSchedulesAreStored(t *testing.T) {
	g := plainRig(t)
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
	g.owe(want.Key, want.Next)
	if diff := cmp.Diff([]Schedule{overdue(want)}, must(g.Schedules(g.ctx))); diff != "" {
		g.Fatal(diff)
	}
	g.has(Stats{Due: 1})

	tick := want.Next.Add(time.Hour).UTC().Format(time.RFC3339)
	g.ok(g.Schedule(g.ctx, Schedule{Key: "report", Cron: "@yearly", Payload: []byte("new")})) // the old one owes a tick
	if s := must(g.Schedules(g.ctx))[0]; s.Overdue || s.LastFired.IsZero() || s.Next.YearDay() != 1 {
		g.Errorf("%+v", s)
	}
	d := g.claims(g.receiver(ReceiverConfig{}), "report", "report@"+tick)[1]
	if d.Kind != "k" || d.Group != "g" || string(d.Payload) != "\x00\xff" || d.Attributes[AttrScheduledAt] != tick || d.Attributes["a"] != "b" {
		g.Errorf("%+v", d.Envelope)
	}
	if n := must(g.Unschedule(g.ctx, "report", "unknown")); n != 1 || must(g.Schedules(g.ctx)) != nil {
		g.Errorf("removed %d", n)
	}
	g.has(Stats{InFlight: 2})
}

// The receivers have no room for a message, and commits lose their replies.
func TestEachTickIsSentOnceByBusyReceivers(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Schedule(g.ctx, Schedule{Key: "s", Cron: "@every 1s", Missed: MissedAll}))
	first := must(g.Schedules(g.ctx))[0].Next
	g.send("", numbered("m", 3)...)
	g.env.Inject(speztest.Fault{Match: commitsOf("maintain"), DropReply: true, Times: 1})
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

func TestLongManyDueSchedulesKeepNoMessageWaiting(t *testing.T) {
	proctest.Long(t)
	g := plainRig(t)
	g.ok(g.store.Transact(g.ctx, "test", func(_ context.Context, tx *store.Tx) error {
		for _, key := range numbered("s", 300) {
			r := store.NewRow(key, "", nil, "", time.Time{})
			r.Timing = store.Timing{Cron: "@yearly", NextTick: at("2020-01-01T00:00:00Z")}
			tx.PutSchedule(r)
		}
		return nil
	}))
	g.send("", "plain")
	r := g.receiver(ReceiverConfig{})
	if ds := must(r.Claim(g.ctx, 1)); fmt.Sprint(keysOf(ds)) != "[plain]" {
		t.Errorf("claimed %v", keysOf(ds))
	}
	if ds := must(r.Claim(g.ctx, 1000)); len(ds) != 300 {
		t.Errorf("%d ticks", len(ds))
	}
}

func TestMissedTicks(t *testing.T) {
	g := plainRig(t)
	for _, missed := range []Missed{MissedOne, MissedAll, MissedNone} {
		g.ok(g.Schedule(g.ctx, Schedule{Key: string(missed), Cron: "@every 1h", Missed: missed}))
		g.owe(string(missed), time.Now().Add(-190*time.Minute))
	}
	sent := map[string]int{}
	for _, d := range must(g.receiver(ReceiverConfig{}).Claim(g.ctx, 100)) {
		sent[d.Key[:3]]++
	}
	if !maps.Equal(sent, map[string]int{"one": 1, "all": 4}) {
		t.Errorf("sent %v", sent)
	}
	for _, s := range must(g.Schedules(g.ctx)) {
		if left := time.Until(s.Next); left < 40*time.Minute || left > 50*time.Minute {
			t.Errorf("%s ticks next in %v", s.Key, left)
		}
	}
}

func TestMissedNoneSendsTheTicksThatAreNotYetMissed(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Schedule(g.ctx, Schedule{Key: "s", Cron: "@every 1h", Missed: MissedNone}))
	now := time.Now()
	g.owe("s", now.Add(-190*time.Minute))
	due := store.Entries(must(must(g.store.View(g.ctx, false)).Schedules(g.ctx)))
	g.ok(g.store.Transact(g.ctx, "test", func(ctx context.Context, tx *store.Tx) error {
		_, err := tx.Maintain(ctx, due, now, g.fire(ctx, now, now.Add(-90*time.Minute)))
		return err
	}))
	g.has(Stats{Due: 2})
}

func overdue(s Schedule) Schedule {
	s.Overdue = true
	return s
}

func TestAnOldProgramsScheduleDoesNotUndoANewOnes(t *testing.T) {
	g := plainRig(t)
	var log bytes.Buffer
	start := func(s Schedule, want string) *Queue {
		t.Helper()
		q := must(New(Config{Client: g.store.Client, Name: "jobs", Logger: slog.New(slog.NewTextHandler(&log, nil))}))
		s.Key = "report"
		if g.ok(q.Schedule(g.ctx, s)); must(g.Schedules(g.ctx))[0].Cron != want {
			t.Fatalf("after %+v, the schedule is not %s", s, want)
		}
		return q
	}
	start(Schedule{Cron: "@daily"}, "@daily")
	newer := start(Schedule{Cron: "@weekly"}, "@weekly")
	start(Schedule{Cron: "@daily"}, "@weekly")
	if text := log.String(); strings.Count(text, "was changed") != 1 || strings.Count(text, "its change stands") != 1 {
		t.Errorf("the log has:\n%s", text)
	}
	// A program that goes back by its own choice is no old one.
	if g.ok(newer.Schedule(g.ctx, Schedule{Key: "report", Cron: "@daily"})); must(g.Schedules(g.ctx))[0].Cron != "@daily" {
		t.Error("a later call was not stored")
	}
	start(Schedule{Cron: "@weekly", Force: true}, "@weekly")
}

func TestAScheduleIsFiredByHand(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Schedule(g.ctx, Schedule{Key: "s", Cron: "@every 1000h", Kind: "k", Payload: []byte("p")}))
	before := must(g.Schedules(g.ctx))[0]
	d := g.claims(g.receiver(ReceiverConfig{}), must(g.Fire(g.ctx, "s")))[0]
	after := must(g.Schedules(g.ctx))[0]
	if d.Kind != "k" || string(d.Payload) != "p" || !before.LastFired.IsZero() || after.LastFired.IsZero() || !after.Next.Equal(before.Next) {
		g.Errorf("%+v, from %+v", d.Envelope, after)
	}
	if _, err := g.Fire(g.ctx, "unknown"); !errors.Is(err, ErrNoJob) {
		g.Error(err)
	}
	if g.owe("s", time.Now().Add(-2*time.Minute)); must(g.depth(g.ctx)).OverdueSchedules != 1 {
		g.Error("the gauge shows no overdue schedule")
	}
}
