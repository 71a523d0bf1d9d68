package queue

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
)

// State says where a [Job] stands. All but StateFinished are as in [Stats].
type State string

// The states.
const (
	StateDue      State = "due"
	StateDelayed  State = "delayed"
	StateBlocked  State = "blocked"
	StateInFlight State = "in_flight"
	StateDead     State = "dead"
	StateFinished State = "finished" // see [Controls.Keep]
)

// storedAs has the stored states in which a job of each state can be, in the index's order.
var storedAs = map[State][]string{
	"": {claimed, dead, parked, ready, waiting}, StateDue: {claimed, ready, waiting}, StateDelayed: {waiting}, StateBlocked: {parked}, StateInFlight: {claimed}, StateDead: {dead}, StateFinished: nil,
}

// Job is a message, and how it has fared.
type Job struct {
	Envelope
	State    State
	Attempts int
	// Since is when it came into its state. Until is when a delay or a lease ends.
	Since, Until time.Time
	// Worker is the [ReceiverConfig.Name] of the receiver that holds it, or that finished it.
	Worker string
	// Errors are the last five, oldest first. A queue that [Create] has not upgraded keeps
	// only the last, with no time, and no Worker.
	Errors []Failure
}

// Failure is a failed attempt.
type Failure struct {
	Attempt int       `json:"attempt"`
	Time    time.Time `json:"time,omitzero"`
	Error   string    `json:"error"`
}

const keptErrors = 5

// failed adds the record of a failed attempt to a change of the message.
func (d *Delivery) failed(reason string, attempt int64, change cells) cells {
	if change["last_error"] = reason; d.controls.upgraded {
		all := append(failuresOf(d.row), Failure{int(attempt), d.clock.at(time.Now()).UTC(), reason})
		text, _ := json.Marshal(all[max(0, len(all)-keptErrors):]) // strings, numbers and times
		change["errors"] = string(text)
	}
	return change
}

func failuresOf(r *row) (all []Failure) {
	_ = json.Unmarshal([]byte(r.errors), &all) // it is empty until the first
	return all
}

// workerCell ties a name to a claim, since the first release claims without writing one.
func workerCell(claim int64, name string) string { return fmt.Sprint(claim, " ", name) }

var finishedColumns = []string{"key_hash", "message_key", "payload", "attributes", "size", "group_key", "sent_at", "changed_at", "attempts", "errors", "worker", formatColumn}

// finish returns the write that keeps an acknowledged message, in place of any earlier one with its key.
func (t table) finish(d *Delivery, now time.Time) *spanner.Mutation {
	r := d.row
	return spanner.InsertOrUpdate(t.finished, append(slices.Clip(finishedColumns), "expires_at"), []any{
		keyHash(r.key), r.key, r.payload, r.attributes, r.size, r.group, r.sentAt, spanner.CommitTimestamp, r.attempts, r.errors,
		workerCell(0, d.receiver.cfg.Name), true, now.Add(d.controls.Keep),
	})
}

func (r *row) jobState(now time.Time) State {
	if r.state != parked && r.state != "" && r.due(now) {
		return StateDue
	}
	return map[string]State{"": StateFinished, waiting: StateDelayed, parked: StateBlocked, claimed: StateInFlight, dead: StateDead}[r.state]
}

func (r *row) job(now time.Time) Job {
	j := Job{State: r.jobState(now), Attempts: int(r.attempts), Since: r.changedAt, Errors: failuresOf(r)}
	if j.Envelope, _ = r.envelope(); r.timed() { // if the attributes are unreadable, its errors say so
		j.Until = r.dueAt
	}
	if name, current := strings.CutPrefix(r.worker, workerCell(r.claim, "")); current {
		j.Worker = name
	}
	if r.lastError != "" && (j.Errors == nil || j.Errors[len(j.Errors)-1].Error != r.lastError) {
		j.Errors = append(j.Errors, Failure{Error: r.lastError})
	}
	return j
}

// viewer reads jobs from one snapshot.
type viewer struct {
	table
	tx       *spanner.ReadOnlyTransaction
	now      time.Time
	upgraded bool
}

func (q *Queue) view(ctx context.Context, what string, f func(viewer) error) error {
	v := viewer{table: q.table, tx: q.client.ReadOnlyTransaction()}
	defer v.tx.Close()
	c, err := q.readControls(ctx, v.tx)
	if v.upgraded = c.upgraded; err == nil {
		v.now, err = v.tx.Timestamp()
	}
	if err == nil {
		err = f(v)
	}
	return q.explain(ctx, what, err)
}

// jobs returns the jobs with the keys of some rows, in their order, from among the messages or the finished ones.
func (v viewer) jobs(ctx context.Context, wanted []*row, finished bool) (jobs []Job, err error) {
	columns := append([]string{"claim", "changed_at"}, messageColumns...)
	if finished {
		v.name, columns = v.finished, finishedColumns
	} else if v.upgraded {
		columns = append(columns, "errors", "worker")
	}
	rows, err := v.get(ctx, v.tx, wanted, columns, spanner.ReadOptions{})
	for _, w := range wanted {
		if r := rows[w.key]; r.isMessage() {
			jobs = append(jobs, r.job(v.now))
		}
	}
	return jobs, err
}

