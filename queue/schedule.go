package queue

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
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

const (
	maxScheduleKey = 900
	// scheduleVersion rises with a field that an older receiver must not pass over.
	scheduleVersion = 1
)

// storedSchedule is a schedule's column attributes, as JSON.
type storedSchedule struct {
	Version    int               `json:"version"`
	Cron       string            `json:"cron"`
	TimeZone   string            `json:"time_zone,omitempty"`
	Missed     Missed            `json:"missed,omitempty"`
	Kind       string            `json:"kind,omitempty"`
	Attributes map[string]string `json:"attributes,omitempty"`
	Group      string            `json:"group,omitempty"`
	Next       time.Time         `json:"next"`
}

// scheduleKey differs from the primary key of a message with the same key.
func scheduleKey(key string) spanner.Key { return spanner.Key{^keyHash(key), key} }

func (s Schedule) message(tick time.Time) Message {
	at := tick.UTC().Format(time.RFC3339)
	return Message{Key: s.Key + "@" + at, Kind: s.Kind, Payload: s.Payload, Group: s.Group, Attributes: with(s.Attributes, AttrScheduledAt, at)}
}

func (t table) putSchedule(s Schedule, c cells) *spanner.Mutation {
	text, _ := json.Marshal(storedSchedule{scheduleVersion, s.Cron, s.TimeZone, s.Missed, s.Kind, s.Attributes, s.Group, s.Next.UTC()}) // strings, and a time before the year 10000
	c["key_hash"], c["message_key"], c["state"], c["shard"], c["seq"], c[formatColumn] = scheduleKey(s.Key)[0], s.Key, scheduled, 0, 0, true
	c["attributes"], c["size"], c["due_at"], c["changed_at"] = string(text), len(text)+len(s.Payload), s.Next, spanner.CommitTimestamp
	return spanner.InsertOrUpdateMap(t.name, c)
}

func scheduleOf(r *row) (Schedule, error) {
	var s storedSchedule
	if err := json.Unmarshal([]byte(r.attributes), &s); err != nil || s.Version > scheduleVersion {
		return Schedule{Key: r.key}, fmt.Errorf("%w: a newer Spez has stored schedule %q, so upgrade this one", ErrFormat, r.key)
	}
	return Schedule{r.key, s.Cron, s.TimeZone, s.Missed, s.Kind, r.payload, s.Attributes, s.Group, s.Next}, nil
}

// fire returns the write that moves a due schedule on, and the messages of up to limit ticks.
func (r *Receiver) fire(ctx context.Context, stored *row, now time.Time, limit int) (_ *spanner.Mutation, sends []*row) {
	s, err := scheduleOf(stored)
	times, parseErr := parseTimetable(s.Cron, s.TimeZone)
	if err = cmp.Or(err, parseErr); err != nil { // its ticks stay owed, for a receiver that understands it
		r.log.ErrorContext(ctx, "this receiver cannot fire a schedule, and puts it off", "schedule", s.Key, "error", err)
		return spanner.Update(r.q.table.name, []string{"key_hash", "message_key", "due_at"}, append(scheduleKey(s.Key), now.Add(missedAfter/4))), nil
	}
	ticks, following := times.due(s.Next, s.Missed, now, r.missedBefore(now), limit)
	for _, tick := range ticks {
		send, _ := newRow(s.message(tick), now) // ScheduleTx has tried one
		sends = append(sends, send)
	}
	s.Next = following
	return r.q.table.putSchedule(s, cells{}), sends
}

// missedAfter is how late a tick may be, at the least, before it shows that no receiver ran.
const missedAfter = time.Minute

// missedBefore returns the time before which any running receiver would have sent a tick by now, or by the time that this one started.
func (r *Receiver) missedBefore(now time.Time) time.Time {
	looks := max(2*r.cfg.PollInterval, 2*time.Second)
	return slices.MaxFunc([]time.Time{now.Add(-max(missedAfter, looks)), r.scanner.startedAt.Add(-looks)}, time.Time.Compare)
}

