package ddl

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func TestRead(t *testing.T) {
	const clean = "-- it's; a comment\nA 'x;\\'--' `y;`; /* ; */ B \"é;\" # ;\n;;C\n"
	want := []string{"A 'x;\\'--' `y;`", `B "é;"`, "C"}
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for name, text := range map[string]string{"clean": clean, "BOM and CRLF": "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), "UTF-16": wide} {
		if got, err := Read(strings.NewReader(text)); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, want)
		}
	}
	for text, cause := range map[string]string{"caf\xe9": "UTF-8", wide[2:]: "UTF-8", strings.Repeat(" ", maxFileBytes+1): "10 MiB"} {
		if _, err := Read(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.10q: got %v, want a word on %s", text, err, cause)
		}
	}
}
