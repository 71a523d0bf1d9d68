package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/spez/spez/cmd/spez/internal/hocon"
)

// DefaultFile is read, if it exists, when --config names no other.
const DefaultFile = "spez.conf"

// file is what a settings file says, not yet checked for range.
type file struct {
	path     string
	settings map[string]entry
	tables   []tableBlock
	blocks   nameSet // the names in tables
	problems []string
}

type tableBlock struct {
	name, origin string
	settings     map[string]entry
	embed        []Embed
}

func readFile(path string, vars map[string]string) (*file, error) {
	f := &file{path: cmp.Or(path, DefaultFile), settings: map[string]entry{}, blocks: nameSet{}}
	r, err := os.Open(f.path)
	if path == "" && errors.Is(err, fs.ErrNotExist) {
		return f, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the settings: %w", err)
	}
	defer r.Close()

	// An empty variable counts as unset here too.
	root, err := hocon.Parse(f.path, r, func(name string) (string, bool) { return vars[name], vars[name] != "" })
	if err != nil {
		return nil, err
	}
	f.readRoot(root)
	return f, nil
}

func (f *file) origin(v *hocon.Value) string { return fmt.Sprintf("%s:%d", f.path, v.Line) }

func (f *file) refuse(v *hocon.Value, format string, args ...any) {
	f.problems = append(f.problems, f.origin(v)+": "+fmt.Sprintf(format, args...))
}

// inOrder returns an object's keys as they stand in the file.
func inOrder(o *hocon.Value) []string {
	return slices.SortedFunc(maps.Keys(o.Fields), func(a, b string) int {
		return cmp.Or(o.Fields[a].Line-o.Fields[b].Line, strings.Compare(a, b))
	})
}

func (f *file) readRoot(root *hocon.Value) {
	for _, name := range inOrder(root) {
		// Other sections are other programs', but these are slips that would lose settings.
		switch v := root.Fields[name]; {
		case keyNamed(name) != nil && v.Kind != hocon.Object, name == "tables" && holdsSetting(v):
			f.refuse(v, "%s stands outside spez { }: move it inside", name)
		case name != "spez" && strings.EqualFold(name, "spez"):
			f.refuse(v, "write %s in lower case", name)
		}
	}
	section := root.Fields["spez"]
	if section == nil || section.Kind != hocon.Object {
		if len(root.Fields) > 0 {
			f.refuse(root, "the file has no spez { } section")
		}
		return
	}
	for _, name := range inOrder(section) {
		v := section.Fields[name]
		if name == "tables" {
			f.readTables("", v)
		} else if name == "embed" {
			f.refuse(v, "embed belongs in a table's block, as in tables.Orders.embed { }")
		} else if e, ok := f.entry(name, v); ok {
			f.settings[name] = e
		}
	}
}

// holdsSetting reports whether a key at any depth of v is one of Spez's.
func holdsSetting(v *hocon.Value) bool {
	for name, field := range v.Fields {
		if keyNamed(name) != nil || name == "embed" || holdsSetting(field) {
			return true
		}
	}
	return false
}

// readTables reads the tables block, or the tables of one named schema in it.
func (f *file) readTables(schema string, block *hocon.Value) {
	if block.Kind != hocon.Object {
		f.refuse(block, "tables takes a block for each table, as in tables { Orders { format = binary } }; a list of names belongs in tableName")
		return
	}
	for _, name := range inOrder(block) {
		v := block.Fields[name]
		if v.Kind != hocon.Object {
			f.refuse(v, "%s in tables must be a table's block of settings", name)
			continue
		}
		if len(name) > 2*maxNameLength+1 { // a quoted key may hold schema.table
			f.refuse(v, "%.60q... is no table's name, which has at most %d characters", name, maxNameLength)
			continue
		}
		b := tableBlock{name: schema + name, origin: f.origin(v), settings: map[string]entry{}}
		nested := &hocon.Value{Kind: hocon.Object, Fields: map[string]*hocon.Value{}}
		for _, setting := range inOrder(v) {
			value := v.Fields[setting]
			if k := keyNamed(setting); setting == "embed" {
				b.embed = f.readEmbeds(value)
			} else if value.Kind == hocon.Object && schema == "" {
				nested.Fields[setting] = value // schema.table, which HOCON reads as two keys
			} else if k != nil && k.setTable == nil {
				f.refuse(value, "%s is the same for all tables: move it out of the tables block", setting)
			} else if e, ok := f.entry(setting, value); ok {
				b.settings[setting] = e
			}
		}
		if len(nested.Fields) > 0 {
			f.readTables(name+".", nested)
		}
		switch {
		case len(nested.Fields) > 0 && len(b.settings)+len(b.embed) == 0:
		case f.blocks.has(b.name):
			f.refuse(v, "table %s has two blocks that are spelt differently: join them", b.name)
		default:
			f.tables = append(f.tables, b)
			f.blocks.add(b.name)
		}
	}
}

// entry flattens a value to the text that a flag would hold.
func (f *file) entry(name string, v *hocon.Value) (entry, bool) {
	k := keyNamed(name)
	if k == nil {
		if len(f.problems) <= maxProblems {
			f.refuse(v, "%s", unknownKey(name))
		}
		return entry{}, false
	}
	items := []*hocon.Value{v}
	if k.list && v.Kind == hocon.List {
		items = v.Items
	}
	var texts []string
	for _, item := range items {
		switch item.Kind {
		case hocon.Unresolved:
			f.refuse(item, "%s", item.Text)
			return entry{}, false
		case hocon.List, hocon.Object:
			f.refuse(item, "%s takes a plain value here, not a list or a block", name)
			return entry{}, false
		}
		texts = append(texts, item.Text)
	}
	return entry{k.join(texts), f.origin(v)}, true
}

// tableNames returns the tables that the file by itself would capture.
func (f *file) tableNames() []string {
	// Load reports the error, if nothing overrides the value.
	names, _ := sqlNames(f.settings["tableName"].text)
	if len(names) > 0 {
		return names
	}
	for _, b := range f.tables {
		names = append(names, b.name)
	}
	return names
}

func unknownKey(name string) string {
	names := []string{"tables", "embed"}
	for _, k := range keys {
		names = append(names, k.name)
	}
	return fmt.Sprintf("unknown setting %.60q%s", name, suggest(name, names))
}

// suggest words a hint at the nearest of the candidates.
func suggest(name string, candidates []string) string {
	if len(candidates) == 0 || len(name) > 256 {
		return ""
	}
	distance := func(s string) int { return levenshtein.ComputeDistance(strings.ToLower(name), strings.ToLower(s)) }
	nearest := slices.MinFunc(candidates, func(a, b string) int { return distance(a) - distance(b) })
	return "; did you mean " + nearest + "?"
}
