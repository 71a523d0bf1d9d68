package avro

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"math"
	"strconv"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
)

var (
	errNull   = errors.New("the value is NULL, and the schema does not allow that")
	errType   = errors.New("the value is not of the column's type")
	errUTF8   = errors.New("the value is not valid UTF-8")
	errBase64 = errors.New("the value is not valid base64")
	errRange  = errors.New("the value is out of the type's range")
)

// Append appends a row to dst in format f. It allocates only to grow dst. An
// error means that this row can never be encoded in f, and dst is returned at
// its old length.
func (s *Schema) Append(dst []byte, f event.Format, row []*structpb.Value) ([]byte, error) {
	return s.AppendChange(dst, f, row, nil)
}

// appendFields appends a value for each field.
func (s *Schema) appendFields(dst []byte, f event.Format, row []*structpb.Value) ([]byte, error) {
	if f == event.Raw {
		return s.appendRaw(dst, row[0])
	}
	out, text, plain := dst, f != event.Binary, f == event.Plain
	for i := range s.fields {
		var err error
		if fd := &s.fields[i]; text {
			out, err = appendJSON(append(out, fd.lead...), fd.shape, row[i], plain)
		} else {
			out, err = appendBinary(out, fd.shape, row[i])
		}
		if err != nil {
			return dst, s.columnError(i, err)
		}
	}
	if text {
		out = append(out, '}')
	}
	return out, nil
}

// Convert appends data, a row in format from, to dst in format to.
func (s *Schema) Convert(dst []byte, to, from event.Format, data []byte) ([]byte, error) {
	row, before, err := s.DecodeChange(from, data)
	if err != nil {
		return dst, err
	}
	return s.AppendChange(dst, to, row, before)
}

func appendBinary(dst []byte, s shape, v *structpb.Value) ([]byte, error) {
	if null, err := isNull(s, v); null {
		return append(dst, 0), err
	}
	if s.nullable {
		dst = append(dst, 2) // branch 1, as a zigzag varint
	}
	switch s.kind {
	case Record:
		values, err := wireRecord(s, v)
		if err != nil {
			return dst, err
		}
		return s.record.appendFields(dst, event.Binary, values)
	case Boolean:
		b, err := wireBool(v)
		if b {
			return append(dst, 1), err
		}
		return append(dst, 0), err
	case Long:
		n, err := wireLong(v)
		return binary.AppendVarint(dst, n), err
	case Float:
		x, err := wireFloat(v, Float)
		return binary.LittleEndian.AppendUint32(dst, math.Float32bits(float32(x))), err
	case Double:
		x, err := wireFloat(v, Double)
		return binary.LittleEndian.AppendUint64(dst, math.Float64bits(x)), err
	case String:
		text, err := wireString(v)
		return appendBinaryString(dst, text), err
	case Bytes:
		text, size, err := wireBytes(v)
		if err != nil {
			return dst, err
		}
		return appendDecoded(binary.AppendVarint(dst, int64(size)), text)
	}
	list, err := wireList(v)
	if len(list) > 0 {
		dst = binary.AppendVarint(dst, int64(len(list)))
	}
	for i := 0; i < len(list) && err == nil; i++ {
		dst, err = appendBinary(dst, s.element(), list[i])
	}
	return append(dst, 0), err
}

func appendBinaryString(dst []byte, s string) []byte {
	return append(binary.AppendVarint(dst, int64(len(s))), s...)
}

// appendDecoded appends the bytes that base64 text stands for.
func appendDecoded(dst []byte, text string) ([]byte, error) {
	dst, err := base64.StdEncoding.AppendDecode(dst, []byte(text))
	if err != nil {
		return dst, errBase64
	}
	return dst, nil
}

// The functions below take a value out of Spanner's wire form. Each refuses any
// other form: a getter's zero value would silently alter the row.

func isNull(s shape, v *structpb.Value) (bool, error) {
	_, null := v.GetKind().(*structpb.Value_NullValue)
	if null && !s.nullable {
		return true, errNull
	}
	return null, nil
}

func wireBool(v *structpb.Value) (bool, error) {
	if k, ok := v.GetKind().(*structpb.Value_BoolValue); ok {
		return k.BoolValue, nil
	}
	return false, errType
}

func wireLong(v *structpb.Value) (int64, error) {
	n, err := strconv.ParseInt(v.GetStringValue(), 10, 64)
	if err != nil {
		return 0, errType
	}
	return n, nil
}

// nan is the NaN that Java and Python write. Go's own has another payload.
var nan = math.Float64frombits(0x7ff8 << 48)

// nonFinite reads Spanner's names for the floats that JSON has no number for.
func nonFinite(name string) (float64, error) {
	switch name {
	case "NaN":
		return nan, nil
	case "Infinity":
		return math.Inf(1), nil
	case "-Infinity":
		return math.Inf(-1), nil
	}
	return 0, errType
}

// nonFiniteName is the reverse of nonFinite. It returns "" for a finite x.
func nonFiniteName(x float64) string {
	switch {
	case math.IsNaN(x):
		return "NaN"
	case math.IsInf(x, 1):
		return "Infinity"
	case math.IsInf(x, -1):
		return "-Infinity"
	}
	return ""
}

func wireFloat(v *structpb.Value, k Kind) (float64, error) {
	number, ok := v.GetKind().(*structpb.Value_NumberValue)
	if !ok {
		return nonFinite(v.GetStringValue())
	}
	x := number.NumberValue
	if math.IsNaN(x) {
		return nan, nil
	}
	if k == Double {
		return x, nil
	}
	narrow := float64(float32(x))
	if math.IsInf(narrow, 0) && !math.IsInf(x, 0) {
		return 0, errRange
	}
	return narrow, nil
}

func wireString(v *structpb.Value) (string, error) {
	k, ok := v.GetKind().(*structpb.Value_StringValue)
	if !ok {
		return "", errType
	}
	if !utf8.ValidString(k.StringValue) {
		return "", errUTF8
	}
	return k.StringValue, nil
}

// wireBytes returns base64 text and the number of bytes that it stands for.
func wireBytes(v *structpb.Value) (text string, size int, err error) {
	k, ok := v.GetKind().(*structpb.Value_StringValue)
	if !ok {
		return "", 0, errType
	}
	text = k.StringValue
	// Go's decoder skips line breaks, which would make the size wrong.
	bare := strings.TrimRight(text, "=")
	if len(text)%4 != 0 || strings.Contains(bare, "=") || strings.Contains(bare, "\n") || strings.Contains(bare, "\r") {
		return "", 0, errBase64
	}
	return text, base64.RawStdEncoding.DecodedLen(len(bare)), nil
}

func wireList(v *structpb.Value) ([]*structpb.Value, error) {
	if k, ok := v.GetKind().(*structpb.Value_ListValue); ok {
		return k.ListValue.GetValues(), nil
	}
	return nil, errType
}
