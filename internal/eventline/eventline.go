// Package eventline prints events as JSON lines, for the commands and for webhooks.
package eventline

import (
	"encoding/json"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/cache"
)

type head struct {
	ID          string            `json:"id"`
	Table       string            `json:"table"`
	Op          event.Op          `json:"op"`
	CommitTime  time.Time         `json:"commit_ts"`
	Approximate bool              `json:"approximate,omitempty"`
	Attributes  map[string]string `json:"attributes,omitempty"`
}

// Append appends e, written with schema s, and a newline. The row, and any row
// before, is in the plain format. On an error dst keeps its length.
func Append(dst []byte, e *event.Event, s *avro.Schema) ([]byte, error) {
	return appendAs(dst, e, s, s.WithoutBefore())
}

// appendAs writes the event's rows by the schema out.
func appendAs(dst []byte, e *event.Event, s, out *avro.Schema) ([]byte, error) {
	extra := map[string]string{}
	for _, a := range e.Extra {
		extra[a.Name] = a.Value
	}
	h, err := json.Marshal(head{ID: e.ID, Table: e.Table, Op: e.Op, CommitTime: e.CommitTime.UTC(), Approximate: e.Approximate, Attributes: extra})
	if err != nil {
		return dst, err
	}
	row, before, err := s.DecodeChange(e.Format, e.Data)
	if err != nil {
		return dst, err
	}
	line, err := out.Append(append(append(dst, h[:len(h)-1]...), `,"row":`...), event.Plain, row)
	if err == nil && before != nil {
		line, err = out.Append(append(line, `,"before":`...), event.Plain, before)
	} else if s.HasBefore() {
		line = append(line, `,"before":null`...)
	}
	if err != nil {
		return dst, err
	}
	return append(line, "}\n"...), nil
}

// textSchemas holds, by the name of each schema, its like with strings for integers.
var textSchemas cache.Cache[string, *avro.Schema]

// AppendWithTextIntegers is [Append], but writes each integer as a string.
func AppendWithTextIntegers(dst []byte, e *event.Event, s *avro.Schema) (_ []byte, err error) {
	out := textSchemas.Get(s.Name())
	if out == nil {
		if out, err = avro.NewSchema("", s.Table(), withTextIntegers(s.Columns())); err != nil {
			return dst, err
		}
		textSchemas.Put(s.Name(), out, len(out.String()))
	}
	return appendAs(dst, e, s, out)
}

// withTextIntegers changes the types of columns. Spanner's API spells an integer as a string, so the same values fit.
func withTextIntegers(columns []avro.Column) []avro.Column {
	for i, c := range columns {
		switch base, array := c.Base(); {
		case c.Fields() != nil:
			columns[i].Type = avro.Struct(c.Name, withTextIntegers(c.Fields()), array).Type
		case base != "INT64" && base != "ENUM":
		case array:
			columns[i].Type = "ARRAY<STRING>"
		default:
			columns[i].Type = "STRING"
		}
	}
	return columns
}
