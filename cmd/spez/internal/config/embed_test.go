package config

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestEmbeds(t *testing.T) {
	s := mustLoad(t, `spez.changeStream = changes
	spez.tables.sales.Orders.embed {
		items {
			table = sales.OrderItems
			embed.product { table = Products, on { ProductID = ID }, hashColumns = [Maker] }
		}
		customer { includeColumns = [Name], filter = "row.Active" }
	}`, "", "")
	product := Embed{Name: "product", Table: "Products", On: map[string]string{"ProductID": "ID"},
		HashColumns: []string{"Maker"}}
	want := []Embed{
		{Name: "customer", IncludeColumns: []string{"Name"}, Filter: "row.Active"},
		{Name: "items", Table: "sales.OrderItems", Embed: []Embed{product}},
	}
	if diff := cmp.Diff(want, s.Table("sales.Orders").Embed); diff != "" || len(s.Tables) != 1 || !s.Tables[0].Hashes() {
		t.Errorf("%d tables: %s", len(s.Tables), diff)
	}

	for text, want := range map[string]string{
		"tables.T.embed = [a]":                   "embed takes a block for each field",
		"tables.T.embed.a = A":                   "a in embed must be a block",
		"tables.T.embed.a.excludeColums = [B]":   "did you mean excludeColumns?",
		"tables.T.embed.a.on = ID":               "as in on { ProductID = ID }",
		"tables.T.embed.a.table = [A, B]":        "table takes one name",
		"tableName = T, embed.a.table = A":       "embed belongs in a table's block",
		"tableName = T, tables.U.embed.a.on.B=C": "U, which is not in tableName",
	} {
		if _, err := load(t, "spez {"+text+"}", "", ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", text, err)
		}
	}
}
