package bigquerysink

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/api/bigquery/v2"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/nearest"
)

const (
	maxKeyColumns = 16
	maxNameBytes  = 128

	idColumn    = nearest.IDColumn
	exactColumn = nearest.ExactColumn
	// rowColumn has the part of an ID that names the row. It is the key of a table whose own will not do.
	rowColumn = "_spez_row"
)

var (
	// kinds has the types that BigQuery holds, and that Pub/Sub documents a JSON form of. Any other column is a STRING.
	kinds = map[string]string{
		"BOOL": "BOOL", "INT64": "INT64", "ENUM": "INT64", "FLOAT32": "FLOAT64", "FLOAT64": "FLOAT64",
		"DATE": "DATE", "TIMESTAMP": "TIMESTAMP", "NUMERIC": "NUMERIC", "JSON": "JSON",
	}
	// legacyKinds respells the types as BigQuery's API reports them.
	legacyKinds = map[string]string{"BOOLEAN": "BOOL", "INTEGER": "INT64", "FLOAT": "FLOAT64"}

	columnName = regexp.MustCompile(`^[A-Za-z]\w*$`)
	notInNames = regexp.MustCompile(`\W`)
)

// table is the copy of a table, for the rows of one schema.
type table struct {
	schema  *avro.Schema
	columns []*column
	// byRow is set if its primary key is rowColumn.
	byRow bool
}

type column struct {
	avro.Column
	// base is as in [avro.Column.Base], and place is that in a row.
	base  string
	place int
	// embedded is set if it holds rows of other tables.
	embedded bool
	// name and kind are the copy's.
	name, kind string
}

func newTable(schema *avro.Schema) (*table, error) {
	t := &table{schema: schema}
	for i, given := range schema.Columns() {
		c := &column{Column: given, place: i, name: fitName(given.Name), embedded: given.Fields() != nil}
		base, array := c.Base()
		c.base, c.kind = base, cmp.Or(kinds[base], "STRING")
		switch {
		case array, c.embedded: // an ARRAY holds neither NULL nor a NULL element
			c.kind = "JSON"
		case (base == "NUMERIC" || base == "JSON") && c.Type == strings.ToLower(c.Type):
			c.kind = "STRING" // the PostgreSQL dialect, whose types are in lower case, has numbers of any precision
		}
		t.columns = append(t.columns, c)
		// No key may have NULL or a float, and two times may differ only in their nanoseconds.
		t.byRow = t.byRow || c.Key && (c.Nullable || c.kind == "FLOAT64" || c.kind == "TIMESTAMP")
	}
	keys := len(t.ownKey())
	if keys == 0 {
		return nil, failure.Refuse("the rows of %s have no key, which a copy needs: leave the table out", schema.Table())
	}
	t.byRow = t.byRow || keys > maxKeyColumns
	return t, nil
}

func fitName(name string) string {
	if columnName.MatchString(name) {
		return name
	}
	return nearest.Name(name, "c_"+notInNames.ReplaceAllString(name, "_"), maxNameBytes)
}

// Renamed returns the names that a table's columns have in the copy, by their own, for those that BigQuery cannot take.
func Renamed(schema *avro.Schema) map[string]string {
	names := map[string]string{}
	for _, c := range schema.Columns() {
		if name := fitName(c.Name); name != c.Name {
			names[schema.Table()+"."+c.Name] = name
		}
	}
	return names
}

func (t *table) ownKey() (names []string) {
	for _, c := range t.columns {
		if c.Key {
			names = append(names, c.name)
		}
	}
	return names
}

func (t *table) primaryKey() []string {
	if t.byRow {
		return []string{rowColumn}
	}
	return t.ownKey()
}

// fields returns the source's columns, and then Spez's own.
func (t *table) fields() (fields []*bigquery.TableFieldSchema) {
	for _, c := range t.columns {
		fields = append(fields, &bigquery.TableFieldSchema{Name: c.name, Type: c.kind})
	}
	if t.byRow {
		fields = append(fields, &bigquery.TableFieldSchema{Name: rowColumn, Type: "STRING"})
	}
	return append(fields, ownFields()...)
}

