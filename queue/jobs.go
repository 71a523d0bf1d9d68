package queue

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"iter"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/queue/internal/claim"
	"github.com/spez/spez/queue/internal/store"
)

// State says where a [Job] stands. All but the last two are as in [Stats].
type State string

// The states.
const (
	StateDue       State = "due"
	StateDelayed   State = "delayed"
	StateBlocked   State = "blocked"
	StateInFlight  State = "in_flight"
	StateDead      State = "dead"
	StateFinished  State = "finished"  // see [Controls.Keep]
	StateCancelled State = "cancelled" // kept like a finished one
)

// selections has the rows that are jobs of each state.
var selections = map[State]store.Selection{
	"": {
		States: []claim.State{claim.Claimed, claim.Dead, claim.Parked, claim.InLane, claim.Ready, claim.Waiting},
	},
	StateDue:      {States: []claim.State{claim.Claimed, claim.InLane, claim.Ready, claim.Waiting}, Due: true},
	StateDelayed:  {States: []claim.State{claim.Waiting}, NotDue: true},
	StateBlocked:  {States: []claim.State{claim.Parked}},
	StateInFlight: {States: []claim.State{claim.Claimed}, NotDue: true},
	StateDead:     {States: []claim.State{claim.Dead}},
}

// outcomes has the same for the jobs that have ended.
var outcomes = map[State][]store.Outcome{StateFinished: {"", store.Cancelled}, StateCancelled: {store.Cancelled}}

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
	// Progress is from [Delivery.SetProgress], and Result from [Delivery.SetResult].
	Progress string
	Result   []byte
}

// Failure is a failed attempt.
type Failure struct {
	Attempt int       `json:"attempt"`
	Time    time.Time `json:"time,omitzero"`
	Error   string    `json:"error"`
}