// Schedule stores a schedule, in place of any with its key. It keeps that one's next tick
// if the times are the same or the tick is due, so a program may store its schedules whenever it starts.
func (q *Queue) Schedule(ctx context.Context, s Schedule) error {
	_, err := q.change(ctx, "schedule", nil, func(ctx context.Context, tx *spanner.ReadWriteTransaction, _ ...string) (int, error) {
		return 0, q.ScheduleTx(ctx, tx, s)
	})
	return err
}

// ScheduleTx is like [Queue.Schedule], and takes effect if tx commits.
func (q *Queue) ScheduleTx(ctx context.Context, tx *spanner.ReadWriteTransaction, s Schedule) error {
	times, err := parseTimetable(s.Cron, s.TimeZone)
	switch {
	case err != nil:
	case s.Key == "" || len(s.Key) > maxScheduleKey:
		err = fmt.Errorf("a schedule needs a key of up to %d bytes", maxScheduleKey)
	case !slices.Contains([]Missed{"", MissedOne, MissedAll, MissedNone}, s.Missed):
		err = errors.New("of missed ticks a schedule can send one, all or none")
	default:
		if s.Next, err = times.next(time.Now()), s.message(never).Validate(); s.Next.IsZero() {
			err = errors.New("the schedule has no tick in five years")
		}
	}
	if err != nil {
		return q.wrap("schedule", err)
	}
	rows, err := q.table.read(ctx, tx, scheduleKey(s.Key), []string{"message_key", "attributes", "changed_at"}, spanner.ReadOptions{})
	if err != nil {
		return q.wrap("schedule", err)
	}
	for _, r := range rows {
		// The row last changed after its last tick, whatever this host's clock says.
		old, err := scheduleOf(r)
		now := slices.MaxFunc([]time.Time{time.Now(), r.changedAt}, time.Time.Compare)
		if s.Next = times.next(now); err == nil && (old.Cron == s.Cron && cmp.Or(old.TimeZone, "UTC") == cmp.Or(s.TimeZone, "UTC") || old.Next.Before(now)) {
			s.Next = old.Next
		}
	}
	return q.wrap("schedule", tx.BufferWrite([]*spanner.Mutation{q.table.putSchedule(s, cells{"payload": slices.Clone(s.Payload)}), q.table.nudge()}))
}

// Unschedule removes the schedules with these keys, and returns how many there were. Their messages stay.
func (q *Queue) Unschedule(ctx context.Context, keys ...string) (int, error) {
	return q.change(ctx, "schedule", keys, q.UnscheduleTx)
}

// UnscheduleTx is like [Queue.Unschedule], and takes effect if tx commits.
func (q *Queue) UnscheduleTx(ctx context.Context, tx *spanner.ReadWriteTransaction, keys ...string) (int, error) {
	var set []spanner.Key
	for _, r := range rowsWithKeys(keys) {
		set = append(set, scheduleKey(r.key))
	}
	rows, err := q.table.read(ctx, tx, spanner.KeySetFromKeys(set...), []string{formatColumn}, spanner.ReadOptions{})
	if err == nil && len(set) > 0 {
		err = tx.BufferWrite([]*spanner.Mutation{spanner.Delete(q.table.name, spanner.KeySetFromKeys(set...))})
	}
	return len(rows), q.wrap("unschedule", err)
}

// Schedules returns the queue's schedules, by key.
func (q *Queue) Schedules(ctx context.Context) (all []Schedule, err error) {
	tx := q.client.ReadOnlyTransaction()
	defer tx.Close()
	entries, err := q.table.read(ctx, tx, spanner.Key{scheduled}.AsPrefix(), []string{"message_key"}, spanner.ReadOptions{Index: q.table.byState})
	for page := range slices.Chunk(entries, maxBatch) {
		keys := make([]spanner.Key, len(page))
		for i, e := range page {
			keys[i] = scheduleKey(e.key)
		}
		rows, readErr := q.table.read(ctx, tx, spanner.KeySetFromKeys(keys...), []string{"message_key", "attributes", "payload"}, spanner.ReadOptions{})
		err = cmp.Or(err, readErr)
		for _, r := range rows {
			s, parseErr := scheduleOf(r)
			all, err = append(all, s), cmp.Or(err, parseErr)
		}
	}
	slices.SortFunc(all, func(a, b Schedule) int { return strings.Compare(a.Key, b.Key) })
	return all, q.explain(ctx, "list schedules", err)
}
