package queue

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
)

// Controls hold for all of a queue's receivers together, from their next look at it.
// A message that they hold back loses no attempt. The zero value sets none.
type Controls struct {
	// Paused stops claims. Sends and schedules go on.
	Paused bool
	// Rate is the most messages that are claimed in each Per, which is a second by default. Claims are
	// spread evenly, except that a fifth of a second's worth may go at once.
	Rate int
	Per  time.Duration
	// InFlight is the most messages that are held at one time, up to 10,000.
	InFlight int
	// Keep is how long an acknowledged message is kept as a finished job, at least.
	Keep time.Duration
}

const (
	// controlsVersion rises with a control that an older receiver must not pass over.
	controlsVersion = 1
	maxInFlight     = 10_000
	// grantPeriod is how much of a rate a claim waits for, so that messages share commits.
	grantPeriod = 100 * time.Millisecond
)

// controls is the queue's one row of controls. Its index entry comes with every look for due
// messages, and shows when the row was last edited and how far the rate is spent.
type controls struct {
	Controls
	// upgraded says that the queue has the storage of UpgradeDDL.
	upgraded bool

	editedAt time.Time
	// spent is the time up to which the rate is used. It is kept in the column size.
	spent time.Time
}

// storedControls is that row's column attributes, as JSON.
type storedControls struct {
	Version  int           `json:"version"`
	Upgraded bool          `json:"upgraded,omitempty"`
	Paused   bool          `json:"paused,omitempty"`
	Rate     int           `json:"rate,omitempty"`
	Per      time.Duration `json:"per,omitempty"`
	InFlight int           `json:"in_flight,omitempty"`
	Keep     time.Duration `json:"keep,omitempty"`
}

var (
	controlsKey = spanner.Key{1, ""}
	// never is the due_at of the controls, so that the first release does not count them as due.
	never = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)
)

// Controls returns the queue's controls.
func (q *Queue) Controls(ctx context.Context) (Controls, error) {
	c, err := q.readControls(ctx, singleReads{q.client})
	return c.Controls, q.explain(ctx, "read controls", err)
}

// UpdateControls changes the queue's controls. edit may be called more than once.
func (q *Queue) UpdateControls(ctx context.Context, edit func(*Controls)) error {
	_, err := q.change(ctx, "control", nil, func(ctx context.Context, tx *spanner.ReadWriteTransaction, _ ...string) (int, error) {
		return 0, q.UpdateControlsTx(ctx, tx, edit)
	})
	return err
}

// UpdateControlsTx is like [Queue.UpdateControls], and takes effect if tx commits.
func (q *Queue) UpdateControlsTx(ctx context.Context, tx *spanner.ReadWriteTransaction, edit func(*Controls)) error {
	return q.wrap("control", q.editControls(ctx, tx, func(c *controls) { edit(&c.Controls) }))
}

func (q *Queue) readControls(ctx context.Context, tx reader) (*controls, error) {
	c, opts := &controls{}, spanner.ReadOptions{RequestTag: "spez-queue-controls"}
	if _, writing := tx.(*spanner.ReadWriteTransaction); writing {
		opts.LockHint = sppb.ReadRequest_LOCK_HINT_EXCLUSIVE
	}
	rows, err := q.table.read(ctx, tx, controlsKey, []string{"attributes", "sent_at", "size", formatColumn}, opts)
	if err != nil || len(rows) == 0 {
		return c, err
	}
	var s storedControls
	if err := json.Unmarshal([]byte(cmp.Or(rows[0].attributes, "{}")), &s); err != nil || s.Version > controlsVersion {
		return c, fmt.Errorf("%w: a newer Spez has set its controls, so upgrade this one", ErrFormat)
	}
	return &controls{Controls{s.Paused, s.Rate, s.Per, s.InFlight, s.Keep}, s.Upgraded, rows[0].sentAt, time.Unix(0, rows[0].size)}, nil
}

