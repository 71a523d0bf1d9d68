package tableplan

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/delivery"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/problem"
)

// Shaping says which of a table's rows are sent, in what form, and where. The zero value sends all as they are.
type Shaping struct {
	Filter, When Condition
	// former are earlier filters, under which the consumer may hold rows.
	former               []Condition
	Hash                 []string
	HashKey              HashKey
	Attributes, Ordering []string
	Payload, Topic       string
	// Routes has a target for each value that the Topic column may have.
	Routes map[string]*delivery.Target
	Embed  []Embed
}

// Condition is a test that is yet to be bound to a table's columns. Bind is nil if there is none.
type Condition struct {
	Text string
	Bind func([]avro.Column) (Test, error)
	// Parse, if set, returns the condition of another text.
	Parse func(text string) (Condition, error)
}

// Test is a bound [Condition].
type Test struct {
	Columns []string
	UsesOld bool
	Holds   func(op event.Op, row, old []*structpb.Value) (bool, error)
}

func (s *Shaping) none() bool {
	return s.Filter.Bind == nil && s.When.Bind == nil && len(s.Hash)+len(s.copied())+len(s.Embed) == 0
}

// copied returns the columns that make something other than a field.
func (s *Shaping) copied() []string {
	return slices.DeleteFunc(slices.Concat(s.Attributes, s.Ordering, []string{s.Payload, s.Topic}), func(name string) bool { return name == "" })
}

// Digest is equal for equal shaping, and empty for none.
func (s *Shaping) Digest() string {
	if s.none() {
		return ""
	}
	columns := fmt.Sprintf("%q %q %q %q %q", slices.Sorted(slices.Values(s.Hash)), s.Attributes, s.Ordering, s.Payload, s.Topic)
	text := fmt.Sprintf("%q %q %s %q", s.Filter.Text, s.When.Text, strings.ToLower(columns), slices.Sorted(maps.Keys(s.Routes)))
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(text+s.embedText())))
}

// Fingerprint is equal among replicas whose events of the table show the same rows and columns.
func (t *Table) Fingerprint() string {
	if t.none() && len(t.Include)+len(t.Exclude) == 0 && !t.OldValues {
		return ""
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, t.Digest(), Folded(t.Include), Folded(t.Exclude), t.OldValues)))
}

// Folded returns a list of columns in one spelling and order.
func Folded(columns []string) (folded []string) {
	for _, name := range columns {
		folded = append(folded, strings.ToLower(name))
	}
	slices.Sort(folded)
	return slices.Compact(folded)
}

// RecallFilters has the table's plans delete the rows that only a former filter matches, of which an empty
// one matched all. It reports whether each of them could be used. It is for a table that has no plan yet.
func (t *Table) RecallFilters(info *catalog.Table, texts []string) (all bool) {
	t.former = nil
	for _, text := range texts {
		if text == "" {
			t.former = append(t.former, everyRow)
		} else if t.Filter.Parse == nil {
			continue
		} else if c, err := t.Filter.Parse(text); err == nil {
			if _, err := c.Bind(readable(info)); err == nil {
				t.former = append(t.former, c)
			}
		}
	}
	return len(t.former) == len(texts)
}

var everyRow = Condition{Bind: func([]avro.Column) (Test, error) {
	return Test{Holds: func(_ event.Op, _, _ []*structpb.Value) (bool, error) { return true, nil }}, nil
}}

// readable returns the columns that a condition may use.
func readable(info *catalog.Table) (all []avro.Column) {
	for _, c := range info.Columns {
		if !isTokenList(c) {
			all = append(all, avro.Column{Name: c.Name, Type: c.Type, Nullable: true, Key: info.IsKey(c.Name)})
		}
	}
	return all
}

// misfit returns the problem that a setting does not fit the table. To go on without the
// setting could leak rows, and a stream's tables cannot stop one at a time.
func (t *Table) misfit(setting, format string, args ...any) error {
	return &problem.Problem{
		What: fmt.Sprintf("%s does not fit table %s", setting, t.Name), Fatal: t.Streaming,
		Fix: fmt.Sprintf(format, args...),
	}
}

func (t *Table) bind(setting string, c Condition, columns []avro.Column) (test Test, err error) {
	if c.Bind == nil {
		return test, nil
	}
	switch test, err = c.Bind(columns); {
	case err != nil:
		return test, t.misfit(setting, "%v", err)
	case test.UsesOld && setting == "filter":
		return test, t.misfit(setting, "it is about rows, so it cannot use the row before: use when")
	case test.UsesOld && !t.Streaming:
		return test, t.misfit(setting, "a scan does not see the row before: set changeStream")
	}
	return test, nil
}

