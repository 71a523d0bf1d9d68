package poller

import (
	"fmt"
	"reflect"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/rowdecode"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Condition picks rows or changes, for [Table.Filter] and [Table.When]. [Where] and [When]
// make one of a function. The zero value picks all.
type Condition struct {
	// Text stands for the condition when settings are compared. Change it when a function's meaning changes.
	Text string
	// Bind fits the condition to a table, and is called again whenever its columns
	// may have changed. An error stops the table.
	Bind func(columns []avro.Column) (Test, error) `json:"-"`
	// Parse, if set, returns the condition that another Text stood for. After a change of [Table.Filter], that is how a
	// feed finds the rows to delete. Without it, the feed sends the rows that match now, and records a [Gap].
	Parse func(text string) (Condition, error) `json:"-"`
}

// Test is a [Condition] that is bound to some columns.
type Test struct {
	// Columns names those that it uses. They are read even if they are not sent.
	Columns []string
	// UsesOld is set if it uses the row before the change, which only a change stream knows.
	UsesOld bool
	// Holds gets a value for each of the columns given to Bind, as Spanner's API sends it.
	// old is nil if there is no row before. A delete's row is the row before; if that cannot
	// be read, it has only its key, and old is nil. Holds is called concurrently, and must keep
	// no value. An error rejects the row, and is stored and logged, so keep row data out of it.
	Holds func(op event.Op, row, old []*structpb.Value) (bool, error)
}

// Where returns the condition that keep holds for a row. T is a struct with a field for each
// column that is needed, which is filled as package consumer would.
//
// A field such as a string cannot show NULL. If all of T's columns are NULL, the condition is then
// unknown, and as in SQL's WHERE the row is not picked. If only some are, keep might hold whatever
// their values, so the row is rejected: give those fields a type such as *string.
func Where[T any](keep func(row T) bool) Condition {
	return typed(false, func(_ event.Op, row, _ *T) bool { return keep(*row) })
}

// When is like [Where], for the changes of a stream. old is nil for an insert and a snapshot.
// A delete's row is the row before. A delete for which that cannot be read is always picked.
func When[T any](keep func(op event.Op, row T, old *T) bool) Condition {
	return typed(true, func(op event.Op, row, old *T) bool { return keep(op, *row, old) })
}

func typed[T any](usesOld bool, keep func(op event.Op, row, old *T) bool) Condition {
	return Condition{Text: fmt.Sprintf("%T", keep), Bind: func(columns []avro.Column) (Test, error) {
		d, err := newStructDecoder[T](columns)
		if err != nil {
			return Test{}, err
		}
		test, needsRow := Test{UsesOld: usesOld}, usesOld
		for _, i := range d.places {
			test.Columns = append(test.Columns, columns[i].Name)
			needsRow = needsRow || !columns[i].Key
		}
		test.Holds = func(op event.Op, values, oldValues []*structpb.Value) (bool, error) {
			if op == event.Delete && oldValues == nil && needsRow {
				return true, nil // a needless delete does no harm, and a missing one does
			}
			var old *T
			row, err := d.decode(values)
			if err != nil && !usesOld && d.allNull(values) {
				return false, nil
			}
			if err == nil && usesOld && oldValues != nil {
				old, err = d.decode(oldValues)
			}
			return err == nil && keep(op, row, old), err
		}
		return test, nil
	}}
}

// structDecoder fills a T from the columns that it has fields for.
type structDecoder[T any] struct {
	places []int
	schema *avro.Schema
}

func newStructDecoder[T any](columns []avro.Column) (d structDecoder[T], err error) {
	if d.places, err = rowdecode.Columns(columns, reflect.TypeFor[T]()); err != nil {
		return d, err
	}
	used := make([]avro.Column, len(d.places))
	for n, i := range d.places {
		used[n] = columns[i]
	}
	d.schema, err = avro.NewSchema("", "row", used)
	return d, err
}

func (d structDecoder[T]) decode(values []*structpb.Value) (*T, error) {
	picked := make([]*structpb.Value, len(d.places))
	for n, i := range d.places {
		picked[n] = values[i]
	}
	data, err := d.schema.Append(nil, event.Binary, picked)
	if err != nil {
		return nil, err
	}
	row := new(T)
	return row, rowdecode.Decode(d.schema, &event.Event{Format: event.Binary, Data: data}, row)
}

func (d structDecoder[T]) allNull(values []*structpb.Value) bool {
	for _, i := range d.places {
		if _, null := values[i].GetKind().(*structpb.Value_NullValue); !null {
			return false
		}
	}
	return true
}

func (c Condition) internal() tableplan.Condition {
	if c.Bind == nil {
		return tableplan.Condition{}
	}
	internal := tableplan.Condition{Text: c.Text, Bind: func(columns []avro.Column) (tableplan.Test, error) {
		test, err := c.Bind(columns)
		return tableplan.Test(test), err
	}}
	if c.Parse != nil {
		internal.Parse = func(text string) (tableplan.Condition, error) {
			other, err := c.Parse(text)
			return other.internal(), err
		}
	}
	return internal
}
