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
	// Text stands for the condition when replicas compare their settings.
	Text string
	// Bind fits the condition to a table, and is called again whenever its columns
	// may have changed. An error stops the table.
	Bind func(columns []avro.Column) (Test, error) `json:"-"`
}

// Test is a [Condition] that is bound to some columns.
type Test struct {
	// Columns names those that it uses. They are read even if they are not sent.
	Columns []string
	// UsesOld is set if it uses the row before the change, which only a change stream knows.
	UsesOld bool
	// Holds gets a value for each of the columns given to Bind, as Spanner's API sends it.
	// old is nil if there is no row before, and a delete's row has only its key. It is
	// called concurrently, and must keep no value. An error rejects the row, and is stored
	// and logged, so keep row data out of it.
	Holds func(op event.Op, row, old []*structpb.Value) (bool, error)
}

// Where returns the condition that keep holds for a row. T is a struct with a field for each
// column that is needed, which is filled as package consumer would. A row that does not fit T is
// rejected, so give a column that may be NULL a type that can show it.
func Where[T any](keep func(row T) bool) Condition {
	return typed(false, func(_ event.Op, row, _ *T) bool { return keep(*row) })
}

// When is like [Where], for the changes of a stream. old is nil for an insert and a snapshot.
func When[T any](keep func(op event.Op, row T, old *T) bool) Condition {
	return typed(true, func(op event.Op, row, old *T) bool { return keep(op, *row, old) })
}

func typed[T any](usesOld bool, keep func(op event.Op, row, old *T) bool) Condition {
	return Condition{Text: fmt.Sprintf("%T", keep), Bind: func(columns []avro.Column) (Test, error) {
		places, err := rowdecode.Columns(columns, reflect.TypeFor[T]())
		if err != nil {
			return Test{}, err
		}
		test, used := Test{UsesOld: usesOld}, make([]avro.Column, len(places))
		for n, i := range places {
			used[n], test.Columns = columns[i], append(test.Columns, columns[i].Name)
		}
		schema, err := avro.NewSchema("", "row", used)
		decode := func(values []*structpb.Value, keyOnly bool) (row *T, err error) {
			picked, e := make([]*structpb.Value, len(places)), event.Event{Format: event.Binary}
			for n, i := range places {
				picked[n] = values[i]
			}
			if keyOnly {
				e.Op = event.Delete
			}
			if e.Data, err = schema.Append(nil, e.Format, picked); err != nil {
				return nil, err
			}
			row = new(T)
			return row, rowdecode.Decode(schema, &e, row)
		}
		test.Holds = func(op event.Op, values, oldValues []*structpb.Value) (bool, error) {
			var old *T
			row, err := decode(values, op == event.Delete)
			if err == nil && usesOld && oldValues != nil {
				old, err = decode(oldValues, false)
			}
			return err == nil && keep(op, row, old), err
		}
		return test, err
	}}
}

func (c Condition) internal() tableplan.Condition {
	if c.Bind == nil {
		return tableplan.Condition{}
	}
	return tableplan.Condition{Text: c.Text, Bind: func(columns []avro.Column) (tableplan.Test, error) {
		test, err := c.Bind(columns)
		return tableplan.Test(test), err
	}}
}
