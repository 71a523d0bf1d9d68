package queue

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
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

	// Force stores it even if it looks like that of an old program: see [Queue.Schedule].
	Force bool

	// The queue sets the rest. Next is the next tick, and LastFired when a message was last sent.
	Next, LastFired time.Time
	// Overdue says that Next passed over a minute ago, so no receiver is running, or none can fire it.
	Overdue bool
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

const (
	maxScheduleKey = 900
	overdueAfter   = time.Minute
	// A program counts as starting for startPeriod, and a deploy as going on for deployPeriod.
	startPeriod, deployPeriod = 5 * time.Minute, time.Hour
)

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
		LastFired: r.FiredAt,
		Kind:      e.Kind, Payload: e.Payload, Attributes: e.Attributes, Group: e.Group,
	}
}

// Schedule stores a schedule, in place of any with its key, so a program may store its schedules whenever
// it starts. The old one first sends the ticks that it owes, and its next tick stays if the times are the same.
//
// An old program that restarts during a deploy must not undo the new one's change. So the first call for
// a key, within five minutes of [New], only logs a warning if what it would store was replaced within the hour.
func (q *Queue) Schedule(ctx context.Context, s Schedule) error {
	return q.schedule(ctx, q.commit, s)
}

// ScheduleTx is like [Queue.Schedule] with Force, and takes effect if tx commits.
func (q *Queue) ScheduleTx(ctx context.Context, tx *spanner.ReadWriteTransaction, s Schedule) error {
	s.Force = true
	return q.schedule(ctx, q.within(tx), s)
}

func (q *Queue) schedule(ctx context.Context, transact transactor, s Schedule) error {
	r, err := s.row()
	if err != nil {
		return q.store.Wrap("schedule", err)
	}
	_, again := q.scheduled.Load(s.Key)
	starting := !again && time.Since(q.openedAt) < startPeriod
	var old *store.Row // the stored one, if it differs
	var outdated bool
	err = transact(ctx, "schedule", func(ctx context.Context, tx *store.Tx) error {
		stored, err := tx.Schedules(ctx, store.Keyed(s.Key))
		if old = nil; err != nil || len(stored) == 0 {
			tx.PutSchedule(r)
			return err
		}
		if s.fingerprint() == scheduleOf(stored[0]).fingerprint() {
			return nil
		}
		old = stored[0]
		if outdated = starting && !s.Force && superseded(old)[s.fingerprint()] > 0; outdated {
			return nil
		}
		return q.replaceSchedule(ctx, tx, *old, *r)
	})
	if err == nil && starting {
		q.scheduled.Store(s.Key, true)
	}
	switch {
	case err != nil || old == nil:
	case !outdated:
		q.log.InfoContext(ctx, "a schedule was changed", "schedule", s.Key, "cron", s.Cron, "was", old.Cron)
	default:
		q.log.WarnContext(ctx, "a newer program has replaced this schedule within the hour, and its change stands: "+
			"after a rollback, use `spez queue schedule`", "schedule", s.Key, "cron", old.Cron, "not_stored", s.Cron)
	}
	return err
}

// row checks s, and returns it as it is stored.
func (s Schedule) row() (*store.Row, error) {
	times, err := cron.Parse(s.Cron, s.TimeZone)
	switch {
	case err != nil:
		return nil, err
	case s.Key == "" || len(s.Key) > maxScheduleKey:
		return nil, fmt.Errorf("a schedule needs a key of up to %d bytes", maxScheduleKey)
	case !slices.Contains([]Missed{"", MissedOne, MissedAll, MissedNone}, s.Missed):
		return nil, errors.New("of missed ticks a schedule can send one, all or none")
	case times.Next(time.Now()).IsZero():
		return nil, errors.New("the schedule has no tick, since no month has such a day")
	}
	m := Message{Key: s.Key, Kind: s.Kind, Payload: slices.Clone(s.Payload), Attributes: s.Attributes, Group: s.Group}
	out, err := m.outgoing(time.Now())
	out.Timing = store.Timing{
		Cron: s.Cron, TimeZone: s.TimeZone, Missed: string(s.Missed), NextTick: times.Next(time.Now()),
	}
	return out.Row, cmp.Or(err, s.message(store.Never).Validate())
}

func (s Schedule) timetable() string { return s.Cron + " in " + cmp.Or(s.TimeZone, "UTC") }

// fingerprint is the same for two schedules that would send the same messages.
func (s Schedule) fingerprint() string {
	m := s.message(store.Never)
	attributes, _ := m.encodeAttributes() // a schedule is checked first
	text := fmt.Appendf(nil, "%q %q %q %q ", s.timetable(), cmp.Or(s.Missed, MissedOne), s.Group, attributes)
	return fmt.Sprintf("%.8x", sha256.Sum256(append(text, s.Payload...)))
}

