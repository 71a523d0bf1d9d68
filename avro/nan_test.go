package avro_test

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

func TestNaNInJSONIsTheStringThatJavaWrites(t *testing.T) {
	t.Parallel()
	schema := must(avro.NewSchema("", "t", []avro.Column{
		{Name: "f", Type: "FLOAT32"}, {Name: "d", Type: "FLOAT64", Nullable: true},
	}))
	row := []*structpb.Value{structpb.NewStringValue("NaN"), structpb.NewStringValue("NaN")}
	data := must(schema.Append(nil, event.JSON, row))
	if want := `{"f":"NaN","d":{"double":"NaN"}}`; string(data) != want {
		t.Errorf("got %s, want %s", data, want)
	}
	if diff := cmp.Diff(row, must(schema.Decode(event.JSON, data)), exactly); diff != "" {
		t.Error(diff)
	}
}
