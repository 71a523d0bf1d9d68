package config

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// entry is a setting's text and where it was set.
type entry struct{ text, origin string }

// AddFlags defines --config and a flag for every setting.
func AddFlags(flags *pflag.FlagSet) {
	flags.String("config", "", "settings `FILE` (default ./"+DefaultFile+", if it exists)")
	for _, k := range keys {
		switch {
		case k.isBool:
			flags.Bool(k.flag(), k.initial == "true", k.help)
		case k.list:
			flags.StringArray(k.flag(), nil, k.help) // so that a repeated flag adds, and drops nothing
		default:
			flags.String(k.flag(), k.initial, k.help)
		}
	}
}

// Respell turns into plain flags what the flag parser does not know: the Java
// Spez's -Dspez.key=value and -Dconfig.file=FILE, and a setting's true or false
// as a word of its own.
func Respell(args []string) ([]string, error) {
	out := make([]string, 0, len(args))
	for i, arg := range args {
		property, value, _ := strings.Cut(arg, "=")
		name, isSetting := strings.CutPrefix(property, "-Dspez.")
		switch {
		case arg == "--":
			return append(out, args[i:]...), nil
		case property == "-Dconfig.file":
			out = append(out, "--config="+value)
		case isSetting && keyNamed(name) == nil:
			return nil, &Error{[]string{property + ": " + unknownKey(name)}}
		case isSetting:
			out = append(out, "--"+keyNamed(name).flag()+"="+value)
		case (arg == "true" || arg == "false") && i > 0 && slices.ContainsFunc(keys, func(k key) bool { return k.isBool && "--"+k.flag() == args[i-1] }):
			out[len(out)-1] += "=" + arg
		default:
			out = append(out, arg)
		}
	}
	return out, nil
}

// Load reads the settings from parsed flags, an environment as [os.Environ]
// gives it, and the settings file, in that order of strength. Its error is an
// [*Error] with the problems that it found, up to a screenful.
func Load(flags *pflag.FlagSet, environ []string) (*Settings, error) {
	path, _ := flags.GetString("config")
	vars := variables(environ)
	file, err := readFile(path, vars)
	if err != nil {
		return nil, asError([]string{err.Error()})
	}
	given := maps.Clone(file.settings)
	addVariables(given, vars)
	flags.VisitAll(func(f *pflag.Flag) {
		if k := keyOfFlag(f); k != nil {
			given[k.name] = k.flagEntry(f)
		}
	})

	s, problems := new(Settings), file.problems
	for _, k := range keys {
		problems = append(problems, k.apply(s, &s.Defaults, given[k.name])...)
	}
	problems = append(problems, s.Defaults.publishConflict(given["publishToPubSub"])...)
	problems = append(problems, checkFileVariables(environ)...)
	problems = append(problems, s.resolveTables(file)...)
	s.applyCopyDefaults()
	if err := asError(append(problems, s.conflicts()...)); err != nil {
		return nil, err
	}
	return s, nil
}

func variables(environ []string) map[string]string {
	vars := map[string]string{}
	for _, pair := range environ {
		if name, value, _ := strings.Cut(pair, "="); name != "" {
			vars[name] = value
		}
	}
	return vars
}

// addVariables overrides entries with the keys' variables. Others are
// ignored, since Kubernetes sets SPEZ_PORT and more for a Service named spez;
// and so are empty ones, which is how templates spell "not set".
func addVariables(given map[string]entry, vars map[string]string) {
	for _, k := range keys {
		for _, variable := range []string{k.alias, k.variable()} {
			text := vars[variable]
			if k.lines && !strings.Contains(text, "\n") {
				text = nextHeader.ReplaceAllString(text, "\n$1")
			}
			if strings.TrimSpace(text) != "" {
				given[k.name] = entry{text, variable}
			}
		}
	}
}

// keyOfFlag returns nil unless the flag was given, and is a setting.
func keyOfFlag(f *pflag.Flag) *key {
	if !f.Changed {
		return nil
	}
	if i := slices.IndexFunc(keys, func(k key) bool { return k.flag() == f.Name }); i >= 0 {
		return &keys[i]
	}
	return nil
}

