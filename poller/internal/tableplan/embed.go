package tableplan

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"iter"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
)

// Embed is what a user has said about a table whose rows go into another's, which are then documents.
type Embed struct {
	Name, Table            string
	On                     map[string]string
	Include, Exclude, Hash []string
	Filter                 Condition
	Embed                  []Embed
}

// eachEmbed calls do for some embeds and all within them, with the names that lead to each.
func eachEmbed(embeds []Embed, path string, do func(path string, e Embed)) {
	for _, e := range embeds {
		do(path+e.Name, e)
		eachEmbed(e.Embed, path+e.Name+".", do)
	}
}

// embedText is equal for equal embeds, and empty for none.
func (s *Shaping) embedText() (text string) {
	eachEmbed(s.Embed, "", func(path string, e Embed) {
		text += fmt.Sprintf("%q %q %q %q %q %q %q", path, catalog.Fold(e.Table), e.On,
			Folded(e.Include), Folded(e.Exclude), Folded(e.Hash), e.Filter.Text)
	})
	return text
}

// Hashed returns the hashed columns in lower case, an embedded one after the names that lead to it.
func (s *Shaping) Hashed() []string {
	all := slices.Clone(s.Hash)
	eachEmbed(s.Embed, "", func(path string, e Embed) {
		for _, name := range e.Hash {
			all = append(all, path+"."+name)
		}
	})
	return Folded(all)
}

// DocumentTables returns the IDs of the tables that make up the table's documents, or nil if it embeds none.
func (t *Table) DocumentTables() (ids []string) {
	eachEmbed(t.Embed, "", func(_ string, e Embed) { ids = append(ids, catalog.Fold(e.Table)) })
	if ids == nil {
		return nil
	}
	return Folded(append(ids, t.ID))
}

// KeepsSeconds reports whether the table's documents must be the source's as of each whole second.
func (t *Table) KeepsSeconds() bool { return t.Embed != nil && t.Target.Atomic }

// SetReshaped says when the table's documents took their present form in place of another.
func (t *Table) SetReshaped(at time.Time) { t.reshaped.Store(&at) }

// ReshapedAfter reports whether the table's documents had another form at a time. That version of
// the schema may look like today's, and yet have a hidden column under the name of one that is sent.
func (t *Table) ReshapedAfter(at time.Time) bool {
	reshaped := t.reshaped.Load()
	return reshaped != nil && reshaped.After(at)
}

// Parts yields the plan, and then those of all that it embeds.
func (p *Plan) Parts() iter.Seq[*Plan] {
	return func(yield func(*Plan) bool) {
		for parts := []*Plan{p}; len(parts) > 0 && yield(parts[0]); parts = parts[1:] {
			for _, j := range parts[0].Embeds {
				parts = append(parts, j.Inner)
			}
		}
	}
}

// documentSchema is all that the catalog says of a document's tables.
type documentSchema struct {
	tables     map[string]*catalog.Table
	references []catalog.Reference
}

// documentPlanner plans a table that embeds others.
type documentPlanner struct {
	documentSchema
	root *Table
	d    dialect.Dialect
	at   time.Time
}

// planDocument is [Table.PlanFor] for a table that embeds others.
func (t *Table) planDocument(ctx context.Context, at time.Time) (_ *Plan, err error) {
	if !t.Streaming {
		return nil, problem.Fatal("set changeStream, and run `spez setup`",
			"table %s embeds others, and a scan would not notice when their rows change", t.Name)
	}
	b := documentPlanner{root: t, at: at}
	if b.tables, err = t.Catalog.Tables(ctx, at, t.DocumentTables()...); err != nil {
		return nil, err
	}
	if b.references, err = t.Catalog.References(ctx, at, b.tables); err != nil {
		return nil, err
	}
	if old := t.Plan(); old != nil && reflect.DeepEqual(old.sources, b.documentSchema) {
		return old, nil
	}
	if b.d, err = t.Catalog.Dialect(ctx); err != nil {
		return nil, err
	}
	p, err := b.plan(ctx, t, nil)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(p.checkHashed(), p.checkHidden(at)); err != nil {
		return nil, err
	}
	text := t.embedText() + p.Schema.Name() + t.HashKey.ID
	for part := range p.Parts() {
		for _, j := range part.Embeds {
			text += fmt.Sprint(j.OuterColumns, j.InnerColumns)
		}
	}
	p.sources, p.Document = b.documentSchema, fmt.Sprintf("%.8x", sha256.Sum256([]byte(text)))
	return p, nil
}

