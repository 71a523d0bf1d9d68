// Package hocon reads the part of HOCON that settings files use: objects,
// lists, dotted keys, merging, comments and environment variables. It refuses
// the rest by file and line, and never guesses.
package hocon

import (
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The limits on a file.
const (
	MaxBytes = 1 << 20
	MaxDepth = 32
)

// Kind says which of a Value's fields hold it.
type Kind int

// The kinds. Numbers and booleans are Text: only the reader of a setting knows
// what it should be.
const (
	Null Kind = iota
	Text
	List
	Object
	// Unresolved stands for a substitution that failed. That is an error only
	// for whoever needs the value, since a later line may replace it.
	Unresolved
)

// Value is one node of a document.
type Value struct {
	Kind   Kind
	Line   int
	Text   string // for Unresolved, the reason
	Items  []*Value
	Fields map[string]*Value
}

// Error is a refusal, with its place.
type Error struct {
	File   string
	Line   int
	Reason string
}

func (e *Error) Error() string { return fmt.Sprintf("%s:%d: %s", e.File, e.Line, e.Reason) }

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Parse reads a document in UTF-8, or in UTF-16 with a byte order mark, and
// returns its root object. lookup gives the values of ${VAR} and ${?VAR}.
func Parse(file string, r io.Reader, lookup func(name string) (string, bool)) (*Value, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > MaxBytes {
		return nil, &Error{file, 1, "the file is larger than 1 MiB"}
	}
	if data, _, err = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data); err != nil {
		return nil, &Error{file, 1, err.Error()}
	}
	p := &parser{file: file, rest: lineEnds.Replace(string(data)), line: 1, lookup: lookup}
	if strings.ContainsRune(p.rest, 0) {
		return nil, p.errorf("the file holds NUL bytes: save it as UTF-8")
	}
	return p.document()
}

// merge sets o[key] to v. Two objects combine; anything else replaces.
func (o *Value) merge(key string, v *Value) {
	old := o.Fields[key]
	if old == nil || old.Kind != Object || v.Kind != Object {
		o.Fields[key] = v
		return
	}
	for k, field := range v.Fields {
		old.merge(k, field)
	}
}

func newObject(line int) *Value {
	return &Value{Kind: Object, Line: line, Fields: map[string]*Value{}}
}