func ownFields() []*bigquery.TableFieldSchema {
	return []*bigquery.TableFieldSchema{{Name: idColumn, Type: "STRING"}, {Name: exactColumn, Type: "JSON"}}
}

func fieldsOf(t *bigquery.Table) []*bigquery.TableFieldSchema {
	if t.Schema == nil {
		return nil
	}
	return t.Schema.Fields
}

func primaryKeyOf(t *bigquery.Table) []string {
	if t.TableConstraints == nil || t.TableConstraints.PrimaryKey == nil {
		return nil
	}
	return t.TableConstraints.PrimaryKey.Columns
}

func findField(t *bigquery.Table, name string) *bigquery.TableFieldSchema {
	for _, f := range fieldsOf(t) {
		if strings.EqualFold(f.Name, name) {
			return f
		}
	}
	return nil
}

// withFields returns a table's schema with those of some fields that it lacks.
func withFields(t *bigquery.Table, fields []*bigquery.TableFieldSchema) *bigquery.TableSchema {
	lacking := slices.DeleteFunc(fields, func(f *bigquery.TableFieldSchema) bool { return findField(t, f.Name) != nil })
	return &bigquery.TableSchema{Fields: slices.Concat(fieldsOf(t), lacking)}
}

func sameNames(a, b []string) bool {
	lacks := func(name string) bool {
		return !slices.ContainsFunc(b, func(other string) bool { return strings.EqualFold(name, other) })
	}
	return len(a) == len(b) && !slices.ContainsFunc(a, lacks)
}

func kindOf(f *bigquery.TableFieldSchema) string { return cmp.Or(legacyKinds[f.Type], f.Type) }

// takes reports whether a field holds the column's values. A STRING holds any exactly.
func (c *column) takes(f *bigquery.TableFieldSchema) bool {
	bytes := kindOf(f) == "BYTES" && c.kind == "STRING" && (c.base == "BYTES" || c.base == "PROTO")
	unlimited := f.Mode != "REPEATED" && f.MaxLength == 0 && f.Precision == 0
	return unlimited && (bytes || kindOf(f) == "STRING" || kindOf(f) == c.kind)
}

// fit takes over what the copy has chosen, and returns the differences that will not do. A column that is
// missing is none. BigQuery cannot change a type, so if Spez has kept the table, a column whose
// source has another type now moves to one beside it, whose name ends with that type.
func (t *table) fit(name string, found *bigquery.Table, kept bool) error {
	var differences []string
	if key := primaryKeyOf(found); sameNames(key, []string{rowColumn}) || sameNames(key, t.ownKey()) {
		t.byRow = !sameNames(key, t.ownKey())
	} else {
		differences = append(differences, "its primary key is not the source's")
	}
	for _, c := range t.columns {
		f := findField(found, c.name)
		if f != nil && !c.takes(f) && kept && (!c.Key || t.byRow) {
			c.name += "_" + c.kind
			f = findField(found, c.name)
		}
		if f != nil && c.takes(f) {
			c.kind = kindOf(f)
		} else if f != nil {
			differences = append(differences, fmt.Sprintf("%s must be %s or STRING, with no limit", c.name, c.kind))
		}
	}
	for _, f := range fieldsOf(found) {
		isField := func(key string) bool { return strings.EqualFold(key, f.Name) }
		if f.Mode == "REQUIRED" && !slices.ContainsFunc(t.primaryKey(), isField) {
			differences = append(differences, f.Name+" must be NULLABLE, since a delete has only its key")
		}
	}
	if differences != nil {
		return failure.Refuse("table %s has another shape: %s: drop it and run `spez setup`, and the feed fills it anew",
			name, strings.Join(differences, "; "))
	}
	return nil
}
