package rowkey

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/structpb"
)

func TestEncodingNeverChanges(t *testing.T) {
	parts := []*structpb.Value{
		structpb.NewNullValue(), structpb.NewBoolValue(false), structpb.NewBoolValue(true),
		structpb.NewNumberValue(1.5), structpb.NewStringValue(""), structpb.NewStringValue("né"),
	}
	var key []byte
	for _, part := range parts {
		key = Append(key, part)
	}
	if want := "nftd\x3f\xf8\x00\x00\x00\x00\x00\x00s\x00s\x03né"; string(key) != want {
		t.Errorf("key = %q, want %q", key, want)
	}
	got, err := Decode(key)
	if diff := cmp.Diff(parts, got, protocmp.Transform()); err != nil || diff != "" {
		t.Errorf("Decode: %v %s", err, diff)
	}
	for _, damaged := range []string{"x", "d\x00", "s", "s\x05ab", "s\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"} {
		if _, err := Decode([]byte(damaged)); err == nil {
			t.Errorf("Decode(%q) gave no error", damaged)
		}
	}
}
