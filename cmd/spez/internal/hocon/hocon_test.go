package hocon

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func parse(text string) (*Value, error) {
	return Parse("f", strings.NewReader(text), func(name string) (string, bool) {
		v, ok := map[string]string{"SET": "set", "ODD": "a}\n#b", "BIG": strings.Repeat("x", 1<<10)}[name]
		return v, ok
	})
}

// render writes a value as JSON, with every scalar a string.
func render(v *Value) string {
	quote := func(s string) string { b, _ := json.Marshal(s); return string(b) }
	var parts []string
	switch v.Kind {
	case Null:
		return "null"
	case Text:
		return quote(v.Text)
	case Unresolved:
		return `"?"`
	case List:
		for _, item := range v.Items {
			parts = append(parts, render(item))
		}
		return "[" + strings.Join(parts, ",") + "]"
	}
	for _, key := range slices.Sorted(maps.Keys(v.Fields)) {
		parts = append(parts, quote(key)+":"+render(v.Fields[key]))
	}
	return "{" + strings.Join(parts, ",") + "}"
}

var accepted = map[string]string{
	"":                                     `{}`,
	"# only a comment":                     `{}`,
	"a=1\nb: two, c = \"3\",":              `{"a":"1","b":"two","c":"3"}`,
	`{"a": {"b": [1, true, null]}}`:        `{"a":{"b":["1","true",null]}}`,
	"a\n{\nb=1\n}":                         `{"a":{"b":"1"}}`,
	"a =\n[\n1\n2,\n3,\n]":                 `{"a":["1","2","3"]}`,
	"a.b.c=1\na { b.d=2 }\na.e=3":          `{"a":{"b":{"c":"1","d":"2"},"e":"3"}}`,
	"a.b=1\na=null\na.c=2":                 `{"a":{"c":"2"}}`,
	"a=[1]\na=[2]":                         `{"a":["2"]}`,
	`"a.b".c=1`:                            `{"a.b":{"c":"1"}}`,
	"a=1 # x\nb=2// y\nc=\"#//\"":          `{"a":"1","b":"2","c":"#//"}`,
	"a = 10  seconds \t\nb=x/y.z-1":        `{"a":"10  seconds","b":"x/y.z-1"}`,
	"a=\u00a01\u00a0":                      `{"a":"1"}`,
	`a="\u00e9\t\"", b="null", c=nullable`: `{"a":"é\t\"","b":"null","c":"nullable"}`,
	"a=\"\"\"x\\n\n\"y\"\"\"\"\nb=1":       `{"a":"x\\n\n\"y\"","b":"1"}`,
	"a=${SET}, b=${?SET}\"-\"x, c=${ODD}":  `{"a":"set","b":"set-x","c":"a}\n#b"}`,
	"a=1\na=${?UNSET}\nb=[${?UNSET},2]":    `{"a":"1","b":["2"]}`,
	"a=x${?UNSET}y, b=${UNSET}":            `{"a":"xy","b":"?"}`,
	"a=${UNSET}\na=1":                      `{"a":"1"}`,
	"SET=mine\na=${SET}":                   `{"SET":"mine","a":"?"}`,
	"# caf\xe9\na=1":                       `{"a":"1"}`,
	"include=1":                            `{"include":"1"}`,

	strings.Repeat("a.", MaxDepth-1) + "a=1": strings.Repeat(`{"a":`, MaxDepth) + `"1"` + strings.Repeat("}", MaxDepth),
}

func TestAccepts(t *testing.T) {
	for text, want := range accepted {
		if v, err := parse(text); err != nil {
			t.Errorf("%q: %v", text, err)
		} else if got := render(v); got != want {
			t.Errorf("%q gives %s, want %s", text, got, want)
		}
	}
}

var refused = []struct {
	text   string
	line   int
	reason string
}{
	{"\na {\n b=1\n", 2, "no } closes"},
	{"a=[1,\n2", 1, "no ] closes"},
	{"a=1\n}", 2, "expected a key"},
	{"{a=1}\nb=2", 2, "after the closing brace"},
	{"a=1 b=2", 1, "a line of its own"},
	{"a=[1,,2]", 1, "expected a value"},
	{"a=[1] [2]", 1, "expected a comma"},
	{"a=\nb=2", 1, "a has no value"},
	{"a", 1, "expected =, : or {"},
	{"a..b=1", 1, "expected a key"},
	{"a=gs://bucket", 1, "double quotes"},
	{"a='x'", 1, "straight double quotes"},
	{"a=“x”", 1, "straight double quotes"},
	{"a=\"x\nb=\"y\"", 1, "not closed"},
	{`a="C:\dir"`, 1, "bad escape"},
	{`a="""x`, 1, "closes the text"},
	{"a=\"\"\"\n\n\"\"\"\nb+=1", 4, "+= is not supported"},
	{`include "other.conf"`, 1, "include is not supported"},
	{"a=${X:-1}", 1, "must be ${NAME}"},
	{"a=$X", 1, "double quotes"},
	{"a.b=1\nc=${?a.b}", 2, "refers to another setting"},
	{"\na=\"caf\xe9\"", 2, "not UTF-8"},
	{"a\x00=\x001\x00", 1, "NUL"},
	{"a=" + strings.Repeat("[", 1000), 1, "nested more than 32"},
	{strings.Repeat("a{", 1000), 1, "nested more than 32"},
	{strings.Repeat("a.", MaxDepth) + "a=1", 1, "nested more than 32"},
	{"a=" + strings.Repeat("${BIG}", 1025), 1, "variables add more than 1 MiB"},
	{strings.Repeat("#", MaxBytes+1), 1, "larger than 1 MiB"},
}

func TestRefuses(t *testing.T) {
	for _, c := range refused {
		_, err := parse(c.text)
		if err == nil || !strings.HasPrefix(err.Error(), fmt.Sprintf("f:%d: ", c.line)) || !strings.Contains(err.Error(), c.reason) {
			t.Errorf("%.60q: got %v, want line %d and %q", c.text, err, c.line, c.reason)
		}
	}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	const clean = "# café\na {\n  b = \"é\"\n}\n"
	little, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(clean)
	for _, text := range []string{clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"), little, big} {
		v, err := parse(text)
		if err != nil || render(v) != `{"a":{"b":"é"}}` || v.Fields["a"].Fields["b"].Line != 3 {
			t.Errorf("%s is misread: %v", strconv.Quote(text), err)
		}
	}
}
