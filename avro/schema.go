// Package avro maps a Spanner table to an Avro schema, and its rows to bytes and
// back, in each [event.Format]. It does no I/O.
//
// A row is a slice of values as Spanner's API sends them, one per column. Errors
// name the column and never quote its value, so they are safe to log.
package avro

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/spez/spez/event"
)

// version numbers the text of a schema. A schema's name is a hash of that text,
// so the version must rise with any change to how it is written.
// Only a schema with the row before has the second, and one with a [Struct] the third, so that all others keep their names.
const (
	version       = 1
	beforeVersion = 2
	structVersion = 3
)

// Schema is the Avro schema of a table, with the plan for encoding and decoding
// its rows. It is immutable and safe for concurrent use.
type Schema struct {
	name, text       string
	namespace, table string
	columns          []Column
	fields           []field
	index            map[string]int // by field name
	// rowOnly is set if the last field is the row before, and is the schema without it.
	rowOnly    *Schema
	hasStructs bool
}

type field struct {
	shape
	name string // in Avro, which may differ from the column's
	lead string // what precedes the value in JSON: {"name": or ,"name":
}

// document is the JSON form of a schema.
type document struct {
	Type      string          `json:"type"`
	Name      string          `json:"name"`
	Namespace string          `json:"namespace"`
	Table     string          `json:"spezTable"`
	Version   int             `json:"spezVersion"`
	Fields    []documentField `json:"fields"`
}

type nestedRecord struct {
	Type   string          `json:"type"`
	Name   string          `json:"name"`
	Fields []documentField `json:"fields"`
}

type documentField struct {
	Name    string          `json:"name"`
	Type    json.RawMessage `json:"type"`
	Default json.RawMessage `json:"default,omitempty"`
	SQLType string          `json:"sqlType,omitempty"`
	Column  string          `json:"spezColumn,omitempty"` // only if it differs from Name
	Key     bool            `json:"spezKey,omitempty"`
}

var (
	validNamespace = regexp.MustCompile(`^[A-Za-z_]\w*(\.[A-Za-z_]\w*)*$`)
	notInNames     = regexp.MustCompile(`\W`)
)

// typeNames cannot name a record. Avro forbids the primitives, and a reader may
// take a field's "array" to mean the record of that name.
var typeNames = strings.Fields("null boolean int long float double bytes string record enum array map fixed")

// NewSchema returns the schema of a table with these columns, in this order.
// The table may be "schema.table". An empty namespace means "spez".
func NewSchema(namespace, table string, cols []Column) (*Schema, error) {
	namespace = cmp.Or(namespace, "spez")
	if !validNamespace.MatchString(namespace) {
		return nil, fmt.Errorf("%q is not an Avro namespace: use letters, digits and underscores, with dots between names and no digit first", namespace)
	}
	if err := checkColumns(table, cols, 0); err != nil {
		return nil, err
	}
	s := &Schema{namespace: namespace, table: table, columns: slices.Clone(cols)}
	s.setFields()
	namespace, name := s.recordName()
	s.setRecords(namespace+"."+name, map[string]bool{})
	s.setText()
	return s, nil
}

// setFields makes a field of each column, with a name that is none of the reserved ones.
func (s *Schema) setFields(reserved ...string) {
	s.fields, s.index = nil, make(map[string]int, len(s.columns))
	for i, name := range fieldNames(s.columns, reserved) {
		lead := `,"` + name + `":`
		if i == 0 {
			lead = "{" + lead[1:]
		}
		s.fields = append(s.fields, field{shape: s.columns[i].shape(), name: name, lead: lead})
		s.index[name] = i
	}
}

func (s *Schema) setText() {
	s.text = s.document().String()
	sum := sha256.Sum256([]byte(s.text))
	s.name = "spez-" + hex.EncodeToString(sum[:16])
}

func checkColumns(table string, cols []Column, depth int) error {
	if table == "" || len(cols) == 0 {
		return errors.New("a schema needs a table name and at least one column")
	}
	seen := make(map[string]bool, len(cols))
	for _, c := range cols {
		switch base, _ := c.Base(); {
		case c.Name == "" || base == "":
			return fmt.Errorf("table %s: every column needs a name and a type", table)
		case seen[c.Name]:
			return fmt.Errorf("table %s: column %s occurs twice", table, c.Name)
		case base == "TOKENLIST":
			return fmt.Errorf("table %s: column %s is a TOKENLIST, which cannot be read: leave it out", table, c.Name)
		case base == "STRUCT":
			if err := checkStruct(table, c, depth); err != nil {
				return err
			}
		}
		seen[c.Name] = true
	}
	return nil
}

// avroName returns name if Avro allows it, and otherwise a close one.
func avroName(name string) string {
	name = notInNames.ReplaceAllString(name, "_")
	if name == "" || name[0] <= '9' {
		name = "_" + name
	}
	return name
}

