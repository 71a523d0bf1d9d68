package expression

import (
	"slices"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
)

// maxNesting bounds the nodes that make a type out of another.
const maxNesting = 64

// checkNesting refuses an expression whose types could take the checker long. Each list, map or call of type can
// make a type one deeper, and a map whose key is computed can make it twice as large.
func checkNesting(parsed *cel.Ast) error {
	nesting := 0
	for _, node := range nodesOf(parsed, ast.AllMatcher()) {
		if node.Kind() == ast.MapKind {
			for _, entry := range node.AsMap().Entries() {
				if key := entry.AsMapEntry().Key(); key.Kind() != ast.LiteralKind && !isColumn(key) {
					return errorAt(parsed, key.ID(), "the key of a map must be a literal or a column")
				}
			}
		}
		wraps := node.Kind() == ast.ListKind || node.Kind() == ast.MapKind || node.AsCall().FunctionName() == "type"
		computed := func(child ast.NavigableExpr) bool { return child.Kind() != ast.LiteralKind }
		if wraps && slices.ContainsFunc(node.Children(), computed) {
			nesting++
		}
		if nesting > maxNesting {
			return errorAt(parsed, node.ID(), "it builds over %d lists and maps of computed values", maxNesting)
		}
	}
	return nil
}

// check returns the expression with its types, or its first fault.
func (e expression) check(env *cel.Env, parsed *cel.Ast, variables []variable) (*cel.Ast, error) {
	var declarations []cel.EnvOption
	if e.ofChanges {
		declarations = append(declarations, cel.Variable("op", cel.StringType))
	}
	for _, v := range variables {
		declarations = append(declarations, cel.Variable(v.name, kindOf(v.column).declared))
	}
	checked, err := checkWith(env, parsed, declarations)
	if err != nil {
		return nil, err
	}
	if result := checked.OutputType(); result.Kind() != types.BoolKind {
		return nil, errorAt(checked, checked.NativeRep().Expr().ID(),
			"the result is %s, and must be true or false: compare it with something", cel.FormatCELType(result))
	}
	if err := checkNumerics(checked, variables); err != nil {
		return nil, err
	}
	return checked, e.checkElements(variables)
}

func checkWith(env *cel.Env, parsed *cel.Ast, declarations []cel.EnvOption) (*cel.Ast, error) {
	env, err := env.Extend(declarations...)
	if err != nil {
		return nil, err
	}
	checked, issues := env.Check(parsed)
	return checked, firstIssue(issues)
}

// checkNumerics refuses to use a NUMERIC with anything but numbers. The checker cannot, since it has such a
// column as dyn so that it goes with an int as well as with a double.
func checkNumerics(checked *cel.Ast, variables []variable) error {
	for _, node := range nodesOf(checked, ast.KindMatcher(ast.IdentKind)) {
		i := slices.IndexFunc(variables, func(v variable) bool { return v.name == node.AsIdent() })
		if i < 0 {
			continue
		}
		base, array := variables[i].column.Base()
		call, _ := node.Parent()
		if base != "NUMERIC" || array || call == nil || call.Kind() != ast.CallKind ||
			call.AsCall().FunctionName() == operators.Conditional {
			continue
		}
		for _, operand := range call.Children() {
			if !takesNumbers(operand.Type()) {
				return errorAt(checked, call.ID(), "%s is a number, and does not go with %s",
					node.AsIdent(), cel.FormatCELType(operand.Type()))
			}
		}
	}
	return nil
}

func takesNumbers(t *types.Type) bool {
	switch t.Kind() {
	case types.IntKind, types.UintKind, types.DoubleKind, types.NullTypeKind, types.DynKind:
		return true
	case types.ListKind, types.MapKind:
		return takesNumbers(t.Parameters()[0])
	}
	return false
}

// checkElements refuses to look in an array for a value of another type, which would never be
// found. The first check cannot, since it has arrays as dyn so that they may be null. This one
// gives arrays their real types, and has null as dyn instead.
func (e expression) checkElements(variables []variable) error {
	env, parsed, err := e.parse()
	if err != nil {
		return err
	}
	declarations := []cel.EnvOption{cel.Variable("op", cel.StringType), cel.Variable("null", cel.DynType)}
	for _, v := range variables {
		declarations = append(declarations, cel.Variable(v.name, strictType(v.column)))
	}
	ast.PostOrderVisit(parsed.NativeRep().Expr(), ast.NewExprVisitor(func(node ast.Expr) {
		if node.Kind() == ast.LiteralKind && node.AsLiteral() == types.NullValue {
			node.SetKindCase(ast.NewExprFactory().NewIdent(node.ID(), "null"))
		}
	}))
	_, err = checkWith(env, parsed, declarations)
	return err
}
