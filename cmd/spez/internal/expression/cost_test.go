package expression

import (
	"runtime"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/structpb"
)

func largeRow() []*structpb.Value {
	tags := make([]any, 50_000)
	for i := range tags {
		tags[i] = "1"
	}
	row, _ := structpb.NewList([]any{
		"1", "DE", "1.5", 1.0, true, "2026-01-02T03:04:05Z", nil, `"` + strings.Repeat("a", 1<<20) + `"`, tags, "AQI=",
		strings.Repeat("a", 1<<20),
	})
	return row.Values
}

// Without its guard, each of these takes minutes or gigabytes. Time is capped by the test's own, and by the
// bytes allocated, which do not vary with the machine's load. So this test runs alone.
func TestCostlyExpressionsEndQuickly(t *testing.T) {
	const (
		tooCostly = "rejected at 1:1: the expression passed its cost limit"
		maxBytes  = 200 << 20
	)
	times, row := strings.Repeat, largeRow()
	shared := "[dyn(row.ID)]" + times(".map(x, dyn([x, x, x, x]))", 30)
	for _, c := range []struct{ text, want string }{
		{"[[row.ID]]" + times(".map(x,x+x)", 40) + ".exists(x, 7 in x)", tooCostly},
		{"[row.Country]" + times(".map(x,x+x)", 40) + ".size() > 0 || true", tooCostly},
		{"[row.Price]" + times(".map(x,x*x)", 40) + "[0] > 0", tooCostly},
		{shared + ".exists(x, x == x)", tooCostly},
		{`"%s".format(` + shared + `) == ""`, tooCostly},
		{times("[0,1,2,3,4,5,6,7,8,9].all(x, ", 10) + "row.ID != -x" + times(")", 10), tooCostly},
		{`row.Secret.replace("", row.Secret) == ""`, tooCostly},
		{`row.Secret.split("a", 1000).size() > 0`, tooCostly},
		{`row.Tags.map(t, "").join(row.Secret) == ""`, tooCostly},
		{`row.Secret.indexOf(row.Secret.substring(500000) + "b") > 0`, tooCostly},
		{`row.Secret.matches("(a|aa){1000}b")`, tooCostly},
		{`row.Tags.all(t, row.Doc.endsWith("a"))`, tooCostly},
		{`row.Tags.all(t, !(7 in row.Tags))`, tooCostly},
		{`row.Country.matches(row.Secret)`, "rejected at 1:20: the regular expression is too large"},

		{"[1]" + times(".map(x,{x:x})", 14) + ".size() > 0", "refused at 1:12: the key of a map must be"},
		{"[1]" + times(".map(x,[[[[[[[[x]]]]]]]])", 200) + ".size() > 0", "refused"},
		{`row.Country.matches("` + times("a{1000}", 1000) + `")`, "refused at 1:21: the regular expression is too large"},
		{times("(", 4000) + "true" + times(")", 4000), "refused"},
		{times("[1,", 3000), "refused"},
		{"row." + times("A", 9000) + " == 1", "refused at 1:4: the table has no column AAA"},
		{"1 '" + times("A", 9000) + "'", "refused at 1:3: Syntax error"},
		{times("true && ", 4<<20), "refused at 1:1: it has 33554432 characters"},

		// Large is not costly.
		{`row.Secret.contains("aa") && row.Secret.matches("^a+$") && row.Secret.indexOf("a") == 0`, "true"},
		{`row.Tags.filter(t, t == 1).size() == size(row.Tags) && !(7 in row.Tags)`, "true"},
		{`row.ID in [` + times("1234, ", 1500) + "1]", "true"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := evaluate(c.text, row, nil)
		runtime.ReadMemStats(&after)
		if !strings.HasPrefix(got, c.want) || len(got) > 2*maxMessage {
			t.Errorf("%.80s gives %.500s, want %s", c.text, got, c.want)
		}
		if bytes := after.TotalAlloc - before.TotalAlloc; bytes > maxBytes {
			t.Errorf("%.80s allocated %d MiB", c.text, bytes>>20)
		}
	}
}
