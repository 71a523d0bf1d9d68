package tableplan

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
)

// Join says which rows of an embedded table belong to a row of the outer one.
type Join struct {
	// Name is the field's. Path tells the join from all others in the document, and changes with its columns.
	Name, Path   string
	Outer, Inner *Plan
	equality
	// Many is set unless an outer row has one inner row at most.
	Many bool
	// Down finds inner rows by the joining values, and Up finds outer rows.
	Down, Up Access
}

// equality pairs the columns of two tables.
type equality struct {
	OuterColumns, InnerColumns []string
	// NullMatches is set for interleaved tables, where a child belongs to a parent whose key has a NULL.
	NullMatches bool
}

// Access is a way to find a table's rows by some of its columns.
type Access struct {
	// Index is nil for the primary key. Either begins with those columns.
	Index *catalog.Index
	// Order has, for each of those leading columns, its place among the joining ones.
	Order []int
	// Whole is set if they are the whole primary key.
	Whole bool
}

// join finds how an embed's table is joined to an outer one.
func (b *documentPlanner) join(outer *Plan, e Embed) (*Join, error) {
	j, inner := &Join{Name: e.Name, Outer: outer}, b.tables[catalog.Fold(e.Table)]
	refuse := func(format string, args ...any) (*Join, error) {
		return nil, b.root.misfit("embed "+e.Name, format, args...)
	}
	ways := b.equalities(outer.Info, inner)
	if len(e.On) > 0 {
		named, fault := namedEquality(outer.Info, inner, e.On)
		if fault != "" {
			return refuse("%s: correct `on`, where each entry is a column of %s and then one of %s", fault, outer.Info.Name, inner.Name)
		}
		named.NullMatches = slices.ContainsFunc(ways, func(w equality) bool { return w.NullMatches && w.String() == named.String() })
		ways = []equality{named}
	}
	switch {
	case len(ways) == 0:
		return refuse("neither interleaving nor a foreign key joins %s to %s: name the columns, as in on { %[1]sColumn = %[2]sColumn }",
			outer.Info.Name, inner.Name)
	case len(ways) > 1:
		return refuse("%s and %s are joined in several ways: choose one of %s", outer.Info.Name, inner.Name, ways)
	}
	j.equality, j.Many = ways[0], !isUnique(inner, ways[0].InnerColumns)
	if j.Path = e.Name + " " + j.String(); outer.Join != nil {
		j.Path = outer.Join.Path + " " + j.Path
	}
	var found bool
	if j.Down, found = access(inner, j.InnerColumns); !found {
		return refuse("the rows to embed cannot be found without an index: %s", indexDDL(b.d, inner, j.InnerColumns))
	}
	if j.Up, found = access(outer.Info, j.OuterColumns); !found {
		return refuse("when a row of %s changes, those that embed it cannot be found without an index: %s",
			inner.Name, indexDDL(b.d, outer.Info, j.OuterColumns))
	}
	return j, nil
}

// String spells the equality as the settings would.
func (e equality) String() string {
	pairs := make([]string, len(e.OuterColumns))
	for i := range pairs {
		pairs[i] = e.OuterColumns[i] + " = " + e.InnerColumns[i]
	}
	slices.Sort(pairs)
	return "on { " + strings.Join(pairs, ", ") + " }"
}

// equalities returns the ways in which the schema joins two tables.
func (b *documentPlanner) equalities(outer, inner *catalog.Table) (ways []equality) {
	add := func(way equality) {
		if !slices.ContainsFunc(ways, func(w equality) bool { return w.String() == way.String() }) {
			ways = append(ways, way)
		}
	}
	outerID, innerID := catalog.Fold(outer.Name), catalog.Fold(inner.Name)
	if inner.Parent == outerID || outer.Parent == innerID { // a child's key begins with its parent's
		n := min(len(outer.Key), len(inner.Key))
		add(equality{keyColumns(outer.Key[:n]), keyColumns(inner.Key[:n]), true})
	}
	for _, r := range b.references {
		switch {
		case r.Table == outerID && r.Target == innerID:
			add(equality{OuterColumns: r.Columns, InnerColumns: r.Referenced})
		case r.Table == innerID && r.Target == outerID:
			add(equality{OuterColumns: r.Referenced, InnerColumns: r.Columns})
		}
	}
	return ways
}

// namedEquality returns the equality that the settings name, or what is wrong with it.
func namedEquality(outer, inner *catalog.Table, on map[string]string) (e equality, fault string) {
	for _, name := range slices.Sorted(maps.Keys(on)) {
		ours, hasOurs := outer.Column(name)
		theirs, hasTheirs := inner.Column(on[name])
		switch {
		case !hasOurs:
			return e, fmt.Sprintf("%s has no column %.130s", outer.Name, name)
		case !hasTheirs:
			return e, fmt.Sprintf("%s has no column %.130s", inner.Name, on[name])
		case Family(ours.Type) != Family(theirs.Type):
			return e, fmt.Sprintf("%s is %s, and %s is %s", ours.Name, ours.Type, theirs.Name, theirs.Type)
		case slices.Contains(e.OuterColumns, ours.Name) || slices.Contains(e.InnerColumns, theirs.Name):
			return e, "a column is named twice"
		}
		e.OuterColumns, e.InnerColumns = append(e.OuterColumns, ours.Name), append(e.InnerColumns, theirs.Name)
	}
	return e, ""
}

// isUnique reports whether no two rows of a table can agree in some columns.
func isUnique(t *catalog.Table, columns []string) bool {
	among := func(key []catalog.KeyPart) bool {
		return !slices.ContainsFunc(key, func(k catalog.KeyPart) bool { return !slices.Contains(columns, k.Column) })
	}
	return among(t.Key) || slices.ContainsFunc(t.Indexes, func(i catalog.Index) bool {
		return i.Unique && !i.Partial && among(i.Key)
	})
}

// access returns the best way to find a table's rows by some columns, if it has any.
func access(t *catalog.Table, columns []string) (best Access, found bool) {
	order := func(key []catalog.KeyPart) (places []int) {
		for _, k := range key[:min(len(key), len(columns))] {
			places = append(places, slices.Index(columns, k.Column))
		}
		if len(places) < len(columns) || slices.Contains(places, -1) {
			return nil
		}
		return places
	}
	if places := order(t.Key); places != nil || len(columns) == 0 {
		return Access{Order: places, Whole: len(places) == len(t.Key)}, true
	}
	for i, index := range t.Indexes {
		// NULL joins nothing, so an index may lack the rows that have it in those columns, but no others.
		hidesRows := index.Partial || index.Filtered && len(index.Key) > len(columns)
		if places := order(index.Key); places != nil && !hidesRows && (!found || len(index.Key) < len(best.Index.Key)) {
			best, found = Access{Index: &t.Indexes[i], Order: places}, true
		}
	}
	return best, found
}

func indexDDL(d dialect.Dialect, t *catalog.Table, columns []string) string {
	quoted := make([]string, len(columns))
	for i, name := range columns {
		quoted[i] = d.Quote(name)
	}
	return fmt.Sprintf("CREATE INDEX %s ON %s (%s)",
		indexName(d, t, "_by_"+strings.Join(columns, "_")), d.Quote(t.Name), strings.Join(quoted, ", "))
}

// indexName returns the quoted name for a new index of a table.
func indexName(d dialect.Dialect, t *catalog.Table, suffix string) string {
	name := t.Name + suffix
	if d == dialect.PostgreSQL {
		name = name[strings.IndexByte(name, '.')+1:] // it takes its table's schema
	}
	return d.Quote(name)
}
