// Package brief bounds a message for a person. Any error may quote its input,
// and input may be of any size, so the bound is applied where messages leave the process.
package brief

import (
	"regexp"
	"strings"
)

const (
	maxWord    = 400
	maxMessage = 4000
)

var (
	word     = regexp.MustCompile(`\S+`)
	password = regexp.MustCompile(`(://[^\s/:@]*:)[^\s@]+@`)
)

// Message returns text with the middle cut out of it if it is long, and out of each long word.
// Both ends stay, since an error begins with its subject and ends with its fix. A URL loses its password.
func Message(text string) string {
	text = word.ReplaceAllStringFunc(cut(text, maxMessage), func(w string) string { return cut(w, maxWord) })
	return password.ReplaceAllString(text, "${1}PASSWORD@")
}

func cut(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit/2]+"[...]"+text[len(text)-limit/2:], "")
}
