package admin

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// actionTimeout bounds an action, which goes on if its page is closed.
const actionTimeout = 5 * time.Minute

// Action is something that an operator does: to a feed, to its rejected rows, to a queue or to its jobs.
// It carries what the page showed, so that it touches nothing which came later.
type Action struct {
	// Verb is pause or resume for a feed or a queue, resync for a table, resend or dismiss for
	// rejected rows, retry, cancel, redrive, purge or signal for jobs, and fire for a schedule.
	Verb  string `json:"verb"`
	Feed  string `json:"feed"`
	Table string `json:"table"`
	Queue string `json:"queue"`

	// Key is the ID of one rejected row, or the key of one schedule or job.
	// SentAt tells that job from a later one with its key.
	Key    string    `json:"key"`
	SentAt time.Time `json:"sent_at"`

	// Signal and Value are what a signal sends. The value is JSON.
	Signal string `json:"signal"`
	Value  string `json:"value"`

	// All stands for the dead letters, or the rejected rows whose keys contain Search, that there were at AsOf.
	All    bool      `json:"all"`
	AsOf   time.Time `json:"as_of"`
	Search string    `json:"search"`
}

// namesItsItems reports whether the action says what it is for, in exactly one way.
func (a Action) namesItsItems() bool {
	switch {
	case a.Verb == "pause" || a.Verb == "resume":
		return a.Key == "" && !a.All
	case a.Verb == "resync":
		return a.Table != ""
	case a.All:
		return a.Key == "" && !a.AsOf.IsZero()
	}
	return a.Key != ""
}

// Result is what an action has done.
type Result struct {
	Changed int `json:"changed"`
	// Outdated counts the rejected rows that a resend has cleared with nothing to send. They are not among Changed.
	Outdated int `json:"outdated,omitempty"`
	// Refused counts those that stay on record, and Refusals has the first few, with their new reasons.
	Refused  int      `json:"refused,omitempty"`
	Refusals []Reject `json:"refusals,omitempty"`
}

func (s *Server) serveAction(w http.ResponseWriter, r *http.Request) {
	var a Action
	body := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20))
	body.DisallowUnknownFields()
	if err := body.Decode(&a); err != nil || !a.namesItsItems() {
		reply(w, http.StatusBadRequest, outcome{Error: "that is not an action, or it does not say what it is for"})
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), actionTimeout)
	defer cancel()
	result, err := s.cfg.Store.Act(ctx, a)
	// The error, the search and a signal's value are left out, since they may quote a row.
	s.cfg.Logger.WarnContext(ctx, "an operator acted in the console",
		"action", a.Verb, "feed", a.Feed, "table", a.Table, "queue", a.Queue, "key", a.Key, "all", a.All,
		"changed", result.Changed+result.Outdated, "failed", err != nil || result.Refused > 0, "from", r.RemoteAddr)
	s.awaitEffect(r.Context(), a)
	if err != nil {
		reply(w, http.StatusUnprocessableEntity, outcome{result, describeFailure(err)})
		return
	}
	reply(w, http.StatusOK, outcome{Result: result})
}

// awaitEffect reads again what an action has changed, so that its result appears beside the new state.
func (s *Server) awaitEffect(ctx context.Context, a Action) {
	ctx, cancel := context.WithTimeout(ctx, readWait)
	defer cancel()
	s.lists.forget()
	if a.Queue != "" {
		s.queues.refresh(ctx)
	} else {
		s.feeds.refresh(ctx)
	}
}

func describeFailure(err error) string {
	if errors.Is(err, context.DeadlineExceeded) || status.Code(err) == codes.DeadlineExceeded {
		return "Spanner or the destination did not answer in time. What is not done can be tried again."
	}
	return err.Error()
}