// fieldNames gives every column a distinct Avro name. A column whose own name
// will do always keeps it, whatever its neighbours are called.
func fieldNames(cols []Column, reserved []string) []string {
	taken := make(map[string]bool)
	for _, name := range slices.Concat(archiveFields[:], reserved) {
		taken[name] = true
	}
	names := make([]string, len(cols))
	for i, c := range cols {
		if avroName(c.Name) == c.Name && !taken[c.Name] {
			names[i], taken[c.Name] = c.Name, true
		}
	}
	for i, c := range cols {
		if names[i] != "" {
			continue
		}
		name := avroName(c.Name)
		for taken[name] {
			name += "_"
		}
		names[i], taken[name] = name, true
	}
	return names
}

func (s *Schema) recordName() (namespace, name string) {
	namespace, name = s.namespace, s.table
	if schema, table, ok := strings.Cut(s.table, "."); ok {
		namespace, name = namespace+"."+avroName(schema), table
	}
	if name = avroName(name); slices.Contains(typeNames, name) {
		name += "_"
	}
	return namespace, name
}

func (s *Schema) document() document {
	d := document{Type: "record", Table: s.table, Version: version, Fields: s.documentFields()}
	d.Namespace, d.Name = s.recordName()
	if s.hasStructs {
		d.Version = structVersion
	}
	if s.HasBefore() {
		return d.withBefore()
	}
	return d
}

func (s *Schema) documentFields() (fields []documentField) {
	for i, c := range s.columns {
		f := s.fields[i]
		df := documentField{Name: f.name, Type: json.RawMessage(f.avroType()), SQLType: c.Type, Key: c.Key}
		if c.Nullable {
			df.Default = json.RawMessage("null")
		}
		if c.Name != f.name {
			df.Column = c.Name
		}
		fields = append(fields, df)
	}
	return fields
}

func (d document) String() string {
	var b strings.Builder
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(d) // strings, and JSON that this package wrote: it cannot fail
	return strings.TrimSuffix(b.String(), "\n")
}

// ParseSchema reads the text of a [Schema]. Spacing and the order of properties
// do not matter, and do not change the name. It refuses an Avro schema that Spez
// did not write.
func ParseSchema(text string) (*Schema, error) {
	s, err := rebuild(text, 0)
	if err != nil {
		return nil, err
	}
	if err := checkSame(text, s.text); err != nil {
		return nil, err
	}
	return s, nil
}

// rebuild makes a schema from the columns that text lists, less its last extra fields.
func rebuild(text string, extra int) (*Schema, error) {
	var d document
	err := json.Unmarshal([]byte(text), &d)
	switch {
	case d.Version > structVersion:
		return nil, fmt.Errorf("schema version %d, and this release reads up to %d: %w", d.Version, structVersion, event.ErrNewerVersion)
	case err != nil:
		return nil, fmt.Errorf("not a Spez schema: %w", err)
	case d.Version < 1:
		return nil, errors.New("not a Spez schema: it has no spezVersion")
	}
	if d.Version == beforeVersion {
		extra++
	}
	cols := make([]Column, max(len(d.Fields)-extra, 0))
	for i := range cols {
		f := d.Fields[i]
		cols[i] = Column{Name: cmp.Or(f.Column, f.Name), Type: f.SQLType, Nullable: f.Default != nil, Key: f.Key}
	}
	if schema, _, ok := strings.Cut(d.Table, "."); ok {
		d.Namespace = strings.TrimSuffix(d.Namespace, "."+avroName(schema))
	}
	s, err := NewSchema(d.Namespace, d.Table, cols)
	if err == nil && d.Version == beforeVersion {
		s = s.WithBefore()
	}
	return s, err
}

// checkSame makes sure that a rebuilt schema says what its source said. If it
// did not, the plan would misread the data.
func checkSame(source, rebuilt string) error {
	if source == rebuilt {
		return nil
	}
	var a, b any
	if json.Unmarshal([]byte(source), &a) != nil || json.Unmarshal([]byte(rebuilt), &b) != nil || !reflect.DeepEqual(a, b) {
		return errors.New("not a Spez schema: it differs from the one that its columns give")
	}
	return nil
}

// Name identifies the schema by a hash of its text. It is the value of the
// spez_schema attribute, and a valid ID for a Pub/Sub schema.
func (s *Schema) Name() string { return s.name }

// String returns the schema's JSON text, which any Avro library reads.
func (s *Schema) String() string { return s.text }

// Table returns the table's name as it was given to [NewSchema].
func (s *Schema) Table() string { return s.table }

// Columns returns a copy of the columns, in the order of a row's values.
func (s *Schema) Columns() []Column { return slices.Clone(s.columns) }

func (s *Schema) columnError(i int, err error) error {
	if i == len(s.columns) {
		return fmt.Errorf("the row before: %w", err)
	}
	if s.fields[i].record != nil { // its type is long, and err names the column within
		return fmt.Errorf("%s: %w", s.columns[i].Name, err)
	}
	return fmt.Errorf("column %s (%s): %w", s.columns[i].Name, s.columns[i].Type, err)
}
