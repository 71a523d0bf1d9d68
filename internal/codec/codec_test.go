package codec

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"testing"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

func reply(t testing.TB, values ...any) *sppb.PartialResultSet {
	list, err := structpb.NewList(values)
	if err != nil {
		t.Fatal(err)
	}
	return &sppb.PartialResultSet{
		Metadata: &sppb.ResultSetMetadata{Transaction: &sppb.Transaction{Id: []byte("id")}},
		Values:   list.Values, ChunkedValue: true, ResumeToken: []byte("token"), Last: true,
	}
}

func wireOf(t testing.TB, m proto.Message) []byte {
	wire, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	if err != nil {
		t.Fatal(err)
	}
	return wire
}

// Whatever the codec accepts and protobuf does too, both read alike, to the bit.
func FuzzRowsAreReadAsProtobufReadsThem(f *testing.F) {
	f.Add(wireOf(f, reply(f)))
	f.Add(wireOf(f, reply(f, nil, "", "é\x00", true, false, 0.0, math.Copysign(0, -1), math.SmallestNonzeroFloat64)))
	f.Add(wireOf(f, reply(f, []any{}, []any{nil, []any{"a", 1.5}, []any{}}, strings.Repeat("x", 2<<20))))
	f.Fuzz(func(t *testing.T, wire []byte) {
		want, got := new(sppb.PartialResultSet), new(sppb.PartialResultSet)
		if proto.Unmarshal(wire, want) != nil {
			_ = unmarshalRows(wire, got) // it must not panic
			return
		}
		wire = wireOf(t, want) // a server writes no field twice, and none with a wrong type
		scratch := slices.Clone(wire)
		err := codec{}.Unmarshal(mem.BufferSlice{mem.SliceBuffer(scratch[:len(wire)/2]), mem.SliceBuffer(scratch[len(wire)/2:])}, got)
		if err != nil && !hasUnknown(want.Values) {
			t.Fatal(err)
		}
		if clear(scratch); !hasUnknown(want.Values) && !bytes.Equal(wireOf(t, got), wire) {
			t.Errorf("got %.500v, want %.500v", got, want)
		}
	})
}

func hasUnknown(values []*structpb.Value) bool {
	return slices.ContainsFunc(values, func(v *structpb.Value) bool {
		list := v.GetListValue()
		return len(v.ProtoReflect().GetUnknown())+len(list.ProtoReflect().GetUnknown()) > 0 ||
			v.GetStructValue() != nil || hasUnknown(list.GetValues()) // Spanner sends a struct as a list
	})
}

func TestACutReplyIsAnError(t *testing.T) {
	wire := wireOf(t, &sppb.PartialResultSet{Values: reply(t, []any{"a value"}).Values})
	for n := 1; n < len(wire); n++ {
		if err := unmarshalRows(wire[:n], new(sppb.PartialResultSet)); err == nil {
			t.Errorf("%d of %d bytes were taken for a reply", n, len(wire))
		}
	}
}

func TestAValueWithAPaddedTagIsNotPassedOver(t *testing.T) {
	wire := wireOf(t, &sppb.PartialResultSet{Values: reply(t, "a value").Values})
	if err := unmarshalRows(append([]byte{wire[0] | 0x80, 0}, wire[1:]...), new(sppb.PartialResultSet)); err == nil {
		t.Error("the reply was taken for one with no values")
	}
}

func TestRequestsAreWrittenAsProtobufWritesThem(t *testing.T) {
	for _, size := range []int{0, 100, 5000, 40_000, 3 << 20} {
		m := reply(t, strings.Repeat("x", size))
		data, err := codec{}.Marshal(m)
		if err != nil || !bytes.Equal(data.Materialize(), wireOf(t, m)) {
			t.Errorf("a request with %d bytes of text differs: %v", size, err)
		}
		data.Free()
	}
}

// Short texts share blocks.
func TestAllocationsForEachValue(t *testing.T) {
	const values = 1000
	wire := wireOf(t, reply(t, slices.Repeat([]any{"a name"}, values)...))
	each := testing.AllocsPerRun(10, func() {
		if err := unmarshalRows(wire, new(sppb.PartialResultSet)); err != nil {
			t.Fatal(err)
		}
	}) / values
	if each > 0.1 {
		t.Errorf("each value took %.2f allocations", each)
	}
}
