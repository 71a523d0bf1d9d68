package avro

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/spez/spez/event"
)

// archiveFields follow the row's own. No column is ever given one of these names.
var archiveFields = [...]string{"_spez_id", "_spez_op", "_spez_commit_ts"}

// extraField follows those in the archive of events that have [event.Event.Extra].
const extraField = "_spez_extra"

// Archive is the schema of archived events: a row's fields, then the strings
// _spez_id, _spez_op and _spez_commit_ts. Its records are in Avro binary, ready
// for the blocks of a container file. It is safe for concurrent use.
type Archive struct {
	row   *Schema
	text  string
	extra bool
}

// NewArchive returns the schema under which events of s are archived.
func NewArchive(s *Schema) *Archive { return newArchive(s, false) }

// WithExtra returns the schema for events that have [event.Event.Extra], which a last field, the map _spez_extra, holds.
func (a *Archive) WithExtra() *Archive { return newArchive(a.row, true) }

// HasExtra reports whether the schema comes from [Archive.WithExtra].
func (a *Archive) HasExtra() bool { return a.extra }

func newArchive(s *Schema, extra bool) *Archive {
	d := s.document()
	for i, sqlType := range [len(archiveFields)]string{"STRING", "STRING", "TIMESTAMP"} {
		d.Fields = append(d.Fields, documentField{Name: archiveFields[i], Type: json.RawMessage(`"string"`), SQLType: sqlType})
	}
	if extra {
		d.Fields = append(d.Fields, documentField{Name: extraField, Type: json.RawMessage(`{"type":"map","values":"string"}`)})
	}
	return &Archive{row: s, text: d.String(), extra: extra}
}

// ParseArchive reads the text of an [Archive], as [ParseSchema] does a schema's.
func ParseArchive(text string) (*Archive, error) {
	var d document
	_ = json.Unmarshal([]byte(text), &d) // rebuild reports it
	added := len(archiveFields)
	if n := len(d.Fields); n > 0 && d.Fields[n-1].Name == extraField {
		added++
	}
	s, err := rebuild(text, added)
	if err != nil {
		return nil, err
	}
	a := newArchive(s, added > len(archiveFields))
	if err := checkSame(text, a.text); err != nil {
		return nil, err
	}
	return a, nil
}

// Schema returns the schema of the rows, with the name that it was sent under.
func (a *Archive) Schema() *Schema { return a.row }

// String returns the JSON text for a container's header.
func (a *Archive) String() string { return a.text }

// Append appends e, whose data may be in any format, to dst as one record. An
// error means that e is not a row of the schema, and dst keeps its length.
func (a *Archive) Append(dst []byte, e *event.Event) ([]byte, error) {
	dst, err := a.row.Convert(dst, event.Binary, e.Format, e.Data)
	if err != nil {
		return dst, err
	}
	dst = appendBinaryString(dst, e.ID)
	dst = appendBinaryString(dst, string(e.Op))
	if dst = appendBinaryString(dst, e.CommitTime.UTC().Format(archiveTime)); !a.extra {
		return dst, nil
	}
	for _, attribute := range e.Extra { // each in a block of its own
		dst = appendBinaryString(appendBinaryString(binary.AppendVarint(dst, 1), attribute.Name), attribute.Value)
	}
	return append(dst, 0), nil
}

// archiveTime keeps trailing zeros, so that times sort as text.
const archiveTime = "2006-01-02T15:04:05.000000000Z07:00"

// Next reads the record at the start of block, and returns the bytes after it.
// The event is in the binary format, and its Data shares block's memory.
func (a *Archive) Next(block []byte) (e event.Event, rest []byte, err error) {
	rest, err = a.row.readBinary(make([]Value, len(a.row.fields)), block)
	if err != nil {
		return event.Event{}, nil, err
	}
	size := len(block) - len(rest)
	r := binaryReader{data: rest}
	id, op, committed := r.text(), r.text(), r.text()
	var extra []event.Attribute
	for a.extra && r.long() == 1 && r.err == nil {
		extra = append(extra, event.Attribute{Name: string(r.text()), Value: string(r.text())})
	}
	if r.err != nil {
		return event.Event{}, nil, fmt.Errorf("the fields after the row: %w", r.err)
	}
	at, err := time.Parse(time.RFC3339Nano, string(committed))
	if err != nil {
		return event.Event{}, nil, errors.New("_spez_commit_ts is not an RFC 3339 time")
	}
	return event.Event{
		ID: string(id), Table: a.row.table, Op: event.Op(op), CommitTime: at.UTC(),
		SchemaName: a.row.name, Format: event.Binary, Extra: extra, Data: block[:size:size],
	}, r.data, nil
}
