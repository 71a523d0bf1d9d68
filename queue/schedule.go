package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/cron"
	"github.com/spez/spez/queue/internal/store"
)

// Schedule sends a message at each of its ticks, exactly once, while any receiver of the queue runs.
type Schedule struct {
	// Key names the schedule. A message's key is this, an @ and the tick. It is required, and at most 900 bytes.
	Key string
	// Cron has five fields, as in "30 2 * * MON-FRI", or is like "@daily" or "@every 90s".
	//
	// When clocks change, a schedule that names its hours ticks when the clock first reaches or
	// passes its time. With * for the hour it goes by the hours that really pass.
	Cron string
	// TimeZone is a name such as "Europe/Berlin". The default is UTC.
	TimeZone string
	// Missed says what becomes of the ticks that fell while no receiver ran.
	Missed Missed

	// These are as in [Message].
	Kind       string
	Payload    []byte
	Attributes map[string]string
	Group      string

	// Next is the next tick. The queue sets it.
	Next time.Time
}

// Missed is a choice for [Schedule.Missed].
type Missed string

// The choices.
const (
	MissedOne  Missed = "one" // the default: the last stands for them all
	MissedAll  Missed = "all"
	MissedNone Missed = "none"
)

// AttrScheduledAt is the attribute that has the tick for which a [Schedule] sent a message, in RFC 3339.
const AttrScheduledAt = "spez_scheduled_at"

const maxScheduleKey = 900

func (s Schedule) message(tick time.Time) Message {
	at := tick.UTC().Format(time.RFC3339)
	attributes := with(s.Attributes, AttrScheduledAt, at)
	return Message{Key: s.Key + "@" + at, Kind: s.Kind, Payload: s.Payload, Group: s.Group, Attributes: attributes}
}

func scheduleOf(r *store.Row) Schedule {
	e := envelopeOf(r)
	delete(e.Attributes, store.AttrKind)
	if len(e.Attributes) == 0 {
		e.Attributes = nil
	}
	return Schedule{
		Key: r.Key, Cron: r.Cron, TimeZone: r.TimeZone, Missed: Missed(r.Missed), Next: r.NextTick,
		Kind: e.Kind, Payload: e.Payload, Attributes: e.Attributes, Group: e.Group,
	}
}

// Schedule stores a schedule, in place of any with its key. It keeps that one's next tick
// if the times are the same or the tick is due, so a program may store its schedules whenever it starts.
func (q *Queue) Schedule(ctx context.Context, s Schedule) error {
	_, err := q.commit(ctx, "schedule", s.put)
	return err
}

// ScheduleTx is like [Queue.Schedule], and takes effect if tx commits.
func (q *Queue) ScheduleTx(ctx context.Context, tx *spanner.ReadWriteTransaction, s Schedule) error {
	_, err := q.within(ctx, tx, "schedule", s.put)
	return err
}

func (s Schedule) put(ctx context.Context, tx *store.Tx) (int, error) {
	times, err := cron.Parse(s.Cron, s.TimeZone)
	switch {
	case err != nil:
	case s.Key == "" || len(s.Key) > maxScheduleKey:
		err = fmt.Errorf("a schedule needs a key of up to %d bytes", maxScheduleKey)
	case !slices.Contains([]Missed{"", MissedOne, MissedAll, MissedNone}, s.Missed):
		err = errors.New("of missed ticks a schedule can send one, all or none")
	case times.Next(time.Now()).IsZero():
		err = errors.New("the schedule has no tick, since no month has such a day")
	default:
		err = s.message(store.Never).Validate()
	}
	if err != nil {
		return 0, err
	}
	template := Message{Key: s.Key, Kind: s.Kind, Payload: slices.Clone(s.Payload), Attributes: s.Attributes, Group: s.Group}
	now := time.Now()
	r, _ := template.outgoing(now) // its message is valid
	r.Timing = store.Timing{Cron: s.Cron, TimeZone: s.TimeZone, Missed: string(s.Missed), NextTick: times.Next(now)}
	stored, err := tx.Schedules(ctx, store.Keyed(s.Key))
	for _, old := range stored {
		if old.ChangedAt.After(now) { // it last changed after its last tick, whatever this host's clock says
			now = old.ChangedAt
			r.NextTick = times.Next(now)
		}
		if old.Cron == s.Cron && cmp.Or(old.TimeZone, "UTC") == cmp.Or(s.TimeZone, "UTC") || old.NextTick.Before(now) {
			r.NextTick = old.NextTick
		}
	}
	tx.PutSchedule(r.Row)
	return 1, err
}

// Unschedule removes the schedules with these keys, and returns how many there were. Their messages stay.
func (q *Queue) Unschedule(ctx context.Context, keys ...string) (int, error) {
	return q.commit(ctx, "unschedule", onKeys(keys, (*store.Tx).Unschedule))
}

// UnscheduleTx is like [Queue.Unschedule], and takes effect if tx commits.
func (q *Queue) UnscheduleTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	return q.within(ctx, tx, "unschedule", onKeys(keys, (*store.Tx).Unschedule))
}

// Schedules returns the queue's schedules, by key.
func (q *Queue) Schedules(ctx context.Context) (all []Schedule, err error) {
	var rows []*store.Row
	v, err := q.store.View(ctx, true)
	if err == nil {
		rows, err = v.Schedules(ctx)
	}
	for _, r := range rows {
		all = append(all, scheduleOf(r))
	}
	slices.SortFunc(all, func(a, b Schedule) int { return strings.Compare(a.Key, b.Key) })
	return all, q.store.Explain(ctx, "list schedules", err)
}

// fire is [run.Queue.Fire].
func (q *Queue) fire(ctx context.Context, now, missedBefore time.Time) store.Fire {
	return func(tx *store.Tx, r *store.Row, limit int) (sends []*store.Row) {
		s := scheduleOf(r)
		times, err := cron.Parse(s.Cron, s.TimeZone)
		if err != nil { // its ticks stay owed, for a receiver that understands it
			q.log.ErrorContext(ctx, "this receiver cannot fire a schedule, and puts it off", "schedule", s.Key, "error", err)
			tx.Advance(r, now.Add(15*time.Second))
			return nil
		}
		tick := s.Next
		if tick.Before(missedBefore) && s.Missed == MissedNone {
			tick = times.Next(times.Last(tick, now))
		} else if tick.Before(missedBefore) && s.Missed != MissedAll {
			tick = times.Last(tick, now)
		}
		for ; !tick.IsZero() && !tick.After(now) && len(sends) < limit; tick = times.Next(tick) {
			send, _ := s.message(tick).outgoing(now) // it was checked when it was stored
			sends = append(sends, send.Row)
		}
		r.NextTick = cmp.Or(tick, store.Never)
		tx.Advance(r, r.NextTick)
		return sends
	}
}
