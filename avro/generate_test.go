package avro_test

import (
	"encoding/base64"
	"flag"
	"math"
	"os"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/structpb"
	"pgregory.net/rapid"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

var formats = []event.Format{event.JSON, event.Binary, event.Plain}

func TestMain(m *testing.M) {
	// Flags on the command line are parsed later, and so override these.
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "300")
	_ = flag.Set("rapid.nofailfile", "true")
	os.Exit(m.Run())
}

// sqlTypes gives the Avro type that each Spanner type must map to.
var sqlTypes = []struct{ sql, array, avro string }{
	{"BOOL", "ARRAY<BOOL>", "boolean"},
	{"INT64", "ARRAY<INT64>", "long"},
	{"FLOAT32", "ARRAY<FLOAT32>(vector_length=>3)", "float"},
	{"FLOAT64", "ARRAY<FLOAT64>", "double"},
	{"STRING(MAX)", "ARRAY<STRING(10)>", "string"},
	{"BYTES(16)", "ARRAY<BYTES(MAX)>", "bytes"},
	{"BYTES", "ARRAY<BYTES>", "bytes"},
	{"TIMESTAMP", "ARRAY<TIMESTAMP>", "string"},
	{"DATE", "ARRAY<DATE>", "string"},
	{"NUMERIC", "ARRAY<NUMERIC>", "string"},
	{"JSON", "ARRAY<JSON>", "string"},
	{"UUID", "ARRAY<UUID>", "string"},
	{"PROTO<shop.Order>", "ARRAY<PROTO<shop.Order>>", "bytes"},
	{"ENUM<shop.State>", "ARRAY<ENUM<shop.State>>", "long"},
	{"GEOGRAPHY", "ARRAY<GEOGRAPHY>", "string"}, // a type that Spanner might add
	{"boolean", "boolean[]", "boolean"},
	{"bigint", "bigint[]", "long"},
	{"real", "real[] vector length 3", "float"},
	{"double precision", "double precision[]", "double"},
	{"character varying(20)", "character varying(20)[]", "string"},
	{"bytea", "bytea[]", "bytes"},
	{"timestamp with time zone", "timestamp with time zone[]", "string"},
	{"spanner.commit_timestamp", "date[]", "string"},
	{"numeric", "numeric[]", "string"},
	{"jsonb", "jsonb[]", "string"},
	{"uuid", "uuid[]", "string"},
}

// sample is a row in two forms that are made side by side, so that neither
// depends on the code under test.
type sample struct {
	schema *avro.Schema
	row    []*structpb.Value
	native map[string]any // as goavro has it
	hasNaN bool
}

var awkwardTables = []string{"orders", "string", "long", "int", "null", "record", "array", "error", "sales.orders", "string.bytes", "my table", "9lives"}

func drawSample(t *rapid.T) sample {
	s := sample{native: make(map[string]any)}
	cols := make([]avro.Column, rapid.IntRange(1, 8).Draw(t, "columns"))
	for i := range cols {
		typ := rapid.SampledFrom(sqlTypes).Draw(t, "type")
		c := avro.Column{Name: "c" + strconv.Itoa(i), Type: typ.sql, Nullable: rapid.Bool().Draw(t, "nullable"), Key: i == 0}
		kind := typ.avro
		if rapid.Bool().Draw(t, "array") {
			c.Type, kind = typ.array, "array"
		}
		wire, native := s.draw(t, kind, typ.avro, c.Nullable)
		cols[i], s.row, s.native[c.Name] = c, append(s.row, wire), native
	}
	var err error
	if s.schema, err = avro.NewSchema("com.example", rapid.SampledFrom(awkwardTables).Draw(t, "table"), cols); err != nil {
		t.Fatal(err)
	}
	return s
}

