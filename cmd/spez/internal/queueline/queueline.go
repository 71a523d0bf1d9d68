// Package queueline reads and writes queue messages as lines of JSON. What it
// writes it can read, so the output of one command can be piped to another.
package queueline

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/spez/spez/queue"
)

// maxLineBytes has room for the largest payload with every byte escaped.
const maxLineBytes = 64 << 20

// Line is one message. Reading ignores SentAt and the fields after it.
type Line struct {
	Key        string            `json:"key"`
	Kind       string            `json:"kind,omitempty"`
	Payload    *Text             `json:"payload,omitempty"`
	Base64     *string           `json:"payload_base64,omitempty"`
	Group      string            `json:"group,omitempty"`
	Attributes map[string]string `json:"attributes,omitempty"`
	Delay      string            `json:"delay,omitempty"`
	DeliverAt  string            `json:"deliver_at,omitempty"`
	IfExists   string            `json:"if_exists,omitempty"`
	UniqueFor  string            `json:"unique_for,omitempty"`

	SentAt    time.Time `json:"sent_at,omitzero"`
	Attempts  int       `json:"attempts,omitempty"`
	LastError string    `json:"last_error,omitempty"`
	DiedAt    time.Time `json:"died_at,omitzero"`

	State  queue.State     `json:"state,omitempty"`
	Since  time.Time       `json:"since,omitzero"`
	Until  time.Time       `json:"until,omitzero"`
	Worker string          `json:"worker,omitempty"`
	Errors []queue.Failure `json:"errors,omitempty"`
}

// Text is a payload. It is written as a string, and may also be read from an object or an array, whose very bytes it then is.
type Text string

// UnmarshalJSON implements [json.Unmarshaler].
func (t *Text) UnmarshalJSON(data []byte) error {
	if data[0] == '{' || data[0] == '[' {
		*t = Text(data)
		return nil
	}
	return json.Unmarshal(data, (*string)(t))
}

// FromJob returns the line of a job.
func FromJob(j queue.Job) Line {
	l := From(j.Envelope)
	l.State, l.Attempts, l.Since, l.Until, l.Worker, l.Errors = j.State, j.Attempts, j.Since.UTC(), j.Until.UTC(), j.Worker, j.Errors
	return l
}

// From returns the line of a message. A payload that is not text goes as base64.
func From(e queue.Envelope) Line {
	l := Line{Key: e.Key, Kind: e.Kind, Group: e.Group, Attributes: e.Attributes, SentAt: e.SentAt.UTC()}
	if utf8.Valid(e.Payload) {
		l.Payload = new(Text(e.Payload))
	} else {
		l.Base64 = new(base64.StdEncoding.EncodeToString(e.Payload))
	}
	return l
}

// Print writes l and a newline in one call to w.
func (l Line) Print(w io.Writer) error {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	return enc.Encode(l)
}

// Input is a valid message and the number of its line.
type Input struct {
	queue.Message
	Line int
}

// Read yields the messages in r, and skips blank lines. An error ends it.
func Read(r io.Reader) iter.Seq2[Input, error] {
	return func(yield func(Input, error) bool) {
		lines := bufio.NewScanner(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
		lines.Buffer(nil, maxLineBytes)
		lines.Split(splitLines())
		n := 1
		for ; lines.Scan(); n++ {
			text := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\uFEFF"))) // files that were joined
			if len(text) == 0 {
				continue
			}
			m, err := parse(text)
			if err != nil {
				yield(Input{}, fmt.Errorf("line %d: %w", n, err))
				return
			}
			if !yield(Input{m, n}, nil) {
				return
			}
		}
		if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
			yield(Input{}, fmt.Errorf("line %d is over 64 MiB, and a payload is at most 10 MiB", n))
		} else if err != nil {
			yield(Input{}, fmt.Errorf("line %d: %w", n, err))
		}
	}
}

