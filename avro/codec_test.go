package avro_test

import (
	"bytes"
	"encoding/json"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/linkedin/goavro/v2"
	"google.golang.org/protobuf/types/known/structpb"
	"pgregory.net/rapid"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

func TestAnyRowSurvivesEachFormat(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		s := drawSample(t)
		reader := must(avro.ParseSchema(s.schema.String()))
		for _, f := range formats {
			data, err := s.schema.Append([]byte("kept"), f, s.row)
			data = bytes.TrimPrefix(must(data, err), []byte("kept"))
			if f != event.Binary && !json.Valid(data) {
				t.Fatalf("%s is not JSON", data)
			}
			if diff := cmp.Diff(s.row, must(reader.Decode(f, data)), exactly); diff != "" {
				t.Fatalf("%s (-sent +decoded):\n%s", f, diff)
			}
			n := rapid.IntRange(0, len(s.row)).Draw(t, "leading")
			for i, v := range must(reader.Leading(nil, f, data, n)) {
				if diff := cmp.Diff(s.row[i], v.Proto(), exactly); diff != "" {
					t.Fatalf("%s, value %d of the first %d (-sent +decoded):\n%s", f, i, n, diff)
				}
			}
			cut := rapid.IntRange(0, len(data)-1).Draw(t, "cut")
			for _, bad := range [][]byte{data[:cut], append(data, 0)} {
				if _, err := reader.Decode(f, bad); err == nil {
					t.Fatalf("%s: decoded %q, which is not all of %q", f, bad, data)
				}
			}
		}
	})
}

func TestLeadingFindsFieldsInAnyOrder(t *testing.T) {
	s := must(avro.NewSchema("spez", "t", []avro.Column{{Name: "a", Type: "INT64"}, {Name: "b", Type: "INT64"}}))
	if got := must(s.Leading(nil, event.JSON, []byte(`{"b":2,"a":1}`), 1)); len(got) != 1 || got[0].Int != 1 {
		t.Errorf("got %+v", got)
	}
}

// sameInfinity allows for goavro, which reads 1e999 as a float64 even in a float field.
var sameInfinity = cmp.FilterValues(func(a, b any) bool {
	if _, ok := b.(float32); ok {
		a, b = b, a
	}
	narrow, _ := a.(float32)
	wide, _ := b.(float64)
	return math.IsInf(wide, 0) && float64(narrow) == wide
}, cmp.Ignore())

func TestGoavroAgrees(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		s := drawSample(t)
		codec := must(goavro.NewCodec(s.schema.String()))
		decoders := map[event.Format]func([]byte) (any, []byte, error){event.Binary: codec.NativeFromBinary, event.JSON: codec.NativeFromTextual}
		if s.hasNaN { // goavro reads no JSON form of it
			delete(decoders, event.JSON)
		}
		for f, decode := range decoders {
			data := must(s.schema.Append(nil, f, s.row))
			got, rest, err := decode(data)
			if err != nil || len(rest) > 0 {
				t.Fatalf("goavro read %s %q with error %v and left %q", f, data, err, rest)
			}
			if diff := cmp.Diff(s.native, got, exactly, sameInfinity); diff != "" {
				t.Fatalf("%s %q (-sent +goavro):\n%s", f, data, diff)
			}
		}
		got := must(s.schema.Decode(event.Binary, must(codec.BinaryFromNative(nil, s.native))))
		if diff := cmp.Diff(s.row, got, exactly); diff != "" {
			t.Fatalf("goavro's binary (-sent +decoded):\n%s", diff)
		}
	})
}

func TestArchiveRecords(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		s := drawSample(t)
		e := event.Event{
			ID: "id", Table: s.schema.Table(), Op: event.Update, CommitTime: time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC),
			SchemaName: s.schema.Name(), Format: event.Plain, Data: must(s.schema.Append(nil, event.Plain, s.row)),
		}
		written := avro.NewArchive(s.schema)
		record := must(written.Append(nil, &e))

		native, _, err := must(goavro.NewCodec(written.String())).NativeFromBinary(record)
		s.native["_spez_id"], s.native["_spez_op"], s.native["_spez_commit_ts"] = "id", "update", "2026-01-02T03:04:05.000006000Z"
		if diff := cmp.Diff(s.native, must(native, err), exactly); diff != "" {
			t.Fatalf("(-sent +goavro):\n%s", diff)
		}

		read := must(avro.ParseArchive(written.String()))
		got, rest, err := read.Next(append(record, "rest"...))
		e.Format, e.Data = event.Binary, must(s.schema.Append(nil, event.Binary, s.row))
		if diff := cmp.Diff(e, must(got, err)); diff != "" || string(rest) != "rest" {
			t.Fatalf("left %q (-written +read):\n%s", rest, diff)
		}
		if _, _, err := read.Next(record[:len(record)-1]); err == nil {
			t.Fatal("read a truncated record")
		}
	})
}

// appendAllocations counts what rows of every type allocate, given room for their output.
func appendAllocations(f event.Format) float64 {
	schema, rows := fixtureSchema(), fixtureRows()
	rows[0][5] = structpb.NewStringValue(strings.Repeat("AP8A", 1000))
	buf := make([]byte, 0, 1<<16)
	return testing.AllocsPerRun(100, func() {
		for _, row := range rows {
			must(schema.Append(buf, f, row))
		}
	})
}

