// Package changerecord decodes the rows of a change stream query, in either
// dialect, and turns their values into those that a read of the table returns.
// It does no I/O.
package changerecord

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// Record is one row of a stream query. Exactly one field is set, or none if the
// row is of a kind that this release does not know.
type Record struct {
	Change    *Change    `json:"data_change_record"`
	Heartbeat *Heartbeat `json:"heartbeat_record"`
	Children  *Children  `json:"child_partitions_record"`
}

// Time returns where the record stands in its partition: nothing earlier follows.
func (r Record) Time() time.Time {
	switch {
	case r.Change != nil:
		return r.Change.CommitTime
	case r.Heartbeat != nil:
		return r.Heartbeat.Time
	case r.Children != nil:
		return r.Children.Start
	}
	return time.Time{}
}

// Change is part of what one transaction did to one table.
type Change struct {
	CommitTime  time.Time `json:"commit_timestamp"`
	Sequence    int64     `json:"-"`
	Transaction string    `json:"server_transaction_id"`
	Tag         string    `json:"transaction_tag"`
	Table       string    `json:"table_name"`
	Columns     []Column  `json:"column_types"`
	Mods        []Mod     `json:"mods"`
	ModType     string    `json:"mod_type"`
	CaptureType string    `json:"value_capture_type"`
	// Records counts the records of the transaction, over all tables and partitions.
	Records int64 `json:"number_of_records_in_transaction"`

	SequenceText string `json:"record_sequence"`
}

// Column is a column as a record describes it.
type Column struct {
	Name    string `json:"name"`
	Type    JSON   `json:"type"`
	Key     bool   `json:"is_primary_key"`
	Ordinal int64  `json:"ordinal_position"`
}

// Mod is one row's change: JSON objects from column name to value.
type Mod struct {
	Keys      JSON `json:"keys"`
	NewValues JSON `json:"new_values"`
	OldValues JSON `json:"old_values"`
}

// JSON is JSON text that has not been parsed.
type JSON string

// UnmarshalJSON keeps the text.
func (j *JSON) UnmarshalJSON(text []byte) error {
	*j = JSON(text)
	return nil
}

// Heartbeat says that the partition has no more changes at or before Time.
type Heartbeat struct {
	Time time.Time `json:"timestamp"`
}

// Children names partitions that follow this one from Start on.
type Children struct {
	Start      time.Time `json:"start_timestamp"`
	Partitions []Child   `json:"child_partitions"`
}

// Child is a partition, with all those that it follows.
type Child struct {
	Token   string   `json:"token"`
	Parents []string `json:"parent_partition_tokens"`
}

// errMalformed hides the decoder's own error, which may quote row data.
var errMalformed = errors.New("the change stream sent a record that cannot be decoded")

// Decode decodes the only column of a row of a stream query.
func Decode(t *spannerpb.Type, v *structpb.Value) ([]Record, error) {
	var records []Record
	switch t.GetCode() {
	case spannerpb.TypeCode_ARRAY:
		records = fromStructs(node{t, v})
	case spannerpb.TypeCode_JSON:
		records = make([]Record, 1)
		if json.Unmarshal([]byte(v.GetStringValue()), &records[0]) != nil {
			return nil, errMalformed
		}
	default:
		return nil, fmt.Errorf("%w: its type is %s", errMalformed, t.GetCode())
	}
	for _, r := range records {
		if !r.complete() {
			return nil, errMalformed
		}
	}
	return records, nil
}

// complete parses the sequence, and checks the fields that a position rests on.
func (r Record) complete() bool {
	switch {
	case r.Change != nil:
		var err error
		r.Change.Sequence, err = strconv.ParseInt(r.Change.SequenceText, 10, 64)
		return err == nil && !r.Change.CommitTime.IsZero() && r.Change.Table != ""
	case r.Heartbeat != nil:
		return !r.Heartbeat.Time.IsZero()
	case r.Children != nil:
		return !r.Children.Start.IsZero()
	}
	return true
}
