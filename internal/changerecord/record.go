// Package changerecord decodes the rows of a change stream query, in either
// dialect, and turns their values into those that a read of the table returns.
// It does no I/O.
package changerecord

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// Record is one row of a stream query. Exactly one field is set, or none if the
// row is of a kind that this release does not know.
type Record struct {
	Change    *Change    `json:"data_change_record,omitempty"`
	Heartbeat *Heartbeat `json:"heartbeat_record,omitempty"`
	Children  *Children  `json:"child_partitions_record,omitempty"`

	// A stream with mutable key ranges has these in place of Children.
	Start *Start `json:"-"`
	Move  *Move  `json:"-"`
	End   *End   `json:"-"`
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
	case r.Start != nil:
		return r.Start.Time
	case r.Move != nil:
		return r.Move.Time
	case r.End != nil:
		return r.End.Time
	}
	return time.Time{}
}

// Change is part of what one transaction did to one table.
type Change struct {
	CommitTime time.Time `json:"commit_timestamp"`
	// Sequence orders the records of one time in a partition, by [CompareSequences].
	Sequence    string   `json:"record_sequence"`
	Transaction string   `json:"server_transaction_id"`
	Tag         string   `json:"transaction_tag"`
	Table       string   `json:"table_name"`
	Columns     []Column `json:"column_types"`
	Mods        []Mod    `json:"mods"`
	ModType     string   `json:"mod_type"`
	CaptureType string   `json:"value_capture_type"`
	// Records counts the records of the transaction, over all tables and partitions.
	Records int64 `json:"number_of_records_in_transaction"`
}

// CompareSequences orders two values of [Change.Sequence]. Spanner promises only strings that rise.
// It pads its numbers with zeros, and if it did not, the longer would be the later.
func CompareSequences(a, b string) int {
	if len(a) != len(b) && strings.Trim(a+b, "0123456789") == "" {
		return cmp.Compare(len(a), len(b))
	}
	return strings.Compare(a, b)
}

// Number splits the sequence into a number and the series in which that counts. With fixed key
// ranges it is a decimal number, and with mutable ones a series, a dash and a number in hex.
// A sequence of any other form is a series of its own.
func (c *Change) Number() (series string, number int64) {
	series, digits, dashed := strings.Cut(c.Sequence, "-")
	base := 16
	if !dashed {
		series, digits, base = "", c.Sequence, 10
	}
	number, err := strconv.ParseInt(digits, base, 64)
	if err != nil {
		return c.Sequence, 0
	}
	return series, number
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

// MarshalJSON returns the text.
func (j JSON) MarshalJSON() ([]byte, error) { return []byte(cmp.Or(j, "null")), nil }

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

// Start names partitions to read from Time on. It may be sent more than once, and its sender may live on.
type Start struct {
	Time   time.Time
	Tokens []string
}

// Move says that keys come in from some partitions, and go out to others.
type Move struct {
	Time     time.Time
	From, To []string
}

// End is a partition's last record.
type End struct{ Time time.Time }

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
		r := &records[0]
		if json.Unmarshal([]byte(v.GetStringValue()), r) != nil {
			return nil, errMalformed
		}
		// A reader acts on one kind, and would pass over a second.
		if r.Change != nil && r.Heartbeat != nil || r.Children != nil && (r.Change != nil || r.Heartbeat != nil) {
			return nil, errMalformed
		}
	case spannerpb.TypeCode_PROTO, spannerpb.TypeCode_BYTES:
		record, err := fromProto(v.GetStringValue())
		if err != nil {
			return nil, errMalformed
		}
		records = []Record{record}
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

// complete checks the fields that a position rests on.
func (r Record) complete() bool {
	if c := r.Change; c != nil && (c.Sequence == "" || c.Table == "") {
		return false
	}
	return r == Record{} || !r.Time().IsZero()
}
