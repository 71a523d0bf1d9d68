package expression

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

var columns = []avro.Column{
	{Name: "ID", Type: "INT64"}, {Name: "Country", Type: "character varying"}, {Name: "Price", Type: "NUMERIC"}, {Name: "Rate", Type: "FLOAT64"},
	{Name: "Paid", Type: "BOOL"}, {Name: "At", Type: "TIMESTAMP"}, {Name: "Day", Type: "DATE"}, {Name: "Doc", Type: "jsonb"},
	{Name: "Tags", Type: "ARRAY<INT64>"}, {Name: "Blob", Type: "BYTES(MAX)"}, {Name: "Secret", Type: "STRING(MAX)"},
}

func evaluate(text string, row, old []*structpb.Value) string {
	condition, err := When(text)
	if err != nil {
		return "refused " + err.Error()
	}
	test, err := condition.Bind(columns)
	if err != nil {
		return "refused " + err.Error()
	}
	holds, err := test.Holds(event.Update, row, old)
	if err != nil {
		return "rejected " + err.Error()
	}
	return fmt.Sprint(holds)
}

func TestExpressions(t *testing.T) {
	full, _ := structpb.NewList([]any{"9007199254740993", "DE", "10.5", "NaN", true, "2026-01-02T03:04:05.5Z", "2026-01-02", `{"a":[1],"n":null,"tenant":1234567890123456790}`, []any{"1", nil}, "AQI=", "hunter2"})
	nulls, _ := structpb.NewList(make([]any, len(columns)))
	for _, c := range []struct{ text, ofFull, ofNulls string }{
		{`row.Country == "DE"`, "true", "false"},
		{`row.country != "DE"`, "false", "true"},
		{`row.Country in ["DE", "AT"] && row.ID == 9007199254740993`, "true", "false"},
		{`row.ID == 9007199254740992`, "false", "false"},
		{`row.Price > 10`, "true", "rejected at 1:11: a value is NULL"},
		{`row.Price != null && row.Price > 10`, "true", "false"},
		{`row.Rate == row.Rate`, "false", "true"},
		{`row.Paid`, "true", "rejected at 1:4: a value is NULL"},
		{`row.At != null && row.At > timestamp("2026-01-02T03:04:05Z") && row.Day >= "2026-01-01"`, "true", "false"},
		{`row.Doc != null && row.Doc.a[0] == 1 && row.Doc.n == null && has(row.Doc.a)`, "true", "false"},
		{`row.Tags != null && 1 in row.Tags && row.Tags[1] == null`, "true", "false"},
		{`row.Doc != null && row.Doc.tenant == 1234567890123456790 && row.Doc.a[0] * 1.5 > 1`, "true", "false"},
		{`row.Doc != null && row.Doc.tenant == 1234567890123456789`, "false", "false"},
		{`row.Tags != null && size(row.Tags) > 1 && row.Tags.exists(t, t == 1) && row.Tags != [1, 2]`, "true", "false"},
		{`null != row.Tags && null in row.Tags && row.Tags == [1, null] && (row.Paid ? row.Tags : null) != null`, "true", "false"},
		{`row.Blob == b"\x01\x02" && row.Country.lowerAscii().matches("^d")`, "true", "false"},
		{`op == "update" && old.Country == null`, "true", "true"},

		{`int(row.Secret) > 0`, "rejected at 1:4: a value could not", "rejected"},
		{`timestamp(row.Secret) > row.At`, "rejected", "rejected"},
		{`row.Doc[row.Secret] == 1`, "rejected", "rejected"},
		{strings.Repeat(`[0,1,2,3,4,5,6,7,8,9].all(x, `, 7) + "row.ID != x" + strings.Repeat(")", 7), "rejected at 1:26: the expression passed its cost limit", ""},

		{`row.Country = "DE"`, "refused at 1:13: Syntax error", ""},
		{"row.Paid &&\n row.Contry == 'DE'", "refused at 2:5: the table has no column Contry", ""},
		{`Country == "DE"`, "refused at 1:1: undeclared reference to 'Country'", ""},
		{`row.Country == 7`, "refused at 1:13: found no matching overload", ""},
		{`!("1" in row.Tags)`, "refused at 1:7: found no matching overload", ""},
		{`row.Tags == null || row.Tags.all(t, t != "1")`, "refused at 1:39: found no matching overload", ""},
		{`"1" in (row.Tags == null ? [0] : row.Tags)`, "refused at 1:5: found no matching overload", ""},
		{`[null] in row.Tags`, "refused at 1:8: found no matching overload", ""},
		{`row.ID + 1`, "refused at 1:8: the result is int", ""},
		{`row.Doc.a`, "refused at 1:8: the result is dyn", ""},
		{`has(row.Country)`, "refused at 1:4: write row.Country != null", ""},
		{strings.Repeat("true && ", 2000) + "true", "refused", ""},
	} {
		for row, want := range map[*structpb.ListValue]string{full: c.ofFull, nulls: cmp.Or(c.ofNulls, c.ofFull)} {
			if got := evaluate(c.text, row.Values, nil); !strings.HasPrefix(got, want) || strings.Contains(got, "hunter2") {
				t.Errorf("%.80s gives %s, want %s", c.text, got, want)
			}
		}
	}
	if got := evaluate(`old.Country == "DE" && row.Country == null`, nulls.Values, full.Values); got != "true" {
		t.Errorf("with a row before: %s", got)
	}
}

func TestAFilterKnowsOnlyTheRow(t *testing.T) {
	for _, text := range []string{`old.ID == 1`, `op == "update"`} {
		if condition, err := Filter(text); err != nil {
			t.Fatal(err)
		} else if _, err := condition.Bind(columns); err == nil {
			t.Errorf("%s was accepted", text)
		}
	}
}
