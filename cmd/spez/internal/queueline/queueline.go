// Package queueline reads and writes queue messages as lines of JSON. What it
// writes it can read, so the output of one command can be piped to another.
package queueline

import (
	"encoding/base64"
	"encoding/json"
	"io"
	"time"
	"unicode/utf8"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
)

// Line is one message as it is printed. [Read] ignores SentAt and the fields after it.
type Line struct {
	Key        string            `json:"key"`
	Kind       string            `json:"kind,omitempty"`
	Payload    *string           `json:"payload,omitempty"`
	Base64     *string           `json:"payload_base64,omitempty"`
	Group      string            `json:"group,omitempty"`
	Tenant     string            `json:"tenant,omitempty"`
	Attributes map[string]string `json:"attributes,omitempty"`

	SentAt    time.Time `json:"sent_at,omitzero"`
	Attempts  int       `json:"attempts,omitempty"`
	LastError string    `json:"last_error,omitempty"`
	DiedAt    time.Time `json:"died_at,omitzero"`

	State  queue.State     `json:"state,omitempty"`
	Since  time.Time       `json:"since,omitzero"`
	Until  time.Time       `json:"until,omitzero"`
	Worker string          `json:"worker,omitempty"`
	Errors []queue.Failure `json:"errors,omitempty"`

	Progress     string  `json:"progress,omitempty"`
	Result       *string `json:"result,omitempty"`
	ResultBase64 *string `json:"result_base64,omitempty"`
	// Steps are those of a workflow's run.
	Steps []workflow.StepStatus `json:"steps,omitempty"`
}

// FromJob returns the line of a job.
func FromJob(j queue.Job) Line {
	l := From(j.Envelope)
	l.State, l.Since, l.Until = j.State, j.Since.UTC(), j.Until.UTC()
	l.Attempts, l.Worker, l.Errors = j.Attempts, j.Worker, j.Errors
	l.Progress = j.Progress
	if j.Result != nil {
		l.Result, l.ResultBase64 = textOrBase64(j.Result)
	}
	return l
}

// From returns the line of a message. A payload that is not text goes as base64.
func From(e queue.Envelope) Line {
	l := Line{
		Key: e.Key, Kind: e.Kind, Group: e.Group, Tenant: e.Tenant, Attributes: e.Attributes, SentAt: e.SentAt.UTC(),
	}
	l.Payload, l.Base64 = textOrBase64(e.Payload)
	return l
}

func textOrBase64(data []byte) (text, encoded *string) {
	if utf8.Valid(data) {
		return new(string(data)), nil
	}
	return nil, new(base64.StdEncoding.EncodeToString(data))
}

// Print writes l and a newline in one call to w.
func (l Line) Print(w io.Writer) error {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	return enc.Encode(l)
}
