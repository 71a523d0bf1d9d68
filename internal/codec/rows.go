package codec

import (
	"errors"
	"strings"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// Field numbers of PartialResultSet, ListValue and Value.
const (
	replyValues                      = 2
	listValues                       = 1
	nullValue, stringValue, listKind = 1, 3, 6
)

// Values and short texts are allocated in blocks. Those are small, since whoever keeps one value keeps its block.
const (
	blockValues = 32
	blockBytes  = 512
)

var (
	null         = &structpb.Value_NullValue{}
	errMalformed = errors.New("a reply of Spanner's is cut short, or is not encoded as protobuf encodes it")
)

// unmarshalRows decodes a reply. Protobuf's own decoder finds each value's kind by reflection
// and allocates three times for it, which is half of all that a scan costs.
func unmarshalRows(wire []byte, m *sppb.PartialResultSet) error {
	values, others, err := new(decoder).values(wire, replyValues)
	if err == nil {
		err = proto.Unmarshal(others, m)
	}
	m.Values = values
	return err
}

// decoder has what is left of the present blocks.
type decoder struct {
	cells []cell
	texts strings.Builder
}

type cell struct {
	value structpb.Value
	text  structpb.Value_StringValue
}

// values decodes one repeated field of a message, and returns its other fields as they are.
func (d *decoder) values(wire []byte, field protowire.Number) (values []*structpb.Value, others []byte, err error) {
	for len(wire) > 0 && err == nil {
		if encoded, rest, ok := cutBytes(wire, field); ok {
			var v *structpb.Value
			v, err = d.value(encoded)
			values, wire = append(values, v), rest
		} else if number, _, size := protowire.ConsumeField(wire); size >= 0 && number != field {
			others, wire = append(others, wire[:size]...), wire[size:]
		} else { // to pass over a value would shift all that follow it
			err = errMalformed
		}
	}
	return values, others, err
}

// value decodes the usual kinds itself, and leaves any other to protobuf.
func (d *decoder) value(wire []byte) (*structpb.Value, error) {
	if len(d.cells) == 0 {
		d.cells = make([]cell, blockValues)
	}
	c := &d.cells[0]
	d.cells = d.cells[1:]
	if text, rest, ok := cutBytes(wire, stringValue); ok && len(rest) == 0 {
		c.text.StringValue, c.value.Kind = d.text(text), &c.text
		return &c.value, nil
	}
	if len(wire) == 2 && wire[0] == nullValue<<3 && wire[1] == 0 {
		c.value.Kind = null
		return &c.value, nil
	}
	if list, rest, ok := cutBytes(wire, listKind); ok && len(rest) == 0 {
		values, _, err := d.values(list, listValues)
		c.value.Kind = &structpb.Value_ListValue{ListValue: &structpb.ListValue{Values: values}}
		return &c.value, err
	}
	return &c.value, proto.Unmarshal(wire, &c.value)
}

func (d *decoder) text(b []byte) string {
	if len(b) > blockBytes/4 {
		return string(b)
	}
	if d.texts.Cap()-d.texts.Len() < len(b) {
		d.texts.Reset()
		d.texts.Grow(blockBytes)
	}
	d.texts.Write(b)
	return d.texts.String()[d.texts.Len()-len(b):]
}

// cutBytes cuts a length-delimited field off the start of a message, if it is the one asked for and is whole.
func cutBytes(wire []byte, field protowire.Number) (content, rest []byte, ok bool) {
	if len(wire) == 0 || uint64(wire[0]) != protowire.EncodeTag(field, protowire.BytesType) {
		return nil, nil, false
	}
	content, size := protowire.ConsumeBytes(wire[1:])
	if size < 0 {
		return nil, nil, false
	}
	return content, wire[1+size:], true
}