// plan plans one table of a document. via joins it to the outer table, and is nil for the root.
func (b *documentPlanner) plan(ctx context.Context, t *Table, via *Join) (*Plan, error) {
	info := b.tables[t.ID]
	if err := cmp.Or(t.checkReadable(info), b.checkLists(t, info)); err != nil {
		return nil, err
	}
	p := &Plan{Dialect: b.d, Info: info, Timestamp: -1, Join: via}
	for _, e := range t.Embed {
		inner := b.embedded(e)
		if err := inner.checkReadable(b.tables[inner.ID]); err != nil {
			return nil, err
		}
		j, err := b.join(p, e)
		if err != nil {
			return nil, err
		}
		if j.Inner, err = b.plan(ctx, inner, j); err != nil {
			return nil, err
		}
		p.Embeds = append(p.Embeds, j)
	}
	if err := t.fill(ctx, p, b.at); err != nil {
		return nil, err
	}
	for _, j := range p.Embeds {
		if err := j.checkName(); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// embedded returns the table that an embed names, with its settings.
func (b *documentPlanner) embedded(e Embed) *Table {
	s := Settings{Name: e.Table, Include: e.Include, Exclude: e.Exclude, Streaming: true}
	s.Filter, s.Hash, s.HashKey, s.Embed = e.Filter, e.Hash, b.root.HashKey, e.Embed
	return New(s, nil, b.root.Catalog)
}

// checkLists refuses, at the start, a list of an embedded table's columns with a name that it lacks.
func (b *documentPlanner) checkLists(t *Table, info *catalog.Table) error {
	if t == b.root || b.root.Plan() != nil || info == nil {
		return nil
	}
	for _, name := range t.Unmatched(info) {
		return t.misfit("embed", "the table has no column %s: correct the list of columns to include or exclude", name)
	}
	return nil
}

// inDocument reports whether the plan is of a document, or of a part of one.
func (p *Plan) inDocument() bool { return p.Join != nil || p.Embeds != nil }

// joinColumns returns the columns by which the plan's rows are joined to others.
func (p *Plan) joinColumns() (names []string) {
	if p.Join != nil {
		names = slices.Clone(p.Join.InnerColumns)
	}
	for _, j := range p.Embeds {
		names = append(names, j.OuterColumns...)
	}
	return names
}

// embedColumns returns the fields that hold the embedded rows.
func (p *Plan) embedColumns() (columns []avro.Column) {
	for _, j := range p.Embeds {
		columns = append(columns, avro.Struct(j.Name, j.Inner.Schema.Columns(), j.Many))
	}
	return columns
}

// follows reports whether a document can keep up with a column. It is read by key, which a column that
// queries compute cannot be, and the stream must tell of every change to it.
func (p *Plan) follows(c catalog.Column) bool {
	return !c.Virtual && !slices.ContainsFunc(sources(p.Info, c), func(source catalog.Column) bool {
		return source.Expression == "" && !p.Info.Recorded(source)
	})
}

// DependsOn reports whether a write to a column can change any of some columns.
func (p *Plan) DependsOn(columns []string, written string) bool {
	return slices.ContainsFunc(columns, func(name string) bool {
		c, _ := p.Info.Column(name)
		return slices.ContainsFunc(sources(p.Info, c), func(source catalog.Column) bool { return source.Name == written })
	})
}

// Prior returns the columns, beyond the key, whose values before a change say which documents held the row.
// For an embedded table they are those that join it. For the root, they decide whether and where a delete goes.
func (p *Plan) Prior() (names []string) {
	var wanted []string
	if p.Join != nil {
		wanted = p.Join.InnerColumns
	} else if s := p.shaper; s != nil {
		wanted = slices.Concat(s.filter.Columns, s.formerColumns(), p.Table.copied())
	}
	for _, c := range p.Read {
		if !c.Key && ContainsFold(wanted, c.Name) {
			names = append(names, c.Name)
		}
	}
	return names
}

// KeyColumns returns the columns of the primary key, in its order.
func (p *Plan) KeyColumns() []string { return keyColumns(p.Info.Key) }

func keyColumns(key []catalog.KeyPart) (names []string) {
	for _, k := range key {
		names = append(names, k.Column)
	}
	return names
}

func (j *Join) checkName() error {
	for _, c := range j.Outer.Read {
		if strings.EqualFold(c.Name, j.Name) && !slices.Contains(j.Outer.Unsent, c.Name) {
			return j.Outer.Table.misfit("embed "+j.Name, "the table has a column of that name: give the embed another")
		}
	}
	return nil
}

// checkHashed refuses to send a column in the clear if any chain of joins makes it equal to a hashed one.
func (p *Plan) checkHashed() error {
	type column struct {
		part *Plan
		name string
	}
	equals := map[column][]column{}
	var hashed []column
	for part := range p.Parts() {
		for _, j := range part.Embeds {
			for i := range j.OuterColumns {
				outer, inner := column{part, j.OuterColumns[i]}, column{j.Inner, j.InnerColumns[i]}
				equals[outer], equals[inner] = append(equals[outer], inner), append(equals[inner], outer)
			}
		}
		for _, name := range part.Columns {
			if ContainsFold(part.Table.Hash, name) {
				hashed = append(hashed, column{part, name})
			}
		}
	}
	for _, hidden := range hashed {
		for same, i := []column{hidden}, 0; i < len(same); i++ {
			if c := same[i]; c.part.Sends(c.name) {
				return c.part.Table.misfit("embed", "column %s equals %s of %s, which is hashed: hash or exclude it too",
					c.name, hidden.name, hidden.part.Table.Name)
			}
			for _, c := range equals[same[i]] {
				if !slices.Contains(same, c) {
					same = append(same, c)
				}
			}
		}
	}
	return nil
}

// checkHidden refuses a document that shows what the feed hides elsewhere, unless the embed's own list names it:
// a column that the entry of its table hashes or leaves out, or one with the name of a column that the root hashes.
func (p *Plan) checkHidden(at time.Time) error {
	for part := range p.Parts() {
		own := p.Table.Feed.Find(part.Table.Name)
		for _, name := range part.Columns {
			if part == p || !part.Sends(name) || ContainsFold(part.Table.Include, name) {
				continue
			}
			key := part.Info.IsKey(name)
			hidden := own != nil && (ContainsFold(own.Hash, name) || !key && !own.Wants(name, at))
			if hidden || !key && ContainsFold(p.Table.Hash, name) {
				return p.Table.misfit("embed "+part.Join.Name, "it would show column %s of %s, which the feed hides elsewhere: "+
					"put it in the embed's hashColumns or excludeColumns, or to show it, in its includeColumns", name, part.Table.Name)
			}
		}
	}
	return nil
}
