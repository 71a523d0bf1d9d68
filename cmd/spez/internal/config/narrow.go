package config

import (
	"fmt"
	"slices"

	"github.com/spf13/pflag"
)

// LoadNarrowing is [Load] for a command whose column flags may only leave out more.
// They apply on top of each table's own lists, which elsewhere they replace or yield to.
func LoadNarrowing(flags *pflag.FlagSet, environ []string) (*Settings, error) {
	var given Table
	var problems []string
	others := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.VisitAll(func(f *pflag.Flag) {
		if k := keyOfFlag(f); k != nil && (k.name == "includeColumns" || k.name == "excludeColumns") {
			problems = append(problems, k.apply(nil, &given, k.flagEntry(f))...)
		} else {
			others.AddFlag(f)
		}
	})
	s, err := Load(others, environ)
	if err != nil {
		return nil, err
	}
	for i := range s.Tables {
		if t := &s.Tables[i]; !t.narrow(given.IncludeColumns, given.ExcludeColumns) {
			problems = append(problems, fmt.Sprintf("the flags leave none of the columns that table %s sends: keep one, or name only the other tables", t.Name))
		}
	}
	return s, asError(problems)
}

// narrow leaves out more of the table's columns, and reports whether any is left.
func (t *Table) narrow(include, exclude []string) bool {
	t.ExcludeColumns = slices.Concat(t.ExcludeColumns, exclude)
	if len(t.IncludeColumns) == 0 {
		t.IncludeColumns = include
	}
	if len(t.IncludeColumns) == 0 {
		return true
	}
	excluded, included := nameSet{}.add(t.ExcludeColumns...), nameSet{}.add(include...)
	t.ExcludeColumns, t.IncludeColumns = nil, slices.DeleteFunc(slices.Clone(t.IncludeColumns), func(name string) bool {
		return excluded.has(name) || len(include) > 0 && !included.has(name)
	})
	return len(t.IncludeColumns) > 0
}
