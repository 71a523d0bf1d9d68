package avro

import (
	"bytes"
	"math"
	"strconv"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
)

// appendJSON appends a value in Avro's JSON encoding, or in the plain one.
func appendJSON(dst []byte, s shape, v *structpb.Value, plain bool) ([]byte, error) {
	if null, err := isNull(s, v); null {
		return append(dst, "null"...), err
	}
	if plain || !s.nullable {
		return appendBareJSON(dst, s, v, plain)
	}
	dst = append(append(append(dst, `{"`...), s.label()...), `":`...)
	dst, err := appendBareJSON(dst, s, v, plain)
	return append(dst, '}'), err
}

func appendBareJSON(dst []byte, s shape, v *structpb.Value, plain bool) ([]byte, error) {
	switch s.kind {
	case Record:
		format := event.JSON
		if plain {
			format = event.Plain
		}
		values, err := wireRecord(s, v)
		if err != nil {
			return dst, err
		}
		return s.record.appendFields(dst, format, values)
	case Boolean:
		b, err := wireBool(v)
		return strconv.AppendBool(dst, b), err
	case Long:
		n, err := wireLong(v)
		return strconv.AppendInt(dst, n, 10), err
	case Float, Double:
		x, err := wireFloat(v, s.kind)
		return appendJSONFloat(dst, x, s.kind, plain), err
	case String:
		text, err := wireString(v)
		return appendJSONString(dst, text), err
	case Bytes:
		text, _, err := wireBytes(v)
		if err != nil {
			return dst, err
		}
		return appendJSONBytes(dst, text, plain)
	}
	list, err := wireList(v)
	dst = append(dst, '[')
	for i := 0; i < len(list) && err == nil; i++ {
		if i > 0 {
			dst = append(dst, ',')
		}
		dst, err = appendJSON(dst, s.element(), list[i], plain)
	}
	return append(dst, ']'), err
}

// Avro's JSON readers take a number too large for a double as infinity. No number
// stands for NaN, which is the string that Java's Avro writes.
const (
	jsonInfinity      = "1e999"
	jsonMinusInfinity = "-1e999"
)

func appendJSONFloat(dst []byte, x float64, k Kind, plain bool) []byte {
	switch name := nonFiniteName(x); {
	case name != "" && plain, math.IsNaN(x):
		return appendJSONString(dst, name)
	case name != "" && x < 0:
		return append(dst, jsonMinusInfinity...)
	case name != "":
		return append(dst, jsonInfinity...)
	}
	notation := byte('f')
	if abs := math.Abs(x); abs != 0 && (abs < 1e-6 || abs >= 1e21) {
		notation = 'e'
	}
	start := len(dst)
	if k == Float {
		// Many readers parse a double and then narrow it. Rounding twice can turn
		// the shortest digits of a float into its neighbour.
		dst = strconv.AppendFloat(dst, x, notation, -1, 32)
		if wide, _ := strconv.ParseFloat(string(dst[start:]), 64); float32(wide) != float32(x) {
			dst = strconv.AppendFloat(dst[:start], x, notation, -1, 64)
		}
	} else {
		dst = strconv.AppendFloat(dst, x, notation, -1, 64)
	}
	// Without a point, readers take it for an integer and -0 loses its sign.
	if notation == 'f' && bytes.IndexByte(dst[start:], '.') < 0 {
		dst = append(dst, ".0"...)
	}
	return dst
}

// special marks the bytes that cannot stand for themselves in a JSON string.
var special = func() (t [256]bool) {
	for c := range t {
		t[c] = c < ' ' || c == '"' || c == '\\'
	}
	return t
}()

func appendJSONString(dst []byte, s string) []byte {
	dst = append(dst, '"')
	start := 0
	for i := range len(s) {
		if special[s[i]] {
			dst = appendEscape(append(dst, s[start:i]...), s[i])
			start = i + 1
		}
	}
	return append(append(dst, s[start:]...), '"')
}

func appendEscape(dst []byte, c byte) []byte {
	const hex = "0123456789abcdef"
	switch c {
	case '"', '\\':
		return append(dst, '\\', c)
	case '\n':
		return append(dst, `\n`...)
	case '\r':
		return append(dst, `\r`...)
	case '\t':
		return append(dst, `\t`...)
	}
	return append(dst, '\\', 'u', '0', '0', hex[c>>4], hex[c&15])
}

// appendJSONBytes appends the bytes that base64 text stands for: still as base64
// in the plain format, and in Avro's as one code point each. Those above ASCII
// are escaped, because readers disagree on what they mean otherwise.
func appendJSONBytes(dst []byte, text string, plain bool) ([]byte, error) {
	var buf [384]byte
	dst = append(dst, '"')
	for len(text) > 0 {
		chunk := text[:min(len(text), len(buf)/3*4)]
		text = text[len(chunk):]
		raw, err := appendDecoded(buf[:0], chunk)
		if err != nil {
			return dst, err
		}
		if plain {
			dst = append(dst, chunk...)
			continue
		}
		for _, c := range raw {
			if special[c] || c > '~' {
				dst = appendEscape(dst, c)
			} else {
				dst = append(dst, c)
			}
		}
	}
	return append(dst, '"'), nil
}
