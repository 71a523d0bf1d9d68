// Package eventline prints events as JSON lines, for spez tail and spez archive cat.
package eventline

import (
	"encoding/json"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

type head struct {
	ID         string    `json:"id"`
	Table      string    `json:"table"`
	Op         event.Op  `json:"op"`
	CommitTime time.Time `json:"commit_ts"`
}

// Append appends e, written with schema s, and a newline. The row is in the
// plain format. On an error dst keeps its length.
func Append(dst []byte, e *event.Event, s *avro.Schema) ([]byte, error) {
	h, err := json.Marshal(head{ID: e.ID, Table: e.Table, Op: e.Op, CommitTime: e.CommitTime.UTC()})
	if err != nil {
		return dst, err
	}
	line := append(append(dst, h[:len(h)-1]...), `,"row":`...)
	if line, err = s.Convert(line, event.Plain, e.Format, e.Data); err != nil {
		return dst, err
	}
	return append(line, "}\n"...), nil
}
