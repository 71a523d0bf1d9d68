package expression

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/functions"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

// unknown is SQL's: the result of an operation on null, and the value of a key or an index that is not there.
var unknown ref.Val = types.NewUnknown(0, nil)

func isAbsent(v ref.Val) bool { return v == unknown || v == types.NullValue }

func mismatch() ref.Val { return types.NewErr("a value is of another type") }

// A function gets arguments of which none is an error. It may change the slice, and must not keep it.
type function func(f *frame, args []ref.Val) ref.Val

// ofAnyValue has the functions that have a rule of their own for null and unknown.
var ofAnyValue = map[string]function{
	operators.Equals:         func(f *frame, args []ref.Val) ref.Val { return f.equal(args[0], args[1]) },
	operators.NotEquals:      func(f *frame, args []ref.Val) ref.Val { return not(f.equal(args[0], args[1])) },
	operators.In:             func(f *frame, args []ref.Val) ref.Val { return f.in(args[0], args[1]) },
	operators.Index:          func(f *frame, args []ref.Val) ref.Val { return f.member(args[0], args[1]) },
	overloads.TypeConvertDyn: func(_ *frame, args []ref.Val) ref.Val { return args[0] },
	overloads.TypeConvertType: func(_ *frame, args []ref.Val) ref.Val {
		if args[0] == unknown {
			return unknown
		}
		return args[0].ConvertToType(types.TypeType)
	},
}

// functionNamed returns an operator or a function that evaluates all its arguments.
func functionNamed(env *cel.Env, name string) (function, error) {
	if fn := ofAnyValue[name]; fn != nil {
		return fn, nil
	}
	bindings, err := env.Functions()[name].Bindings()
	i := slices.IndexFunc(bindings, func(b *functions.Overload) bool { return b.Operator == name })
	if err != nil || i < 0 {
		return nil, fmt.Errorf("%s is not supported", name)
	}
	fn := standard(bindings[i])
	if holds, ok := orderings[name]; ok {
		fn = ordered(holds, fn)
	}
	if arithmetic[name] != nil {
		fn = calculated(name, fn)
	}
	if convert := ofDecimals[name]; convert != nil {
		fn = converted(convert, fn)
	}
	switch name {
	case operators.Add:
		fn = concatenated(fn)
	case overloads.Size:
		fn = counted(fn)
	}
	return strict(fn), nil
}

// strict makes a function unknown of null and of unknown.
func strict(fn function) function {
	return func(f *frame, args []ref.Val) ref.Val {
		if slices.ContainsFunc(args, isAbsent) {
			return unknown
		}
		return fn(f, args)
	}
}

// standard returns one of the library's functions. Its errors are replaced, since they may quote a value.
func standard(binding *functions.Overload) function {
	return func(f *frame, args []ref.Val) ref.Val {
		if !f.spendOnCall(binding.Operator, args) {
			return overCost
		}
		for i := range args {
			args[i] = rounded(args[i])
		}
		result := invoke(binding, args)
		err, failed := result.(*types.Err)
		switch {
		case !failed:
			return result
		case slices.ContainsFunc(args, hasAbsentElement):
			return unknown
		case strings.HasPrefix(err.Error(), "no such overload"):
			return mismatch()
		}
		return types.NewErr("a value could not be converted or computed")
	}
}

func invoke(binding *functions.Overload, args []ref.Val) ref.Val {
	switch {
	case binding.OperandTrait != 0 && !args[0].Type().HasTrait(binding.OperandTrait):
	case len(args) == 1 && binding.Unary != nil:
		return binding.Unary(args[0])
	case len(args) == 2 && binding.Binary != nil:
		return binding.Binary(args[0], args[1])
	case binding.Function != nil:
		return binding.Function(args...)
	}
	return types.NoSuchOverloadErr()
}

func hasAbsentElement(v ref.Val) bool {
	l, ok := v.(*list)
	return ok && slices.ContainsFunc(l.elements, isAbsent)
}

// concatenated extends + to lists. The library's joins them lazily, which hides their cost.
func concatenated(standard function) function {
	return func(f *frame, args []ref.Val) ref.Val {
		a, aOK := args[0].(traits.Lister)
		b, bOK := args[1].(traits.Lister)
		if !aOK || !bOK {
			return standard(f, args)
		}
		left, right := elementsOf(a), elementsOf(b)
		if !f.spend(len(left) + len(right)) {
			return overCost
		}
		return newList(slices.Concat(left, right))
	}
}