// superseded returns when each recent definition of a schedule was replaced, in Unix seconds, by its fingerprint.
func superseded(r *store.Row) map[string]int64 {
	all := map[string]int64{}
	_ = json.Unmarshal([]byte(r.Superseded), &all) // it is empty until the first
	maps.DeleteFunc(all, func(_ string, at int64) bool { return time.Since(time.Unix(at, 0)) > deployPeriod })
	return all
}

func (q *Queue) replaceSchedule(ctx context.Context, tx *store.Tx, old, r store.Row) error {
	const mostRemembered = 16
	now := time.Now()
	if old.ChangedAt.After(now) { // it last changed after its last tick, whatever this host's clock says
		now = old.ChangedAt
	}
	var owed []store.Outgoing
	if !old.NextTick.After(now) {
		limit := min(claim.MaxBatch, int(store.CommitBytes/(old.Size+1))+1)
		for _, tick := range q.fire(ctx, now, now.Add(-overdueAfter))(tx, &old, limit) {
			owed = append(owed, store.Outgoing{Row: tick, ReadKey: true, Skip: true})
		}
	}
	if len(owed) > 0 && !old.NextTick.After(now) {
		return errors.New("the stored schedule owes more ticks than a commit holds: run a receiver, or remove it first")
	}
	times, _ := cron.Parse(r.Cron, r.TimeZone) // it has been checked
	r.NextTick, r.FiredAt = times.Next(now), old.FiredAt
	if scheduleOf(&old).timetable() == scheduleOf(&r).timetable() {
		r.NextTick = old.NextTick
	}
	history := superseded(&old)
	if len(history) < mostRemembered {
		history[scheduleOf(&old).fingerprint()] = now.Unix()
	}
	text, _ := json.Marshal(history) // strings and numbers
	r.Superseded = string(text)
	tx.PutSchedule(&r)
	_, err := tx.Send(ctx, owed)
	return err
}

// Fire sends a schedule's message now, beside its ticks, and returns that message's key.
// If there is no such schedule it returns [ErrNoJob].
func (q *Queue) Fire(ctx context.Context, key string) (sent string, err error) {
	err = q.commit(ctx, "schedule", func(ctx context.Context, tx *store.Tx) error {
		stored, err := tx.Schedules(ctx, store.Keyed(key))
		if err != nil || len(stored) == 0 {
			return cmp.Or(err, fmt.Errorf("no schedule has this key, and so %w", ErrNoJob))
		}
		r := stored[0]
		r.FiredAt = time.Now()
		m := scheduleOf(r).message(r.FiredAt)
		m.Key = key + "@" + r.FiredAt.UTC().Format("2006-01-02T15:04:05.000000Z") // unlike that of any tick
		sent = m.Key
		out, _ := m.outgoing(r.FiredAt) // it was checked when it was stored
		tx.Advance(r, r.DueAt)
		_, err = tx.Send(ctx, []store.Outgoing{out})
		return err
	})
	return sent, err
}

// Unschedule removes the schedules with these keys, and returns how many there were. Their messages stay.
func (q *Queue) Unschedule(ctx context.Context, keys ...string) (int, error) {
	return onKeys(ctx, q.commit, "unschedule", keys, (*store.Tx).Unschedule)
}

// UnscheduleTx is like [Queue.Unschedule], and takes effect if tx commits.
func (q *Queue) UnscheduleTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	return onKeys(ctx, q.within(tx), "unschedule", keys, (*store.Tx).Unschedule)
}

// Schedules returns the queue's schedules, by key.
func (q *Queue) Schedules(ctx context.Context) (all []Schedule, err error) {
	var rows []*store.Row
	v, err := q.store.View(ctx, true)
	if err == nil {
		rows, err = v.Schedules(ctx)
	}
	for _, r := range rows {
		s := scheduleOf(r)
		s.Overdue = v.At.Sub(s.Next) > overdueAfter
		all = append(all, s)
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
			q.log.ErrorContext(ctx, "this receiver cannot fire a schedule, and puts it off", "schedule", s.Key,
				"error", err)
			tx.Advance(r, now.Add(15*time.Second))
			return nil
		}
		tick := s.Next
		if tick.Before(missedBefore) && s.Missed == MissedNone {
			tick = times.Next(times.Last(tick, missedBefore))
		} else if tick.Before(missedBefore) && s.Missed != MissedAll {
			tick = times.Last(tick, now)
		}
		for ; !tick.IsZero() && !tick.After(now) && len(sends) < limit; tick = times.Next(tick) {
			send, _ := s.message(tick).outgoing(now) // it was checked when it was stored
			sends = append(sends, send.Row)
		}
		r.NextTick = cmp.Or(tick, store.Never)
		if len(sends) > 0 {
			r.FiredAt = now
		}
		tx.Advance(r, r.NextTick)
		return sends
	}
}