func TestAppendDoesNotAllocate(t *testing.T) {
	for _, f := range formats {
		if n := appendAllocations(f); n != 0 {
			t.Errorf("%s: %v allocations", f, n)
		}
	}
}

func TestAppendRefusesWhatItWouldAlter(t *testing.T) {
	t.Parallel()
	for sqlType, values := range map[string]string{
		"BOOL":         `[null, "SECRET", 1]`,
		"INT64":        `[null, "SECRET", 1, "1.0", "9223372036854775808", ""]`,
		"FLOAT32":      `[null, "SECRET", 1e39, true]`,
		"FLOAT64":      `["1", ""]`,
		"STRING(MAX)":  `[null, 1, true, ["SECRET"]]`,
		"BYTES(MAX)":   `[1, "SECRET", "SECRET!!", "AA==AAAA", "AAAA\n\n\n\n", "====", "A==="]`,
		"ARRAY<INT64>": `[null, "SECRET", ["SECRET", "1"], [["1"]]]`,
	} {
		schema := must(avro.NewSchema("", "t", []avro.Column{{Name: "Total", Type: sqlType}}))
		for _, v := range append(wire(values), nil, structpb.NewStringValue("\xff")) {
			for _, f := range formats {
				data, err := schema.Append(nil, f, []*structpb.Value{v})
				if err == nil || len(data) > 0 || !strings.Contains(err.Error(), "Total") || strings.Contains(err.Error(), "SECRET") {
					t.Errorf("%s %s of %v = %q, %v; want an error that names the column and not the value", f, sqlType, v, data, err)
				}
			}
		}
	}
	if _, err := fixtureSchema().Append(nil, event.JSON, wire(`["1"]`)); err == nil {
		t.Error("encoded a short row")
	}
	if _, err := fixtureSchema().Append(nil, "xml", fixtureRows()[0]); err == nil {
		t.Error("encoded in an unknown format")
	}
}

func TestDecodeOtherWriters(t *testing.T) {
	t.Parallel()
	schema := must(avro.NewSchema("", "t", []avro.Column{
		{Name: "n", Type: "INT64"}, {Name: "s", Type: "STRING", Nullable: true}, {Name: "b", Type: "ARRAY<BYTES>"},
	}))
	for _, c := range []struct {
		format     event.Format
		data, want string // want is a row, or part of an error
	}{
		{event.JSON, "\n{ \"b\" : [ null , {\"bytes\": \"ÿ\"} ] ,\r\n\t\"s\":{\"string\":\"\\ud83d\\uDE00\\/\"}, \"\\u006e\": -1 } ", `["-1", "😀/", [null, "/w=="]]`},
		{event.Plain, `{"n":1,"b":[],"s":"null"}`, `["1", "null", []]`},
		{event.Binary, "\x02\x00" + "\x01\x02\x00" + "\x02\x02\x00" + "\x00", `["1", null, [null, ""]]`}, // two blocks, one with its size
		{event.Binary, "\x02\x00\xfe\xff\xff\xff\xff\xff\xff\xff\x7f", "ends too soon"},
		{event.Binary, "\x02\x04", "not of the column's type"},
		{event.Binary, "\x02\x02\x02\xff\x00", "UTF-8"},
		{event.JSON, `{"n":1,"s":"bare","b":[]}`, "column s"},
		{event.JSON, `{"n":1,"s":{"long":1},"b":[]}`, "column s"},
		{event.JSON, `{"n":1,"s":null,"b":[{"bytes":"Ā"}]}`, "column b"},
		{event.Plain, `{"n":1.5,"s":null,"b":[]}`, "column n"},
		{event.Plain, `{"n":9223372036854775808,"s":null,"b":[]}`, "column n"},
		{event.Plain, `{"n":null,"s":null,"b":[]}`, "NULL"},
		{event.Plain, `{"n":1,"s":"\ud83d","b":[]}`, "not valid JSON"},
		{event.Plain, `{"n":1,"s":null,"b":[null,]}`, "column b"},
		{event.Plain, `{"n":1,"s":null}`, "2 of the 3 fields"},
		{event.Plain, `{"n":1,"n":1,"b":[]}`, "repeated"},
		{event.Plain, `{"n":1,"s":null,"b":[],"x":1}`, "more fields"},
		{event.Plain, `hello`, "not valid JSON"},
	} {
		got, err := schema.Decode(c.format, []byte(c.data))
		if c.want[0] != '[' {
			if err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%s %q: error %v, want %q", c.format, c.data, err, c.want)
			}
		} else if diff := cmp.Diff(wire(c.want), got, exactly); diff != "" {
			t.Errorf("%s %q: error %v (-want +got):\n%s", c.format, c.data, err, diff)
		}
	}
}

// Whatever decodes must encode again, and give the same row.
func FuzzDecode(f *testing.F) {
	schema := fixtureSchema()
	for i, format := range formats {
		for _, row := range fixtureRows() {
			f.Add(uint8(i), must(schema.Append(nil, format, row)))
		}
	}
	f.Fuzz(func(t *testing.T, i uint8, data []byte) {
		format := formats[int(i)%len(formats)]
		row, err := schema.Decode(format, data)
		if err != nil {
			return
		}
		once := must(schema.Append(nil, format, row))
		if twice := must(schema.Convert(nil, format, format, once)); !bytes.Equal(once, twice) {
			t.Fatalf("%q became %q", once, twice)
		}
	})
}
