package catalog

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
)

// These rows are built here, since the emulator cannot be made to send them.
func newRow(t *testing.T, fields map[string]any) row {
	names := slices.Sorted(maps.Keys(fields))
	values := make([]any, len(names))
	for i, name := range names {
		values[i] = fields[name]
	}
	r, err := spanner.NewRow(names, values)
	if err != nil {
		t.Fatal(err)
	}
	return row{r}
}

func TestAnIndexIsUsedOnlyIfAllOfItIsUnderstood(t *testing.T) {
	for _, c := range []struct {
		ordering, filter string
		nullFiltered     any
		want             []Index
	}{
		{"DESC NULLS LAST", "", "NO", []Index{{Name: "i", Key: []KeyPart{{"x", true}}}}},
		{"ASC", "X IS NOT NULL", false, []Index{{Name: "i", Key: []KeyPart{{"x", false}}, Filtered: true}}},
		{"ASC", "", true, []Index{{Name: "i", Key: []KeyPart{{"x", false}}, Filtered: true}}},
		{"SIDEWAYS", "", false, nil},
		{"ASC", "", "PERHAPS", nil},
	} {
		var table Table
		var key indexKey
		key.add(newRow(t, map[string]any{"COLUMN_NAME": "x", "COLUMN_ORDERING": c.ordering}))
		table.addIndex(newRow(t, map[string]any{"FILTER": c.filter, "IS_NULL_FILTERED": c.nullFiltered, "INDEX_NAME": "i"}), &key)
		if !slices.EqualFunc(table.Indexes, c.want, func(a, b Index) bool {
			return a.Name == b.Name && a.Filtered == b.Filtered && slices.Equal(a.Key, b.Key)
		}) {
			t.Errorf("%+v gives %+v", c, table.Indexes)
		}
	}
}

func TestAnUnknownValueMarksItsTableOrStream(t *testing.T) {
	for _, field := range []string{"spanner_state", "is_nullable", "is_stored"} {
		fields := map[string]any{"column_name": "x", "generation_expression": "1", "spanner_state": "COMMITTED", "is_nullable": "YES", "is_stored": "YES"}
		var known, odd Table
		known.addColumn(newRow(t, fields))
		fields[field] = "ODD"
		if odd.addColumn(newRow(t, fields)); known.Unknown != "" || !strings.Contains(string(odd.Unknown), "ODD") {
			t.Errorf("%s: %q and %q", field, known.Unknown, odd.Unknown)
		}
	}
	for _, option := range []string{"value_capture_type", "partition_mode", "exclude_delete"} {
		var s Stream
		if s.addOption(newRow(t, map[string]any{"option_name": option, "option_value": "ODD"})); !strings.Contains(string(s.Unknown), "ODD") {
			t.Errorf("%s: %q", option, s.Unknown)
		}
	}
	var table Table
	var key indexKey
	key.add(newRow(t, map[string]any{"column_name": "x", "column_ordering": "ODD"}))
	if table.setKey(&key); table.Unknown == "" {
		t.Error("a primary key of an unknown order is trusted")
	}
}

func TestAColumnThatCannotBeReadYetIsLeftOut(t *testing.T) {
	for _, state := range []string{"WRITE_ONLY", "NO_WRITE"} {
		var table Table
		table.addColumn(newRow(t, map[string]any{"column_name": "x", "spanner_state": state, "is_nullable": "YES"}))
		if table.Unknown != "" || table.Columns != nil {
			t.Errorf("%s gives %+v", state, table)
		}
	}
}

func TestRowDeletionPolicies(t *testing.T) {
	const day = 24 * time.Hour
	for policy, want := range map[string]Expiry{
		"":                                     {},
		"OLDER_THAN(`At`, INTERVAL 0 DAY)":     {"At", 0},
		"OLDER_THAN(on_7day, INTERVAL 30 DAY)": {"on_7day", 30 * day},
		`INTERVAL '4 WEEKS 2 DAYS' ON "At"`:    {"At", 30 * day},
	} {
		if got := parseExpiry(policy); got != want {
			t.Errorf("%s gives %v", policy, got)
		}
	}
}
