package hocon

import (
	"fmt"
	"strings"
)

type parser struct {
	file   string
	rest   string // what has not been read
	line   int
	lookup func(string) (string, bool)

	substitutions []substitution
	expanded      int // bytes that variables have added
}

type substitution struct {
	name  string
	value *Value // nil if the variable is optional and left nothing
	line  int
}

func (p *parser) errorf(format string, args ...any) error {
	return &Error{p.file, p.line, fmt.Sprintf(format, args...)}
}

func (p *parser) document() (*Value, error) {
	p.skipLines()
	closer := ""
	if p.take("{") {
		closer = "}"
	}
	root, err := p.object(closer, 0)
	if err != nil {
		return nil, err
	}
	if p.skipLines(); p.rest != "" {
		return nil, p.errorf("unexpected %s after the closing brace", p.next())
	}
	// Full HOCON looks in the file before the environment. Taking the variable
	// where it would take a setting would be a silent misreading.
	for _, s := range p.substitutions {
		if first, _, _ := strings.Cut(s.name, "."); root.Fields[first] == nil {
			continue
		}
		reason := fmt.Sprintf("${%.80s} refers to another setting, and only environment variables are supported: "+
			"write the value out", s.name)
		if s.value == nil {
			return nil, &Error{p.file, s.line, reason}
		}
		s.value.Kind, s.value.Text = Unresolved, reason
	}
	return root, nil
}

// elements calls each for every element up to closer, which is empty for the
// end of the file.
func (p *parser) elements(closer string, each func() error) error {
	opened := p.line
	for {
		p.skipLines()
		switch {
		case closer == "" && p.rest == "", closer != "" && p.take(closer):
			return nil
		case p.rest == "":
			return &Error{p.file, opened, fmt.Sprintf("no %s closes what opens here", closer)}
		}
		if err := each(); err != nil {
			return err
		}
		line := p.line
		p.skipLines()
		atEnd := p.rest == "" || closer != "" && p.at(closer)
		if !p.take(",") && p.line == line && !atEnd {
			return p.errorf("unexpected %s: expected a comma or a new line", p.next())
		}
	}
}

func (p *parser) object(closer string, depth int) (*Value, error) {
	o := newObject(p.line)
	return o, p.elements(closer, func() error { return p.field(o, depth) })
}

func (p *parser) field(o *Value, depth int) error {
	line := p.line
	path, err := p.path()
	if err != nil {
		return err
	}
	p.skipLines()
	switch {
	case p.at("+="):
		return p.errorf("+= is not supported: write the whole list")
	case p.take("="), p.take(":"):
		p.skipSpace()
		// HOCON lets a value start on a later line, so that "a =" swallows the
		// next setting. Allow it only where it cannot be a slip.
		if p.skipLines(); p.line > line && !p.at("{") && !p.at("[") && !p.at(`"`) {
			return &Error{p.file, line, fmt.Sprintf(`%.80s has no value: write "" for an empty one`, strings.Join(path, "."))}
		}
	case p.at("{"):
	case path[0] == "include":
		return &Error{p.file, line, "include is not supported: copy the settings into this file"}
	default:
		return &Error{p.file, line, fmt.Sprintf("expected =, : or { after %.40q", strings.Join(path, "."))}
	}
	v, err := p.value(depth + len(path))
	if err != nil || v == nil {
		return err
	}
	for i := len(path) - 1; i > 0; i-- {
		parent := newObject(line)
		parent.Fields[path[i]] = v
		v = parent
	}
	o.merge(path[0], v)
	return nil
}

func (p *parser) path() (path []string, err error) {
	for {
		var part string
		if p.at(`"`) {
			part, err = p.quoted()
		} else if part, err = p.unquoted("."); err == nil && part == "" {
			err = p.errorf("unexpected %s: expected a key", p.next())
		}
		if err != nil {
			return nil, err
		}
		if path = append(path, part); !p.take(".") {
			return path, nil
		}
	}
}

// value returns nil for an optional variable that is not set.
func (p *parser) value(depth int) (*Value, error) {
	switch {
	case depth > MaxDepth:
		return nil, p.errorf("nested more than %d deep", MaxDepth)
	case p.take("{"):
		return p.object("}", depth)
	case p.take("["):
		list := &Value{Kind: List, Line: p.line}
		return list, p.elements("]", func() error {
			item, err := p.value(depth + 1)
			if item != nil {
				list.Items = append(list.Items, item)
			}
			return err
		})
	}
	return p.text()
}

// text joins the quoted, unquoted and substituted pieces of one value, with the
// spaces between them.
func (p *parser) text() (*Value, error) {
	v := &Value{Kind: Text, Line: p.line}
	if p.atValueEnd() {
		return nil, p.errorf("unexpected %s: expected a value", p.next())
	}
	start, firstSub := p.rest, len(p.substitutions)
	var text strings.Builder
	var defined bool
	for space := ""; !p.atValueEnd(); space = p.skipSpace() {
		piece, ok, err := p.piece(v)
		if err != nil {
			return nil, err
		}
		text.WriteString(space + piece)
		defined = defined || ok
	}
	switch {
	case !defined:
		return nil, nil
	case v.Kind == Unresolved:
	case text.String() == "null" && strings.HasPrefix(start, "null"):
		v.Kind = Null
	default:
		v.Text = text.String()
	}
	for i := firstSub; i < len(p.substitutions); i++ {
		p.substitutions[i].value = v
	}
	return v, nil
}

func (p *parser) piece(v *Value) (text string, defined bool, err error) {
	switch {
	case p.at(`"`):
		text, err = p.quoted()
	case p.take("${"):
		return p.variable(v)
	default:
		if text, err = p.unquoted(""); err == nil && text == "" {
			err = p.errorf("unexpected %s in a value: put the value in double quotes, and each setting on a line of its own", p.next())
		}
	}
	return text, true, err
}

func (p *parser) variable(v *Value) (text string, defined bool, err error) {
	optional := p.take("?")
	p.skipSpace()
	name, err := p.unquoted("")
	if p.skipSpace(); err != nil || name == "" || !p.take("}") {
		return "", false, p.errorf("a substitution must be ${NAME} or ${?NAME}")
	}
	p.substitutions = append(p.substitutions, substitution{name: name, line: p.line})
	text, defined = p.lookup(name)
	if p.expanded += len(text); p.expanded > MaxBytes {
		return "", false, p.errorf("variables add more than 1 MiB to the file")
	}
	if !defined && !optional {
		v.Kind, v.Text = Unresolved, fmt.Sprintf("environment variable %.80s is not set: "+
			"set it, or write ${?%.80[1]s} to make it optional", name)
		defined = true
	}
	return text, defined, nil
}
