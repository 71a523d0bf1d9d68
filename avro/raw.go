package avro

import (
	"errors"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/structpb"
)

var errNotRaw = errors.New("the raw format is for a schema of one column of text or bytes")

func (s *Schema) takesRaw() bool {
	return len(s.fields) == 1 && (s.fields[0].kind == String || s.fields[0].kind == Bytes)
}

func (s *Schema) appendRaw(dst []byte, v *structpb.Value) ([]byte, error) {
	if !s.takesRaw() {
		return dst, errNotRaw
	}
	out, text := dst, ""
	absent, err := isNull(shape{}, v)
	if !absent && s.fields[0].kind == String {
		text, err = wireString(v)
		out = append(dst, text...)
	} else if !absent {
		if text, _, err = wireBytes(v); err == nil {
			out, err = appendDecoded(dst, text)
		}
	}
	if err != nil {
		return dst, s.columnError(0, err)
	}
	return out, nil
}

func (s *Schema) readRaw(row []Value, data []byte) error {
	if !s.takesRaw() {
		return errNotRaw
	}
	if row[0] = (Value{Kind: s.fields[0].kind, Bytes: data}); row[0].Kind == String && !utf8.Valid(data) {
		return s.columnError(0, errUTF8)
	}
	return nil
}
