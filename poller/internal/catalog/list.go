package catalog

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"
)

// systemSchemas hold Spanner's own views.
var systemSchemas = []string{"information_schema", "spanner_sys", "pg_catalog"}

// List returns the names of a database's tables at a time, in order, and which of them
// have a column whose name begins with prefix.
func (c *Catalog) List(ctx context.Context, at time.Time, prefix string) (names []string, marked map[string]bool, err error) {
	r := c.open(ctx, c.Client.ReadOnlyTransaction(), at)
	defer r.txn.Close()
	found, marked := map[string]bool{}, map[string]bool{}
	r.query(ctx, "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE'", func(f row) {
		if !slices.Contains(systemSchemas, strings.ToLower(f.text("table_schema"))) {
			found[r.tableName(f)] = true
		}
	})
	r.query(ctx, "SELECT table_schema, table_name FROM information_schema.columns WHERE starts_with(column_name, @p1)", func(f row) {
		marked[r.tableName(f)] = true
	}, prefix)
	return slices.Sorted(maps.Keys(found)), marked, r.err
}
