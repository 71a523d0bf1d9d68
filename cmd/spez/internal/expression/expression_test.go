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
	{Name: "ID", Type: "INT64", Key: true}, {Name: "Country", Type: "character varying"}, {Name: "Price", Type: "NUMERIC"}, {Name: "Rate", Type: "FLOAT64"},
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
		{`row.Price > 10`, "true", "false"},
		{`row.Price != null && row.Price > 10`, "true", "false"},
		{`row.Rate == row.Rate`, "false", "true"},
		{`row.Paid`, "true", "false"},
		{`row.At != null && row.At > timestamp("2026-01-02T03:04:05Z") && row.Day >= "2026-01-01"`, "true", "false"},
		{`row.Doc != null && row.Doc.a[0] == 1 && row.Doc.n == null && has(row.Doc.a)`, "true", "false"},
		{`row.Tags != null && 1 in row.Tags && row.Tags[1] == null`, "true", "false"},
		{`row.Doc != null && row.Doc.tenant == 1234567890123456790 && row.Doc.a[0] * 1.5 > 1`, "true", "false"},
		{`row.Doc.tenant in {1234567890123456790: true} && !(row.Doc.tenant in {1234567890123456768: true})`, "true", "false"},
		{`row.Doc != null && row.Doc.tenant == 1234567890123456789`, "false", "false"},
		{`row.Tags != null && size(row.Tags) > 1 && row.Tags.exists(t, t == 1) && row.Tags != [1, 2]`, "true", "false"},
		{`null != row.Tags && null in row.Tags && row.Tags == [1, null] && (row.Paid ? row.Tags : null) != null`, "true", "false"},
		{`row.Blob == b"\x01\x02" && row.Country.lowerAscii().matches("^d")`, "true", "false"},
		{`op == "update" && old.Country == null`, "true", "true"},

		{`row.Tags.filter(t, t > 0).map(t, t * 2) + [3] == [2, 3] && row.Tags.exists_one(t, t == 1)`, "true", "false"},
		{`row.Doc.all(k, k in row.Doc) && {"DE": [1]}[row.Country] == row.Doc.a && row.Doc != {"a": 1}`, "true", "false"},
		{`type(row.Doc.a[0]) == double && type(row.Doc.n) == null_type && type(row.Tags) == list`, "true", "false"},
		{`"%.2f %s".format([row.Price, row.Country]) == "10.50 DE" && row.At.getHours("+01:00") == 4`, "true", "false"},
		{`strings.quote(row.Day.split("-").join("/")) == '"2026/01/02"' && row.Day.matches(row.Day)`, "true", "false"},

		// What is unknown is neither true nor false.
		{`!(row.Price > 100)`, "true", "false"},
		{`!row.Paid`, "false", "false"},
		{`row.Price > 100 || row.Secret != "x"`, "true", "true"},
		{`!(row.Price > 100 && row.Secret == "x")`, "true", "true"},
		{`!(row.Price > 100 || row.Secret == "x")`, "true", "false"},
		{`row.ID + 1 != 5`, "true", "false"},
		{`!row.Country.startsWith("F") && !(7 in row.Tags) && size(row.Blob) < 9`, "true", "false"},
		{`row.Price > 10 ? row.Paid : row.Paid == null`, "true", "true"},
		{`row.Doc.kind == "gift" || row.Doc.kind != "gift" || !(row.Doc.kind in ["gift"])`, "false", "false"},
		{`row.Doc.kind == null && row.Doc.a[3] == null && row.Doc.a.b.c == null && row.ID + 1 != 0`, "true", "false"},
		{`row.Doc.kind != null || has(row.Doc.kind.x) || row.Doc[row.Secret] == 1`, "false", "false"},
		{`1 in [row.Doc.kind, row.Doc.a[0]]`, "true", "false"},
		{`!(2 in [row.Doc.kind, row.Doc.a[0]])`, "false", "false"},
		{`row.Tags.exists(t, t > 0)`, "true", "false"},
		{`row.Tags.all(t, t > 0) || !row.Tags.all(t, t > 0)`, "false", "false"},
		{`!(row.Rate > 0) && !(row.Rate <= 0)`, "true", "false"},

		{`int(row.Secret) > 0`, "rejected at 1:4: a value could not", "false"},
		{`timestamp(row.Secret) > row.At`, "rejected", "false"},
		{`row.Doc.a > 1`, "rejected at 1:11: a value is of another type", "false"},
		{`row.Day.matches(row.Secret + "(")`, "rejected at 1:16: the regular expression is not valid", "false"},
		{`int(row.Secret) > 0 || row.Paid`, "true", "false"},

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
		{`row.Price == "10.5"`, "refused at 1:11: row.Price is a number, and does not go with string", ""},
		{`row.At > timestamp("today")`, "refused at 1:19: a value could not", ""},
		{`row.Country.matches("(")`, "refused at 1:21: the regular expression is not valid", ""},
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

func TestNumericIsExact(t *testing.T) {
	for _, c := range []struct{ price, text string }{
		{"100000000.000000001", `row.Price > 100000000 && row.Price != 100000000 && 100000000.0 < row.Price`},
		{"99999999.999999999", `!(row.Price >= 100000000) && int(row.Price) == 99999999`},
		{"100000000.000000001", `row.Price == 100000000.000000001 && row.Price < 100000000.000000002`},
		{"-100000000.000000001", `"é" != "" && row.Price == -100000000.000000001 && -row.Price > 1e8`},
		{"100000000.000000001", `!(row.Price in [100000000.0, 7.0]) && [row.Price] != [100000000]`},
		{"100000000.000000001", `string(row.Price) == "100000000.000000001" && double(row.Price) == 1e8`},
		{"0.1", `row.Price * 3 == 0.3 && row.Price + 0.2 == 0.3 && row.Price / 3 * 3 == row.Price`},
		{"0.1", `row.Price == row.Rate && row.Rate == 0.1 && row.Rate * 3.0 != 0.3`},
		{"9007199254740993", `row.Price == row.ID && row.Price - 1 < row.ID && row.Price == row.Doc.n`},
		{"1" + strings.Repeat("0", 400), `row.Price + 1 > row.Price`},
		{"NaN", `!(row.Price > 0) && !(row.Price * 2 <= 0)`},
	} {
		row, _ := structpb.NewList([]any{
			"9007199254740993", nil, c.price, 0.1, nil, nil, nil, `{"n":9007199254740993}`, nil, nil, nil,
		})
		if got := evaluate(c.text, row.Values, nil); got != "true" {
			t.Errorf("for %.30s, %s gives %s", c.price, c.text, got)
		}
	}
}

func TestADeleteWhoseRowIsNotKnownIsSentUnlessNoRowWouldBe(t *testing.T) {
	key, _ := structpb.NewList(append([]any{"7"}, make([]any, len(columns)-1)...))
	for text, want := range map[string]bool{
		`row.Price > 1`:                   true,
		`row.Country == "DE"`:             true,
		`old.Country != null`:             true,
		`op == "delete" && old.ID == 7`:   true,
		`op != "delete" && row.Price > 1`: false,
		`row.Price > 1 && row.ID == 8`:    false,
	} {
		condition, _ := When(text)
		test, err := condition.Bind(columns)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := test.Holds(event.Delete, key.Values, nil); got != want || err != nil {
			t.Errorf("%s gives %v, %v", text, got, err)
		}
	}
}
