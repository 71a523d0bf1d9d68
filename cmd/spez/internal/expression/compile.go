package expression

import (
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/parser"
)

// compiler turns a checked expression into nodes.
type compiler struct {
	env    *cel.Env
	tree   *cel.Ast
	source []rune
	// scope has the node of each variable, and constants the value of each part that uses none.
	scope     map[string]node
	constants map[int64]ref.Val
	// folding pays for all the constants together.
	folding      frame
	slots, nodes int
	// err is the first fault.
	err error
}

func compile(env *cel.Env, tree *cel.Ast, variables []variable) (*program, error) {
	c := &compiler{
		env: env, tree: tree, source: []rune(tree.Source().Content()), slots: len(variables),
		scope:     map[string]node{"op": func(f *frame) ref.Val { return types.String(f.op) }},
		constants: map[int64]ref.Val{},
	}
	for slot, v := range variables {
		c.scope[v.name] = v.read(slot)
	}
	root := c.compile(tree.NativeRep().Expr())
	return &program{tree: tree, root: root, slots: c.slots}, c.err
}

func (c *compiler) fail(e ast.Expr, why string) node {
	if c.err == nil {
		c.err = errorAt(c.tree, e.ID(), "%s", why)
	}
	return nil
}

func (c *compiler) constant(e ast.Expr, v ref.Val) node {
	if !c.folding.spend(0) {
		v = overCost
	}
	if err, failed := v.(*types.Err); failed {
		return c.fail(e, err.Error())
	}
	c.constants[e.ID()] = v
	return func(*frame) ref.Val { return v }
}

func (c *compiler) compile(e ast.Expr) node {
	c.nodes++
	switch e.Kind() {
	case ast.LiteralKind:
		return c.constant(e, c.literal(e))
	case ast.IdentKind:
		name := strings.TrimPrefix(e.AsIdent(), ".")
		if variable := c.scope[name]; variable != nil {
			return variable
		}
		if value, ok := c.env.CELTypeProvider().FindIdent(name); ok { // the name of a type
			return c.constant(e, value)
		}
	case ast.SelectKind:
		return c.apply(e, selection(e.AsSelect()), e.AsSelect().Operand())
	case ast.ListKind:
		return c.apply(e, listOf, e.AsList().Elements()...)
	case ast.MapKind:
		var parts []ast.Expr
		for _, entry := range e.AsMap().Entries() {
			parts = append(parts, entry.AsMapEntry().Key(), entry.AsMapEntry().Value())
		}
		return c.apply(e, mapOf, parts...)
	case ast.CallKind:
		return c.call(e)
	case ast.ComprehensionKind:
		return c.loop(e)
	}
	return c.fail(e, "this kind of expression is not supported")
}

func (c *compiler) compileAll(parts []ast.Expr) (nodes []node) {
	for _, part := range parts {
		nodes = append(nodes, c.compile(part))
	}
	return nodes
}

var unsignedNumber = regexp.MustCompile(`[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?`)

// literal returns a literal's value. The parser has rounded one with a point, so that is read again.
func (c *compiler) literal(e ast.Expr) ref.Val {
	x, isDouble := e.AsLiteral().(types.Double)
	if !isDouble {
		return e.AsLiteral()
	}
	if x == 0 { // its exponent may be of any size
		return parseNumber("0")
	}
	at, _ := c.tree.NativeRep().SourceInfo().GetOffsetRange(e.ID())
	text := unsignedNumber.FindString(string(c.source[at.Start:]))
	if math.Signbit(float64(x)) {
		text = "-" + text
	}
	number, ok := parseNumber(text).(*decimal)
	if !ok || number.Double != x {
		return types.NewErr("write the number next to its sign")
	}
	number.value = c.folding.exact(number)
	return number
}

// apply returns the node of a function of some parts, which is evaluated now if they are all constant.
func (c *compiler) apply(e ast.Expr, fn function, parts ...ast.Expr) node {
	return c.fold(e, callNode(e.ID(), fn, c.compileAll(parts)), parts)
}

func (c *compiler) fold(e ast.Expr, n node, parts []ast.Expr) node {
	varies := func(part ast.Expr) bool { return c.constants[part.ID()] == nil }
	if c.err != nil || slices.ContainsFunc(parts, varies) {
		return n
	}
	return c.constant(e, n(&c.folding))
}

