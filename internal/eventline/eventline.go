// Package eventline prints events as JSON lines, for the commands and for webhooks.
package eventline

import (
	"encoding/json"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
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
	line, err := s.WithoutBefore().Append(append(append(dst, h[:len(h)-1]...), `,"row":`...), event.Plain, row)
	if err == nil && before != nil {
		line, err = s.WithoutBefore().Append(append(line, `,"before":`...), event.Plain, before)
	} else if s.HasBefore() {
		line = append(line, `,"before":null`...)
	}
	if err != nil {
		return dst, err
	}
	return append(line, "}\n"...), nil
}
