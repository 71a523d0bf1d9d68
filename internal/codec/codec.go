// Package codec is gRPC's protobuf codec, made cheaper for Spanner's rows and for large requests.
// What goes over the wire is the same.
package codec

import (
	"fmt"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	vtstructpb "github.com/planetscale/vtprotobuf/types/known/structpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// Option makes a call use the codec.
var Option = grpc.ForceCodecV2(codec{})

// buffers has a size for each power of two. gRPC's own pool has none between 32 KiB and 1 MiB, and clears
// all of a buffer before each use.
var buffers, _ = mem.NewBinaryTieredBufferPool(12, 13, 14, 15, 16, 17, 18, 19, 20) // only one over 63 fails

type codec struct{}

// Name is empty so that the content type stays as it is.
func (codec) Name() string { return "" }

func (codec) Marshal(v any) (mem.BufferSlice, error) {
	m, ok := v.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is no protobuf message", v)
	}
	buf := buffers.Get(proto.Size(m))
	wire, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend((*buf)[:0], m)
	*buf = wire
	return mem.BufferSlice{mem.NewBuffer(buf, buffers)}, err
}

func (codec) Unmarshal(data mem.BufferSlice, v any) error {
	buf := data.MaterializeToBuffer(buffers)
	defer buf.Free()
	switch m := v.(type) {
	case *sppb.PartialResultSet:
		return unmarshalRows(buf.ReadOnlyData(), m)
	case proto.Message:
		return proto.Unmarshal(buf.ReadOnlyData(), m)
	}
	return fmt.Errorf("%T is no protobuf message", v)
}

// unmarshalRows decodes the values with generated code. The usual decoder finds each one's kind by reflection,
// which is a third of all that a scan costs.
func unmarshalRows(wire []byte, m *sppb.PartialResultSet) error {
	const valuesField = 2
	var values []*structpb.Value
	var others []byte
	for len(wire) > 0 {
		field, kind, size := protowire.ConsumeField(wire)
		if size < 0 {
			return protowire.ParseError(size)
		}
		if field != valuesField || kind != protowire.BytesType {
			others, wire = append(others, wire[:size]...), wire[size:]
			continue
		}
		_, _, tag := protowire.ConsumeTag(wire)
		encoded, _ := protowire.ConsumeBytes(wire[tag:])
		value := new(structpb.Value)
		if err := (*vtstructpb.Value)(value).UnmarshalVT(encoded); err != nil {
			return err
		}
		values, wire = append(values, value), wire[size:]
	}
	err := proto.Unmarshal(others, m)
	m.Values = values
	return err
}
