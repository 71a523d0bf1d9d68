// Package rowdecode puts an encoded row into a Go struct or map, by a plan made
// once for each pair of schema and type. Its errors never quote a value.
package rowdecode

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/cache"
)

var (
	plans   cache.Cache[planKey, *plan]
	buffers = sync.Pool{New: func() any { return new([]avro.Value) }}
)

type planKey struct {
	schema *avro.Schema
	dst    reflect.Type
}

// plan fills one Go type from the rows of one schema.
type plan struct {
	steps []step
	isMap bool
}

type step struct {
	column int // or -1 for a field that has none
	name   string
	field  []int
	set    setter
	// nullable is false for a field in which NULL would look like a value.
	nullable bool
	label    string // for errors
}

var mapType = reflect.TypeFor[map[string]any]()

// Check returns an error unless e's data is one whole row of s.
func Check(s *avro.Schema, e *event.Event) error {
	return withValues(s, e, func([]avro.Value) error { return nil })
}

// Decode stores e's row in dst, a pointer to a struct or to a map[string]any.
// The result shares no memory with e.
func Decode(s *avro.Schema, e *event.Event, dst any) error {
	ptr := reflect.ValueOf(dst)
	if ptr.Kind() != reflect.Pointer || ptr.IsNil() {
		return fmt.Errorf("a row decodes into a pointer to a struct or a map[string]any, not into %T", dst)
	}
	to := ptr.Elem()
	p, err := planFor(s, to.Type())
	if err != nil {
		return err
	}
	return withValues(s, e, func(row []avro.Value) error { return p.fill(to, row, e.Op == event.Delete) })
}

// Columns returns the places of the columns that a struct type's fields take. Each field must have one.
func Columns(cols []avro.Column, t reflect.Type) (places []int, err error) {
	p, err := newPlan(cols, t)
	if err != nil {
		return nil, err
	}
	for _, s := range p.steps {
		if s.column < 0 {
			return nil, fmt.Errorf("there is no column %s", s.name)
		}
		places = append(places, s.column)
	}
	return places, nil
}

func withValues(s *avro.Schema, e *event.Event, use func([]avro.Value) error) error {
	buf := buffers.Get().(*[]avro.Value)
	defer buffers.Put(buf)
	row, err := s.Values(*buf, e.Format, e.Data)
	if err != nil {
		return err
	}
	*buf = row
	defer clear(row) // the pool must not keep the data alive
	return use(row)
}

func (p *plan) fillMap(to reflect.Value, row []avro.Value) error {
	m := make(map[string]any, len(row))
	var value any
	slot := reflect.ValueOf(&value).Elem()
	for _, s := range p.steps {
		if err := assign(s.set, slot, &row[s.column], true); err != nil {
			return fmt.Errorf("%s: %w", s.label, err)
		}
		m[s.name] = value
	}
	to.Set(reflect.ValueOf(m))
	return nil
}

// fill lets any field take NULL from a delete, which has only its key.
func (p *plan) fill(to reflect.Value, row []avro.Value, deleted bool) error {
	if p.isMap {
		return p.fillMap(to, row)
	}
	for i := range p.steps {
		s := &p.steps[i]
		field := to
		for _, index := range s.field {
			if field.Kind() == reflect.Pointer { // to an embedded struct
				if field.IsNil() {
					field.Set(reflect.New(field.Type().Elem()))
				}
				field = field.Elem()
			}
			field = field.Field(index)
		}
		if s.column < 0 {
			field.SetZero() // so that a reused struct keeps nothing of another row
		} else if err := assign(s.set, field, &row[s.column], s.nullable || deleted); err != nil {
			return fmt.Errorf("%s: %w", s.label, err)
		}
	}
	return nil
}

func planFor(s *avro.Schema, t reflect.Type) (*plan, error) {
	key := planKey{s, t}
	if p := plans.Get(key); p != nil {
		return p, nil
	}
	p, err := newPlan(s.Columns(), t)
	if err != nil {
		return nil, err
	}
	plans.Put(key, p, len(s.String()))
	return p, nil
}

func newPlan(cols []avro.Column, t reflect.Type) (*plan, error) {
	p := &plan{isMap: t.Kind() == reflect.Map && mapType.AssignableTo(t)}
	if p.isMap {
		for i, c := range cols {
			p.steps = append(p.steps, step{column: i, name: c.Name, set: setterFor(sourceOf(c), t.Elem()), label: "column " + c.Name})
		}
		return p, nil
	}
	if t.Kind() != reflect.Struct {
		return nil, fmt.Errorf("a row decodes into a struct or a map[string]any, not into %s", t)
	}
	if err := p.addFields(cols, t, nil, []reflect.Type{t}); err != nil {
		return nil, err
	}
	// As in Go, a field hides deeper ones of its name.
	slices.SortStableFunc(p.steps, func(a, b step) int { return cmp.Compare(len(a.field), len(b.field)) })
	depth := make(map[string]int)
	var visible []step
	for _, s := range p.steps {
		switch name := strings.ToLower(s.name); depth[name] {
		case 0:
			depth[name], visible = len(s.field), append(visible, s)
		case len(s.field):
			return nil, fmt.Errorf("%s has two fields for column %s", t, s.name)
		}
	}
	p.steps = visible
	return p, nil
}

// addFields adds a step for each field of t, which lies at path inside the types of within.
func (p *plan) addFields(cols []avro.Column, t reflect.Type, path []int, within []reflect.Type) error {
	for f := range t.Fields() {
		tag, _, _ := strings.Cut(f.Tag.Get("spanner"), ";") // the client's options follow the name
		if tag == "->" {
			tag = ""
		}
		index, inner := slices.Concat(path, f.Index), f.Type
		if inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		name := cmp.Or(tag, f.Name)
		column := slices.IndexFunc(cols, func(c avro.Column) bool { return strings.EqualFold(c.Name, name) })
		embedded := f.Anonymous && tag == "" && inner.Kind() == reflect.Struct
		switch {
		case tag == "-", embedded && slices.Contains(within, inner), !embedded && !f.IsExported():
		case embedded && !f.IsExported() && inner != f.Type:
			return fmt.Errorf("%s embeds a pointer to the unexported %s, which cannot be set", t, inner)
		case embedded:
			if err := p.addFields(cols, inner, index, append(within, inner)); err != nil {
				return err
			}
		case column < 0:
			p.steps = append(p.steps, step{column: -1, name: name, field: index})
		default:
			c := cols[column]
			sqlType := c.Type
			if c.Fields() != nil {
				sqlType = "embedded"
			}
			p.steps = append(p.steps, step{
				column: column, name: name, field: index, set: setterFor(sourceOf(c), f.Type), nullable: holdsNull(f.Type),
				label: fmt.Sprintf("column %s (%s) into field %s (%s)", c.Name, sqlType, f.Name, f.Type),
			})
		}
	}
	return nil
}
