package expression

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"math"
	"strconv"
	"strings"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

// kind is how a column appears in CEL. convert takes a value that is not NULL.
type kind struct {
	declared *cel.Type
	convert  func(*structpb.Value) ref.Val
}

// parsed makes a kind of a parser of the text that Spanner sends.
func parsed[T any](declared *cel.Type, parse func(string) (T, error)) kind {
	return kind{declared, func(v *structpb.Value) ref.Val {
		value, err := parse(v.GetStringValue())
		if err != nil {
			return types.WrapErr(err)
		}
		return types.DefaultTypeAdapter.NativeToValue(value)
	}}
}

var (
	integer = parsed(cel.NullableType(cel.IntType), func(s string) (int64, error) { return strconv.ParseInt(s, 10, 64) })
	binary  = parsed(cel.NullableType(cel.BytesType), base64.StdEncoding.DecodeString)
	decimal = parsed(cel.NullableType(cel.DoubleType), func(s string) (float64, error) { return strconv.ParseFloat(s, 64) })
	float   = kind{decimal.declared, func(v *structpb.Value) ref.Val {
		if v.GetStringValue() != "" { // NaN or an infinity
			return decimal.convert(v)
		}
		return types.Double(v.GetNumberValue())
	}}
	text = kind{cel.NullableType(cel.StringType), func(v *structpb.Value) ref.Val { return types.String(v.GetStringValue()) }}

	kinds = map[string]kind{
		"INT64": integer, "ENUM": integer, "BYTES": binary, "PROTO": binary, "FLOAT32": float, "FLOAT64": float, "NUMERIC": decimal,
		"BOOL":      {cel.NullableType(cel.BoolType), func(v *structpb.Value) ref.Val { return types.Bool(v.GetBoolValue()) }},
		"TIMESTAMP": parsed(cel.TimestampType, func(s string) (time.Time, error) { return time.Parse(time.RFC3339Nano, s) }),
		"JSON":      parsed(cel.DynType, parseJSON),
	}
)

func parseJSON(s string) (value any, err error) {
	decoder := json.NewDecoder(strings.NewReader(s))
	decoder.UseNumber()
	err = decoder.Decode(&value)
	return withNumbers(value), err
}

// withNumbers makes each number a double, but for the integers that a double would take for their neighbours.
func withNumbers(value any) any {
	switch v := value.(type) {
	case map[string]any:
		for key := range v {
			v[key] = withNumbers(v[key])
		}
	case []any:
		for i := range v {
			v[i] = withNumbers(v[i])
		}
	case json.Number:
		f, _ := v.Float64() // one beyond its range is an infinity
		if math.Abs(f) < 1<<53 {
			return f
		} else if n, err := v.Int64(); err == nil {
			return n
		} else if n, err := strconv.ParseUint(v.String(), 10, 64); err == nil {
			return n
		}
		return f
	}
	return value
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
		return types.NewRefValList(types.DefaultTypeAdapter, list)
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

// variable is a column of the row, or of the row before.
type variable struct {
	place int
	old   bool
	kind  kind
}

// activation gives an evaluation the values of one change.
type activation struct {
	variables map[string]variable
	op        event.Op
	row, old  []*structpb.Value
}

func (a *activation) Parent() cel.Activation { return nil }

func (a *activation) ResolveName(name string) (any, bool) {
	switch v, known := a.variables[name]; {
	case !known:
		return types.String(a.op), name == "op"
	case !v.old:
		return v.kind.of(a.row[v.place]), true
	case a.old == nil:
		return types.NullValue, true
	default:
		return v.kind.of(a.old[v.place]), true
	}
}