// needs returns the columns that shaping reads, whether or not they are sent.
func (t *Table) needs(info *catalog.Table) ([]string, error) {
	s, err := newShaper(t, readable(info))
	if err != nil {
		return nil, err
	}
	for _, name := range s.filter.Columns {
		used, _ := info.Column(name)
		for _, c := range sources(info, used) {
			if t.Streaming && c.Expression == "" && !info.Recorded(c) {
				return nil, t.misfit("filter", "the change stream does not watch column %s, so it would not show a row that stops matching: have it watch that column", c.Name)
			}
		}
	}
	return slices.Concat(s.filter.Columns, s.formerColumns(), s.when.Columns, t.copied()), nil
}

// checkHashed refuses a table that has lost a hashed column, whose values may now be in another.
// A version of the table from before the column was added will do.
func (t *Table) checkHashed(ctx context.Context, info *catalog.Table, at time.Time) error {
	for _, name := range t.Hash {
		if _, exists := info.Column(name); exists {
			continue
		} else if at.IsZero() {
			return t.misfit("hashColumns", "the table has no column %s: correct the setting", name)
		}
		today, err := t.Catalog.Columns(ctx, catalog.Latest, t.Name)
		if err != nil {
			return err
		}
		return t.checkHashed(ctx, cmp.Or(today[t.ID], info), catalog.Latest)
	}
	return nil
}

// sources returns a column, and then all that it is generated from, directly or not.
func sources(info *catalog.Table, c catalog.Column) []catalog.Column {
	all := []catalog.Column{c}
	for i := 0; i < len(all); i++ {
		for _, word := range words.FindAllString(all[i].Expression, -1) {
			if source, isColumn := info.Column(word); isColumn && !slices.ContainsFunc(all, func(c catalog.Column) bool { return c.Name == source.Name }) {
				all = append(all, source)
			}
		}
	}
	return all
}

// checkSent refuses to send a key column that is excluded, and a column that could show a hashed or excluded one
// unless the settings name it.
func (t *Table) checkSent(info *catalog.Table, c catalog.Column) error {
	if ContainsFold(t.Exclude, c.Name) && !ContainsFold(t.Hash, c.Name) && t.Payload == "" {
		return t.misfit("excludeColumns", "column %s is part of the key, without which no event can be used: "+
			"put it in hashColumns to hide it, or take it out of the list", c.Name)
	}
	if ContainsFold(t.Hash, c.Name) || ContainsFold(t.Include, c.Name) {
		return nil
	}
	const shows = "column %s is generated from %s, and could show it: " +
		"hash or exclude it too, or name the columns to send in includeColumns"
	for _, source := range sources(info, c) {
		switch {
		case ContainsFold(t.Hash, source.Name):
			return t.misfit("hashColumns", shows, c.Name, source.Name)
		case ContainsFold(t.Exclude, source.Name) && t.Payload == "":
			return t.misfit("excludeColumns", shows, c.Name, source.Name)
		}
	}
	return nil
}

// places finds the columns that a setting names.
func (t *Table) places(setting string, columns []avro.Column, names ...string) (places []int, err error) {
	for _, name := range names {
		i := slices.IndexFunc(columns, func(c avro.Column) bool { return strings.EqualFold(c.Name, name) })
		if name == "" {
			continue
		} else if i < 0 {
			return nil, t.misfit(setting, "the table has no column %s: correct the setting", name)
		}
		if _, array := columns[i].Base(); array {
			return nil, t.misfit(setting, "column %s is an array: name one with a single value", name)
		}
		places = append(places, i)
	}
	return places, nil
}

// keepsOrder reports whether all rows with equal ordering columns have one value in a shard column.
func (t *Table) keepsOrder(info *catalog.Table, shard catalog.Column) bool {
	if ContainsFold(t.Ordering, shard.Name) {
		return true
	}
	return shard.Expression != "" && !slices.ContainsFunc(words.FindAllString(shard.Expression, -1), func(word string) bool {
		_, isColumn := info.Column(word)
		return isColumn && !ContainsFold(t.Ordering, word)
	})
}

// words finds all that may be a column in an expression. A type, a JSON path's first key and a function keep
// the mark beside them, and so equal no column's name.
var words = regexp.MustCompile(`(?i)(\bAS |::|\$\.)?\w+\(?`)
