package avro

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"strconv"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
)

var (
	errTruncated = errors.New("the data ends too soon")
	errTrailing  = errors.New("the data goes on after the row")
)

// Value is one decoded value. Kind says which of the other fields holds it.
type Value struct {
	Kind  Kind
	Bool  bool    // Boolean
	Int   int64   // Long
	Float float64 // Float and Double
	Bytes []byte  // String and Bytes; may share memory with the encoded row
	List  []Value // Array and Record
}

// Proto returns v as Spanner's API sends it.
func (v *Value) Proto() *structpb.Value {
	switch v.Kind {
	case Boolean:
		return structpb.NewBoolValue(v.Bool)
	case Long:
		return structpb.NewStringValue(strconv.FormatInt(v.Int, 10))
	case Float, Double:
		if name := nonFiniteName(v.Float); name != "" {
			return structpb.NewStringValue(name)
		}
		return structpb.NewNumberValue(v.Float)
	case String:
		return structpb.NewStringValue(string(v.Bytes))
	case Bytes:
		return structpb.NewStringValue(base64.StdEncoding.EncodeToString(v.Bytes))
	case Array, Record:
		return structpb.NewListValue(&structpb.ListValue{Values: protos(v.List)})
	}
	return structpb.NewNullValue()
}

func protos(values []Value) []*structpb.Value {
	out := make([]*structpb.Value, len(values))
	for i := range values {
		out[i] = values[i].Proto()
	}
	return out
}

// Decode returns the row that data holds in format f. It is the reverse of
// [Schema.Append], and refuses anything but exactly one row of this schema.
func (s *Schema) Decode(f event.Format, data []byte) ([]*structpb.Value, error) {
	values, err := s.Values(nil, f, data)
	if err != nil {
		return nil, err
	}
	return protos(values), nil
}

// Values is [Schema.Decode] for callers who mind the cost. It overwrites buf if
// that is large enough, and then allocates only for arrays and escaped text.
func (s *Schema) Values(buf []Value, f event.Format, data []byte) ([]Value, error) {
	values, err := s.fieldValues(buf, f, data, len(s.fields))
	if err != nil {
		return nil, err
	}
	if s.HasBefore() {
		values[len(s.columns)] = Value{} // buf must keep no more of the data alive than it shows
	}
	return values[:len(s.columns)], nil
}

// Leading is [Schema.Values] for the first n columns. It need not look at the data behind them.
func (s *Schema) Leading(buf []Value, f event.Format, data []byte, n int) ([]Value, error) {
	values, err := s.fieldValues(buf, f, data, n)
	if err != nil {
		return nil, err
	}
	return values[:n], nil
}

// fieldValues returns a value for each field, of which at least the first n are filled in.
func (s *Schema) fieldValues(buf []Value, f event.Format, data []byte, n int) ([]Value, error) {
	if _, err := event.ParseFormat(string(f)); err != nil {
		return nil, err
	}
	row := slices.Grow(buf[:0], len(s.fields))[:len(s.fields)]
	clear(row)
	var err error
	switch f {
	case event.Binary:
		data, err = s.readBinary(row[:n], data)
	case event.Raw:
		data, err = nil, s.readRaw(row, data)
	default:
		data, err = s.readJSON(row, data, f == event.Plain, n)
	}
	if err != nil {
		return nil, err
	}
	if len(data) > 0 && n == len(row) {
		return nil, errTrailing
	}
	return row, nil
}

// readBinary fills row from the start of data, and returns the rest.
func (s *Schema) readBinary(row []Value, data []byte) ([]byte, error) {
	r := binaryReader{data: data}
	for i := range row {
		if r.value(&row[i], s.fields[i].shape); r.err != nil {
			return nil, s.columnError(i, r.err)
		}
	}
	return r.data, nil
}

// binaryReader keeps its first error, and after that reads only zeros.
type binaryReader struct {
	data []byte
	err  error
}

func (r *binaryReader) fail(err error) {
	if r.err == nil {
		r.data, r.err = nil, err
	}
}

func (r *binaryReader) long() int64 {
	v, n := binary.Varint(r.data)
	switch {
	case n == 0:
		r.fail(errTruncated)
	case n < 0:
		r.fail(errRange)
	default:
		r.data = r.data[n:]
	}
	return v
}

func (r *binaryReader) take(n int64) []byte {
	if n < 0 || n > int64(len(r.data)) {
		r.fail(errTruncated)
		return nil
	}
	b := r.data[:n:n]
	r.data = r.data[n:]
	return b
}

func (r *binaryReader) text() []byte {
	b := r.take(r.long())
	if !utf8.Valid(b) {
		r.fail(errUTF8)
	}
	return b
}

func (r *binaryReader) value(v *Value, s shape) {
	if s.nullable {
		if branch := r.long(); branch != 1 {
			if branch != 0 {
				r.fail(errType)
			}
			return
		}
	}
	v.Kind = s.kind
	switch s.kind {
	case Record:
		v.List = make([]Value, len(s.record.fields))
		r.data, r.err = s.record.readBinary(v.List, r.data)
	case Boolean:
		if b := r.take(1); r.err == nil {
			if v.Bool = b[0] == 1; b[0] > 1 {
				r.fail(errType)
			}
		}
	case Long:
		v.Int = r.long()
	case Float:
		if b := r.take(4); r.err == nil {
			v.Float = float64(math.Float32frombits(binary.LittleEndian.Uint32(b)))
		}
	case Double:
		if b := r.take(8); r.err == nil {
			v.Float = math.Float64frombits(binary.LittleEndian.Uint64(b))
		}
	case String:
		v.Bytes = r.text()
	case Bytes:
		v.Bytes = r.take(r.long())
	default:
		v.List = r.array(s.element())
	}
}

func (r *binaryReader) array(elem shape) []Value {
	var list []Value
	for n := r.long(); n != 0; n = r.long() {
		if n < 0 { // the block's size in bytes follows, for readers that skip it
			n = -n
			r.long()
		}
		// An element takes at least a byte, so a false count allocates nothing.
		if n < 0 || n > int64(len(r.data)) {
			r.fail(errTruncated)
			break
		}
		start := len(list)
		list = append(list, make([]Value, n)...)
		for i := start; i < len(list) && r.err == nil; i++ {
			r.value(&list[i], elem)
		}
	}
	return list
}
