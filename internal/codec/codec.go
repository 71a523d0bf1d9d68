// Package codec is gRPC's protobuf codec, made cheaper for Spanner's rows and for large requests.
// What goes over the wire is the same.
package codec

import (
	"fmt"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// Option makes a call use the codec.
var Option = grpc.ForceCodecV2(codec{})

// NoReply is [Option] for a call whose reply says nothing that its success does not. The reply is left empty.
var NoReply = grpc.ForceCodecV2(noReply{})

type noReply struct{ codec }

func (noReply) Unmarshal(mem.BufferSlice, any) error { return nil }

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
