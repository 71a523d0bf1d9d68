package changerecord

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/dialect"
)

// The forms in which a record arrives, and then a mod's object alone.
const (
	asJSON = iota
	asProto
	asStructs
	asObject
	forms
)

const sampleChange = `{"commit_timestamp":"2026-01-02T03:04:05.000006Z","record_sequence":"00000010","server_transaction_id":"t","table_name":"Orders",
	"column_types":[{"name":"ID","type":{"code":"INT64"},"is_primary_key":true,"ordinal_position":1},{"name":"v","type":{"code":"ARRAY","array_element_type":{"code":"FLOAT32"}},"is_primary_key":false,"ordinal_position":2}],
	"mods":[{"keys":{"ID":"1"},"new_values":{"v":[0.1,null,"NaN"]},"old_values":{}}],"mod_type":"UPDATE","value_capture_type":"NEW_ROW","number_of_records_in_transaction":1}`

var sampleObjects = []string{
	``, `null`, `{}`, ` { "a" : 1 , "b" : "x" } `, `{"a\"\u00e9":"\ud83d\ude00\n","a":1,"a":2}`, `{"a":[1,"]",{"b":"}"},null],"b":true}`, `{"a":-1.5e+300,"b":"-Infinity"}`,
	`{`, `{"a"}`, `{"a":}`, `{"a":1,}`, `{,}`, `{"a":1}x`, `{"a":1 2}`, `{"a":"x"y}`, `{"a":"\x"}`, `{"\x":1}`, `{"a":"\`, "{\"a\":\"\n\"}", `{"a":01}`, `{"a":[}]}`, `{"a":tru}`, `[]`, `1`,
}

// FuzzDecode takes any input through all that a partition does with a record.
func FuzzDecode(f *testing.F) {
	for kind, body := range map[string]string{
		"data_change_record":      sampleChange,
		"heartbeat_record":        `{"timestamp":"2026-01-02T03:04:05Z"}`,
		"child_partitions_record": `{"start_timestamp":"2026-01-02T03:04:05Z","child_partitions":[{"token":"a","parent_partition_tokens":["b",null]}]}`,
	} {
		f.Add(uint8(asJSON), []byte(`{"`+kind+`":`+body+`}`))
		var row any
		if err := json.Unmarshal([]byte(`[{"`+kind+`":[`+body+`]}]`), &row); err != nil {
			f.Fatal(err)
		}
		t, v := asGoogleSQL("", row)
		f.Add(uint8(asStructs), sampleWire(f, &spannerpb.PartialResultSet{Values: []*structpb.Value{v}, Metadata: &spannerpb.ResultSetMetadata{
			RowType: &spannerpb.StructType{Fields: []*spannerpb.StructType_Field{{Type: t}}},
		}}))
	}
	for _, m := range sampleProtos() {
		f.Add(uint8(asProto), sampleWire(f, m))
	}
	for _, object := range sampleObjects {
		f.Add(uint8(asObject), []byte(object))
	}
	f.Fuzz(func(t *testing.T, form uint8, input []byte) {
		typ, v := jsonType, structpb.NewStringValue(string(input))
		switch form % forms {
		case asObject:
			checkObject(t, JSON(input), everyType)
			return
		case asProto:
			typ, v = &spannerpb.Type{Code: spannerpb.TypeCode_PROTO}, structpb.NewStringValue(base64.StdEncoding.EncodeToString(input))
		case asStructs:
			var reply spannerpb.PartialResultSet
			if proto.Unmarshal(input, &reply) != nil || len(reply.Values) == 0 || len(reply.GetMetadata().GetRowType().GetFields()) == 0 {
				return
			}
			typ, v = reply.Metadata.RowType.Fields[0].Type, reply.Values[0]
		}
		records, err := Decode(typ, v)
		if err != nil && !errors.Is(err, errMalformed) {
			t.Fatalf("an error that may quote row data: %v", err)
		}
		for _, r := range records {
			checkRecord(t, r)
		}
	})
}

func checkRecord(t *testing.T, r Record) {
	kinds := 0
	for _, set := range []bool{r.Change != nil, r.Heartbeat != nil, r.Children != nil, r.Start != nil, r.Move != nil, r.End != nil} {
		if set {
			kinds++
		}
	}
	if kinds > 1 || kinds == 1 && r.Time().IsZero() {
		t.Fatalf("a record of %d kinds at %v", kinds, r.Time())
	} else if r.Change == nil {
		return
	}
	var types []Type
	for _, c := range r.Change.Columns {
		if typ, err := ParseType(c.Type); err == nil && typ.SQL(dialect.GoogleSQL) != "" && typ.SQL(dialect.PostgreSQL) != "" {
			types = append(types, typ)
		}
	}
	for _, m := range r.Change.Mods {
		for _, object := range []JSON{m.Keys, m.NewValues, m.OldValues} {
			checkObject(t, object, types)
		}
	}
}

var everyType = func() (types []Type) {
	for code := range strings.FieldsSeq("BOOL INT64 FLOAT32 FLOAT64 STRING JSON") {
		types = append(types, Type{Code: code}, Type{Code: "ARRAY", Element: &Type{Code: code}})
	}
	return types
}()

// checkObject holds Members and Wire against encoding/json.
func checkObject(t *testing.T, object JSON, types []Type) {
	got, want := Values{}, Values{}
	err := got.Read(Mod{Keys: object})
	if !utf8.ValidString(string(object)) || len(object) > maxDepth || strings.TrimSpace(string(object)) == "null" || object == "" {
		return // protobuf lets no such text through, or the two need not agree
	}
	if wantErr := json.Unmarshal([]byte(object), &want); (err == nil) != (wantErr == nil) || err == nil && !maps.Equal(got, want) {
		t.Fatalf("%q gave %v, %v, want %v, %v", object, got, err, want, wantErr)
	} else if err != nil {
		return
	}
	for _, raw := range got {
		for _, typ := range types {
			checkValue(t, typ, raw)
		}
	}
}

func checkValue(t *testing.T, typ Type, raw JSON) {
	v, err := typ.Wire(raw, nil)
	for _, spare := range []*structpb.Value{structpb.NewNullValue(), structpb.NewBoolValue(true), structpb.NewNumberValue(7), structpb.NewStringValue("x")} {
		if again, againErr := typ.Wire(raw, spare); (err == nil) != (againErr == nil) || !proto.Equal(v, again) {
			t.Fatalf("%s %s is %v, and %v in place of another value", typ.Code, raw, v, again)
		}
	}
	var text *string
	isText := json.Unmarshal([]byte(raw), &text) == nil
	_, null := v.GetKind().(*structpb.Value_NullValue)
	switch n := v.GetNumberValue(); {
	case err != nil && !errors.Is(err, errMalformed), err != nil && isText && typ.Code == "STRING" && typ.Element == nil:
		t.Fatalf("%s %s: %v", typ.Code, raw, err)
	case err != nil:
	case null != (raw == "null"), math.IsNaN(n) || math.IsInf(n, 0), !null && typ.Code == "STRING" && typ.Element == nil && (!isText || v.GetStringValue() != *text):
		t.Fatalf("%s %s became %v", typ.Code, raw, v)
	}
}

// asGoogleSQL turns a record in JSON into the typed structs that GoogleSQL gives.
func asGoogleSQL(field string, value any) (*spannerpb.Type, *structpb.Value) {
	t, list := &spannerpb.Type{Code: spannerpb.TypeCode_STRING}, &structpb.ListValue{}
	switch value := value.(type) {
	case string, bool, nil:
		v, _ := structpb.NewValue(value)
		return t, v
	case []any:
		for _, element := range value {
			elementType, v := asGoogleSQL("", element)
			t, list.Values = &spannerpb.Type{Code: spannerpb.TypeCode_ARRAY, ArrayElementType: elementType}, append(list.Values, v)
		}
		return t, structpb.NewListValue(list)
	case map[string]any:
		if field != "" {
			break // a type or a mod's values, which stay JSON
		}
		t = &spannerpb.Type{Code: spannerpb.TypeCode_STRUCT, StructType: &spannerpb.StructType{}}
		for _, name := range slices.Sorted(maps.Keys(value)) {
			fieldType, v := asGoogleSQL(name, value[name])
			t.StructType.Fields, list.Values = append(t.StructType.Fields, &spannerpb.StructType_Field{Name: name, Type: fieldType}), append(list.Values, v)
		}
		return t, structpb.NewListValue(list)
	}
	text, _ := json.Marshal(value) // it came from JSON
	return t, structpb.NewStringValue(string(text))
}

func sampleWire(f *testing.F, m proto.Message) []byte {
	wire, err := proto.Marshal(m)
	if err != nil {
		f.Fatal(err)
	}
	return wire
}

func sampleProtos() []*spannerpb.ChangeStreamRecord {
	const at = `"2026-01-02T03:04:05Z"`
	var records []*spannerpb.ChangeStreamRecord
	for _, text := range []string{
		`{"dataChangeRecord":{"commitTimestamp":` + at + `,"recordSequence":"a-1f","table":"Orders","modType":"UPDATE","valueCaptureType":"NEW_ROW",
			"columnMetadata":[{"name":"ID","type":{"code":"STRING"},"isPrimaryKey":true},{"name":"v","type":{"code":"ARRAY","arrayElementType":{"code":"FLOAT64"}}}],
			"mods":[{"keys":[{"value":"<1>"}],"newValues":[{"columnMetadataIndex":1,"value":[0.1,null,"NaN"]}],"oldValues":[{"columnMetadataIndex":1,"value":null}]}]}}`,
		`{"heartbeatRecord":{"timestamp":` + at + `}}`,
		`{"partitionStartRecord":{"startTimestamp":` + at + `,"partitionTokens":["a"]}}`,
		`{"partitionEndRecord":{"endTimestamp":` + at + `}}`,
		`{"partitionEventRecord":{"commitTimestamp":` + at + `,"moveInEvents":[{"sourcePartitionToken":"a"}],"moveOutEvents":[{"destinationPartitionToken":"b"}]}}`,
	} {
		m := &spannerpb.ChangeStreamRecord{}
		if err := protojson.Unmarshal([]byte(text), m); err != nil {
			panic(err)
		}
		records = append(records, m)
	}
	return records
}
