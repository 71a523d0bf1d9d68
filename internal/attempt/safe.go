package attempt

import (
	"errors"
	"fmt"
	"reflect"
)

// maxCauses is more than any honest error wraps. One that wraps itself would be searched for ever.
const maxCauses = 1000

// Safe returns err if its text and its causes can be read, and otherwise an error that says so. A nil pointer
// of a handler's own error type, for one, panics in whatever looks at it.
func Safe(err error) (safe error) {
	if err == nil {
		return nil
	}
	text := fmt.Sprintf("the handler returned a %T that is nil or cannot be read", err)
	defer func() {
		if recover() != nil {
			safe = errors.New(text)
		}
	}()
	text = err.Error()
	causes := []error{err}
	for i := 0; i < len(causes); i++ {
		switch e := causes[i].(type) { //nolint:errorlint // this is the walk that errors.Is makes
		case interface{ Unwrap() error }:
			causes = append(causes, e.Unwrap())
		case interface{ Unwrap() []error }:
			causes = append(causes, e.Unwrap()...)
		}
		if i > maxCauses {
			return errors.New(text)
		}
	}
	_, _ = errors.Is(err, ErrExited), errors.As(err, new(*reflect.ValueError)) // these call its own Is and As
	return err
}

// describe prints what a handler has panicked with. Of a map, a slice or a struct it gives only the type,
// since printing one that contains itself overflows the stack, and it may hold a payload.
func describe(v any) string {
	switch v := v.(type) {
	case error:
		return Safe(v).Error()
	case fmt.Stringer:
		return Safe(stringerError{v}).Error()
	}
	if kind := reflect.ValueOf(v).Kind(); kind <= reflect.Complex128 || kind == reflect.String {
		return fmt.Sprint(v)
	}
	return fmt.Sprintf("a %T", v)
}

type stringerError struct{ fmt.Stringer }

func (e stringerError) Error() string { return e.String() }
