package config

import (
	"maps"
	"slices"

	"github.com/spez/spez/cmd/spez/internal/hocon"
)

// Embed is a table whose rows are a field of another's events.
type Embed struct {
	// Name is the field's. Table is empty if it has the same name.
	Name, Table string
	// On maps the outer table's columns to this one's. It is empty if the schema tells the join.
	On                                          map[string]string
	IncludeColumns, ExcludeColumns, HashColumns []string
	Filter                                      string // CEL
	Embed                                       []Embed
}

var embedKeys = []string{"table", "on", "includeColumns", "excludeColumns", "hashColumns", "filter", "embed"}

// Hashes reports whether the table, or any that it embeds, has hashColumns.
func (t Table) Hashes() bool { return len(t.HashColumns) > 0 || anyHashes(t.Embed) }

func anyHashes(embeds []Embed) bool {
	return slices.ContainsFunc(embeds, func(e Embed) bool { return len(e.HashColumns) > 0 || anyHashes(e.Embed) })
}

// readEmbeds returns the embeds of a block by name, so that the order of a file's lines changes no schema.
func (f *file) readEmbeds(block *hocon.Value) (embeds []Embed) {
	if block.Kind != hocon.Object {
		f.refuse(block, "embed takes a block for each field, as in embed { customer { table = Customers } }")
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(block.Fields)) {
		if v := block.Fields[name]; v.Kind == hocon.Object {
			embeds = append(embeds, f.readEmbed(name, v))
		} else {
			f.refuse(v, "%s in embed must be a block, as in { table = Customers }", name)
		}
	}
	return embeds
}

func (f *file) readEmbed(name string, block *hocon.Value) Embed {
	e, shaping := Embed{Name: name}, Table{}
	for _, setting := range inOrder(block) {
		switch v := block.Fields[setting]; {
		case len(f.problems) > maxProblems:
		case !slices.Contains(embedKeys, setting):
			f.refuse(v, "an embed has no setting %.60q%s", setting, suggest(setting, embedKeys))
		case setting == "embed":
			e.Embed = f.readEmbeds(v)
		case setting == "table":
			e.Table = f.readName(setting, v)
		case setting == "on":
			e.On = f.readJoin(v)
		default:
			if given, ok := f.entry(setting, v); ok {
				f.problems = append(f.problems, keyNamed(setting).apply(nil, &shaping, given)...)
			}
		}
	}
	e.IncludeColumns, e.ExcludeColumns = shaping.IncludeColumns, shaping.ExcludeColumns
	e.HashColumns, e.Filter = shaping.HashColumns, shaping.Filter
	if len(e.IncludeColumns) > 0 && len(e.ExcludeColumns) > 0 {
		f.refuse(block, "embed %s has both includeColumns and excludeColumns: keep one", name)
	}
	return e
}

func (f *file) readJoin(block *hocon.Value) map[string]string {
	if len(block.Fields) == 0 {
		f.refuse(block, "on takes the outer table's columns and the embedded one's, as in on { ProductID = ID }")
	}
	on := map[string]string{}
	for _, column := range inOrder(block) {
		on[column] = f.readName("on."+column, block.Fields[column])
	}
	return on
}

func (f *file) readName(setting string, v *hocon.Value) string {
	name, err := sqlName(v.Text)
	if v.Kind == hocon.Unresolved {
		f.refuse(v, "%s", v.Text)
	} else if err != nil || name == "" {
		f.refuse(v, "%s takes one name", setting)
	}
	return name
}
