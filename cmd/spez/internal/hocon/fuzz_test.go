package hocon

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"
)

// FuzzParse checks that a refusal has a place in the file, and that what is accepted
// reads the same as JSON, as Windows saves it, and as encoding/json reads it.
func FuzzParse(f *testing.F) {
	for text := range accepted {
		f.Add(text)
	}
	for _, c := range refused {
		f.Add(c.text[:min(len(c.text), 100)])
	}
	f.Add(`{"a": [-1.5e3, "\ud83d\ude00\/", {}, [], false], "": {"b.c": null}}`)
	f.Fuzz(func(t *testing.T, text string) {
		v, err := parse(text)
		if err != nil {
			e, ok := errors.AsType[*Error](err)
			if !ok || e.Line < 1 || e.Line > 1+strings.Count(text, "\n")+strings.Count(text, "\r") {
				t.Fatalf("bad refusal: %v", err)
			}
			return
		}
		first := render(v)
		if len(first)+2*len(text) > MaxBytes {
			return
		}
		same := []string{first}
		if utf8.ValidString(text) && !strings.ContainsAny(text, "\r\ufeff") {
			same = append(same, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"))
		}
		for _, other := range same {
			if again, err := parse(other); err != nil || render(again) != first {
				t.Fatalf("%q does not read as %s: %v", other, first, err)
			}
		}
		if json.Valid([]byte(text)) {
			decoder := json.NewDecoder(strings.NewReader(text))
			decoder.UseNumber()
			if want := render(fromJSON(decoder)); first != want {
				t.Fatalf("read as %s, and by encoding/json as %s", first, want)
			}
		}
	})
}

// fromJSON reads the next value of valid JSON. A repeated key merges, as in HOCON.
func fromJSON(d *json.Decoder) *Value {
	var v *Value
	switch token, _ := d.Token(); token {
	case nil:
		return &Value{Kind: Null}
	case json.Delim('['):
		for v = (&Value{Kind: List}); d.More(); {
			v.Items = append(v.Items, fromJSON(d))
		}
	case json.Delim('{'):
		for v = newObject(0); d.More(); {
			key, _ := d.Token()
			v.merge(fmt.Sprint(key), fromJSON(d))
		}
	default:
		return &Value{Kind: Text, Text: fmt.Sprint(token)}
	}
	_, _ = d.Token() // the closing bracket
	return v
}
