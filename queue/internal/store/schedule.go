package store

import (
	"context"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// maxMaintenance bounds the rows that one call of [Tx.Maintain] deals with.
const maxMaintenance = claim.MaxBatch / 2

// Timing is what the row of a schedule has beside the message that it sends.
type Timing struct {
	Cron, TimeZone, Missed string
	NextTick, FiredAt      time.Time
	// Superseded is what package queue remembers of the definitions that this one has replaced.
	Superseded string
}

var scheduleColumns = slices.Concat(messageColumns,
	strings.Fields("cron time_zone missed next_tick fired_at superseded"))

// scheduleKey differs from the primary key of a message with the same key.
func scheduleKey(key string) spanner.Key { return spanner.Key{keyHash(key) + 1, key} }

func (r Reader) schedules(ctx context.Context, wanted []*claim.Entry) ([]*Row, error) {
	if len(wanted) == 0 {
		return nil, nil
	}
	keys := make([]spanner.Key, len(wanted))
	for i, e := range wanted {
		keys[i] = scheduleKey(e.Key)
	}
	rows, _, err := r.rows(ctx, query{keys: spanner.KeySetFromKeys(keys...), columns: scheduleColumns})
	return rows, err
}

// Schedules returns all schedules.
func (v View) Schedules(ctx context.Context) (all []*Row, err error) {
	section := Section{State: claim.Scheduled}
	keys := section.between(v.floors[section], Never)
	entries, _, err := v.rows(ctx, query{index: v.byState, keys: keys, columns: stateIndexColumns})
	if err != nil {
		return nil, err
	}
	for page := range slices.Chunk(Entries(entries), claim.MaxBatch) {
		rows, err := v.schedules(ctx, page)
		if err != nil {
			return nil, err
		}
		all = append(all, rows...)
	}
	return all, nil
}

// Schedules returns those of the wanted schedules that exist after the transaction's own changes.
func (tx *Tx) Schedules(ctx context.Context, wanted []*claim.Entry) ([]*Row, error) {
	rows, err := tx.schedules(ctx, wanted)
	for _, e := range wanted {
		if r, written := tx.earlier.newSchedules[e.Key]; written {
			rows = slices.DeleteFunc(rows, func(old *Row) bool { return old.Key == e.Key })
			if r != nil {
				rows = append(rows, r)
			}
		}
	}
	return rows, err
}

// PutSchedule stores a schedule, in place of any with its key. Receivers that are busy look on from then.
func (tx *Tx) PutSchedule(r *Row) {
	tx.put(scheduleKey(r.Key), claim.Scheduled, r.NextTick, cells{
		"payload": r.Payload, "attributes": r.attributes, "group_key": r.Group, "size": r.Size,
		"cron": r.Cron, "time_zone": r.TimeZone, "missed": r.Missed, "next_tick": r.NextTick,
		"fired_at": r.FiredAt, "superseded": r.Superseded,
	})
	noted := *r
	noted.DueAt = r.NextTick
	tx.newSchedules[r.Key] = &noted
	tx.notify = true
}

// Advance stores a schedule's next tick, when it last fired, and when receivers are to look at it again.
func (tx *Tx) Advance(r *Row, dueAt time.Time) {
	tx.write(spanner.UpdateMap(tx.messages, cells{
		"key_hash": scheduleKey(r.Key)[0], "message_key": r.Key, "next_tick": r.NextTick, "fired_at": r.FiredAt,
		"due_at": dueAt, "changed_at": spanner.CommitTimestamp,
	}))
	tx.newSchedules[r.Key] = r
}

// Unschedule deletes the wanted schedules, and returns how many there were.
func (tx *Tx) Unschedule(ctx context.Context, wanted []*claim.Entry) (int, error) {
	rows, err := tx.Schedules(ctx, wanted)
	for _, r := range rows {
		tx.write(spanner.Delete(tx.messages, scheduleKey(r.Key)))
		tx.newSchedules[r.Key] = nil
	}
	return len(rows), err
}

// lockRows reads as many leading rows as fit a commit, wherever they are stored.
func (tx *Tx) lockRows(ctx context.Context, entries []*claim.Entry) ([]*Row, error) {
	var keys []spanner.Key
	for _, e := range entries[:claim.Fitting(entries, maxMaintenance, CommitBytes/2)] {
		keys = append(keys, spanner.Key{e.Hash, e.Key})
	}
	rows, _, err := tx.rows(ctx, query{
		keys: spanner.KeySetFromKeys(keys...), columns: scheduleColumns, exclusive: true,
	})
	return rows, err
}

// Fire moves a due schedule on, and returns the messages of up to limit ticks.
type Fire func(tx *Tx, schedule *Row, limit int) []*Row

// Maintain makes messages of rows from SQL, fires schedules, and frees keys whose time is up. It reads each row
// again, so two receivers that try do it once. It returns the keys that were skipped because they were taken.
func (tx *Tx) Maintain(
	ctx context.Context, due []*claim.Entry, now time.Time, fire Fire,
) (skipped []string, err error) {
	rows, err := tx.lockRows(ctx, due)
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(rows, func(a, b *Row) int { return a.ChangedAt.Compare(b.ChangedAt) })
	var sends []Outgoing
	send := func(r *Row) { sends = append(sends, Outgoing{Row: r, ReadKey: true, Skip: true}) }
	for _, r := range rows {
		run, signal, isSignal := signalIn(r.Key)
		switch {
		case r.State == claim.Incoming && isSignal:
			if err := tx.takeSignal(ctx, r, run, signal); err != nil {
				return nil, err
			}
		case r.State == claim.Incoming, misplaced(&r.Entry):
			tx.write(spanner.Delete(tx.messages, spanner.Key{r.Hash, r.Key}))
			if !r.DueAt.After(now) {
				r.DueAt = time.Time{}
			}
			send(NewRow(r.Key, r.Group, r.Payload, r.attributes, r.DueAt))
		case !r.Due(now):
		case r.State == claim.KeptKey:
			tx.remove(r)
		case r.State == claim.Scheduled:
			limit := min(claim.MaxBatch-len(sends), int(CommitBytes/2/(r.Size+1)))/len(rows) + 1
			for _, tick := range fire(tx, r, limit) {
				send(tick)
			}
		}
	}
	results, err := tx.Send(ctx, sends)
	for i, sent := range results {
		if !sent.New {
			skipped = append(skipped, sent.Key)
		} else if _, unreadable := sends[i].Attributes(); unreadable != nil { // it dies before a watcher can meet it
			tx.Bury(sends[i].Row, unreadable.Error(), now)
		}
	}
	return skipped, err
}

// Overdue counts the schedules that should have been looked at by a time, up to a limit.
func (v View) Overdue(ctx context.Context, by time.Time, limit int) (int, error) {
	section := Section{State: claim.Scheduled}
	keys := section.between(v.floors[section], by)
	rows, _, err := v.rows(ctx, query{
		index: v.byState, keys: keys, columns: []string{"seq"}, limit: limit, tag: "overdue",
	})
	return len(rows), err
}
