package hocon

import (
	"encoding/json"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// reserved are the characters that HOCON forbids outside quotes.
const reserved = "$\"{}[]:=,+#`^?!@*&\\"

func isSpace(r rune) bool { return r != '\n' && (unicode.IsSpace(r) || r == '\ufeff') }

func (p *parser) at(prefix string) bool { return strings.HasPrefix(p.rest, prefix) }

func (p *parser) take(prefix string) (ok bool) {
	p.rest, ok = strings.CutPrefix(p.rest, prefix)
	return ok
}

// cut consumes and returns the next n bytes.
func (p *parser) cut(n int) string {
	s := p.rest[:n]
	p.rest = p.rest[n:]
	p.line += strings.Count(s, "\n")
	return s
}

// next describes what comes next, for a message.
func (p *parser) next() string {
	if p.rest == "" {
		return "end of file"
	}
	r, _ := utf8.DecodeRuneInString(p.rest)
	return strconv.QuoteRune(r)
}

func (p *parser) atComment() bool { return p.at("#") || p.at("//") }

func (p *parser) atValueEnd() bool {
	return p.rest == "" || p.atComment() || strings.IndexByte("\n,}]", p.rest[0]) >= 0
}

// skipSpace consumes and returns the spaces before the next thing on this line.
func (p *parser) skipSpace() string {
	return p.cut(len(p.rest) - len(strings.TrimLeftFunc(p.rest, isSpace)))
}

// skipLines consumes spaces, comments and line ends.
func (p *parser) skipLines() {
	for {
		if p.skipSpace(); p.atComment() {
			comment, _, _ := strings.Cut(p.rest, "\n")
			p.cut(len(comment))
		}
		if !p.at("\n") {
			return
		}
		p.cut(1)
	}
}

// unquoted consumes a run of ordinary characters, up to any of stop.
func (p *parser) unquoted(stop string) (string, error) {
	n := len(p.rest)
	for i, r := range p.rest {
		if unicode.IsSpace(r) || isSpace(r) || strings.ContainsRune(reserved, r) || strings.ContainsRune(stop, r) || strings.HasPrefix(p.rest[i:], "//") {
			n = i
			break
		}
	}
	s := p.cut(n)
	// HOCON would keep these as part of the text, which nobody means.
	if strings.ContainsAny(s, "'‘’“”„«»") {
		return "", p.errorf(`only straight double quotes (") quote text`)
	}
	return s, p.checkEncoding(s)
}

func (p *parser) quoted() (string, error) {
	if p.at(`"""`) {
		return p.tripleQuoted()
	}
	for i := 1; i < len(p.rest) && p.rest[i] != '\n'; i++ {
		switch p.rest[i] {
		case '\\':
			i++
		case '"':
			var s string
			if json.Unmarshal([]byte(p.rest[:i+1]), &s) != nil {
				return "", p.errorf(`quoted text holds a control character or a bad escape: write \\ for a backslash and \t for a tab`)
			}
			p.cut(i + 1)
			return s, p.checkEncoding(s)
		}
	}
	return "", p.errorf("the quote is not closed on this line")
}

func (p *parser) tripleQuoted() (string, error) {
	const mark = `"""`
	body, after, ok := strings.Cut(p.rest[len(mark):], mark)
	if !ok {
		return "", p.errorf("no %s closes the text that opens here", mark)
	}
	extra := len(after) - len(strings.TrimLeft(after, `"`)) // these belong to the text
	s := p.cut(len(body) + extra + 2*len(mark))
	return s[len(mark) : len(s)-len(mark)], p.checkEncoding(s)
}

// checkEncoding refuses text in which decoding replaced a byte. Comments are
// not checked: nothing depends on them.
func (p *parser) checkEncoding(s string) error {
	if strings.ContainsRune(s, utf8.RuneError) {
		return p.errorf("the text is not UTF-8: save the file as UTF-8")
	}
	return nil
}
