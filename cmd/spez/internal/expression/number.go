package expression

import (
	"cmp"
	"errors"
	"math"
	"math/big"
	"strconv"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
)

// decimal is an exact number: a NUMERIC, a number in JSON, a literal with a point, or a result of those. To CEL
// it is a double. As in SQL, it is rounded to one only when it meets a FLOAT.
type decimal struct {
	// Double is the nearest one.
	types.Double
	// A number that was read has its text, and one that was computed has its value.
	text  string
	value *big.Rat
}

// parseNumber returns a decimal, or a double for NaN and the infinities.
func parseNumber(text string) ref.Val {
	x, err := strconv.ParseFloat(text, 64)
	switch {
	case err != nil && !errors.Is(err, strconv.ErrRange):
		return malformed
	case err == nil && (math.IsNaN(x) || math.IsInf(x, 0)):
		return types.Double(x)
	}
	return &decimal{Double: types.Double(x), text: text}
}

func newDecimal(value *big.Rat) *decimal {
	x, _ := value.Float64()
	return &decimal{Double: types.Double(x), value: value}
}

// nearest returns the double that is nearest to v, if v is a number.
func nearest(v ref.Val) (float64, bool) {
	switch v := v.(type) {
	case types.Int:
		return float64(v), true
	case types.Uint:
		return float64(v), true
	case types.Double:
		return float64(v), true
	case *decimal:
		return float64(v.Double), true
	}
	return 0, false
}

// exact returns the value of an integer or a decimal, and nil for anything else.
func (f *frame) exact(v ref.Val) (value *big.Rat) {
	switch v := v.(type) {
	case types.Int:
		return new(big.Rat).SetInt64(int64(v))
	case types.Uint:
		return new(big.Rat).SetUint64(uint64(v))
	case *decimal:
		if value = v.value; value == nil {
			value, _ = new(big.Rat).SetString(v.text)
		}
	}
	if value == nil {
		return nil
	}
	size := 4 + (value.Num().BitLen()+value.Denom().BitLen())/512
	if !f.spend(size * size) { // arithmetic on fractions takes quadratic time
		return nil
	}
	return value
}

// compareNumbers orders two numbers, given their nearest doubles, which are not NaN.
func (f *frame) compareNumbers(a, b ref.Val, x, y float64) int {
	if x != y { // rounding keeps order
		return cmp.Compare(x, y)
	}
	if m, ok := a.(types.Int); ok {
		if n, ok := b.(types.Int); ok {
			return cmp.Compare(m, n)
		}
	}
	if p, q := f.exact(a), f.exact(b); p != nil && q != nil {
		return p.Cmp(q)
	}
	return 0
}

// orderings says, for each comparison, whether it holds when the left is less, equal and greater.
var orderings = map[string][3]types.Bool{
	operators.Less:          {true, false, false},
	operators.LessEquals:    {true, true, false},
	operators.Greater:       {false, false, true},
	operators.GreaterEquals: {false, true, true},
}

// ordered extends a comparison to numbers of any two types. As in GoogleSQL, it is false of NaN.
func ordered(holds [3]types.Bool, standard function) function {
	return func(f *frame, args []ref.Val) ref.Val {
		x, xOK := nearest(args[0])
		y, yOK := nearest(args[1])
		switch {
		case !xOK || !yOK:
			return standard(f, args)
		case math.IsNaN(x) || math.IsNaN(y):
			return types.False
		}
		return holds[1+f.compareNumbers(args[0], args[1], x, y)]
	}
}

var arithmetic = map[string]func(z, x, y *big.Rat) *big.Rat{
	operators.Add:      (*big.Rat).Add,
	operators.Subtract: (*big.Rat).Sub,
	operators.Multiply: (*big.Rat).Mul,
	operators.Divide:   (*big.Rat).Quo,
}

// mixedArithmetic declares what [calculated] does with an int and a double.
func mixedArithmetic() (declarations []cel.EnvOption) {
	for name := range arithmetic {
		declarations = append(declarations, cel.Function(name,
			cel.Overload(name+"double_int", []*cel.Type{cel.DoubleType, cel.IntType}, cel.DoubleType),
			cel.Overload(name+"int_double", []*cel.Type{cel.IntType, cel.DoubleType}, cel.DoubleType)))
	}
	return declarations
}

// calculated extends an operator to decimals, and to numbers of two types.
func calculated(name string, standard function) function {
	operate := arithmetic[name]
	return func(f *frame, args []ref.Val) ref.Val {
		x, xOK := nearest(args[0])
		y, yOK := nearest(args[1])
		if !xOK || !yOK || args[0].Type() != types.DoubleType && args[1].Type() != types.DoubleType {
			return standard(f, args)
		}
		p, q := f.exact(args[0]), f.exact(args[1])
		if p == nil || q == nil || name == operators.Divide && q.Sign() == 0 {
			return standard(f, []ref.Val{types.Double(x), types.Double(y)})
		}
		return newDecimal(operate(new(big.Rat), p, q))
	}
}

// ofDecimals has the functions of one argument that would be wrong for a decimal's nearest double.
// Each returns nil to leave a value to the standard function.
var ofDecimals = map[string]func(*big.Rat) ref.Val{
	operators.Negate: func(x *big.Rat) ref.Val { return newDecimal(new(big.Rat).Neg(x)) },
	overloads.TypeConvertInt: func(x *big.Rat) ref.Val {
		if whole := new(big.Int).Quo(x.Num(), x.Denom()); whole.IsInt64() {
			return types.Int(whole.Int64())
		}
		return nil
	},
	overloads.TypeConvertUint: func(x *big.Rat) ref.Val {
		if whole := new(big.Int).Quo(x.Num(), x.Denom()); whole.IsUint64() {
			return types.Uint(whole.Uint64())
		}
		return nil
	},
	overloads.TypeConvertString: func(x *big.Rat) ref.Val {
		if digits, ends := x.FloatPrec(); ends {
			return types.String(x.FloatString(digits))
		}
		return nil
	},
}

func converted(convert func(*big.Rat) ref.Val, standard function) function {
	return func(f *frame, args []ref.Val) ref.Val {
		if _, ok := args[0].(*decimal); !ok {
			return standard(f, args)
		}
		if x := f.exact(args[0]); x != nil {
			if result := convert(x); result != nil {
				return result
			}
		}
		return standard(f, args)
	}
}

// rounded returns a decimal's nearest double, and any other value as it is.
func rounded(v ref.Val) ref.Val {
	if d, ok := v.(*decimal); ok {
		return d.Double
	}
	return v
}
