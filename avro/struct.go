package avro

import (
	"encoding/json"
	"fmt"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"
)

const (
	structOpen = "STRUCT<"
	notNull    = " NOT NULL"
	// maxDepth bounds how deep records nest.
	maxDepth = 32
)

// Struct returns a column that holds a row of another table, or with array set a list of them. Its type
// spells out their columns, as in STRUCT<ID INT64 NOT NULL, Name STRING(MAX)>. In Avro such a row is a
// record, and among the values of a row it is a list. The elements of an array of them are never NULL.
func Struct(name string, fields []Column, array bool) Column {
	texts := make([]string, len(fields))
	for i, f := range fields {
		if texts[i] = f.Name + " " + f.Type; !f.Nullable {
			texts[i] += notNull
		}
	}
	c := Column{Name: name, Type: structOpen + strings.Join(texts, ", ") + ">", Nullable: true}
	if array {
		c.Type = "ARRAY<" + c.Type + ">"
	}
	return c
}

// Fields returns the columns within a [Struct], and nil for any other column.
func (c Column) Fields() (fields []Column) {
	list, ok := strings.CutPrefix(strings.TrimPrefix(c.Type, "ARRAY<"), structOpen)
	if !ok {
		return nil
	}
	start, depth := 0, 0
	for i := 0; i < len(list) && depth >= 0; i++ {
		switch list[i] {
		case '<', '(':
			depth++
		case '>', ')':
			if !strings.HasSuffix(list[:i], "=") { // as in vector_length=>3
				depth--
			}
		}
		if depth < 0 || depth == 0 && list[i] == ',' {
			text, required := strings.CutSuffix(strings.TrimSpace(list[start:i]), notNull)
			name, sqlType, _ := strings.Cut(text, " ")
			fields, start = append(fields, Column{Name: name, Type: sqlType, Nullable: !required}), i+1
		}
	}
	return fields
}

func checkStruct(table string, c Column, depth int) error {
	if depth == maxDepth {
		return fmt.Errorf("table %s: its records nest over %d deep", table, maxDepth)
	}
	return checkColumns(table, c.Fields(), depth+1)
}

// setRecords gives each [Struct] among the fields its record, which is named after the way to it.
func (s *Schema) setRecords(name string, taken map[string]bool) {
	for i, c := range s.columns {
		columns := c.Fields()
		if columns == nil {
			continue
		}
		record := &Schema{name: name + "_" + s.fields[i].name, columns: columns}
		for taken[record.name] {
			record.name += "_"
		}
		taken[record.name], s.hasStructs = true, true
		record.setFields()
		record.setRecords(record.name, taken)
		s.fields[i].record = record
	}
}

// recordType returns a nested record as it stands in a schema.
func (s *Schema) recordType() string {
	fields := s.documentFields()
	for i := range fields {
		fields[i].SQLType = "" // the outermost field has them all
	}
	text, _ := json.Marshal(nestedRecord{Type: "record", Name: s.name, Fields: fields}) // this package wrote it all
	return string(text)
}

// wireRecord returns the values of a nested record.
func wireRecord(s shape, v *structpb.Value) ([]*structpb.Value, error) {
	values, err := wireList(v)
	if err != nil || len(values) != len(s.record.fields) {
		return nil, errType
	}
	return values, nil
}

// AppendColumn appends a value of the schema's i-th column as the plain format has it, so a [Struct] as JSON objects.
func (s *Schema) AppendColumn(dst []byte, i int, v *structpb.Value) ([]byte, error) {
	out, err := appendJSON(dst, s.fields[i].shape, v, true)
	if err != nil {
		return dst, s.columnError(i, err)
	}
	return out, nil
}
