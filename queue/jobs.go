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
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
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

// selections has the rows that are jobs of each state.
var selections = map[State]store.Selection{
	"":            {States: []claim.State{claim.Claimed, claim.Dead, claim.Parked, claim.Ready, claim.Waiting}},
	StateDue:      {States: []claim.State{claim.Claimed, claim.Ready, claim.Waiting}, Due: true},
	StateDelayed:  {States: []claim.State{claim.Waiting}, NotDue: true},
	StateBlocked:  {States: []claim.State{claim.Parked}},
	StateInFlight: {States: []claim.State{claim.Claimed}, NotDue: true},
	StateDead:     {States: []claim.State{claim.Dead}},
	StateFinished: {},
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
	// Errors are the last five, oldest first.
	Errors []Failure
}

// Failure is a failed attempt.
type Failure struct {
	Attempt int       `json:"attempt"`
	Time    time.Time `json:"time,omitzero"`
	Error   string    `json:"error"`
}

func jobOf(r *store.Row, now time.Time) Job {
	j := Job{Envelope: envelopeOf(r), Attempts: int(r.Attempts), Since: r.ChangedAt, Worker: r.Worker()}
	switch {
	case r.State == "":
		j.State = StateFinished
	case r.State == claim.Dead:
		j.State = StateDead
	case r.State == claim.Parked:
		j.State = StateBlocked
	case r.Due(now):
		j.State = StateDue
	case r.State == claim.Claimed:
		j.State = StateInFlight
	default:
		j.State = StateDelayed
	}
	if r.State.Timed() {
		j.Until = r.DueAt
	}
	for _, f := range r.Failures() {
		j.Errors = append(j.Errors, Failure(f))
	}
	return j
}

// Get returns the message with a key, or else the last finished job that had it, or [ErrNoJob].
func (q *Queue) Get(ctx context.Context, key string) (Job, error) {
	v, err := q.store.View(ctx, false)
	for _, finished := range []bool{false, true} {
		var rows []*store.Row
		if err == nil {
			rows, err = v.Messages(ctx, store.Keyed(key), finished)
		}
		if err == nil && len(rows) > 0 {
			return jobOf(rows[0], v.At), nil
		}
	}
	return Job{}, q.store.Explain(ctx, "get", cmp.Or(err, ErrNoJob))
}

// ListOptions picks a page of jobs. The zero value is the first 100 of all that are not finished.
type ListOptions struct {
	State State
	// Limit is at most 1,000. A page of large payloads has fewer.
	Limit int
	// After is what the call for the page before returned.
	After string
}

// List returns a page of jobs, and the After of the next, which is empty at the end. They come in order of
// due time, dead letters by the time that they were sent, and finished jobs in no order. A job that
// changes its state between two pages may be on both or neither.
func (q *Queue) List(ctx context.Context, opts ListOptions) (jobs []Job, next string, err error) {
	defer func() { err = q.store.Explain(ctx, "list", err) }()
	var after *claim.Entry
	text, err := base64.RawURLEncoding.DecodeString(opts.After)
	if _, known := selections[opts.State]; !known {
		return nil, "", fmt.Errorf("the states are %v", slices.Sorted(maps.Keys(selections))[1:])
	} else if opts.After != "" && (err != nil || json.Unmarshal(text, &after) != nil) || opts.Limit < 0 {
		return nil, "", errors.New("the limit is negative, or the cursor is none that a listing gave")
	}
	v, err := q.store.View(ctx, true)
	if err != nil {
		return nil, "", err
	}
	limit := min(cmp.Or(opts.Limit, 100), claim.MaxBatch)
	entries := v.Entries(ctx, selections[opts.State], after, limit+1)
	if opts.State == StateFinished {
		entries = v.Finished(ctx, after, limit+1)
	}
	page, more, err := store.Page(entries, limit)
	if err != nil {
		return nil, "", err
	}
	if more {
		text, _ := json.Marshal(page[len(page)-1]) // stored values encode
		next = base64.RawURLEncoding.EncodeToString(text)
	}
	rows, err := v.Messages(ctx, page, opts.State == StateFinished)
	for _, r := range rows {
		jobs = append(jobs, jobOf(r, v.At))
	}
	return jobs, next, err
}

// Watch calls f with each message that is sent or redriven after since, in commit
// order, until ctx ends or a call fails. A zero since means now; an earlier one
// must lie within the database's version retention, an hour by default.
//
// Watch only reads. It sees a message however quickly a receiver acknowledges it,
// but may miss one that is sent with a delay or is cancelled.
func (q *Queue) Watch(ctx context.Context, since time.Time, f func(Envelope) error) error {
	const pause, window = 100 * time.Millisecond, time.Second // a watcher holds the keys of one window
	var own error
	for ok := true; ok; ok = gax.Sleep(ctx, pause) == nil {
		now, err := q.store.Now(ctx)
		for since = cmp.Or(since, now.Read); err == nil && since.Before(now.Read); {
			until := since.Add(min(window, now.Read.Sub(since)))
			err = q.store.Watch(ctx, since, until, func(r *store.Row) error {
				own = f(envelopeOf(r))
				return own
			})
			since = until
		}
		if err != nil && ctx.Err() == nil {
			return cmp.Or(own, q.store.Explain(ctx, "watch", err))
		}
	}
	return nil
}