func (s *sample) draw(t *rapid.T, kind, elem string, nullable bool) (*structpb.Value, any) {
	if nullable {
		if rapid.IntRange(0, 3).Draw(t, "null") == 3 {
			return structpb.NewNullValue(), nil
		}
		wire, native := s.draw(t, kind, elem, false)
		return wire, map[string]any{kind: native}
	}
	switch kind {
	case "boolean":
		b := rapid.Bool().Draw(t, kind)
		return structpb.NewBoolValue(b), b
	case "long":
		n := rapid.Int64().Draw(t, kind)
		return structpb.NewStringValue(strconv.FormatInt(n, 10)), n
	case "float":
		x := rapid.OneOf(rapid.Float32(), rapid.Map(rapid.Uint32(), math.Float32frombits), rapid.SampledFrom(edgeFloats)).Draw(t, kind)
		return s.float(float64(x)), x
	case "double":
		x := rapid.OneOf(rapid.Float64(), rapid.Map(rapid.Uint64(), math.Float64frombits), rapid.SampledFrom(edgeDoubles)).Draw(t, kind)
		return s.float(x), x
	case "string":
		text := rapid.OneOf(rapid.String(), rapid.StringOf(rapid.RuneFrom([]rune("\"\\/\x00\x1f\x7f\n\té\u2028\ufffd😀u")))).Draw(t, kind)
		return structpb.NewStringValue(text), text
	case "bytes":
		b := rapid.OneOf(rapid.SliceOf(rapid.Byte()), rapid.SliceOfN(rapid.Byte(), 382, 388)).Draw(t, kind)
		return structpb.NewStringValue(base64.StdEncoding.EncodeToString(b)), append([]byte{}, b...)
	}
	list, natives := &structpb.ListValue{}, []any{}
	for range rapid.IntRange(0, 4).Draw(t, "length") {
		wire, native := s.draw(t, elem, "", true)
		list.Values, natives = append(list.Values, wire), append(natives, native)
	}
	return structpb.NewListValue(list), natives
}

var (
	minusZero   = math.Copysign(0, -1)
	edgeDoubles = []float64{minusZero, math.Inf(1), math.Inf(-1), math.NaN(), math.MaxFloat64, math.SmallestNonzeroFloat64, 1e21, 1e20, 1e-7, 0.1}
	// 0x15ae43fd is the float whose shortest digits change if read as a double first.
	edgeFloats = []float32{float32(minusZero), float32(math.Inf(1)), float32(math.NaN()), math.MaxFloat32, math.SmallestNonzeroFloat32, 0.1, math.Float32frombits(0x15ae43fd)}
)

func (s *sample) float(x float64) *structpb.Value {
	switch {
	case math.IsNaN(x):
		s.hasNaN = true
		return structpb.NewStringValue("NaN")
	case math.IsInf(x, 1):
		return structpb.NewStringValue("Infinity")
	case math.IsInf(x, -1):
		return structpb.NewStringValue("-Infinity")
	}
	return structpb.NewNumberValue(x)
}

// exactly tells -0 from 0, and takes every NaN as equal.
var exactly = cmp.Options{
	protocmp.Transform(),
	cmp.Comparer(sameFloat),
	cmp.Comparer(func(a, b float32) bool { return sameFloat(float64(a), float64(b)) }),
	cmp.Comparer(func(a, b []byte) bool { return string(a) == string(b) }),
	cmp.FilterValues(func(a, b []any) bool { return len(a)+len(b) == 0 }, cmp.Ignore()),
}

func sameFloat(a, b float64) bool {
	return math.Float64bits(a) == math.Float64bits(b) || math.IsNaN(a) && math.IsNaN(b)
}

// must returns v, and fails the test binary on an error that no test expects.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// wire builds a row from JSON, in which Spanner's values are easy to write.
func wire(text string) []*structpb.Value {
	var list structpb.ListValue
	if err := list.UnmarshalJSON([]byte(text)); err != nil {
		panic(err)
	}
	return list.GetValues()
}
