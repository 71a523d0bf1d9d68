package changerecord

import (
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"
)

// Members calls each for the members of an object, in their order, with values that are
// valid JSON. Empty text and null have no members. After an error, those given count for nothing.
//
// Every changed row passes through here, so it checks and cuts the text in one pass
// and copies nothing. A general parser takes several times as long.
func (j JSON) Members(each func(name string, value JSON)) error {
	if j == "" || j == "null" {
		return nil
	}
	rest, ok := cutMark(string(j), '{')
	if !ok {
		return errMalformed
	}
	for more := !strings.HasPrefix(rest, "}"); more; rest, more = cutMark(rest, ',') {
		var name, value string
		var escaped bool
		if name, rest, escaped = cutString(rest); name == "" {
			return errMalformed
		} else if !escaped {
			name = name[1 : len(name)-1]
		} else if name, ok = unescape(name); !ok {
			return errMalformed
		}
		if rest, ok = cutMark(rest, ':'); !ok {
			return errMalformed
		}
		if value, rest = cutValue(rest); value == "" {
			return errMalformed
		}
		each(name, JSON(value))
	}
	if rest, ok = cutMark(rest, '}'); !ok || rest != "" {
		return errMalformed
	}
	return nil
}

// cutMark cuts a punctuation mark off the start of s, with the space around it.
func cutMark(s string, mark byte) (rest string, found bool) {
	if s = skipSpace(s); s == "" || s[0] != mark {
		return s, false
	}
	return skipSpace(s[1:]), true
}

func skipSpace(s string) string {
	for s != "" && s[0] <= ' ' && (s[0] == ' ' || s[0] == '\n' || s[0] == '\t' || s[0] == '\r') {
		s = s[1:]
	}
	return s
}

// cutString cuts a string, with its quotes, off the start of s. It is empty if there is
// none. Whether its escapes are valid is for the caller to find out.
func cutString(s string) (quoted, rest string, escaped bool) {
	if s == "" || s[0] != '"' {
		return "", s, false
	}
	for i := 1; i < len(s) && s[i] >= ' '; i++ {
		switch s[i] {
		case '"':
			return s[:i+1], s[i+1:], escaped
		case '\\':
			i, escaped = i+1, true
		}
	}
	return "", s, false
}

// cutValue cuts a member's value off the start of s. It is empty unless it is valid.
func cutValue(s string) (value, rest string) {
	value, rest, escaped := cutString(s)
	if value != "" && !escaped {
		return value, rest
	}
	for depth := 0; rest != "" && (depth > 0 || rest[0] > ' ' && rest[0] != ',' && rest[0] != '}'); {
		switch rest[0] {
		case '"':
			if value, rest, _ = cutString(rest); value == "" {
				return "", s
			}
			continue
		case '[', '{':
			depth++
		case ']', '}':
			depth--
		}
		if rest = rest[1:]; depth > maxDepth {
			return "", s
		}
	}
	if value = s[:len(s)-len(rest)]; !gjson.Valid(value) {
		return "", s
	}
	return value, rest
}

// maxDepth bounds the stack that checking a value takes. Spanner's JSON has 80 levels at most.
const maxDepth = 1000

// unescape returns what a quoted string stands for.
func unescape(quoted string) (text string, ok bool) {
	err := json.Unmarshal([]byte(quoted), &text)
	return text, err == nil
}
