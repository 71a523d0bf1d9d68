package avro_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/linkedin/goavro/v2"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

// The texts are the second version of schemas, as it was first written. Never change them.
func TestSchemaWithTheRowBefore(t *testing.T) {
	base, err := avro.NewSchema("", "sales.Orders", []avro.Column{{Name: "ID", Type: "INT64", Key: true}, {Name: "_spez_before", Type: "STRING(MAX)", Nullable: true}})
	if err != nil {
		t.Fatal(err)
	}
	const text = `{"type":"record","name":"Orders","namespace":"spez.sales","spezTable":"sales.Orders","spezVersion":2,"fields":[` +
		`{"name":"ID","type":"long","sqlType":"INT64","spezKey":true},` +
		`{"name":"_spez_before_","type":["null","string"],"default":null,"sqlType":"STRING(MAX)","spezColumn":"_spez_before"},` +
		`{"name":"_spez_before","type":["null",{"type":"record","name":"Orders_before","fields":[{"name":"ID","type":"long"},{"name":"_spez_before_","type":["null","string"],"default":null}]}],"default":null}]}`
	s, err := avro.ParseSchema(text)
	if err != nil || s.Name() != base.WithBefore().Name() || s.WithoutBefore().Name() != base.Name() {
		t.Fatalf("%v\n%s", err, base.WithBefore())
	}
	if archive, err := avro.ParseArchive(avro.NewArchive(s).String()); err != nil || archive.Schema().Name() != s.Name() {
		t.Errorf("its archive: %v", err)
	}
	codec, err := goavro.NewCodec(text)
	if err != nil {
		t.Fatal(err)
	}
	row := []*structpb.Value{structpb.NewStringValue("7"), structpb.NewNullValue()}
	before := []*structpb.Value{structpb.NewStringValue("7"), structpb.NewStringValue("a")}
	want := map[event.Format]string{
		event.JSON:   `{"ID":7,"_spez_before_":null,"_spez_before":{"spez.sales.Orders_before":{"ID":7,"_spez_before_":{"string":"a"}}}}`,
		event.Plain:  `{"ID":7,"_spez_before_":null,"_spez_before":{"ID":7,"_spez_before_":"a"}}`,
		event.Binary: "\x0e\x00\x02\x0e\x02\x02a",
	}
	for from, data := range want {
		got, err := s.AppendChange(nil, from, row, before)
		if only, _ := s.Decode(from, got); err != nil || string(got) != data || len(only) != 2 {
			t.Errorf("%s: %q, %v", from, got, err)
		}
		for to := range want {
			if got, err := s.Convert(nil, to, from, []byte(data)); err != nil || string(got) != want[to] {
				t.Errorf("%s to %s: %q, %v", from, to, got, err)
			}
		}
		for cut := range len(data) {
			if _, _, err := s.DecodeChange(from, []byte(data[:cut])); err == nil {
				t.Errorf("%s cut to %d bytes was accepted", from, cut)
			}
		}
	}
	native, _, err := codec.NativeFromBinary([]byte(want[event.Binary]))
	theirs, _ := codec.TextualFromNative(nil, native)
	var a, b any
	if _, _ = json.Unmarshal(theirs, &a), json.Unmarshal([]byte(want[event.JSON]), &b); err != nil || !reflect.DeepEqual(a, b) {
		t.Errorf("goavro reads %s, %v", theirs, err)
	}
	if _, err := base.AppendChange(nil, event.JSON, row, before); err == nil || !strings.Contains(err.Error(), "no place") {
		t.Errorf("a schema without the field took a row before: %v", err)
	}
}
