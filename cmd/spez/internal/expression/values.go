package expression

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
)

// kind is how a column appears in CEL. convert takes a value that is not NULL.
type kind struct {
	declared *cel.Type
	convert  func(*structpb.Value) ref.Val
}

// malformed stands for a parser's error, which may quote the value.
var malformed = types.NewErr("a value is not of its column's type")

// parsed makes a kind of a parser of the text that Spanner sends.
func parsed[T any](declared *cel.Type, parse func(string) (T, error)) kind {
	return kind{declared, func(v *structpb.Value) ref.Val {
		value, err := parse(v.GetStringValue())
		if err != nil {
			return malformed
		}
		return types.DefaultTypeAdapter.NativeToValue(value)
	}}
}

var (
	integer = parsed(cel.NullableType(cel.IntType), func(s string) (int64, error) { return strconv.ParseInt(s, 10, 64) })
	binary  = parsed(cel.NullableType(cel.BytesType), base64.StdEncoding.DecodeString)
	float   = kind{cel.NullableType(cel.DoubleType), func(v *structpb.Value) ref.Val {
		if name := v.GetStringValue(); name != "" { // NaN or an infinity
			return parseNumber(name)
		}
		return types.Double(v.GetNumberValue())
	}}
	text = kind{cel.NullableType(cel.StringType), func(v *structpb.Value) ref.Val {
		return types.String(v.GetStringValue())
	}}

	kinds = map[string]kind{
		"INT64": integer, "ENUM": integer, "BYTES": binary, "PROTO": binary, "FLOAT32": float, "FLOAT64": float,
		"NUMERIC": {cel.DynType, func(v *structpb.Value) ref.Val { return parseNumber(v.GetStringValue()) }},
		"BOOL":    {cel.NullableType(cel.BoolType), func(v *structpb.Value) ref.Val { return types.Bool(v.GetBoolValue()) }},
		"JSON":    parsed(cel.DynType, parseJSON),
		"TIMESTAMP": parsed(cel.TimestampType, func(s string) (time.Time, error) {
			return time.Parse(time.RFC3339Nano, s)
		}),
	}
)

func parseJSON(s string) (ref.Val, error) {
	decoder := json.NewDecoder(strings.NewReader(s))
	decoder.UseNumber()
	var document any
	err := decoder.Decode(&document)
	return fromJSON(document), err
}

func fromJSON(value any) ref.Val {
	switch v := value.(type) {
	case map[string]any:
		members := make(map[ref.Val]ref.Val, len(v))
		for name, member := range v {
			members[types.String(name)] = fromJSON(member)
		}
		return newMap(members)
	case []any:
		list := make([]ref.Val, len(v))
		for i := range v {
			list[i] = fromJSON(v[i])
		}
		return newList(list)
	case json.Number:
		return parseNumber(v.String())
	}
	return types.DefaultTypeAdapter.NativeToValue(value)
}

func kindOf(c avro.Column) kind {
	base, array := c.Base()
	element, known := kinds[base]
	if !known {
		element = text
	}
	if !array {
		return element
	}
	return kind{cel.DynType, func(v *structpb.Value) ref.Val { // a list cannot be declared as nullable
		var list []ref.Val
		for _, e := range v.GetListValue().GetValues() {
			list = append(list, element.of(e))
		}
		return newList(list)
	}}
}

// strictType is a column's type with its elements', under which an array cannot be compared with null.
func strictType(c avro.Column) *cel.Type {
	if base, array := c.Base(); array {
		return cel.ListType(cmp.Or(kinds[base].declared, text.declared))
	}
	return kindOf(c).declared
}

func (k kind) of(v *structpb.Value) ref.Val {
	if _, null := v.GetKind().(*structpb.Value_NullValue); null {
		return types.NullValue
	}
	return k.convert(v)
}

// list is a CEL list that shows its elements.
type list struct {
	traits.Lister
	elements []ref.Val
}

func newList(elements []ref.Val) ref.Val {
	return &list{types.NewRefValList(types.DefaultTypeAdapter, elements), elements}
}

func newMap(members map[ref.Val]ref.Val) ref.Val {
	return types.NewRefValMap(types.DefaultTypeAdapter, members)
}

// elementsOf returns the elements of a list or the keys of a map.
func elementsOf(v traits.Iterable) (elements []ref.Val) {
	if l, ok := v.(*list); ok {
		return l.elements
	}
	for it := v.Iterator(); it.HasNext() == types.True; {
		elements = append(elements, it.Next())
	}
	return elements
}
