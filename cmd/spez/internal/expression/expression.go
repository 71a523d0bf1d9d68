// Package expression compiles the CEL of the filter and when settings to a poller's conditions.
package expression

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/ext"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
)

const (
	// maxLength bounds an expression, in characters.
	maxLength = 10_000
	// costLimit bounds the work on one row, in CEL's units of about one operation.
	costLimit = 1_000_000
)

// Filter returns the condition of an expression over row. Empty text picks all.
func Filter(text string) (poller.Condition, error) { return parse(text, false) }

// When returns the condition of an expression over row, old and op. Empty text picks all.
func When(text string) (poller.Condition, error) { return parse(text, true) }

// expression is parsed, and knows no table.
type expression struct {
	text      string
	ofChanges bool
}

func parse(text string, ofChanges bool) (poller.Condition, error) {
	if text == "" {
		return poller.Condition{}, nil
	}
	e := expression{text, ofChanges}
	_, _, err := e.parse()
	return poller.Condition{Text: text, Bind: e.bind}, err
}

func (e expression) parse() (*cel.Env, *cel.Ast, error) {
	env, err := cel.NewEnv(ext.Strings(), cel.CrossTypeNumericComparisons(true), cel.ParserExpressionSizeLimit(maxLength))
	if err != nil {
		return nil, nil, err
	}
	parsed, issues := env.Parse(e.text)
	return env, parsed, firstIssue(issues)
}

func firstIssue(issues *cel.Issues) error {
	for _, issue := range issues.Errors() {
		return fmt.Errorf("at %d:%d: %s", issue.Location.Line(), issue.Location.Column()+1, strings.TrimSuffix(issue.Message, " (in container '')"))
	}
	return nil
}

func errorAt(tree *cel.Ast, node int64, format string, args ...any) error {
	at := tree.NativeRep().SourceInfo().GetStartLocation(node)
	return fmt.Errorf("at %d:%d: %s", max(at.Line(), 1), max(at.Column(), 0)+1, fmt.Sprintf(format, args...))
}

// bind declares each row.X and old.X that the expression has as a variable of that whole
// name. Only those columns are then read, and converted only when they are looked at.
func (e expression) bind(columns []avro.Column) (test poller.Test, err error) {
	env, parsed, err := e.parse()
	if err != nil {
		return test, err
	}
	var declarations []cel.EnvOption
	if e.ofChanges {
		declarations = append(declarations, cel.Variable("op", cel.StringType))
	}
	variables, options := map[string]variable{}, []cel.ProgramOption{cel.EvalOptions(cel.OptOptimize)}
	for _, node := range ast.MatchDescendants(ast.NavigateAST(parsed.NativeRep()), ast.AllMatcher()) {
		// Counting makes every operation slower, and only a loop or a search can cost much more than its input's length.
		if node.Kind() == ast.ComprehensionKind || node.Kind() == ast.CallKind && slices.Contains([]string{"matches", "replace"}, node.AsCall().FunctionName()) {
			options = append(options, cel.CostLimit(costLimit))
		}
		if node.Kind() != ast.SelectKind {
			continue
		}
		owner, name := node.AsSelect().Operand().AsIdent(), node.AsSelect().FieldName()
		i := slices.IndexFunc(columns, func(c avro.Column) bool { return strings.EqualFold(c.Name, name) })
		switch {
		case owner != "row" && owner != "old":
			continue
		case owner == "old" && !e.ofChanges:
			return test, errorAt(parsed, node.ID(), "a filter is about rows, so it has no old: use when")
		case i < 0:
			return test, errorAt(parsed, node.ID(), "the table has no column %s", name)
		case node.AsSelect().IsTestOnly():
			return test, errorAt(parsed, node.ID(), "write %s.%s != null", owner, name)
		}
		v := variable{place: i, old: owner == "old", kind: kindOf(columns[i])}
		variables[owner+"."+name], declarations = v, append(declarations, cel.Variable(owner+"."+name, v.kind.declared))
		test.Columns, test.UsesOld = append(test.Columns, columns[i].Name), test.UsesOld || v.old
	}
	if env, err = env.Extend(declarations...); err != nil {
		return test, err
	}
	checked, issues := env.Check(parsed)
	if err := firstIssue(issues); err != nil {
		return test, err
	} else if result := checked.OutputType(); result.Kind() != types.BoolKind {
		return test, errorAt(checked, checked.NativeRep().Expr().ID(), "the result is %s, and must be true or false: compare it with something", cel.FormatCELType(result))
	}
	if err := e.checkElements(variables, columns); err != nil {
		return test, err
	}
	program, err := env.Program(checked, options...)
	test.Holds = func(op event.Op, row, old []*structpb.Value) (bool, error) {
		result, _, err := program.Eval(&activation{variables, op, row, old})
		if holds, ok := result.(types.Bool); ok && err == nil {
			return bool(holds), nil
		}
		return false, failure(checked, err)
	}
	return test, err
}

// checkElements refuses to look in an array for a value of another type, which would never be
// found. The first check cannot, since it has arrays as dyn so that they may be null. This one
// gives arrays their real types, and has null as dyn instead.
func (e expression) checkElements(variables map[string]variable, columns []avro.Column) error {
	env, parsed, err := e.parse()
	declarations := []cel.EnvOption{cel.Variable("op", cel.StringType), cel.Variable("null", cel.DynType)}
	for name, v := range variables {
		declarations = append(declarations, cel.Variable(name, strictType(columns[v.place])))
	}
	if err == nil {
		env, err = env.Extend(declarations...)
	}
	if err != nil {
		return err
	}
	ast.PostOrderVisit(parsed.NativeRep().Expr(), ast.NewExprVisitor(func(node ast.Expr) {
		if node.Kind() == ast.LiteralKind && node.AsLiteral() == types.NullValue {
			node.SetKindCase(ast.NewExprFactory().NewIdent(node.ID(), "null"))
		}
	}))
	_, issues := env.Check(parsed)
	return firstIssue(issues)
}

// failure says where and how an evaluation failed. CEL's own message may quote a value.
func failure(tree *cel.Ast, err error) error {
	node, what := tree.NativeRep().Expr().ID(), "a value could not be converted or computed"
	if e, ok := errors.AsType[*types.Err](err); ok {
		node = e.NodeID()
	}
	switch message := fmt.Sprint(err); {
	case err == nil, strings.HasPrefix(message, "no such overload"):
		what = "a value is NULL, or of another type: test for null first"
	case strings.HasPrefix(message, "no such key"), strings.HasPrefix(message, "index out of"):
		what = "a key or an index is not there"
	case strings.HasPrefix(message, "operation cancelled"):
		what = "the expression passed its cost limit"
	}
	return errorAt(tree, node, "%s", what)
}
