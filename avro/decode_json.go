package avro

import (
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

var errSyntax = errors.New("the data is not valid JSON")

// readJSON fills row from the object at the start of data, and returns the rest.
// Fields may come in any order, but each must come once. If the wanted ones come first, it stops after them.
func (s *Schema) readJSON(row []Value, data []byte, plain bool, wanted int) ([]byte, error) {
	r := jsonReader{data: data, plain: plain}
	var seen []bool // made at the first field that is not as Append writes it
	for n := range s.fields {
		if n == wanted && seen == nil {
			return r.data, nil
		}
		i := n
		if seen != nil || !r.accept(s.fields[n].lead) {
			if seen == nil {
				seen = make([]bool, len(s.fields))
				for j := range n {
					seen[j] = true
				}
			}
			var err error
			if i, err = s.nextField(&r, n, seen); err != nil {
				return nil, err
			}
		}
		if r.value(&row[i], s.fields[i].shape); r.err != nil {
			return nil, s.columnError(i, r.err)
		}
	}
	if r.peek() == ',' {
		return nil, fmt.Errorf("the row has more fields than the %d of its schema", len(s.fields))
	}
	r.expect('}')
	r.peek()
	return r.data, r.err
}

// nextField reads the name of the object's nth field, and returns its index.
func (s *Schema) nextField(r *jsonReader, n int, seen []bool) (int, error) {
	if r.peek() == '}' {
		return 0, fmt.Errorf("the row has %d of the %d fields of its schema", n, len(s.fields))
	}
	r.expect(s.fields[n].lead[0])
	i, known := s.index[string(r.text())]
	if r.expect(':'); r.err != nil {
		return 0, r.err
	}
	if !known || seen[i] {
		return 0, fmt.Errorf("field %d of the row is repeated, or is not in its schema", n+1)
	}
	seen[i] = true
	return i, nil
}

// jsonReader keeps its first error, and after that reads only zeros.
type jsonReader struct {
	data  []byte
	plain bool
	err   error
}

func (r *jsonReader) fail(err error) {
	if r.err != nil {
		return
	}
	r.data, r.err = nil, err
}

// unexpected fails with err, unless the true cause is that the data has ended.
func (r *jsonReader) unexpected(err error) {
	if len(r.data) == 0 {
		err = errTruncated
	}
	r.fail(err)
}

// peek skips white space and returns the next byte, or 0 at the end.
func (r *jsonReader) peek() byte {
	for len(r.data) > 0 {
		if c := r.data[0]; c > ' ' || c != ' ' && c != '\n' && c != '\r' && c != '\t' {
			return c
		}
		r.data = r.data[1:]
	}
	return 0
}

func (r *jsonReader) accept(s string) bool {
	if len(r.data) < len(s) || string(r.data[:len(s)]) != s {
		return false
	}
	r.data = r.data[len(s):]
	return true
}

func (r *jsonReader) expect(c byte) {
	if r.peek() != c {
		r.unexpected(errSyntax)
		return
	}
	r.data = r.data[1:]
}

func (r *jsonReader) value(v *Value, s shape) {
	if r.peek() == 'n' && r.accept("null") {
		if !s.nullable {
			r.fail(errNull)
		}
		return
	}
	if r.plain || !s.nullable {
		r.bare(v, s)
		return
	}
	if !r.accept("{") || string(r.text()) != s.label() {
		r.unexpected(errType)
	}
	r.expect(':')
	r.bare(v, s)
	r.expect('}')
}

func (r *jsonReader) bare(v *Value, s shape) {
	v.Kind = s.kind
	r.peek()
	switch s.kind {
	case Record:
		if v.List = make([]Value, len(s.record.fields)); r.err == nil {
			r.data, r.err = s.record.readJSON(v.List, r.data, r.plain, len(v.List))
		}
	case Boolean:
		if v.Bool = r.accept("true"); !v.Bool && !r.accept("false") {
			r.unexpected(errType)
		}
	case Long:
		var err error
		if v.Int, err = strconv.ParseInt(string(r.number()), 10, 64); err != nil {
			r.fail(errType)
		}
	case Float, Double:
		v.Float = r.float(s.kind)
	case String:
		v.Bytes = r.text()
	case Bytes:
		v.Bytes = r.bytes()
	default:
		r.expect('[')
		for r.peek() != ']' && r.err == nil {
			if len(v.List) > 0 {
				r.expect(',')
			}
			v.List = append(v.List, Value{})
			r.value(&v.List[len(v.List)-1], s.element())
		}
		r.expect(']')
	}
}

// number returns the characters of a number, for strconv to judge.
func (r *jsonReader) number() []byte {
	n := 0
	for ; n < len(r.data); n++ {
		if c := r.data[n]; (c < '0' || c > '9') && c != '-' && c != '+' && c != '.' && c != 'e' && c != 'E' {
			break
		}
	}
	if n == 0 {
		r.unexpected(errType)
		return nil
	}
	b := r.data[:n]
	r.data = r.data[n:]
	return b
}

func (r *jsonReader) float(k Kind) float64 {
	if r.peek() == '"' {
		x, err := nonFinite(string(r.text()))
		if err != nil {
			r.fail(err)
		}
		return x
	}
	bits := 64
	if k == Float {
		bits = 32
	}
	digits := r.number()
	x, err := strconv.ParseFloat(string(digits), bits)
	if err != nil && string(digits) != jsonInfinity && string(digits) != jsonMinusInfinity {
		r.fail(errRange)
	}
	return x
}

// text reads a string. It shares the data unless it has escapes.
func (r *jsonReader) text() []byte {
	if r.peek() != '"' {
		r.unexpected(errType)
		return nil
	}
	data, end, escaped := r.data, 1, false
	var high byte
	for ; end < len(data); end++ {
		c := data[end]
		if high |= c; !special[c] {
			continue
		}
		if c == '"' {
			break
		}
		if c != '\\' {
			r.fail(errSyntax)
			return nil
		}
		escaped = true
		end++
	}
	if end >= len(data) {
		r.fail(errTruncated)
		return nil
	}
	text := data[1:end:end]
	r.data = data[end+1:]
	if high >= utf8.RuneSelf && !utf8.Valid(text) {
		r.fail(errUTF8)
	}
	if escaped {
		return r.unescape(text)
	}
	return text
}

// bytes reads a string of base64 in the plain format, and in Avro's one with a
// code point for each byte.
func (r *jsonReader) bytes() []byte {
	text := r.text()
	if r.plain {
		b, err := base64.StdEncoding.AppendDecode(nil, text)
		if err != nil {
			r.fail(errBase64)
		}
		return b
	}
	b := make([]byte, 0, utf8.RuneCount(text))
	for _, c := range string(text) {
		if c > 0xff {
			r.fail(errType)
		}
		b = append(b, byte(c))
	}
	return b
}

var unescapes = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

// unescape differs from encoding/json in refusing half a surrogate pair, which
// that package silently replaces. In text, no backslash comes last.
func (r *jsonReader) unescape(text []byte) []byte {
	out := make([]byte, 0, len(text))
	for len(text) > 0 {
		switch {
		case text[0] != '\\':
			out, text = append(out, text[0]), text[1:]
		case unescapes[text[1]] != 0:
			out, text = append(out, unescapes[text[1]]), text[2:]
		default:
			c, size := codeUnit(text), 6
			if utf16.IsSurrogate(c) {
				if c, size = utf16.DecodeRune(c, codeUnit(text[6:])), 12; c == utf8.RuneError {
					c = -1
				}
			}
			if c < 0 {
				r.fail(errSyntax)
				return nil
			}
			out, text = utf8.AppendRune(out, c), text[size:]
		}
	}
	return out
}

// codeUnit reads \uXXXX at the start of text, or returns -1.
func codeUnit(text []byte) rune {
	var unit [2]byte
	if len(text) < 6 || text[0] != '\\' || text[1] != 'u' {
		return -1
	}
	if _, err := hex.Decode(unit[:], text[2:6]); err != nil {
		return -1
	}
	return rune(unit[0])<<8 | rune(unit[1])
}
