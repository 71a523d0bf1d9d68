package changerecord

import (
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/dialect"
)

// These are the values that the emulator cannot stream, or streams wrongly, and
// the other spellings that Google's samples show.
func TestValuesBecomeThoseOfARead(t *testing.T) {
	for _, c := range []struct{ typ, sql, streamed, read string }{
		{`{"code":"TIMESTAMP"}`, "TIMESTAMP", `"2024-02-29T01:02:03.123456789Z"`, `"2024-02-29T01:02:03.123456789Z"`},
		{`{"code":"ARRAY","array_element_type":{"code":"STRING"}}`, "ARRAY<STRING>", `["NULL", null, "\ud83d\ude00"]`, `["NULL",null,"😀"]`},
		{`{"code":"ARRAY","array_element_type":{"code":"INT"}}`, "ARRAY<INT64>", `[9007199254740993, null, "-1"]`, `["9007199254740993",null,"-1"]`},
		{`{"code":"ARRAY","array_element_type":{"code":"FLOAT64"}}`, "ARRAY<FLOAT64>", `["NaN","Infinity","-Infinity","0.1",1e21]`, `["NaN","Infinity","-Infinity",0.1,1e21]`},
		{`{"code":"FLOAT32"}`, "FLOAT32", `0.1`, `0.10000000149011612`},
		{`{"code":"BOOL"}`, "BOOL", `"true"`, `true`},
		{`{"code":"NUMERIC"}`, "NUMERIC", `99999999999999999999999999999.999999999`, `"99999999999999999999999999999.999999999"`},
		{`{"code":"JSON"}`, "JSON", `"{\"a\":1}"`, `"{\"a\":1}"`},
		{`{"code":"JSON"}`, "JSON", `"null"`, `"null"`},
		{`{"code":"JSON"}`, "JSON", `null`, `null`},
		{`{"code":"UUID"}`, "UUID", `"6ba7b810-9dad-11d1-80b4-00c04fd430c8"`, `"6ba7b810-9dad-11d1-80b4-00c04fd430c8"`},
		{`{"code":"PROTO","proto_type_fqn":"shop.Order"}`, "PROTO<shop.Order>", `"CAE="`, `"CAE="`},
		{`{"code":"ENUM","proto_type_fqn":"shop.State"}`, "ENUM<shop.State>", `2`, `"2"`},
	} {
		typ, err := ParseType(JSON(c.typ))
		if err != nil || typ.SQL(dialect.GoogleSQL) != c.sql {
			t.Fatalf("ParseType(%s) = %v, %v, want %s", c.typ, typ, err, c.sql)
		}
		values, want := Values{}, &structpb.Value{}
		if err := values.Read(Mod{Keys: `{"k":"1"}`, NewValues: JSON(`{ "v" : ` + c.streamed + ` }`)}); err != nil || protojson.Unmarshal([]byte(c.read), want) != nil {
			t.Fatalf("%s: %v", c.streamed, err)
		}
		got, err := typ.Wire(values["v"], structpb.NewStringValue("the last row's"))
		if diff := cmp.Diff(want, got, protocmp.Transform()); err != nil || diff != "" {
			t.Errorf("%s %s: %v %s", c.sql, c.streamed, err, diff)
		}
	}
}

var jsonType = &spannerpb.Type{Code: spannerpb.TypeCode_JSON}

func TestDecodeToleratesNewFields(t *testing.T) {
	got, err := Decode(jsonType, structpb.NewStringValue(`{"data_change_record":{"commit_timestamp":"2026-01-02T03:04:05.000006+00:00",
		"record_sequence":"00000010","server_transaction_id":"t","transaction_tag":"app=shop","table_name":"Orders","new_field":[1],
		"column_types":[{"name":"ID","type":{"code":"INT64"},"is_primary_key":true,"ordinal_position":1}],
		"mods":[{"keys":{"ID":"1"},"new_values":{},"old_values":{}}],"mod_type":"DELETE","value_capture_type":"NEW_ROW"}}`))
	want := []Record{{Change: &Change{
		CommitTime: time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC), Sequence: "00000010", Transaction: "t", Tag: "app=shop", Table: "Orders",
		Columns: []Column{{Name: "ID", Type: `{"code":"INT64"}`, Key: true, Ordinal: 1}},
		Mods:    []Mod{{Keys: `{"ID":"1"}`, NewValues: `{}`, OldValues: `{}`}}, ModType: "DELETE", CaptureType: "NEW_ROW",
	}}}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("%v %s", err, diff)
	}
}

func TestWhatIsUnknownIsNotPassedOver(t *testing.T) {
	structs := &spannerpb.Type{Code: spannerpb.TypeCode_ARRAY, ArrayElementType: &spannerpb.Type{Code: spannerpb.TypeCode_STRUCT}}
	oneStruct := structpb.NewListValue(&structpb.ListValue{Values: []*structpb.Value{structpb.NewListValue(nil)}})
	for typ, v := range map[*spannerpb.Type]*structpb.Value{jsonType: structpb.NewStringValue(`{"new_kind_of_record":{}}`), structs: oneStruct} {
		if got, err := Decode(typ, v); err != nil || len(got) != 1 || got[0] != (Record{}) {
			t.Errorf("a record of an unknown kind gave %v, %v", got, err)
		}
	}
	if got, err := (Type{Code: "INTERVAL"}).Wire(`{"days":1}`, nil); err == nil {
		t.Errorf("a value in an unknown spelling gave %v", got)
	}
}

func TestMalformedRecordsAreRefusedWithoutTheirData(t *testing.T) {
	for _, text := range []string{
		`{"data_change_record":{"mods":"secret"}}`,
		`{"data_change_record":{"record_sequence":"1","table_name":"secret"}}`,
		`{"heartbeat_record":{}}`,
		`{"child_partitions_record":{"child_partitions":[{"token":"secret"}]}}`,
		`{"heartbeat_record":{"timestamp":"2026-01-02T03:04:05Z"},"child_partitions_record":{"child_partitions":[{"token":"secret"}]}}`,
		`secret`,
	} {
		if _, err := Decode(jsonType, structpb.NewStringValue(text)); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("Decode(%s) = %v", text, err)
		}
	}
}
