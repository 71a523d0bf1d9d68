package document

import (
	"context"
	"iter"
	"slices"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/rowkey"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Tuple is some of a row's values. A key is in the order of the primary key, and a link in that of a join's columns.
type Tuple []*structpb.Value

// Key is equal for equal tuples. Package rowkey decodes it.
func (t Tuple) Key() string {
	var key []byte
	for _, v := range t {
		key = rowkey.Append(key, v)
	}
	return string(key)
}

// KeyOf returns the key of a row that has the plan's columns.
func KeyOf(p *tableplan.Plan, row []*structpb.Value) Tuple {
	return picker(p, p.KeyColumns()).pick(row)
}

// RowOf returns a row of the plan's columns that has a key, and NULL in all others.
func RowOf(p *tableplan.Plan, key Tuple) []*structpb.Value {
	row := slices.Repeat([]*structpb.Value{null}, len(p.Columns))
	for n, i := range picker(p, p.KeyColumns()) {
		row[i] = key[n]
	}
	return row
}

// places picks some values out of a row.
type places []int

func picker(p *tableplan.Plan, columns []string) places { return placesIn(p.Columns, columns) }

// placesIn has -1 for a column that is not among all.
func placesIn(all, columns []string) places {
	at := make(places, len(columns))
	for n, name := range columns {
		at[n] = slices.Index(all, name)
	}
	return at
}

func (at places) pick(row []*structpb.Value) Tuple {
	t := make(Tuple, len(at))
	for n, i := range at {
		t[n] = row[i]
	}
	return t
}

// Set gathers distinct tuples. The zero value is empty.
type Set struct {
	Tuples []Tuple
	has    map[string]bool
}

// Add adds a tuple, unless the set has it.
func (s *Set) Add(t Tuple) {
	if s.has == nil {
		s.has = map[string]bool{}
	}
	if key := t.Key(); !s.has[key] {
		s.Tuples, s.has[key] = append(s.Tuples, t), true
	}
}

// addLink adds a join's values, unless they join nothing.
func (s *Set) addLink(j *tableplan.Join, link Tuple) {
	isNull := func(v *structpb.Value) bool { return v.AsInterface() == nil }
	if j.NullMatches || !slices.ContainsFunc(link, isNull) {
		s.Add(link)
	}
}

func keySet(keys []Tuple) spanner.KeySet {
	set := make([]spanner.Key, len(keys))
	for i, key := range keys {
		set[i] = rowkey.Spanner(key)
	}
	return spanner.KeySetFromKeys(set...)
}

// accessSet returns the keys, of a table or of its index, that begin with any of some links.
func accessSet(a tableplan.Access, links []Tuple) spanner.KeySet {
	sets := make([]spanner.KeySet, len(links))
	for i, link := range links {
		key := rowkey.Spanner(places(a.Order).pick(link))
		if sets[i] = key; !a.Whole {
			sets[i] = key.AsPrefix()
		}
	}
	return spanner.KeySets(sets...)
}

func (r Reader) request() reading.Request {
	return reading.Request{Tag: "spez-document", Priority: r.Plan.Table.Catalog.Priority}
}

// find reads the keys of a table's rows that have any of some links, up to a limit if that is not zero.
func (r Reader) find(p *tableplan.Plan, a tableplan.Access, links []Tuple, limit int) reading.Opener {
	options := spanner.ReadOptions{Limit: limit}
	if a.Index != nil {
		options.Index = a.Index.Name
	}
	return r.request().Read(p.Info.Name, accessSet(a, links), p.KeyColumns(), options)
}

// rows yields the values of a read's rows, which the caller may keep.
func (r Reader) rows(ctx context.Context, open reading.Opener) iter.Seq2[[]*structpb.Value, error] {
	cat := r.Plan.Table.Catalog
	return func(yield func([]*structpb.Value, error) bool) {
		for row, err := range reading.All(ctx, cat.Client.Single().WithTimestampBound(catalog.Bound(r.At)), open, cat.Timeout) {
			if err != nil {
				yield(nil, err)
				return
			}
			if !yield(reading.Values(make([]*structpb.Value, 0, row.Size()), row), nil) {
				return
			}
		}
	}
}

// collect returns all the rows of a read that is known to be small.
func (r Reader) collect(ctx context.Context, open reading.Opener) (all []Tuple, err error) {
	for row, err := range r.rows(ctx, open) {
		if err != nil {
			return nil, err
		}
		all = append(all, row)
	}
	return all, nil
}