// Get returns the message with a key, or else the last finished job that had it, or [ErrNoJob].
func (q *Queue) Get(ctx context.Context, key string) (job Job, err error) {
	err = q.view(ctx, "get", func(v viewer) error {
		found, err := v.jobs(ctx, rowsWithKeys([]string{key}), false)
		if err == nil && found == nil && v.upgraded {
			found, err = v.jobs(ctx, rowsWithKeys([]string{key}), true)
		}
		if err != nil || found == nil {
			return cmp.Or(err, ErrNoJob)
		}
		job = found[0]
		return nil
	})
	return job, err
}

// ListOptions picks a page of jobs. The zero value is the first 100 of all that are not finished.
type ListOptions struct {
	State State
	// Limit is at most 1,000. A page of large payloads has fewer.
	Limit int
	// After is what the call for the page before returned.
	After string
}

// cursor is a place in the state index, or with no State in the finished jobs.
type cursor struct {
	State            string
	Shard, Seq, Hash int64
	DueAt, ChangedAt time.Time
	Key              string
}

// List returns a page of jobs, and the After of the next, which is empty at the end. They come in the order in which they are
// stored, and not by time. A job that changes its state between two pages may be on both or neither.
func (q *Queue) List(ctx context.Context, opts ListOptions) (jobs []Job, next string, err error) {
	var after *cursor
	text, err := base64.RawURLEncoding.DecodeString(opts.After)
	if _, known := storedAs[opts.State]; !known {
		return nil, "", q.wrap("list", fmt.Errorf("the states are %v", slices.Sorted(maps.Keys(storedAs))[1:]))
	} else if opts.After != "" && (err != nil || json.Unmarshal(text, &after) != nil) || opts.Limit < 0 {
		return nil, "", q.wrap("list", errors.New("the limit is negative, or the cursor is none that a listing gave"))
	}
	limit := min(cmp.Or(opts.Limit, 100), maxBatch)
	err = q.view(ctx, "list", func(v viewer) error {
		entries, err := v.entries(ctx, opts.State, after, limit+1)
		if err != nil || len(entries) == 0 {
			return err
		}
		page := entries[:fitting(entries, limit, pageBytes)]
		if last := page[len(page)-1]; len(page) < len(entries) {
			text, _ := json.Marshal(cursor{last.state, last.shard, last.seq, last.hash, last.dueAt, last.changedAt, last.key}) // stored values encode
			next = base64.RawURLEncoding.EncodeToString(text)
		}
		jobs, err = v.jobs(ctx, page, opts.State == StateFinished)
		return err
	})
	return jobs, next, err
}

// entries returns the index entries of up to n jobs that follow a cursor.
func (v viewer) entries(ctx context.Context, state State, after *cursor, n int) (found []*row, err error) {
	if state == StateFinished {
		keys := spanner.Key{}.AsPrefix()
		if v.name = v.finished; !v.upgraded {
			return nil, ErrNotUpgraded
		} else if after != nil {
			keys.Start, keys.Kind = spanner.Key{after.Hash, after.Key}, spanner.OpenClosed
		}
		return v.read(ctx, v.tx, keys, []string{"key_hash", "message_key", "size"}, spanner.ReadOptions{Limit: n})
	}
	var ranges []spanner.KeySet
	for _, stored := range storedAs[state] {
		for shard := range int64(shards) {
			keys := stateRange(state, stored, shard, v.now)
			if after != nil && stored == after.State && shard == after.Shard && (len(keys.Start) == 2 || after.DueAt.After(v.now)) {
				keys.Start, keys.Kind = spanner.Key{stored, shard, after.DueAt, after.ChangedAt, after.Seq}, spanner.OpenClosed
			}
			if after == nil || cmp.Or(strings.Compare(stored, after.State), cmp.Compare(shard, after.Shard)) >= 0 {
				ranges = append(ranges, keys)
			}
		}
	}
	return v.read(ctx, v.tx, spanner.KeySets(ranges...), stateIndexColumns, spanner.ReadOptions{Index: v.byState, Limit: n})
}

// stateRange covers the jobs of a state among those of one stored state and shard.
func stateRange(state State, stored string, shard int64, now time.Time) spanner.KeyRange {
	keys := spanner.Key{stored, shard}.AsPrefix()
	if timed := stored == claimed || stored == waiting || stored == incoming; timed && state == StateDue {
		keys.End = spanner.Key{stored, shard, now}
	} else if timed && state != "" {
		keys.Start, keys.Kind = spanner.Key{stored, shard, now}, spanner.OpenClosed
	}
	return keys
}