func (c *compiler) call(e ast.Expr) node {
	call := e.AsCall()
	name, parts := call.FunctionName(), call.Args()
	if call.IsMemberFunction() {
		parts = append([]ast.Expr{call.Target()}, parts...)
	}
	args := c.compileAll(parts)
	switch {
	case name == operators.LogicalAnd || name == operators.LogicalOr:
		return logicNode(e.ID(), name == operators.LogicalOr, args)
	case name == operators.Conditional:
		return choiceNode(e.ID(), args[0], args[1], args[2])
	case name == operators.NotStrictlyFalse:
		return func(f *frame) ref.Val { return types.Bool(args[0](f) != types.False) }
	case name == operators.Add && parts[0].AsIdent() == parser.HiddenAccumulatorName && parts[1].Kind() == ast.ListKind:
		return callNode(e.ID(), accumulate, args)
	case name == overloads.Matches:
		return callNode(e.ID(), strict(matches(c.pattern(parts[1]))), args)
	}
	fn, err := functionNamed(c.env, name)
	if err != nil {
		return c.fail(e, err.Error())
	}
	return c.fold(e, callNode(e.ID(), fn, args), parts)
}

// pattern compiles a regular expression, if it is constant.
func (c *compiler) pattern(e ast.Expr) *pattern {
	text, ok := c.constants[e.ID()].(types.String)
	if !ok {
		return nil
	}
	re, err := c.folding.compilePattern(string(text))
	if err != nil {
		c.fail(e, err.Error())
	}
	return re
}

// loop compiles what the parser makes of all, exists, exists_one, filter and map.
func (c *compiler) loop(e ast.Expr) node {
	loop := e.AsComprehension()
	over, initial := c.compile(loop.IterRange()), c.compile(loop.AccuInit())

	outer, element, sum := c.scope, c.slots, c.slots+1
	c.slots += 2
	c.scope = maps.Clone(outer)
	c.scope[loop.IterVar()] = func(f *frame) ref.Val { return f.slots[element] }
	c.scope[loop.AccuVar()] = func(f *frame) ref.Val { return f.slots[sum] }
	goesOn, result := c.compile(loop.LoopCondition()), c.compile(loop.Result())
	before := c.nodes
	step := c.compile(loop.LoopStep())
	steps := c.nodes - before
	c.scope = outer

	return callNode(e.ID(), strict(func(f *frame, args []ref.Val) ref.Val {
		container, ok := args[0].(traits.Iterable)
		if !ok {
			return mismatch()
		}
		elements := elementsOf(container)
		if _, free := container.(*list); !free && !f.spend(len(elements)) {
			return overCost
		}
		f.slots[sum] = initial(f)
		for i := 0; i < len(elements) && goesOn(f) == types.True; i++ {
			if !f.spend(steps) {
				return overCost
			}
			f.slots[element] = elements[i]
			f.slots[sum] = step(f)
		}
		return result(f)
	}), []node{over})
}

// accumulate appends to the list that a loop is building, which nothing else refers to.
func accumulate(_ *frame, args []ref.Val) ref.Val {
	return newList(append(args[0].(*list).elements, args[1].(*list).elements...))
}

// selection returns the function of x.name, or of has(x.name).
func selection(s ast.SelectExpr) function {
	var name ref.Val = types.String(s.FieldName())
	if s.IsTestOnly() {
		return func(f *frame, args []ref.Val) ref.Val { return types.Bool(f.member(args[0], name) != unknown) }
	}
	return func(f *frame, args []ref.Val) ref.Val { return f.member(args[0], name) }
}

func listOf(_ *frame, elements []ref.Val) ref.Val {
	return newList(slices.Clip(slices.Clone(elements)))
}

// mapOf makes a map of keys and values, which come in turn.
func mapOf(f *frame, parts []ref.Val) ref.Val {
	if !f.spend(8) {
		return overCost
	}
	members := make(map[ref.Val]ref.Val, len(parts)/2)
	for entry := range slices.Chunk(parts, 2) {
		switch key := rounded(entry[0]); key.(type) {
		case types.String, types.Int, types.Uint, types.Double, types.Bool:
			f.spendOn(key, 0)
			members[key] = entry[1]
		case types.Null:
			return unknown
		default:
			return mismatch()
		}
	}
	return newMap(members)
}
