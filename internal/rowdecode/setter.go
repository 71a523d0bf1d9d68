package rowdecode

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"math"
	"reflect"
	"time"
	"unicode/utf8"

	"cloud.google.com/go/civil"
	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"

	"github.com/spez/spez/avro"
)

var (
	errNull     = errors.New("the value is NULL: use a pointer, or a type such as spanner.NullString")
	errMismatch = errors.New("the types do not match")
	errNoFit    = errors.New("the value does not fit")
)

// A setter stores v, which is not NULL, in dst. It keeps none of v's memory.
type setter func(dst reflect.Value, v *avro.Value) error

func assign(set setter, dst reflect.Value, v *avro.Value, nullable bool) error {
	switch {
	case v.Kind != avro.Null:
		return set(dst, v)
	case !nullable:
		return errNull
	}
	dst.SetZero()
	return nil
}

// source is a column's type, as [avro.Column.Base] gives it.
type source struct {
	base  string
	array bool
	// fields are the columns of an embedded row.
	fields []avro.Column
}

func sourceOf(c avro.Column) source {
	base, array := c.Base()
	return source{base, array, c.Fields()}
}

// natural is the Go type in which a map or an interface holds a value.
func (s source) natural() reflect.Type {
	if s.array {
		return reflect.TypeFor[[]any]()
	}
	switch s.base {
	case "STRUCT":
		return mapType
	case "BOOL":
		return reflect.TypeFor[bool]()
	case "INT64", "ENUM":
		return reflect.TypeFor[int64]()
	case "FLOAT32":
		return reflect.TypeFor[float32]()
	case "FLOAT64":
		return reflect.TypeFor[float64]()
	case "BYTES", "PROTO":
		return reflect.TypeFor[[]byte]()
	case "TIMESTAMP":
		return reflect.TypeFor[time.Time]()
	case "DATE":
		return reflect.TypeFor[civil.Date]()
	}
	return reflect.TypeFor[string]()
}

func implements[I any](t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[I]())
}

// isNullWrapper knows spanner.NullString, sql.Null[T] and their kin by shape: a
// value and then Valid.
func isNullWrapper(t reflect.Type) bool {
	ours := t.PkgPath() == "database/sql" || t.PkgPath() == reflect.TypeFor[spanner.NullString]().PkgPath()
	return ours && t.Kind() == reflect.Struct && t.NumField() >= 2 && t.Field(1).Name == "Valid"
}

// holdsNull reports whether t's zero value stands for NULL.
func holdsNull(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map, reflect.Interface:
		return true
	}
	return isNullWrapper(t) || implements[spanner.Decoder](t)
}

func setterFor(src source, t reflect.Type) setter {
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return pointerSetter(setterFor(src, t.Elem()), t.Elem())
	case kind == reflect.Interface && t.NumMethod() == 0:
		return interfaceSetter(src)
	case t == reflect.TypeFor[spanner.NullProtoMessage](), t == reflect.TypeFor[spanner.NullProtoEnum]():
		return clientSetter(src)
	case isNullWrapper(t):
		return wrapperSetter(src, t.Field(0).Type)
	case implements[spanner.Decoder](t):
		return clientSetter(src)
	case src.array && kind == reflect.Slice:
		return sliceSetter(setterFor(source{base: src.base, fields: src.fields}, t.Elem()), t)
	case src.array:
		return func(reflect.Value, *avro.Value) error { return errMismatch }
	case src.fields != nil:
		return recordSetter(src.fields, t)
	case src.base == "JSON" && kind != reflect.String && !isBytes(t):
		return setJSON
	case implements[proto.Message](t):
		return setProto
	case implements[encoding.TextUnmarshaler](t): // time.Time, civil.Date, big.Rat, uuid.UUID
		return setText
	}
	return setBasic
}

func isBytes(t reflect.Type) bool {
	return t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8
}

// recordSetter fills a struct or a map with an embedded row.
func recordSetter(fields []avro.Column, t reflect.Type) setter {
	p, err := newPlan(fields, t)
	return func(dst reflect.Value, v *avro.Value) error {
		if err != nil {
			return err
		}
		return p.fill(dst, v.List, false)
	}
}

