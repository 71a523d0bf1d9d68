package avro_test

import (
	"bytes"
	"encoding/base64"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
)

var (
	productColumns = []avro.Column{
		{Name: "Name", Type: "character varying(20)", Nullable: true},
		{Name: "Vector", Type: "ARRAY<FLOAT32>(vector_length=>2)"},
		{Name: "Tags", Type: "text[]", Nullable: true},
	}
	// Both items_product and the product within items ask for the record name Orders_items_product.
	documentSchema = must(avro.NewSchema("", "Orders", []avro.Column{
		{Name: "ID", Type: "INT64", Key: true},
		avro.Struct("items", []avro.Column{{Name: "Line", Type: "INT64"}, avro.Struct("product", productColumns, false)}, true),
		avro.Struct("items_product", productColumns[:1], false),
	}))
)

func documentRows() [][]*structpb.Value {
	type list = []any
	return [][]*structpb.Value{
		must(structpb.NewList(list{"7", list{list{"1", list{"pen", list{0.5, 1.0}, nil}}, list{"2", nil}}, list{"ink"}})).Values,
		must(structpb.NewList(list{"8", list{}, nil})).Values,
		must(structpb.NewList(list{"9", nil, nil})).Values,
	}
}

func TestEmbeddedRowsSurviveEachFormatAndTheArchive(t *testing.T) {
	t.Parallel()
	if stored := must(os.ReadFile("testdata/v3.avsc")); documentSchema.String() != string(bytes.TrimSpace(stored)) {
		t.Errorf("the text of a schema has changed: %s", documentSchema)
	}
	reader := must(avro.ParseSchema(documentSchema.String()))
	if got := reader.Columns()[1].Fields()[1].Fields(); !slices.Equal(got, productColumns) {
		t.Errorf("the innermost columns are %v", got)
	}
	archive := must(avro.ParseArchive(avro.NewArchive(documentSchema).String()))
	for _, row := range documentRows() {
		for _, f := range formats {
			e := event.Event{Format: f, Data: must(documentSchema.Append(nil, f, row))}
			archived, _, err := archive.Next(must(archive.Append(nil, &e)))
			if diff := cmp.Diff(row, must(reader.Decode(archived.Format, must(archived.Data, err))), exactly); diff != "" {
				t.Errorf("%s:\n%s", f, diff)
			}
		}
	}
	const want = `[{"Line":1,"product":{"Name":"pen","Vector":[0.5,1.0],"Tags":null}},{"Line":2,"product":null}]`
	if got := must(documentSchema.AppendColumn(nil, 1, documentRows()[0][1])); string(got) != want {
		t.Errorf("as plain JSON: %s", got)
	}
	short := must(structpb.NewList([]any{"7", []any{[]any{"1"}}, nil})).Values
	if _, err := documentSchema.Append(nil, event.Binary, short); err == nil {
		t.Error("a record that lacks a value was encoded")
	}
}

func TestPythonReadsEmbeddedRows(t *testing.T) {
	t.Parallel()
	proctest.Need(t, "/usr/lib/python3/dist-packages/avro")
	const script = `import avro.io, avro.schema, base64, io, sys
data = avro.io.BinaryDecoder(io.BytesIO(base64.b64decode(sys.argv[2])))
print(avro.io.DatumReader(avro.schema.parse(sys.argv[1])).read(data))`
	data := base64.StdEncoding.EncodeToString(must(documentSchema.Append(nil, event.Binary, documentRows()[0])))
	out, err := exec.CommandContext(t.Context(), "/usr/bin/python3", "-c", script, documentSchema.String(), data).CombinedOutput()
	const want = `{'ID': 7, 'items': [{'Line': 1, 'product': {'Name': 'pen', 'Vector': [0.5, 1.0], 'Tags': None}}, ` +
		`{'Line': 2, 'product': None}], 'items_product': {'Name': 'ink'}}`
	if err != nil || strings.TrimSpace(string(out)) != want {
		t.Errorf("%v: %s", err, out)
	}
}