// splitLines is [bufio.ScanLines], except that it looks at each byte once. That one
// starts again after every read, and takes half a minute over a line of 64 MiB.
func splitLines() bufio.SplitFunc {
	searched := 0
	return func(data []byte, atEOF bool) (int, []byte, error) {
		if !atEOF && bytes.IndexByte(data[searched:], '\n') < 0 {
			searched = len(data)
			return 0, nil, nil
		}
		searched = 0
		return bufio.ScanLines(data, atEOF)
	}
}

const example = `as in {"key": "a", "payload": "text"}`

func parse(text []byte) (queue.Message, error) {
	// The decoder would replace bad bytes without a word.
	if !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 {
		return queue.Message{}, errors.New("not UTF-8: save the input as UTF-8, and put binary data into payload_base64")
	}
	if text[0] != '{' {
		return queue.Message{}, errors.New("not a JSON object: write one on each line, " + example)
	}
	var l Line
	dec := json.NewDecoder(bytes.NewReader(text))
	dec.DisallowUnknownFields()
	err := dec.Decode(&l)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return queue.Message{}, fmt.Errorf("%s has the wrong type: give values as strings, %s", wrong.Field, example)
	}
	switch {
	case err != nil:
		return queue.Message{}, fmt.Errorf("%s: write one whole object on each line, %s", strings.TrimPrefix(err.Error(), "json: "), example)
	case dec.InputOffset() < int64(len(text)):
		return queue.Message{}, errors.New("text follows the object: end each object with a line feed, and no comma")
	case dropsText(text):
		return queue.Message{}, errors.New(`a field is given twice, or a \u escape is half of a pair: remove one, or use payload_base64`)
	}
	m, err := l.message()
	if err != nil {
		return m, err
	}
	return m, m.Validate()
}

// escapes matches what must be stepped over, and in its group a lone surrogate.
var escapes = regexp.MustCompile(`(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f])|\\\\`)

// dropsText reports whether the decoder has lost some of a valid object without a word.
func dropsText(text []byte) bool {
	for _, m := range escapes.FindAllSubmatchIndex(text, -1) {
		if m[2] >= 0 {
			return true
		}
	}
	line := gjson.ParseBytes(text)
	return repeats(line, strings.ToLower) || repeats(line.Get("attributes"), strings.Clone)
}

func repeats(object gjson.Result, fold func(string) string) bool {
	seen := map[string]bool{}
	for name := range object.ForEach {
		if seen[fold(name.Str)] {
			return true
		}
		seen[fold(name.Str)] = true
	}
	return false
}

func (l Line) message() (m queue.Message, err error) {
	m = queue.Message{Key: l.Key, Kind: l.Kind, Group: l.Group, Attributes: l.Attributes, IfExists: queue.IfExists(l.IfExists)}
	switch {
	case (l.Payload == nil) == (l.Base64 == nil):
		return m, errors.New("give either payload or payload_base64, " + example)
	case l.Payload != nil:
		m.Payload = []byte(*l.Payload)
	default:
		if m.Payload, err = base64.StdEncoding.DecodeString(*l.Base64); err != nil {
			return m, fmt.Errorf("payload_base64 must be standard, padded base64: %w", err)
		}
	}
	if m.Delay, err = duration("delay", l.Delay); err != nil {
		return m, err
	} else if m.UniqueFor, err = duration("unique_for", l.UniqueFor); err != nil {
		return m, err
	}
	if l.DeliverAt != "" {
		if m.DeliverAt, err = time.Parse(time.RFC3339, l.DeliverAt); err != nil {
			return m, errors.New(`deliver_at must be an RFC 3339 time, such as "2027-01-31T09:00:00Z"`)
		}
	}
	return m, nil
}

func duration(field, text string) (time.Duration, error) {
	d, err := time.ParseDuration(cmp.Or(text, "0"))
	if err != nil {
		return 0, errors.New(field + ` must be a duration with a unit of ms, s, m or h, such as "90s" or "24h"`)
	}
	return d, nil
}
