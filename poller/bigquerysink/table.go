package bigquerysink

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/api/bigquery/v2"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/micros"
)

const maxKeyColumns = 16

var (
	// kinds has the types that BigQuery holds exactly. Any other column is a STRING.
	kinds = map[string]string{
		"BOOL": "BOOL", "INT64": "INT64", "ENUM": "INT64", "FLOAT32": "FLOAT64", "FLOAT64": "FLOAT64", "BYTES": "BYTES", "PROTO": "BYTES",
		"DATE": "DATE", "TIMESTAMP": "TIMESTAMP", "NUMERIC": "NUMERIC", "JSON": "JSON",
	}
	// legacyKinds respells the types as BigQuery's API reports them.
	legacyKinds = map[string]string{"BOOLEAN": "BOOL", "INTEGER": "INT64", "FLOAT": "FLOAT64"}

	columnName = regexp.MustCompile(`^[A-Za-z]\w*$`)
)

// table is the copy of a table, for the events of one schema.
type table struct {
	schema  *avro.Schema
	columns []column
	seen    time.Time
}

type column struct {
	name, kind string
	key, round bool
}

func (c column) definition() string { return "`" + c.name + "` " + c.kind }

func newTable(schema *avro.Schema, round bool) (*table, error) {
	t, keys := &table{schema: schema}, 0
	for _, c := range schema.Columns() {
		base, array := c.Base()
		kind := cmp.Or(kinds[base], "STRING")
		if array { // an ARRAY holds neither NULL nor a NULL element
			kind = "JSON"
		}
		// The PostgreSQL dialect, whose types are in lower case, has numbers of any precision.
		if (base == "NUMERIC" || base == "JSON") && !array && c.Type == strings.ToLower(c.Type) {
			kind = "STRING"
		}
		if !columnName.MatchString(c.Name) || c.Key && kind == "FLOAT64" {
			return nil, failure.Refuse("BigQuery cannot have column %s of %s, for its name or as a key of floats", c.Name, schema.Table())
		} else if c.Key {
			keys++
		}
		t.columns = append(t.columns, column{c.Name, kind, c.Key, round && !c.Key})
	}
	if keys == 0 || keys > maxKeyColumns {
		return nil, failure.Refuse("the events of %s have %d key columns, and BigQuery needs 1 to %d", schema.Table(), keys, maxKeyColumns)
	}
	return t, nil
}

func fieldsOf(t *bigquery.Table) []*bigquery.TableFieldSchema {
	if t == nil || t.Schema == nil {
		return nil
	}
	return t.Schema.Fields
}

func findField(fields []*bigquery.TableFieldSchema, name string) *bigquery.TableFieldSchema {
	if i := slices.IndexFunc(fields, func(f *bigquery.TableFieldSchema) bool { return strings.EqualFold(f.Name, name) }); i >= 0 {
		return fields[i]
	}
	return nil
}

func (t *table) sameKey(found *bigquery.Table) bool {
	var ours, theirs []string
	for _, c := range t.columns {
		if c.key {
			ours = append(ours, strings.ToLower(c.name))
		}
	}
	if found.TableConstraints != nil && found.TableConstraints.PrimaryKey != nil {
		theirs = strings.Fields(strings.ToLower(strings.Join(found.TableConstraints.PrimaryKey.Columns, " ")))
	}
	return slices.Equal(slices.Sorted(slices.Values(ours)), slices.Sorted(slices.Values(theirs)))
}

// fit returns the copy's differences. It takes over the type of a column that is a STRING, which holds any value exactly.
func (t *table) fit(name string, found *bigquery.Table) error {
	var differences []string
	if !t.sameKey(found) {
		differences = append(differences, "its primary key is not the source's")
	}
	for i, c := range t.columns {
		switch f := findField(fieldsOf(found), c.name); {
		case f == nil:
			differences = append(differences, fmt.Sprintf("it lacks %s, which `spez setup` adds", c.definition()))
		case f.Mode == "REPEATED" || f.MaxLength != 0 || f.Precision != 0 || f.Type != "STRING" && cmp.Or(legacyKinds[f.Type], f.Type) != c.kind:
			differences = append(differences, fmt.Sprintf("%s must be %s or STRING, with no limit", c.name, c.kind))
		case f.Type == "STRING":
			t.columns[i].kind = f.Type
		}
	}
	for _, f := range fieldsOf(found) {
		if f.Mode == "REQUIRED" && !slices.ContainsFunc(t.columns, func(c column) bool { return c.key && strings.EqualFold(c.name, f.Name) }) {
			differences = append(differences, f.Name+" must be NULLABLE, since a delete has only its key")
		}
	}
	if differences != nil {
		return failure.Refuse("table %s has another shape: %s", name, strings.Join(differences, "; "))
	}
	return nil
}

// message returns an event as a BigQuery subscription takes it.
func (t *table) message(e *event.Event) ([]byte, error) {
	row, err := t.schema.Values(nil, e.Format, e.Data)
	if err != nil {
		return nil, err
	}
	fields := map[string]any{"_CHANGE_TYPE": "UPSERT", "_CHANGE_SEQUENCE_NUMBER": sequence(e)}
	if e.Op == event.Delete {
		fields["_CHANGE_TYPE"] = "DELETE"
	}
	for i, c := range t.columns {
		if row[i].Kind == avro.Null && c.key {
			err = errors.New("is NULL, which a key in BigQuery cannot be")
		} else if row[i].Kind != avro.Null {
			fields[c.name], err = c.value(&row[i])
		}
		if err != nil {
			return nil, fmt.Errorf("column %s %w", c.name, err)
		}
	}
	return json.Marshal(fields)
}

// sequence has the parts of an event's ID that follow its row, in hex. They sort in commit order.
func sequence(e *event.Event) string {
	rest, parts := e.ID[len(e.RowID()):], make([]string, 0, 4)
	for _, digits := range []int{8, 6, 2, 4} { // seconds, nanoseconds, the place in the transaction, and its hash
		n, _ := strconv.ParseUint(rest[:min(digits, len(rest))], 32, 64) // an ID of another form has only zeros
		rest, parts = rest[min(digits, len(rest)):], append(parts, strconv.FormatUint(n, 16))
	}
	return strings.Join(parts, "/")
}

// value returns what to put into JSON for a value that is not NULL.
func (c column) value(v *avro.Value) (any, error) {
	value := native(v)
	switch text, isText := value.(string); {
	case c.kind == "FLOAT64" && isText:
		return nil, errors.New("is NaN or infinite, which a message cannot carry: make it a STRING in the copy")
	case c.kind == "TIMESTAMP":
		cut, exact := micros.Cut(text)
		if !exact && !c.round {
			return nil, errors.New("has nanoseconds, which BigQuery would lose: make it a STRING in the copy, or outside the key set roundTimestamps")
		}
		return cut, nil
	case c.kind == "NUMERIC":
		n, ok := new(big.Rat).SetString(text) // it may have an exponent
		if !ok {
			return nil, errors.New("is not a number")
		}
		return n.FloatString(9), nil
	case (c.kind == "STRING" || c.kind == "JSON") && !isText:
		encoded, err := json.Marshal(value)
		return string(encoded), err
	}
	return value, nil
}

// native returns a value as package json should write it: as in the plain format.
func native(v *avro.Value) any {
	switch v.Kind {
	case avro.Long:
		return v.Int
	case avro.Array:
		list := make([]any, len(v.List))
		for i := range list {
			list[i] = native(&v.List[i])
		}
		return list
	}
	return v.Proto().AsInterface()
}
