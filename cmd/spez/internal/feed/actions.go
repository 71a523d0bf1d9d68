package feed

import (
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
)

var errNoAction = errors.New("there is no such action")

// Act does what an operator asks.
func (c *Console) Act(ctx context.Context, a admin.Action) (admin.Result, error) {
	if a.Queue != "" {
		q, err := c.queue(ctx, a.Queue)
		if err != nil {
			return admin.Result{}, err
		}
		return changed(actOnQueue(ctx, q, a))
	}
	h, err := c.handle(ctx, a.Feed)
	switch {
	case err != nil:
		return admin.Result{}, err
	case a.Verb == "pause":
		return changed(once(h.Pause(ctx)))
	case a.Verb == "resume":
		return changed(once(h.Resume(ctx)))
	case !c.isOwn(h) && (a.Verb == "resync" || a.Verb == "resend"):
		return admin.Result{}, errors.New("that needs the feed's settings: use the page of one of its replicas")
	case a.Verb == "resync":
		return changed(once(c.own.Feed().Resync(ctx, a.Table)))
	}
	return c.actOnRejects(ctx, h, a)
}

func (c *Console) actOnRejects(ctx context.Context, h poller.Feed, a admin.Action) (admin.Result, error) {
	filter := poller.RejectFilter{
		Tables: strings.Fields(a.Table), All: a.All, Key: a.Search, AsOf: a.AsOf,
	}
	if !a.All {
		filter.IDs = []string{a.Key}
	}
	c.clearing.Lock()
	defer c.clearing.Unlock()
	switch {
	case a.Verb == "dismiss":
		return changed(h.Dismiss(ctx, filter))
	case a.Verb != "resend":
		return admin.Result{}, errNoAction
	}
	r, err := c.own.Feed().Resend(ctx, filter)
	if errors.Is(err, poller.ErrStillRejected) {
		err = nil // the result names the rows, and by their keys
	}
	return admin.Result{Changed: r.Sent, Outdated: r.Outdated, Refused: r.Refused, Refusals: rejectsOf(r.Refusals)}, err
}

func actOnQueue(ctx context.Context, q *queue.Queue, a admin.Action) (int, error) {
	switch {
	case a.Verb == "pause" || a.Verb == "resume":
		return once(q.UpdateControls(ctx, func(c *queue.Controls) { c.Paused = a.Verb == "pause" }))
	case a.All && a.Verb == "redrive":
		return q.RedriveUpTo(ctx, a.AsOf)
	case a.All && a.Verb == "purge":
		return q.PurgeUpTo(ctx, a.AsOf)
	case a.All:
		return 0, errNoAction
	case a.Verb == "fire":
		_, err := q.Fire(ctx, a.Key)
		return once(err)
	}
	return actOnJob(ctx, q, a)
}

// actOnJob leaves alone a job that has taken the key of the one that the page showed.
func actOnJob(ctx context.Context, q *queue.Queue, a admin.Action) (int, error) {
	act := map[string]func(context.Context, ...string) (int, error){
		"redrive": q.Redrive, "purge": q.Purge, "retry": q.Retry, "cancel": q.Abort,
		"signal": func(ctx context.Context, _ ...string) (int, error) { return signal(ctx, q, a) },
	}[a.Verb]
	if act == nil {
		return 0, errNoAction
	}
	switch job, err := q.Get(ctx, a.Key); {
	case errors.Is(err, queue.ErrNoJob):
		return 0, nil
	case err != nil || !job.SentAt.Equal(a.SentAt):
		return 0, err
	}
	return act(ctx, a.Key)
}

func signal(ctx context.Context, q *queue.Queue, a admin.Action) (int, error) {
	if !json.Valid([]byte(a.Value)) {
		return 0, errors.New("the signal's value is not JSON")
	}
	fate, err := workflow.Deliver(ctx, q, a.Key, a.Signal, json.RawMessage(a.Value))
	if err != nil || fate != workflow.Taken {
		return 0, err
	}
	return 1, nil
}

func changed(n int, err error) (admin.Result, error) { return admin.Result{Changed: n}, err }

// once counts an action that changes one thing.
func once(err error) (int, error) {
	if err != nil {
		return 0, err
	}
	return 1, nil
}
