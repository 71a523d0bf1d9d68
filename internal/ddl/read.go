package ddl

import (
	"errors"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxFileBytes = 10 << 20 // the most that Spanner takes in a request

// lexeme matches a semicolon, and whatever can hide one: quotes and comments.
var lexeme = regexp.MustCompile(`(?s)'''.*?'''|""".*?"""|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|` + "`[^`]*`" + `|--[^\n]*|#[^\n]*|/\*.*?\*/|;`)

// Read splits a file into its statements, and drops the comments, which
// Spanner's API does not take. The text is UTF-8, or UTF-16 with a byte order mark.
func Read(r io.Reader) ([]string, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), maxFileBytes+1))
	switch {
	case err != nil:
		return nil, err
	case len(text) > maxFileBytes:
		return nil, errors.New("the file is over 10 MiB")
	case slices.Contains(text, 0) || !utf8.Valid(text):
		return nil, errors.New("the file is not UTF-8 text: save it as UTF-8")
	}
	marked := lexeme.ReplaceAllStringFunc(string(text), func(s string) string {
		switch s[0] {
		case ';':
			return "\x00"
		case '-', '#', '/':
			return " "
		}
		return s
	})
	var statements []string
	for s := range strings.SplitSeq(marked, "\x00") {
		if s = strings.TrimSpace(s); s != "" {
			statements = append(statements, s)
		}
	}
	return statements, nil
}
