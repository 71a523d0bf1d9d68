// Package event defines what Spez sends: one change to one row, as a message
// body and a set of attributes. It does no I/O.
package event

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// Op says what happened to a row.
type Op string

// A table scan cannot tell an insert from an update, so it sends only Upsert.
// The others come from a change stream.
const (
	Upsert   Op = "upsert"
	Snapshot Op = "snapshot" // the row as it stood when the feed read it
	Insert   Op = "insert"
	Update   Op = "update"
	Delete   Op = "delete" // only the key columns are set
)

// Format is the encoding of an event's data.
type Format string

// The first three formats hold the same values, and one row always gives the same bytes.
const (
	JSON   Format = "json"   // Avro's JSON encoding
	Binary Format = "binary" // one bare Avro datum
	Plain  Format = "plain"  // ordinary JSON, with no union wrappers
	// Raw is the bytes or text of one column, and nothing else. Its schema has that one field.
	Raw Format = "raw"
)

// ParseFormat returns the format that name stands for.
func ParseFormat(name string) (Format, error) {
	switch f := Format(name); f {
	case JSON, Binary, Plain, Raw:
		return f, nil
	}
	return "", fmt.Errorf("unknown format %.40q: use json, binary or plain", name)
}

// Event is one change to one row.
type Event struct {
	// ID is the same whenever this change is sent, by any feed. The IDs of one
	// row sort in commit order.
	ID string
	// Table is the table's name, after its schema and a dot if it has one.
	Table string
	// Op says what happened.
	Op Op
	// CommitTime is when the change committed, or when a Snapshot row was read.
	CommitTime time.Time
	// SchemaName names the Avro schema that Data was written with.
	SchemaName string
	// Format is the encoding of Data.
	Format Format
	// TransactionID and TransactionTag describe the source transaction. Only a
	// change stream knows them.
	TransactionID, TransactionTag string
	// Record is the change's record among those of its transaction, and Row its place
	// in that record. A reader has the whole transaction once it has Record.Of records,
	// with all the rows of each. Only a change stream knows them.
	Record, Row Part
	// Approximate is set if some values are not as of the change, since Spanner had no such version.
	Approximate bool
	// Extra are the attributes that the table's settings add: copies of columns, [AttrGroup] and [AttrTopic].
	Extra []Attribute
	// Data is the encoded row.
	Data []byte
}

// Part is one of several. The zero value is unknown.
type Part struct {
	// Number tells the parts apart, and rises in their order. It may skip values.
	Number int
	// Of is how many parts there are.
	Of int
}

// String returns the form that an attribute has, as in "0/3".
func (p Part) String() string {
	var buf [41]byte
	return string(strconv.AppendInt(append(strconv.AppendInt(buf[:0], int64(p.Number), 10), '/'), int64(p.Of), 10))
}

// parsePart returns the zero Part for text that is none, since a reader can do without.
func parsePart(text string) Part {
	number, of, _ := strings.Cut(text, "/")
	var p Part
	var numberErr, ofErr error
	if of == "" {
		return p
	}
	p.Number, numberErr = strconv.Atoi(number)
	if p.Of, ofErr = strconv.Atoi(of); numberErr != nil || ofErr != nil {
		return Part{}
	}
	return p
}

// RowID identifies the event's row without revealing its key. It is equal for
// all changes to one row, and differs between rows, tables and databases.
func (e *Event) RowID() string {
	if len(e.ID) != idLen {
		return e.ID // not made by NewID, so nothing relates it to another event
	}
	return e.ID[:rowLen]
}

// Group identifies the events that are in order with this one: those with equal
// values in the table's ordering columns, or else those of its row.
func (e *Event) Group() string {
	if group := e.Attribute(AttrGroup); group != "" {
		return group
	}
	return e.RowID()
}

// DefaultLanes is how many lanes a table has unless it is told otherwise.
const DefaultLanes = 16

// Lane spreads events evenly over n lanes, and always gives a [Event.Group] the same one.
// It returns 0 if n is less than 2.
func (e *Event) Lane(n int) int {
	if n < 2 {
		return 0
	}
	// FNV-1a, spelled out because the mapping is part of the message contract.
	h := uint32(2166136261)
	for _, c := range []byte(e.Group()) {
		h = (h ^ uint32(c)) * 16777619
	}
	return int(uint64(h) * uint64(n) >> 32)
}

// OrderingKey returns the Pub/Sub ordering key of one of a table's lanes.
func OrderingKey(table string, lane int) string {
	return table + "/" + strconv.Itoa(lane)
}