func (k *key) flagEntry(f *pflag.Flag) entry {
	if list, ok := f.Value.(pflag.SliceValue); ok {
		return entry{k.join(list.GetSlice()), "--" + f.Name}
	}
	return entry{f.Value.String(), "--" + f.Name}
}

// apply stores e, or the default if e is empty, in s or t.
func (k *key) apply(s *Settings, t *Table, e entry) (problems []string) {
	text := cmp.Or(strings.TrimSpace(e.text), k.initial)
	var err error
	if k.set != nil {
		err = k.set(s, text)
	} else {
		err = k.setTable(t, text)
	}
	if err != nil && k.secret {
		return []string{fmt.Sprintf("%s: %s is refused: %v", e.origin, k.name, err)}
	} else if err != nil {
		return []string{fmt.Sprintf("%s: %s cannot be %.80q: %v", e.origin, k.name, text, err)}
	}
	return nil
}

// resolveTables fills s.Tables from tableName, or else from the tables block.
func (s *Settings) resolveTables(f *file) (problems []string) {
	s.blocks = map[string]Table{}
	// The block of all tables comes first, since the others start from it: one that lost its filter would leak rows.
	blocks := slices.Clone(f.tables)
	if i := slices.IndexFunc(blocks, func(b tableBlock) bool { return b.name == AllTables }); i > 0 {
		blocks[0], blocks[i] = blocks[i], blocks[0]
	}
	for _, b := range blocks {
		t := s.Table("")
		t.Embed = b.embed
		for _, name := range slices.Sorted(maps.Keys(b.settings)) {
			problems = append(problems, keyNamed(name).apply(s, &t, b.settings[name])...)
		}
		problems = append(problems, t.publishConflict(b.settings["publishToPubSub"])...)
		s.blocks[Fold(b.name)] = t
	}
	// Among all tables, one that has a block must exist, or a misspelt name would lose its settings.
	withBlocks := func(names []string) []string {
		if !slices.Contains(names, AllTables) {
			return names
		}
		names, named := slices.Clone(names), nameSet{}.add(names...)
		for _, b := range f.tables {
			if !named.has(b.name) {
				names, named = append(names, b.name), named.add(b.name)
			}
		}
		return names
	}
	own := withBlocks(f.tableNames())
	if s.tableNames = withBlocks(s.tableNames); len(s.tableNames) == 0 {
		s.tableNames = own
	}
	if n := len(s.tableNames); n > maxTables {
		return append(problems, fmt.Sprintf("the settings name %d tables, and a database holds at most %d", n, maxTables))
	}
	for _, name := range s.tableNames {
		s.Tables = append(s.Tables, s.Table(name))
	}

	// A misspelt table would silently lose its settings, and send columns that
	// were to be left out. Only a choice among the file's own tables may leave
	// a block unused.
	_, listed := f.settings["tableName"]
	inFile, captured := nameSet{}.add(own...), nameSet{}.add(s.tableNames...)
	narrowed := !slices.ContainsFunc(s.tableNames, func(name string) bool { return !inFile.has(name) })
	for _, b := range f.tables {
		if !captured.has(b.name) && (!inFile.has(b.name) || !listed && !narrowed) && len(problems) <= maxProblems {
			problems = append(problems, fmt.Sprintf("%s: tables has settings for %s, which is not in tableName%s", b.origin, b.name, suggest(b.name, s.tableNames)))
		}
	}
	return problems
}

// Fold returns the form in which all spellings of a table's name are equal, as they are to the poller.
func Fold(table string) string { return strings.TrimPrefix(strings.ToLower(table), "public.") }

// nameSet holds tables' names, however they are spelled.
type nameSet map[string]bool

func (s nameSet) has(name string) bool { return s[Fold(name)] }

func (s nameSet) add(names ...string) nameSet {
	for _, name := range names {
		s[Fold(name)] = true
	}
	return s
}