// pointerSetter always points at a new value: the old one may be another row's.
func pointerSetter(set setter, elem reflect.Type) setter {
	return func(dst reflect.Value, v *avro.Value) error {
		dst.Set(reflect.New(elem))
		return set(dst.Elem(), v)
	}
}

func interfaceSetter(src source) setter {
	t := src.natural()
	set := setterFor(src, t)
	return func(dst reflect.Value, v *avro.Value) error {
		value := reflect.New(t).Elem()
		err := set(value, v)
		dst.Set(value)
		return err
	}
}

func wrapperSetter(src source, inner reflect.Type) setter {
	set := setterFor(src, inner)
	if inner.Kind() == reflect.Interface && src.base == "JSON" && !src.array {
		set = setJSON // NullJSON and PGJsonB hold the document parsed
	}
	return func(dst reflect.Value, v *avro.Value) error {
		dst.Field(1).SetBool(true)
		return set(dst.Field(0), v)
	}
}

func sliceSetter(set setter, t reflect.Type) setter {
	nullable := holdsNull(t.Elem())
	return func(dst reflect.Value, v *avro.Value) error {
		dst.Set(reflect.MakeSlice(t, len(v.List), len(v.List)))
		for i := range v.List {
			if err := assign(set, dst.Index(i), &v.List[i], nullable); err != nil {
				return err
			}
		}
		return nil
	}
}

// clientSetter leaves a type with rules of its own to the Spanner client.
func clientSetter(src source) setter {
	t := &sppb.Type{Code: sppb.TypeCode(sppb.TypeCode_value[src.base])}
	if src.array {
		t = &sppb.Type{Code: sppb.TypeCode_ARRAY, ArrayElementType: t}
	}
	return func(dst reflect.Value, v *avro.Value) error {
		return noFit(spanner.GenericColumnValue{Type: t, Value: v.Proto()}.Decode(dst.Addr().Interface()))
	}
}

// noFit replaces a parser's error, which may quote the value.
func noFit(err error) error {
	if err != nil {
		return errNoFit
	}
	return nil
}

// setJSON keeps a number as a json.Number where a float64 could round it.
func setJSON(dst reflect.Value, v *avro.Value) error {
	dst.SetZero()
	dec := json.NewDecoder(bytes.NewReader(v.Bytes))
	dec.UseNumber()
	return noFit(dec.Decode(dst.Addr().Interface()))
}

func setProto(dst reflect.Value, v *avro.Value) error {
	if v.Kind != avro.Bytes {
		return errMismatch
	}
	return noFit(proto.Unmarshal(v.Bytes, dst.Addr().Interface().(proto.Message)))
}

func setText(dst reflect.Value, v *avro.Value) error {
	if v.Kind != avro.String {
		return setBasic(dst, v) // such as an enum with names, stored as its number
	}
	dst.SetZero() // a big.Rat would write over the digits of its last copy
	return noFit(dst.Addr().Interface().(encoding.TextUnmarshaler).UnmarshalText(v.Bytes))
}

// setBasic converts only where that loses nothing.
func setBasic(dst reflect.Value, v *avro.Value) error {
	fits := true
	text := v.Kind == avro.String || v.Kind == avro.Bytes // a column can change from one to the other
	switch {
	case text && dst.Kind() == reflect.String:
		fits = v.Kind == avro.String || utf8.Valid(v.Bytes)
		dst.SetString(string(v.Bytes))
	case v.Kind == avro.Long && dst.CanInt():
		fits = !dst.OverflowInt(v.Int)
		dst.SetInt(v.Int)
	case v.Kind == avro.Long && dst.CanUint():
		fits = v.Int >= 0 && !dst.OverflowUint(uint64(v.Int))
		dst.SetUint(uint64(v.Int))
	case (v.Kind == avro.Float || v.Kind == avro.Double) && dst.CanFloat():
		dst.SetFloat(v.Float)
		fits = dst.Float() == v.Float || math.IsNaN(v.Float)
	case v.Kind == avro.Boolean && dst.Kind() == reflect.Bool:
		dst.SetBool(v.Bool)
	case text && isBytes(dst.Type()):
		dst.SetBytes(append([]byte{}, v.Bytes...)) // empty is not nil, which means NULL
	default:
		return errMismatch
	}
	if !fits {
		dst.SetZero()
		return errNoFit
	}
	return nil
}
