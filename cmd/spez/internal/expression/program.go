package expression

import (
	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
)

// program is a compiled expression. It is safe for concurrent use.
type program struct {
	tree  *cel.Ast
	root  node
	slots int
}

// node evaluates one part of an expression. A failure is a [types.Err], which never quotes a value.
type node func(*frame) ref.Val

// frame is the state of one evaluation.
type frame struct {
	op       event.Op
	row, old []*structpb.Value
	// slots has the columns that were looked at so far, and the variables of loops.
	slots []ref.Val
	// stack has the arguments of the calls that are under way.
	stack []ref.Val
	steps int
}

// unread is a column of a deleted row, when only the key of that is known.
var unread = types.NewErr("the row before is not known")

// holds reports whether the expression is true. As in SQL's WHERE, unknown is not.
func (p *program) holds(op event.Op, row, old []*structpb.Value) (bool, error) {
	const usualStack = 4
	values := make([]ref.Val, p.slots+usualStack)
	f := &frame{op: op, row: row, old: old, slots: values[:p.slots], stack: values[p.slots:p.slots]}
	result := p.root(f)
	if !f.spend(0) {
		result = overCost
	}
	if result == unread { // a needless delete does no harm, and a missing one does
		return true, nil
	}
	if _, ok := result.(types.Bool); !ok && !isAbsent(result) && !types.IsError(result) {
		result = mismatch()
	}
	if err, failed := result.(*types.Err); failed {
		return false, errorAt(p.tree, err.NodeID(), "%v", err)
	}
	return result == types.True, nil
}

// read returns the node of a column, which keeps its value in a slot.
func (v variable) read(slot int) node {
	kind := kindOf(v.column)
	return func(f *frame) ref.Val {
		switch {
		case f.slots[slot] != nil:
		case f.op == event.Delete && f.old == nil && !v.column.Key:
			return unread
		case !v.old, f.op == event.Delete && f.old == nil: // a deleted row had the same key
			f.slots[slot] = kind.of(f.row[v.place])
		case f.old == nil:
			return types.NullValue
		default:
			f.slots[slot] = kind.of(f.old[v.place])
		}
		return f.slots[slot]
	}
}

// callNode evaluates some arguments, and then a function of them.
func callNode(id int64, fn function, args []node) node {
	return func(f *frame) ref.Val {
		base := len(f.stack)
		defer func() { f.stack = f.stack[:base] }()
		for _, arg := range args {
			v := arg(f)
			if types.IsError(v) {
				return v
			}
			f.stack = append(f.stack, v)
		}
		return labelled(id, fn(f, f.stack[base:]))
	}
}

// labelled says where an error arose, unless it already does, or is one of those that all evaluations share.
func labelled(id int64, v ref.Val) ref.Val {
	if err, failed := v.(*types.Err); failed && v != overCost && v != unread && v != malformed {
		return types.LabelErrNode(id, err)
	}
	return v
}

// logicNode is || if decisive is true, and && if it is false.
func logicNode(id int64, decisive types.Bool, operands []node) node {
	return func(f *frame) ref.Val {
		var result ref.Val = !decisive
		for i := 0; i < len(operands) && result != decisive; i++ {
			result = combine(decisive, result, operands[i](f))
		}
		return labelled(id, result)
	}
}

// choiceNode is the conditional. Like SQL's CASE, it takes the second branch when the condition is unknown.
func choiceNode(id int64, condition, then, otherwise node) node {
	return func(f *frame) ref.Val {
		switch v := condition(f); {
		case v == types.True:
			return then(f)
		case v == types.False || isAbsent(v):
			return otherwise(f)
		case types.IsError(v):
			return v
		}
		return labelled(id, mismatch())
	}
}
