package catalog

import (
	"slices"
	"testing"

	"cloud.google.com/go/spanner"
)

// The emulator cannot make a GoogleSQL index with a WHERE clause, so the row is built here.
func TestFieldsArePickedByName(t *testing.T) {
	row, err := spanner.NewRow([]string{"FILTER", "IS_NULL_FILTERED", "INDEX_NAME"}, []any{"X IS NOT NULL", true, "by_x"})
	if err != nil {
		t.Fatal(err)
	}
	got, want := fields(row, []string{"index_name", "is_null_filtered", "absent", "filter"}), []string{"by_x", "YES", "", "X IS NOT NULL"}
	if !slices.Equal(got, want) {
		t.Errorf("fields = %q, want %q", got, want)
	}
}