func (q *Queue) editControls(ctx context.Context, tx *spanner.ReadWriteTransaction, edit func(*controls)) error {
	c, err := q.readControls(ctx, tx)
	if err != nil {
		return err
	}
	changes := q.table.changes(tx)
	changes.mu.Lock()
	defer changes.mu.Unlock()
	c = new(*cmp.Or(changes.controls, c))
	switch edit(c); {
	case min(c.Rate, c.InFlight) < 0 || min(c.Per, c.Keep) < 0 || c.InFlight > maxInFlight:
		return errors.New("no control may be negative, and the limit on messages in flight is at most 10,000")
	case c.Keep > 0 && !c.upgraded:
		return ErrNotUpgraded
	}
	changes.controls = c
	text, _ := json.Marshal(storedControls{controlsVersion, c.upgraded, c.Paused, c.Rate, c.Per, c.InFlight, c.Keep}) // numbers and truth values
	return tx.BufferWrite([]*spanner.Mutation{q.table.putControls(cells{"sent_at": spanner.CommitTimestamp, "attributes": string(text)})})
}

func (t table) putControls(c cells) *spanner.Mutation {
	c["key_hash"], c["message_key"], c["state"], c["shard"], c["seq"] = controlsKey[0], "", controlling, 0, 0
	c["due_at"], c["changed_at"], c[formatColumn] = never, untimed, true
	return spanner.InsertOrUpdateMap(t.name, c)
}

// nudge changes the controls' index entry, and no control. A receiver that sees the change checks its claims
// at once. One that sees that there has ever been a nudge goes on looking while all its handlers are busy.
func (t table) nudge() *spanner.Mutation { return t.putControls(cells{"attempts": rand.Int64() | 1}) }

func (c *controls) limits() bool { return c.Paused || c.Rate > 0 || c.InFlight > 0 }

// interval returns the time that one message takes of the rate.
func (c *controls) interval() time.Duration {
	return max(cmp.Or(c.Per, time.Second)/time.Duration(c.Rate), 1)
}

// unspent returns the time from which the rate can be used. What is older is lost, which bounds a burst.
func (c *controls) unspent(now time.Time) time.Time {
	if oldest := now.Add(-max(2*grantPeriod, c.interval())); oldest.After(c.spent) {
		return oldest
	}
	return c.spent
}

// allows returns how many of the wanted messages the pause and the rate allow now, or when to ask again.
func (c *controls) allows(wanted int, now time.Time) (n int, wait time.Duration) {
	if c.Paused {
		return 0, 0
	} else if c.Rate == 0 {
		return wanted, 0
	}
	each, have := c.interval(), now.Sub(c.unspent(now))
	if need := max(min(grantPeriod/each, time.Duration(wanted)), 1) * each; have < need {
		return 0, need - have
	}
	return min(wanted, int(have/each)), 0
}

// room is [controls.allows], less what the messages in flight leave no room for.
func (t table) room(ctx context.Context, tx reader, c *controls, wanted int, now time.Time) (n int, wait time.Duration, err error) {
	if n, wait = c.allows(wanted, now); n == 0 || c.InFlight == 0 {
		return n, wait, nil
	}
	held := make([]spanner.KeySet, shards)
	for shard := range held {
		held[shard] = spanner.KeyRange{Start: spanner.Key{claimed, shard, now}, End: spanner.Key{claimed, shard}, Kind: spanner.OpenClosed}
	}
	rows, err := t.read(ctx, tx, spanner.KeySets(held...), []string{"seq"}, spanner.ReadOptions{Index: t.byState, Limit: c.InFlight, RequestTag: "spez-queue-controls"})
	if n = min(n, c.InFlight-len(rows)); n == 0 {
		wait = grantPeriod
	}
	return n, wait, err
}

// spend returns the write that uses the rate for n messages.
func (t table) spend(c *controls, n int, now time.Time) *spanner.Mutation {
	return spanner.Update(t.name, []string{"key_hash", "message_key", "size"}, []any{controlsKey[0], "", c.unspent(now).Add(time.Duration(n) * c.interval()).UnixNano()})
}