func jobOf(r *store.Row, now time.Time) Job {
	j := Job{Envelope: envelopeOf(r), Attempts: int(r.Attempts), Since: r.ChangedAt, Worker: r.Worker()}
	j.Progress, j.Result = r.Progress, r.Result
	switch {
	case r.Outcome != "":
		j.State = StateCancelled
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

// Get returns the message with a key, or else the last job that had it and is still kept, or [ErrNoJob].
func (q *Queue) Get(ctx context.Context, key string) (Job, error) {
	r, now, err := q.get(ctx, key)
	if err != nil || r == nil || r.Outcome == store.Dropped {
		return Job{}, q.store.Explain(ctx, "get", cmp.Or(err, ErrNoJob))
	}
	return jobOf(r, now), nil
}

func (q *Queue) get(ctx context.Context, key string) (*store.Row, time.Time, error) {
	v, err := q.store.View(ctx, false)
	for _, finished := range []bool{false, true} {
		var rows []*store.Row
		if err == nil {
			rows, err = v.Messages(ctx, store.Keyed(key), finished)
		}
		if err == nil && len(rows) > 0 {
			return rows[0], v.At, nil
		}
	}
	return nil, v.At, err
}

// Wait returns the job with a key once it is finished, cancelled or dead, which its State tells. If another
// takes its place meanwhile, Wait follows that one. A job that had ended before the call, and is not kept,
// is [ErrNoJob]. Wait looks at least twice a second, and a job that dies and is purged in between counts as cancelled.
func (q *Queue) Wait(ctx context.Context, key string) (Job, error) {
	var seen *store.Row
	for pause := 10 * time.Millisecond; ; pause = min(pause*3/2, 500*time.Millisecond) {
		r, now, err := q.get(ctx, key)
		switch {
		case err != nil || seen == nil && (r == nil || r.Outcome == store.Dropped): // that may be an earlier job's
			return Job{}, q.store.Explain(ctx, "wait", cmp.Or(err, ErrNoJob))
		case r == nil || seen != nil && r.SentAt.Before(seen.SentAt): // only an acknowledgement leaves no trace
			return Job{Envelope: envelopeOf(seen), State: StateFinished, Attempts: int(seen.Attempts), Since: now}, nil
		case r.State == "" || r.State == claim.Dead:
			return jobOf(r, now), nil
		}
		seen = r
		if err := gax.Sleep(ctx, pause); err != nil {
			return Job{}, q.store.Wrap("wait", err)
		}
	}
}

// ListOptions picks a page of jobs. The zero value is the first 100 of all that have not ended.
type ListOptions struct {
	// State is the only one to list. StateFinished includes the cancelled jobs.
	State State
	// Limit is at most 1,000. A page of large payloads has fewer.
	Limit int
	// After is what the call for the page before returned.
	After string
	// Each of these that is set leaves out the jobs that do not match. That reads on until the page is full.
	KeyPrefix, Kind, Group, Tenant string
}

func (o ListOptions) matches(r *store.Row) bool {
	e := envelopeOf(r)
	return cmp.Or(o.Kind, e.Kind) == e.Kind && cmp.Or(o.Group, e.Group) == e.Group &&
		cmp.Or(o.Tenant, e.Tenant) == e.Tenant
}

// entries yields all that the options pick, from their cursor on.
func (q *Queue) entries(
	ctx context.Context, o ListOptions,
) (v store.View, _ iter.Seq2[*claim.Entry, error], err error) {
	var after *claim.Entry
	text, err := base64.RawURLEncoding.DecodeString(o.After)
	sel, pending := selections[o.State]
	if !pending && outcomes[o.State] == nil {
		return v, nil, errors.New("the states are due, delayed, blocked, in_flight, dead, finished and cancelled")
	} else if o.After != "" && (err != nil || json.Unmarshal(text, &after) != nil) || o.Limit < 0 {
		return v, nil, errors.New("the limit is negative, or the cursor is none that a listing gave")
	}
	v, err = q.view(ctx, true)
	var match func(*store.Row) bool
	if o.Kind+o.Group+o.Tenant != "" {
		match = o.matches
	}
	if match != nil || o.KeyPrefix != "" {
		o.Limit = claim.MaxBatch
	}
	all := v.Finished(ctx, outcomes[o.State], after)
	if pending {
		all = v.Entries(ctx, sel, after, o.Limit+1)
	}
	return v, v.Filter(ctx, all, !pending, o.KeyPrefix, match), err
}

// List returns a page of jobs, and the After of the next, which is empty at the end. They come in order of
// due time, dead letters by the time that they were sent, and those that have ended in no order. A job that
// changes its state between two pages may be on both or neither.
func (q *Queue) List(ctx context.Context, opts ListOptions) (jobs []Job, next string, err error) {
	defer func() { err = q.store.Explain(ctx, "list", err) }()
	opts.Limit = min(cmp.Or(opts.Limit, 100), claim.MaxBatch)
	v, entries, err := q.entries(ctx, opts)
	if err != nil {
		return nil, "", err
	}
	page, more, err := store.Page(entries, opts.Limit)
	if err != nil {
		return nil, "", err
	}
	if more {
		text, _ := json.Marshal(page[len(page)-1]) // stored values encode
		next = base64.RawURLEncoding.EncodeToString(text)
	}
	rows, err := v.Messages(ctx, page, outcomes[opts.State] != nil)
	for _, r := range rows {
		jobs = append(jobs, jobOf(r, v.At))
	}
	return jobs, next, err
}

// Count returns how many jobs [Queue.List] would give on all its pages, as of one moment.
// It takes time in proportion to the jobs in that State.
func (q *Queue) Count(ctx context.Context, opts ListOptions) (n int64, err error) {
	opts.Limit = claim.MaxBatch
	_, entries, err := q.entries(ctx, opts)
	if err != nil {
		return 0, q.store.Explain(ctx, "count", err)
	}
	for _, err := range entries {
		if err != nil {
			return 0, q.store.Explain(ctx, "count", err)
		}
		n++
	}
	return n, nil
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
