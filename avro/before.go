package avro

import (
	"encoding/json"
	"fmt"
	"slices"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
)

// beforeField follows the columns in a schema that also holds the row before a change.
const beforeField = "_spez_before"

// WithBefore returns the schema of the same columns with a last field, _spez_before: a
// nullable record that holds them as they were before the change. None of them may be a [Struct].
func (s *Schema) WithBefore() *Schema {
	if s.HasBefore() {
		return s
	}
	with := &Schema{namespace: s.namespace, table: s.table, columns: s.columns}
	with.setFields(beforeField)
	row, d := *with, with.document()
	with.rowOnly, row.name = s, d.Namespace+"."+d.Name+"_before"
	with.index[beforeField] = len(with.fields)
	with.fields = append(slices.Clip(with.fields), field{
		name: beforeField, lead: `,"` + beforeField + `":`,
		shape: shape{kind: Record, nullable: true, record: &row},
	})
	row.setFields(beforeField) // an index of its own, without that field
	with.setText()
	return with
}

// HasBefore reports whether the schema comes from [Schema.WithBefore].
func (s *Schema) HasBefore() bool { return s.rowOnly != nil }

// WithoutBefore returns the schema of the columns alone.
func (s *Schema) WithoutBefore() *Schema {
	if s.HasBefore() {
		return s.rowOnly
	}
	return s
}

// withBefore adds the field to the document of the columns.
func (d document) withBefore() document {
	nested := nestedRecord{Type: "record", Name: d.Name + "_before"}
	for _, f := range d.Fields {
		nested.Fields = append(nested.Fields, documentField{Name: f.Name, Type: f.Type, Default: f.Default})
	}
	text, _ := json.Marshal(nested) // names, and JSON that this package wrote
	d.Version = beforeVersion
	d.Fields = append(d.Fields, documentField{Name: beforeField, Type: json.RawMessage(`["null",` + string(text) + "]"), Default: json.RawMessage("null")})
	return d
}

var null = structpb.NewNullValue()

// AppendChange is [Schema.Append] with the row before the change, which is nil if there was none.
func (s *Schema) AppendChange(dst []byte, f event.Format, row, before []*structpb.Value) ([]byte, error) {
	if _, err := event.ParseFormat(string(f)); err != nil {
		return dst, err
	}
	last := null
	switch {
	case len(row) != len(s.columns):
		return dst, fmt.Errorf("the row has %d values for the %d columns of %s", len(row), len(s.columns), s.table)
	case before == nil:
	case !s.HasBefore() || len(before) != len(row):
		return dst, fmt.Errorf("the schema of %s has no place for a row before with %d values", s.table, len(before))
	default:
		last = structpb.NewListValue(&structpb.ListValue{Values: before})
	}
	if s.HasBefore() {
		row = append(slices.Clip(row), last)
	}
	return s.appendFields(dst, f, row)
}

// DecodeChange is [Schema.Decode] with the row before the change, which is nil if data has none.
func (s *Schema) DecodeChange(f event.Format, data []byte) (row, before []*structpb.Value, err error) {
	values, err := s.fieldValues(nil, f, data, len(s.fields))
	if err != nil {
		return nil, nil, err
	}
	if last := values[len(values)-1]; s.HasBefore() && last.Kind == Record {
		before = protos(last.List)
	}
	return protos(values[:len(s.columns)]), before, nil
}