// counted makes the size of a list or a map cost nothing.
func counted(standard function) function {
	return func(f *frame, args []ref.Val) ref.Val {
		switch v := args[0].(type) {
		case traits.Lister:
			return v.Size()
		case traits.Mapper:
			return v.Size()
		}
		return standard(f, args)
	}
}

func not(v ref.Val) ref.Val {
	if b, ok := v.(types.Bool); ok {
		return !b
	}
	return v
}

// equal has null as a value, as SQL's IS NOT DISTINCT FROM does. What is unknown is null, as for IS NULL,
// and whether it is anything else is unknown.
func (f *frame) equal(a, b ref.Val) ref.Val {
	switch {
	case !f.spend(1):
		return overCost
	case a == types.NullValue || b == types.NullValue:
		return types.Bool(isAbsent(a) && isAbsent(b))
	case a == unknown || b == unknown:
		return unknown
	}
	if x, ok := nearest(a); ok {
		y, ok := nearest(b)
		return types.Bool(ok && x == y && f.compareNumbers(a, b, x, y) == 0)
	}
	switch a := a.(type) {
	case traits.Lister:
		if b, ok := b.(traits.Lister); ok && a.Size() == b.Size() {
			return f.allEqual(elementsOf(a), elementsOf(b))
		}
		return types.False
	case traits.Mapper:
		if b, ok := b.(traits.Mapper); ok && a.Size() == b.Size() {
			return f.equalMaps(a, b)
		}
		return types.False
	}
	if !f.spendOn(a, 0) {
		return overCost
	}
	return a.Equal(b)
}

func (f *frame) allEqual(a, b []ref.Val) ref.Val {
	var result ref.Val = types.True
	if !f.spend(len(a)) {
		return overCost
	}
	for i := 0; i < len(a) && result != types.False; i++ {
		result = combine(types.False, result, f.equal(a[i], b[i]))
	}
	return result
}

func (f *frame) equalMaps(a, b traits.Mapper) ref.Val {
	var left, right []ref.Val
	for _, key := range elementsOf(a) {
		value, found := b.Find(key)
		if !f.spendOn(key, 1) || !found {
			f.spend(int(a.Size().(types.Int)))
			return types.False
		}
		left, right = append(left, a.Get(key)), append(right, value)
	}
	return f.allEqual(left, right)
}

func (f *frame) in(v, container ref.Val) ref.Val {
	switch container := container.(type) {
	case traits.Lister:
		var result ref.Val = types.False
		for _, e := range elementsOf(container) {
			if result = combine(types.True, result, f.equal(v, e)); result == types.True || result == overCost {
				break
			}
		}
		return result
	case traits.Mapper:
		if v != unknown {
			return types.Bool(f.member(container, v) != unknown)
		}
	}
	if v == unknown || isAbsent(container) {
		return unknown
	}
	return mismatch()
}

// member returns an element of a list or a map, and unknown if there is none, as SQL's paths into JSON do.
func (f *frame) member(container, key ref.Val) ref.Val {
	if d, ok := key.(*decimal); ok {
		if whole, err := strconv.ParseInt(d.text, 10, 64); err == nil { // a double would round a large ID
			key = types.Int(whole)
		}
	}
	key = rounded(key)
	switch key.(type) {
	case types.String, types.Int, types.Uint, types.Double, types.Bool:
	default:
		return unknown
	}
	if !f.spendOn(key, 0) {
		return overCost
	}
	switch container := container.(type) {
	case traits.Mapper:
		if value, found := container.Find(key); found {
			return value
		}
	case traits.Lister:
		if value := container.Get(key); !types.IsError(value) {
			return value
		}
	}
	return unknown
}

// combine is || if decisive is true, and && if it is false. A decisive operand outweighs an error,
// as CEL has it, and an error outweighs unknown.
func combine(decisive types.Bool, a, b ref.Val) ref.Val {
	if a == decisive || b == decisive {
		return decisive
	}
	var result ref.Val = !decisive
	for _, v := range [...]ref.Val{a, b} {
		switch {
		case types.IsError(v):
			return v
		case isAbsent(v):
			result = unknown
		case v != !decisive:
			return mismatch()
		}
	}
	return result
}
