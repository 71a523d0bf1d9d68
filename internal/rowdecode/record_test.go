package rowdecode

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

func TestEmbeddedRowsFillStructsAndMaps(t *testing.T) {
	product := avro.Struct("product", []avro.Column{{Name: "Name", Type: "STRING(MAX)"}}, false)
	schema, err := avro.NewSchema("", "Orders", []avro.Column{
		avro.Struct("items", []avro.Column{{Name: "Line", Type: "INT64"}, product}, true),
	})
	if err != nil {
		t.Fatal(err)
	}
	e := &event.Event{Format: event.Plain, Data: []byte(`{"items":[{"Line":1,"product":{"Name":"pen"}},{"Line":2,"product":null}]}`)}

	var order struct {
		Items []struct {
			Line    int
			Product *struct{ Name string }
		}
	}
	if err := Decode(schema, e, &order); err != nil || order.Items[0].Product.Name != "pen" || order.Items[1].Line != 2 || order.Items[1].Product != nil {
		t.Errorf("%v: %+v", err, order)
	}
	var loose map[string]any
	if err := Decode(schema, e, &loose); fmt.Sprint(loose) != "map[items:[map[Line:1 product:map[Name:pen]] map[Line:2 product:<nil>]]]" {
		t.Errorf("%v: %v", err, loose)
	}
	var strict struct {
		Items []struct{ Product struct{ Name string } }
	}
	if err := Decode(schema, e, &strict); err == nil || !strings.Contains(err.Error(), "use a pointer") {
		t.Errorf("a missing row in a field that cannot show it: %v", err)
	}
}
