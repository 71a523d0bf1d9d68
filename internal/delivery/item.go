package delivery

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

const (
	// ItemOverhead is what an [Item] occupies besides its data, key and row.
	ItemOverhead = 300
	// valueOverhead is what a value of a row occupies besides its text.
	valueOverhead = 88
)

// Item is an event on its way.
type Item struct {
	Event  event.Event
	Schema *avro.Schema
	Target *Target
	// Key is the row's key, for the record of a refusal.
	Key []byte
	// Refusal says why the event can never be sent, if so.
	Refusal error

	// row takes the place of the event's data for a target that wants Rows.
	row               []*structpb.Value
	rowBytes, rowSize int

	chunk *progress
	// share is the part of its chunk's size that its data accounts for.
	share int64
	// sent is set once the target has taken the event. Only its lane writes it, under the pipeline's lock.
	sent bool
	// doubted is when the target refused this event, or one ahead of it that it waited for.
	doubted time.Time
	// done is set once its batch is settled. It belongs to the pipeline's lock.
	done bool
}

// SetRow gives the item a copy of its values, since a reader uses the originals again.
func (it *Item) SetRow(values []*structpb.Value) { it.row = it.copyOf(values) }

func (it *Item) copyOf(values []*structpb.Value) []*structpb.Value {
	copies, row := make([]structpb.Value, len(values)), make([]*structpb.Value, len(values))
	for i, v := range values {
		row[i] = &copies[i]
		switch kind := v.GetKind().(type) {
		case *structpb.Value_StringValue:
			copies[i].Kind = &structpb.Value_StringValue{StringValue: kind.StringValue}
			it.rowBytes += len(kind.StringValue)
		case *structpb.Value_NumberValue:
			copies[i].Kind = &structpb.Value_NumberValue{NumberValue: kind.NumberValue}
			it.rowBytes += 8
		case *structpb.Value_BoolValue:
			copies[i].Kind = &structpb.Value_BoolValue{BoolValue: kind.BoolValue}
			it.rowBytes++
		case *structpb.Value_ListValue:
			list := &structpb.ListValue{Values: it.copyOf(kind.ListValue.GetValues())}
			copies[i].Kind = &structpb.Value_ListValue{ListValue: list}
		default:
			copies[i].Kind = nullKind
		}
	}
	it.rowSize += len(values)
	return row
}

var nullKind = &structpb.Value_NullValue{}

// Row returns what SetRow was given, or nil.
func (it *Item) Row() []*structpb.Value { return it.row }

// Bytes returns the size of the event's data or row.
func (it *Item) Bytes() int { return len(it.Event.Data) + it.rowBytes }

// RowMemory returns the memory that its row keeps alive.
func (it *Item) RowMemory() int { return it.rowBytes + it.rowSize*valueOverhead }

// prepare gives the item the form that its target wants, or a refusal.
func (it *Item) prepare() {
	t := it.Target
	if t.Rows && it.row == nil && it.Refusal == nil { // it comes from an archive
		row, _, err := it.Schema.DecodeChange(it.Event.Format, it.Event.Data)
		it.Refusal, it.Event.Data = err, nil
		it.SetRow(row)
	}
	if t.EventBytes > 0 && it.Bytes() > t.EventBytes {
		it.dropBefore()
	}
	if t.EventBytes > 0 && it.Bytes() > t.EventBytes {
		it.Refusal = fmt.Errorf("the event is %d bytes, and its destination takes at most %d: exclude a large column",
			it.Bytes(), t.EventBytes)
	}
}

// dropBefore leaves a delete with its key alone, and reports whether it had the row before. A delete that
// is rejected for that row's sake would leave the consumer with the row for ever.
func (it *Item) dropBefore() bool {
	if it.Event.Op != event.Delete || len(it.Event.Data) == 0 {
		return false
	}
	key, before, err := it.Schema.DecodeChange(it.Event.Format, it.Event.Data)
	if err != nil || before == nil {
		return false
	}
	data, err := it.Schema.AppendChange(nil, it.Event.Format, key, nil)
	if err == nil {
		it.Event.Data = data
	}
	return err == nil
}
