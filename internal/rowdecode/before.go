package rowdecode

import (
	"google.golang.org/protobuf/proto"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

// DecodeBefore is [Decode] for the row before e's change, and reports whether e has one.
func DecodeBefore(s *avro.Schema, e *event.Event, dst any) (bool, error) {
	_, before, err := s.DecodeChange(e.Format, e.Data)
	if before == nil {
		return false, err
	}
	row := event.Event{Op: event.Snapshot, Format: event.Binary}
	if row.Data, err = s.WithoutBefore().Append(nil, row.Format, before); err != nil {
		return false, err
	}
	return true, Decode(s.WithoutBefore(), &row, dst)
}

// Changed returns the columns whose values differ from the row before, or nil if e has none.
func Changed(s *avro.Schema, e *event.Event) (names []string) {
	row, before, _ := s.DecodeChange(e.Format, e.Data) // an event is checked before anyone gets it
	columns := s.Columns()
	for i := range before {
		if !proto.Equal(row[i], before[i]) {
			names = append(names, columns[i].Name)
		}
	}
	return names
}
