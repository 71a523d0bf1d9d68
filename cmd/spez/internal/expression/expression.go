// Package expression compiles the CEL of the filter and when settings to a poller's conditions.
//
// The CEL library parses an expression, checks its types and supplies its functions. This package evaluates it,
// because a filter needs three things that the library's interpreter lacks: SQL's unknown, exact decimals, and a
// cost that is charged before the work is done.
package expression

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/ext"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller"
)

const (
	// maxLength bounds an expression, and maxMessage what an error says of it. Both are in characters.
	maxLength  = 10_000
	maxMessage = 200
)

// Filter returns the condition of an expression over row. Empty text picks all.
func Filter(text string) (poller.Condition, error) { return expression{text: text}.condition() }

// When returns the condition of an expression over row, old and op. Empty text picks all.
func When(text string) (poller.Condition, error) {
	return expression{text: text, ofChanges: true}.condition()
}

// expression knows no table.
type expression struct {
	text      string
	ofChanges bool
}

func (e expression) condition() (poller.Condition, error) {
	if e.text == "" {
		return poller.Condition{}, nil
	}
	if n := utf8.RuneCountInString(e.text); n > maxLength {
		return poller.Condition{}, fmt.Errorf("at 1:1: it has %d characters, and the most is %d", n, maxLength)
	}
	_, parsed, err := e.parse()
	if err == nil {
		err = checkNesting(parsed)
	}
	return poller.Condition{Text: e.text, Bind: e.bind, Parse: Filter}, err
}

func (e expression) parse() (*cel.Env, *cel.Ast, error) {
	env, err := cel.NewEnv(append(mixedArithmetic(), ext.Strings(), cel.CrossTypeNumericComparisons(true))...)
	if err != nil {
		return nil, nil, err
	}
	parsed, issues := env.Parse(e.text)
	return env, parsed, firstIssue(issues)
}

// bind makes a variable of each row.X and old.X that the expression has, under that whole name.
// Only those columns are then read, and converted only when they are looked at.
func (e expression) bind(columns []avro.Column) (poller.Test, error) {
	env, parsed, err := e.parse()
	if err != nil {
		return poller.Test{}, err
	}
	variables, err := e.variables(parsed, columns)
	if err != nil {
		return poller.Test{}, err
	}
	checked, err := e.check(env, parsed, variables)
	if err != nil {
		return poller.Test{}, err
	}
	p, err := compile(env, checked, variables)
	if err != nil {
		return poller.Test{}, err
	}
	test := poller.Test{Holds: p.holds}
	for _, v := range variables {
		test.Columns = append(test.Columns, v.column.Name)
		test.UsesOld = test.UsesOld || v.old
	}
	return test, nil
}

// variable is a column of the row, or of the row before.
type variable struct {
	name   string
	column avro.Column
	place  int
	old    bool
}

func (e expression) variables(parsed *cel.Ast, columns []avro.Column) (variables []variable, err error) {
	for _, node := range nodesOf(parsed, ast.KindMatcher(ast.SelectKind)) {
		if !isColumn(node) {
			continue
		}
		owner, name := node.AsSelect().Operand().AsIdent(), node.AsSelect().FieldName()
		i := slices.IndexFunc(columns, func(c avro.Column) bool { return strings.EqualFold(c.Name, name) })
		switch {
		case owner == "old" && !e.ofChanges:
			return nil, errorAt(parsed, node.ID(), "a filter is about rows, so it has no old: use when")
		case i < 0:
			return nil, errorAt(parsed, node.ID(), "the table has no column %s", name)
		case node.AsSelect().IsTestOnly():
			return nil, errorAt(parsed, node.ID(), "write %s.%s != null", owner, name)
		}
		v := variable{name: owner + "." + name, column: columns[i], place: i, old: owner == "old"}
		if !slices.Contains(variables, v) {
			variables = append(variables, v)
		}
	}
	return variables, nil
}

// isColumn reports whether a node that is not yet checked is row.X or old.X.
func isColumn(node ast.Expr) bool {
	if node.Kind() != ast.SelectKind {
		return false
	}
	owner := node.AsSelect().Operand().AsIdent()
	return owner == "row" || owner == "old"
}

func nodesOf(tree *cel.Ast, match ast.ExprMatcher) []ast.NavigableExpr {
	return ast.MatchDescendants(ast.NavigateAST(tree.NativeRep()), match)
}

func firstIssue(issues *cel.Issues) error {
	for _, issue := range issues.Errors() {
		message := strings.TrimSuffix(issue.Message, " (in container '')")
		return located(issue.Location.Line(), issue.Location.Column(), message)
	}
	return nil
}

func errorAt(tree *cel.Ast, node int64, format string, args ...any) error {
	at := tree.NativeRep().SourceInfo().GetStartLocation(node)
	return located(at.Line(), at.Column(), fmt.Sprintf(format, args...))
}

func located(line, column int, message string) error {
	if utf8.RuneCountInString(message) > maxMessage {
		message = fmt.Sprintf("%.*s…", maxMessage, message)
	}
	return fmt.Errorf("at %d:%d: %s", max(line, 1), max(column, 0)+1, message)
}
