// Package rowkey turns a primary key, as Spanner's wire values, into bytes and
// back. Event IDs hash these bytes and positions store them, so the encoding
// can never change.
package rowkey

import (
	"encoding/binary"
	"errors"
	"math"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"
)

const (
	tagNull   = 'n'
	tagFalse  = 'f'
	tagTrue   = 't'
	tagNumber = 'd'
	tagString = 's'
)

// Append appends one part of a key.
func Append(dst []byte, v *structpb.Value) []byte {
	switch k := v.GetKind().(type) {
	case *structpb.Value_StringValue:
		dst = binary.AppendUvarint(append(dst, tagString), uint64(len(k.StringValue)))
		return append(dst, k.StringValue...)
	case *structpb.Value_NumberValue:
		return binary.BigEndian.AppendUint64(append(dst, tagNumber), math.Float64bits(k.NumberValue))
	case *structpb.Value_BoolValue:
		if k.BoolValue {
			return append(dst, tagTrue)
		}
		return append(dst, tagFalse)
	}
	return append(dst, tagNull)
}

var errDamaged = errors.New("a stored row key is damaged")

// Decode returns the parts that were appended to make key.
func Decode(key []byte) ([]*structpb.Value, error) {
	var parts []*structpb.Value
	for len(key) > 0 {
		tag := key[0]
		key = key[1:]
		switch {
		case tag == tagNull:
			parts = append(parts, structpb.NewNullValue())
		case tag == tagFalse, tag == tagTrue:
			parts = append(parts, structpb.NewBoolValue(tag == tagTrue))
		case tag == tagNumber && len(key) >= 8:
			parts = append(parts, structpb.NewNumberValue(math.Float64frombits(binary.BigEndian.Uint64(key))))
			key = key[8:]
		case tag == tagString:
			n, width := binary.Uvarint(key)
			if width <= 0 || n > uint64(len(key)-width) {
				return nil, errDamaged
			}
			parts = append(parts, structpb.NewStringValue(string(key[width:][:n])))
			key = key[width:][n:]
		default:
			return nil, errDamaged
		}
	}
	return parts, nil
}

// Spanner returns parts as a key for a read. The client sends a key without
// types, so a wire value of any column type passes through unchanged.
func Spanner(parts []*structpb.Value) spanner.Key {
	key := make(spanner.Key, len(parts))
	for i, part := range parts {
		if key[i] = part.AsInterface(); key[i] == nil {
			key[i] = spanner.NullString{}
		}
	}
	return key
}
