package avro_test

import (
	"bytes"
	"encoding/json"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

func fixtureSchema() *avro.Schema {
	cols := []avro.Column{{Name: "ID", Type: "INT64", Key: true}}
	for _, c := range [][2]string{
		{"Paid", "BOOL"}, {"Weight", "FLOAT32"}, {"Score", "FLOAT64"}, {"Note", "STRING(MAX)"}, {"Blob", "BYTES(MAX)"},
		{"At", "TIMESTAMP"}, {"Day", "DATE"}, {"Total", "NUMERIC"}, {"Extra", "JSON"}, {"Ref", "UUID"},
		{"Detail", "PROTO<shop.Detail>"}, {"State", "ENUM<shop.State>"}, {"Tags", "ARRAY<STRING(10)>"},
	} {
		cols = append(cols, avro.Column{Name: c[0], Type: c[1], Nullable: true})
	}
	return must(avro.NewSchema("spez", "shop.Orders", cols))
}

func fixtureRows() [][]*structpb.Value {
	return [][]*structpb.Value{
		wire(`["-9223372036854775808", true, 0.5, "-Infinity", "é\"\n😀", "AP8i", "0001-01-01T00:00:00.000000001Z", "9999-12-31",
			"99999999999999999999999999999.999999999", "{\"a\":null}", "123e4567-e89b-12d3-a456-426614174000", "CAE=", "2", ["a", null, ""]]`),
		wire(`["1", null, null, null, null, null, null, null, null, null, null, null, null, null]`),
	}
}

// The files hold what the first release sent. Messages and archives outlive a
// release, so mend the code, not the files, if this fails.
func TestVersion1Fixtures(t *testing.T) {
	t.Parallel()
	text := string(bytes.TrimSpace(must(os.ReadFile("testdata/v1.avsc"))))
	if got := fixtureSchema().String(); got != text {
		t.Errorf("the schema is now written as\n%s", got)
	}
	schema := must(avro.ParseSchema(text))
	var messages []struct {
		Attributes map[string]string
		Data       []byte
	}
	if err := json.Unmarshal(must(os.ReadFile("testdata/v1.messages.json")), &messages); err != nil {
		t.Fatal(err)
	}
	rows := fixtureRows()
	if len(messages) != len(formats)*len(rows) {
		t.Fatalf("%d messages", len(messages))
	}
	for i, m := range messages {
		e, row := must(event.Parse(m.Attributes, m.Data)), rows[i%len(rows)]
		if e.SchemaName != schema.Name() || e.Format != formats[i/len(rows)] {
			t.Errorf("message %d is %s in %s; the schema is now called %s", i, e.SchemaName, e.Format, schema.Name())
		}
		if diff := cmp.Diff(m.Attributes, e.Attributes()); diff != "" {
			t.Errorf("message %d (-then +now):\n%s", i, diff)
		}
		if diff := cmp.Diff(row, must(schema.Decode(e.Format, e.Data)), exactly); diff != "" {
			t.Errorf("message %d (-then +now):\n%s", i, diff)
		}
		if got := must(schema.Append(nil, e.Format, row)); !bytes.Equal(got, e.Data) {
			t.Errorf("message %d was %q and is now %q", i, e.Data, got)
		}
	}
}
