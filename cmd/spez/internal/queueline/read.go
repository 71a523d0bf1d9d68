package queueline

import (
	"bufio"
	"bytes"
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
	"unsafe"

	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/spez/spez/queue"
)

// These have room for the largest payload, and the largest attributes, with every byte escaped.
const (
	maxLineBytes      = 64 << 20
	maxAttributeBytes = 6 << 20
)

const example = `as in {"key": "a", "payload": "text"}`

// Input is a valid message and the number of its line.
type Input struct {
	queue.Message
	Line int
}

// Read yields the messages in r, and skips blank lines. An error ends it.
func Read(r io.Reader) iter.Seq2[Input, error] {
	return func(yield func(Input, error) bool) {
		lines := bufio.NewReaderSize(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), 64<<10)
		for n, last := 1, false; !last; n++ {
			text, err := readLine(lines)
			last = errors.Is(err, io.EOF)
			text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\uFEFF"))) // files that were joined
			var m queue.Message
			if err == nil || last {
				if len(text) == 0 {
					continue
				}
				m, err = parse(text)
			}
			if err != nil {
				yield(Input{}, fmt.Errorf("line %d: %w", n, err))
				return
			}
			if !yield(Input{m, n}, nil) {
				return
			}
		}
	}
}

// readLine gathers a line in pieces, since a buffer that doubles would take four times its size.
func readLine(r *bufio.Reader) ([]byte, error) {
	var pieces [][]byte
	for len(pieces)*r.Size() <= maxLineBytes {
		piece, err := r.ReadSlice('\n')
		if !errors.Is(err, bufio.ErrBufferFull) {
			return bytes.Join(append(pieces, piece), nil), err
		}
		pieces = append(pieces, bytes.Clone(piece))
	}
	return nil, errors.New("it is over 64 MiB, and a payload is at most 10 MiB")
}

// parse walks the fields itself. A decoder would copy the line, and pass over a field that is given twice.
func parse(text []byte) (m queue.Message, err error) {
	switch {
	case !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0:
		return m, errors.New("not UTF-8: save the input as UTF-8, and put binary data into payload_base64")
	case text[0] != '{':
		return m, errors.New("not a JSON object: write one on each line, " + example)
	case !json.Valid(text):
		err := json.Unmarshal(text, &struct{}{})
		return m, fmt.Errorf("%w: write one whole object on each line, %s", err, example)
	}
	line := unsafe.String(&text[0], len(text)) //nolint:gosec // nothing writes to text again
	if hasLoneSurrogate(line) {
		return m, errors.New(`a \u escape is half of a pair: remove it, or use payload_base64`)
	}
	given := map[string]bool{}
	for name, value := range gjson.Parse(line).ForEach {
		field := strings.ToLower(fmt.Sprintf("%.40s", name.Str))
		if value.Type == gjson.Null {
			continue
		}
		if given[field] {
			return m, fmt.Errorf("%s is given twice: remove one", field)
		}
		given[field] = true
		if err := set(&m, field, value); err != nil {
			return m, err
		}
	}
	if given["payload"] == given["payload_base64"] {
		return m, errors.New("give either payload or payload_base64, " + example)
	}
	return m, m.Validate()
}

func set(m *queue.Message, field string, value gjson.Result) (err error) {
	wellTyped := value.Type == gjson.String
	switch field {
	case "key":
		m.Key = strings.Clone(value.Str)
	case "kind":
		m.Kind = strings.Clone(value.Str)
	case "group":
		m.Group = strings.Clone(value.Str)
	case "tenant":
		m.Tenant = strings.Clone(value.Str)
	case "if_exists":
		m.IfExists = queue.IfExists(strings.Clone(value.Str))
	case "payload": // an object or an array is sent byte for byte
		m.Payload = []byte(value.String())
		wellTyped = wellTyped || value.Type == gjson.JSON
	case "payload_base64":
		if m.Payload, err = base64.StdEncoding.DecodeString(value.Str); err != nil {
			err = fmt.Errorf("payload_base64 must be standard, padded base64: %w", err)
		}
	case "attributes":
		m.Attributes, err = attributes(value)
		wellTyped = value.IsObject()
	case "delay":
		m.Delay, err = duration(field, value.Str)
	case "unique_for":
		m.UniqueFor, err = duration(field, value.Str)
	case "deliver_at":
		m.DeliverAt, err = instant(value.Str)
	case "sent_at", "attempts", "last_error", "died_at", "state", "since", "until", "worker", "errors",
		"progress", "result", "result_base64":
		return nil // the commands print these
	default:
		return fmt.Errorf("unknown field %q: write it %s", field, example)
	}
	if !wellTyped {
		return fmt.Errorf("%s has the wrong type: give values as strings, %s", field, example)
	}
	return err
}

func attributes(object gjson.Result) (map[string]string, error) {
	if len(object.Raw) > maxAttributeBytes {
		return nil, errors.New("the attributes are over 1 MiB")
	}
	all := map[string]string{}
	for name, value := range object.ForEach {
		if _, repeated := all[name.Str]; repeated {
			return nil, errors.New("an attribute is given twice: remove one")
		}
		if value.Type != gjson.String {
			return nil, errors.New("an attribute has the wrong type: give values as strings")
		}
		all[strings.Clone(name.Str)] = strings.Clone(value.Str)
	}
	return all, nil
}

// surrogate matches the start of the escape of a pair, and in its group that of a lone half.
var surrogate = regexp.MustCompile(`(?i)^(?:\\ud[89ab]..\\ud[c-f]|(\\ud[89a-f]))`)

// hasLoneSurrogate reports whether valid JSON has an escape that decoding would replace without a word.
func hasLoneSurrogate(text string) bool {
	for i := 0; i < len(text); i++ {
		if text[i] != '\\' {
			continue
		}
		if text[i+1] == 'u' {
			match := surrogate.FindStringSubmatch(text[i:min(i+12, len(text))])
			if match != nil && match[1] != "" {
				return true
			} else if match != nil {
				i += 6
			}
		}
		i++
	}
	return false
}

func duration(field, text string) (time.Duration, error) {
	d, err := time.ParseDuration(fmt.Sprintf("%.100s", text))
	if err != nil && text != "" {
		return 0, errors.New(field + ` must be a duration with a unit of ms, s, m or h, such as "90s" or "24h"`)
	}
	return d, nil
}

// instant also takes what SQL and date(1) print. The offset is required, since no default is safe.
func instant(text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	text = strings.Replace(strings.ToUpper(fmt.Sprintf("%.100s", text)), "T", " ", 1)
	for _, offset := range []string{"Z07:00", "Z0700", "Z07", " Z07:00", " Z0700"} {
		if t, err := time.Parse(time.DateTime+offset, text); err == nil {
			return t, nil
		}
	}
	return time.Time{}, errors.New(`deliver_at must be an RFC 3339 time, such as "2027-01-31T09:00:00Z"`)
}
