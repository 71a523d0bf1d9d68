package avro

import "strings"

// Column describes one column of a table.
type Column struct {
	// Name is the column's name in Spanner.
	Name string
	// Type is the column's type as the information schema spells it in either
	// dialect, such as "ARRAY<STRING(MAX)>" or "bigint[]". A protocol buffer is
	// "PROTO<name>" or "ENUM<name>". A length may be left out. A column whose values
	// were replaced by their hashes is [Hashed], or an array of that. See also [Struct].
	Type string
	// Nullable says that the column may be NULL.
	Nullable bool
	// Key says that the column is part of the primary key.
	Key bool
}

// Hashed is the type of a column that holds the HMAC-SHA256 of its values, in hex.
const Hashed = "HMAC_SHA256"

// googleSQLNames respells the PostgreSQL types whose names differ.
var googleSQLNames = map[string]string{
	"BOOLEAN": "BOOL",
	"BIGINT":  "INT64", "INT8": "INT64", "OID": "INT64",
	"REAL": "FLOAT32", "FLOAT4": "FLOAT32",
	"DOUBLE PRECISION": "FLOAT64", "FLOAT8": "FLOAT64",
	"CHARACTER VARYING": "STRING", "VARCHAR": "STRING", "TEXT": "STRING",
	"BYTEA":                    "BYTES",
	"TIMESTAMP WITH TIME ZONE": "TIMESTAMP", "TIMESTAMPTZ": "TIMESTAMP", "SPANNER.COMMIT_TIMESTAMP": "TIMESTAMP",
	"JSONB":             "JSON",
	"SPANNER.TOKENLIST": "TOKENLIST",
}

// Base returns the GoogleSQL name of the column's type with no length, such as
// "INT64" or "PROTO", and whether the column is an array of that type.
func (c Column) Base() (name string, array bool) {
	name, array = strings.CutPrefix(strings.ToUpper(c.Type), "ARRAY<")
	if strings.HasPrefix(name, structOpen) {
		return "STRUCT", array
	}
	array = array || strings.Contains(name, "[]")
	if end := strings.IndexAny(name, "(<>["); end >= 0 {
		name = name[:end]
	}
	name = strings.TrimSpace(name)
	if respelled, ok := googleSQLNames[name]; ok {
		name = respelled
	}
	return name, array
}

// Kind is one of the Avro types that columns map to.
type Kind uint8

// The kinds, named as Avro names them.
const (
	Null Kind = iota
	Boolean
	Long
	Float
	Double
	String
	Bytes
	Array
	Record // a [Struct], or the row before
)

var kindNames = [...]string{"null", "boolean", "long", "float", "double", "string", "bytes", "array", "record"}

// String returns Avro's name for the type.
func (k Kind) String() string {
	if int(k) >= len(kindNames) {
		return "invalid"
	}
	return kindNames[k]
}

// kindOf maps a base type to Avro. Spanner sends every other scalar as a string,
// and that string is the only form that is sure to lose nothing.
func kindOf(base string) Kind {
	switch base {
	case "BOOL":
		return Boolean
	case "INT64", "ENUM":
		return Long
	case "FLOAT32":
		return Float
	case "FLOAT64":
		return Double
	case "BYTES", "PROTO":
		return Bytes
	case "STRUCT":
		return Record
	}
	return String
}

// shape is all that the codecs need to know about a value.
type shape struct {
	kind     Kind
	elem     Kind // of an Array
	nullable bool
	// record has the fields of a record, or of an array's records. Its name labels it in a JSON union.
	record *Schema
}

func (s shape) label() string {
	if s.kind == Record {
		return s.record.name
	}
	return kindNames[s.kind]
}

func (c Column) shape() shape {
	base, array := c.Base()
	if array {
		return shape{kind: Array, elem: kindOf(base), nullable: c.Nullable}
	}
	return shape{kind: kindOf(base), nullable: c.Nullable}
}

// element is the shape of an array's elements, which Spanner always lets be NULL. An embedded row never is.
func (s shape) element() shape {
	return shape{kind: s.elem, nullable: s.elem != Record, record: s.record}
}

// avroType returns the shape as it stands in a schema.
func (s shape) avroType() string {
	t := `"` + s.kind.String() + `"`
	switch s.kind {
	case Array:
		t = `{"type":"array","items":` + s.element().avroType() + `}`
	case Record:
		t = s.record.recordType()
	}
	if s.nullable {
		t = `["null",` + t + `]`
	}
	return t
}
