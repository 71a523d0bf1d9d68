package avro_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/linkedin/goavro/v2"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

func TestAwkwardNames(t *testing.T) {
	t.Parallel()
	var cols []avro.Column
	for _, name := range []string{"unit price", "unit_price", "unit-price", "2nd", "größe", `a"b`, "_spez_id", "string"} {
		cols = append(cols, avro.Column{Name: name, Type: "boolean"})
	}
	for table, want := range map[string]string{
		"long": "spez.long_", "Long": "spez.Long", "array": "spez.array_", "sales.int": "spez.sales.int_", "my shop.2024": "spez.my_shop._2024",
	} {
		schema := must(avro.NewSchema("", table, cols))
		if name := must(goavro.NewCodec(schema.String())).TypeName(); name.String() != want {
			t.Errorf("table %s is record %s, want %s", table, name.String(), want)
		}
		must(goavro.NewCodec(avro.NewArchive(schema).String()))
		parsed := must(avro.ParseSchema(schema.String()))
		if parsed.Table() != table || !slices.Equal(parsed.Columns(), cols) {
			t.Errorf("parsed %s %v, want %s %v", parsed.Table(), parsed.Columns(), table, cols)
		}
		got := must(parsed.Append(nil, event.Plain, wire(`[true,false,true,true,true,true,true,true]`)))
		const row = `{"unit_price_":true,"unit_price":false,"unit_price__":true,"_2nd":true,"gr__e":true,"a_b":true,"_spez_id_":true,"string":true}`
		if string(got) != row {
			t.Errorf("got %s, want %s", got, row)
		}
	}
}

func TestEveryDifferenceChangesTheName(t *testing.T) {
	t.Parallel()
	seen := make(map[string]bool)
	for _, where := range [][2]string{{"a", "t"}, {"b", "t"}, {"a", "b.t"}, {"a.b", "t"}, {"a", "long"}, {"a", "long_"}} {
		for _, c := range []avro.Column{
			{Name: "c", Type: "DATE"}, {Name: "C", Type: "DATE"}, {Name: "c", Type: "JSON"},
			{Name: "c", Type: "DATE", Key: true}, {Name: "c", Type: "DATE", Nullable: true},
		} {
			name := must(avro.NewSchema(where[0], where[1], []avro.Column{c})).Name()
			if seen[name] {
				t.Errorf("%v %v repeats the name %s", where, c, name)
			}
			seen[name] = true
		}
	}
}

func TestNewSchemaRefusals(t *testing.T) {
	t.Parallel()
	id := avro.Column{Name: "id", Type: "INT64"}
	for want, c := range map[string]struct {
		namespace string
		cols      []avro.Column
	}{
		"not an Avro namespace": {"my-shop", []avro.Column{id}},
		"at least one column":   {"", nil},
		"occurs twice":          {"", []avro.Column{id, id}},
		"a name and a type":     {"", []avro.Column{{Name: "id"}}},
		"TOKENLIST":             {"", []avro.Column{{Name: "words", Type: "spanner.tokenlist"}}},
	} {
		if _, err := avro.NewSchema(c.namespace, "t", c.cols); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
}

func TestParseSchema(t *testing.T) {
	t.Parallel()
	schema := fixtureSchema()
	var indented bytes.Buffer
	if err := json.Indent(&indented, []byte(schema.String()), "", "  "); err != nil {
		t.Fatal(err)
	}
	if got := must(avro.ParseSchema(indented.String())).Name(); got != schema.Name() {
		t.Errorf("indenting changed the name from %s to %s", schema.Name(), got)
	}
	newer := strings.Replace(schema.String(), `"spezVersion":1`, `"spezVersion":4`, 1)
	if _, err := avro.ParseSchema(newer); !errors.Is(err, event.ErrNewerVersion) {
		t.Errorf("version 2 gave %v", err)
	}
	for _, text := range []string{
		"", "null", `"string"`, `{"type":"record","name":"t","fields":[{"name":"a","type":"long"}]}`,
		strings.Replace(schema.String(), `["null","double"]`, `["double","null"]`, 1),
		avro.NewArchive(schema).String(),
	} {
		if _, err := avro.ParseSchema(text); err == nil || !strings.Contains(err.Error(), "not a Spez schema") {
			t.Errorf("ParseSchema(%.40q) gave %v", text, err)
		}
	}
	if _, err := avro.ParseArchive(schema.String()); err == nil {
		t.Error("took a row's schema for an archive's")
	}
}
