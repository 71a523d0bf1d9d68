package event

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"strconv"
	"strings"
	"time"
)

// The attributes of a message that carries an event.
const (
	AttrTable          = "Topic" // the name that the Java Spez gave it
	AttrID             = "spez_id"
	AttrOp             = "spez_op"
	AttrCommitTime     = "spez_commit_ts"
	AttrSchema         = "spez_schema"
	AttrFormat         = "spez_format"
	AttrVersion        = "spez_version"
	AttrTransactionID  = "spez_txn_id"
	AttrTransactionTag = "spez_txn_tag"
	AttrRecord         = "spez_txn_record"
	AttrRow            = "spez_txn_row"
	AttrApproximate    = "spez_approximate"
	AttrGroup          = "spez_group" // a hash of the ordering columns
	AttrTopic          = "spez_topic" // the topic or queue that the row named
	AttrExtra          = "spez_extra" // the names of [Event.Extra], with commas between
)

// version numbers the message contract. It rises only for a change that an
// older reader would misread; a new attribute is not one. Only a [Raw] event has
// the second, so that an older reader stops at it and does not take it for damaged.
const (
	version    = 1
	rawVersion = 2
)

// Attribute is a name and its value.
type Attribute struct{ Name, Value string }

// Attribute returns the value of one of [Event.Extra], or "" if the event lacks it.
func (e *Event) Attribute(name string) string {
	for _, a := range e.Extra {
		if a.Name == name {
			return a.Value
		}
	}
	return ""
}

// ErrNewerVersion reports a message or a schema from a later release of Spez. It
// is sound: upgrade the reader.
var ErrNewerVersion = errors.New("it was written by a newer Spez: upgrade this reader")

// Attributes returns the attributes that travel with e.Data, in a new map.
func (e *Event) Attributes() map[string]string {
	attrs := make(map[string]string, 8)
	maps.Insert(attrs, e.AllAttributes())
	return attrs
}

// AllAttributes yields the same pairs as [Event.Attributes], in a fixed order
// and without building a map.
func (e *Event) AllAttributes() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		v := version
		if e.Format == Raw {
			v = rawVersion
		}
		_ = yield(AttrTable, e.Table) &&
			yield(AttrID, e.ID) &&
			yield(AttrOp, string(e.Op)) &&
			yield(AttrCommitTime, e.CommitTime.UTC().Format(time.RFC3339Nano)) &&
			yield(AttrSchema, e.SchemaName) &&
			yield(AttrFormat, string(e.Format)) &&
			yield(AttrVersion, strconv.Itoa(v)) &&
			(e.TransactionID == "" || yield(AttrTransactionID, e.TransactionID)) &&
			(e.TransactionTag == "" || yield(AttrTransactionTag, e.TransactionTag)) &&
			(e.Record.Of == 0 || yield(AttrRecord, e.Record.String()) && yield(AttrRow, e.Row.String())) &&
			(!e.Approximate || yield(AttrApproximate, "true")) &&
			(len(e.Extra) == 0 || e.yieldExtra(yield))
	}
}

func (e *Event) yieldExtra(yield func(string, string) bool) bool {
	names := make([]string, len(e.Extra))
	for i, a := range e.Extra {
		if names[i] = a.Name; !yield(a.Name, a.Value) {
			return false
		}
	}
	return yield(AttrExtra, strings.Join(names, ","))
}

// Parse returns the event that a message carries. The event shares data.
// Unknown attributes are ignored, and a message with no version is version 1.
func Parse(attrs map[string]string, data []byte) (Event, error) {
	if text, ok := attrs[AttrVersion]; ok {
		v, err := strconv.Atoi(text)
		if err != nil || v < 1 {
			return Event{}, fmt.Errorf("attribute %s is not a version number", AttrVersion)
		}
		if v > rawVersion {
			return Event{}, fmt.Errorf("event version %d, and this release reads up to %d: %w", v, rawVersion, ErrNewerVersion)
		}
	}
	for _, name := range [...]string{AttrID, AttrTable, AttrOp, AttrCommitTime, AttrSchema, AttrFormat} {
		if attrs[name] == "" {
			return Event{}, fmt.Errorf("not a Spez event: attribute %s is missing", name)
		}
	}
	e := Event{
		ID:             attrs[AttrID],
		Table:          attrs[AttrTable],
		Op:             Op(attrs[AttrOp]),
		SchemaName:     attrs[AttrSchema],
		TransactionID:  attrs[AttrTransactionID],
		TransactionTag: attrs[AttrTransactionTag],
		Record:         parsePart(attrs[AttrRecord]),
		Row:            parsePart(attrs[AttrRow]),
		Approximate:    attrs[AttrApproximate] == "true",
		Data:           data,
	}
	for name := range strings.SplitSeq(attrs[AttrExtra], ",") {
		if value, present := attrs[name]; present && name != "" {
			e.Extra = append(e.Extra, Attribute{name, value})
		}
	}
	switch e.Op {
	case Upsert, Snapshot, Insert, Update, Delete:
	default:
		return Event{}, fmt.Errorf("attribute %s: unknown operation %.40q", AttrOp, e.Op)
	}
	var err error
	if e.Format, err = ParseFormat(attrs[AttrFormat]); err != nil {
		return Event{}, fmt.Errorf("attribute %s: %w", AttrFormat, err)
	}
	if e.CommitTime, err = time.Parse(time.RFC3339Nano, attrs[AttrCommitTime]); err != nil {
		return Event{}, fmt.Errorf("attribute %s is not an RFC 3339 time", AttrCommitTime)
	}
	e.CommitTime = e.CommitTime.UTC()
	return e, nil
}
