package expression

import (
	"errors"
	"regexp"
	"regexp/syntax"
	"strings"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

const (
	// maxSteps bounds the time and the memory that one row may take. A step is one operation,
	// or bytesPerStep bytes that are read or made.
	maxSteps     = 1_000_000
	bytesPerStep = 64
	// maxPatternSize bounds a regular expression, in instructions once its repeats are written out.
	maxPatternSize = 20_000
)

// overCost is the result of work that was not begun. Even if && or || passes over it, the row fails.
var overCost = types.NewErr("the expression passed its cost limit")

// spend pays for work that is about to be done, and reports whether it may be.
func (f *frame) spend(steps int) bool {
	f.steps += steps
	return f.steps <= maxSteps
}

// spendOn pays for reading all of a value, at some steps for each part.
// A list can hold one value many times over, so the walk ends with the budget.
func (f *frame) spendOn(v ref.Val, steps int) bool {
	switch v := v.(type) {
	case types.String:
		return f.spend(steps + len(v)/bytesPerStep)
	case types.Bytes:
		return f.spend(steps + len(v)/bytesPerStep)
	case traits.Iterable:
		members, _ := v.(traits.Mapper)
		for _, e := range elementsOf(v) {
			if !f.spendOn(e, steps) || members != nil && !f.spendOn(members.Get(e), steps) {
				return false
			}
		}
	}
	return f.spend(steps)
}

// spendOnCall pays for a call of a standard function.
func (f *frame) spendOnCall(name string, args []ref.Val) bool {
	steps := 1
	if name == "format" {
		steps = 8 // one double can take 400 digits
	}
	for _, arg := range args {
		if !f.spendOn(arg, steps) {
			return false
		}
	}
	return len(args) < 2 || f.spend(extraSteps(name, args))
}

// extraSteps returns what a function of several arguments costs beyond reading them.
func extraSteps(name string, args []ref.Val) int {
	text := func(i int) string {
		s, _ := args[i].(types.String)
		return string(s)
	}
	switch name {
	case "replace":
		return strings.Count(text(0), text(1)) * len(text(2)) / bytesPerStep
	case "split":
		return strings.Count(text(0), text(1))
	case "indexOf", "lastIndexOf":
		return len(text(0)) * len(text(1)) / (16 * bytesPerStep)
	case "join":
		if l, ok := args[0].(traits.Lister); ok {
			return len(elementsOf(l)) * len(text(1)) / bytesPerStep
		}
	}
	if args[0].Type() == types.TimestampType && strings.HasPrefix(name, "get") {
		return 100 // it loads a time zone
	}
	return 0
}

// pattern is a regular expression, with about the number of its instructions.
type pattern struct {
	*regexp.Regexp
	size int
}

// These errors never quote the pattern, which may come from a row.
var (
	errPattern      = errors.New("the regular expression is not valid")
	errLargePattern = errors.New("the regular expression is too large")
)

func (f *frame) compilePattern(text string) (*pattern, error) {
	if len(text) > maxPatternSize || !f.spend(16*len(text)) { // a class such as \pL takes kilobytes
		return nil, errLargePattern
	}
	tree, err := syntax.Parse(text, syntax.Perl)
	if err != nil {
		return nil, errPattern
	}
	size := patternSize(tree)
	if size > maxPatternSize || !f.spend(4*size) {
		return nil, errLargePattern
	}
	re, err := regexp.Compile(text)
	if err != nil {
		return nil, errPattern
	}
	return &pattern{re, size}, nil
}

func patternSize(re *syntax.Regexp) int {
	size := 1
	if re.Op == syntax.OpLiteral {
		size = len(re.Rune)
	}
	for _, sub := range re.Sub {
		size += patternSize(sub)
	}
	return size * max(1, re.Min, re.Max)
}

// matches is CEL's function of that name. fixed is its pattern, unless that is computed.
func matches(fixed *pattern) function {
	return func(f *frame, args []ref.Val) ref.Val {
		text, isText := args[0].(types.String)
		source, isSource := args[1].(types.String)
		if !isText || !isSource {
			return mismatch()
		}
		re := fixed
		if re == nil {
			var err error
			if re, err = f.compilePattern(string(source)); err != nil {
				return types.WrapErr(err)
			}
		}
		if !f.spend((1 + len(text)) * re.size / bytesPerStep) {
			return overCost
		}
		return types.Bool(re.MatchString(string(text)))
	}
}
