package changerecord

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/dialect"
)

// Type is a column's type as a record gives it.
type Type struct {
	Code    string `json:"code"`
	Element *Type  `json:"array_element_type"`
	Proto   string `json:"proto_type_fqn"`
}

// ParseType parses [Column.Type].
func ParseType(text JSON) (Type, error) {
	var t Type
	if err := json.Unmarshal([]byte(text), &t); err != nil || t.Code == "" || t.Code == "ARRAY" && t.Element == nil {
		return Type{}, fmt.Errorf("%w: a column's type is %.100q", errMalformed, text)
	}
	for e := &t; e != nil; e = e.Element {
		if e.Code == "INT" { // Google's samples spell it so
			e.Code = "INT64"
		}
	}
	return t, nil
}

var postgresNames = map[string]string{
	"BOOL": "boolean", "INT64": "bigint", "FLOAT32": "real", "FLOAT64": "double precision",
	"STRING": "character varying", "BYTES": "bytea", "TIMESTAMP": "timestamp with time zone", "JSON": "jsonb",
}

// SQL spells the type as DDL would, without a length.
func (t Type) SQL(d dialect.Dialect) string {
	switch {
	case t.Element != nil:
		return fmt.Sprintf(d.Pick("ARRAY<%s>", "%s[]"), t.Element.SQL(d))
	case t.Code == "PROTO" || t.Code == "ENUM":
		return t.Code + "<" + t.Proto + ">"
	case d != dialect.PostgreSQL:
		return t.Code
	case postgresNames[t.Code] != "":
		return postgresNames[t.Code]
	}
	return strings.ToLower(t.Code)
}

// Values is a mod's columns by name. It can be used again for the next mod.
type Values map[string]JSON

// Read replaces the values with those of m.
func (v Values) Read(m Mod) error {
	clear(v)
	set := func(name string, value JSON) { v[name] = value }
	return cmp.Or(m.Keys.Members(set), m.NewValues.Members(set))
}

// Inherit adds those of some other values that v lacks.
func (v Values) Inherit(other Values) {
	for name, value := range other {
		if v[name] == "" {
			v[name] = value
		}
	}
}

// Wire converts a value from [JSON.Members] to the form in which a read returns it.
// Streams are documented to send some numbers bare and are seen to send them quoted,
// so both pass, and an integer never goes through a float. If spare is not nil, it
// may be overwritten and returned.
func (t Type) Wire(raw JSON, spare *structpb.Value) (*structpb.Value, error) {
	if raw == "null" {
		if _, null := spare.GetKind().(*structpb.Value_NullValue); null {
			return spare, nil
		}
		return structpb.NewNullValue(), nil
	}
	if t.Element != nil {
		return t.Element.list(raw)
	}
	text := string(raw)
	if raw[0] == '"' {
		if text = text[1 : len(text)-1]; strings.Contains(text, `\`) {
			var ok bool
			if text, ok = unescape(string(raw)); !ok {
				return nil, errMalformed
			}
		}
	}
	switch t.Code {
	case "BOOL":
		b, err := strconv.ParseBool(text)
		if err != nil {
			return nil, errMalformed
		}
		if kind, ok := spare.GetKind().(*structpb.Value_BoolValue); ok {
			kind.BoolValue = b
			return spare, nil
		}
		return structpb.NewBoolValue(b), nil
	case "FLOAT32":
		return float(text, 32, spare)
	case "FLOAT64":
		return float(text, 64, spare)
	case "INT64", "NUMERIC", "ENUM", "JSON":
	default:
		if raw[0] != '"' { // a read gives such a type as text, and no other spelling is known
			return nil, fmt.Errorf("%w: a value of type %s is not text", errMalformed, t.Code)
		}
	}
	if kind, ok := spare.GetKind().(*structpb.Value_StringValue); ok {
		kind.StringValue = text
		return spare, nil
	}
	return structpb.NewStringValue(text), nil
}

func (t Type) list(raw JSON) (*structpb.Value, error) {
	var elements []JSON
	if json.Unmarshal([]byte(raw), &elements) != nil {
		return nil, errMalformed
	}
	values := make([]*structpb.Value, len(elements))
	for i, e := range elements {
		var err error
		if values[i], err = t.Wire(e, nil); err != nil {
			return nil, err
		}
	}
	return structpb.NewListValue(&structpb.ListValue{Values: values}), nil
}

func float(text string, bits int, spare *structpb.Value) (*structpb.Value, error) {
	f, err := strconv.ParseFloat(text, bits)
	if err != nil {
		return nil, errMalformed
	}
	if math.IsNaN(f) || math.IsInf(f, 0) { // AsInterface spells these as Spanner does
		return structpb.NewValue(structpb.NewNumberValue(f).AsInterface())
	}
	if kind, ok := spare.GetKind().(*structpb.Value_NumberValue); ok {
		kind.NumberValue = f
		return spare, nil
	}
	return structpb.NewNumberValue(f), nil
}
