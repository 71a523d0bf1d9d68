package benchkit

import (
	"testing"

	"cloud.google.com/go/spanner"
)

// Table is a table of small rows, and TableDDL creates it.
const (
	Table    = "items"
	TableDDL = "CREATE TABLE items (ID INT64, Color STRING(MAX), Name STRING(MAX), Timestamp TIMESTAMP OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)"
)

// Fill gives [Table] so many rows.
func Fill(t testing.TB, client *spanner.Client, rows int) {
	for id := 0; id < rows; {
		var writes []*spanner.Mutation
		for ; id < rows && len(writes) < 5000; id++ {
			writes = append(writes, spanner.Insert(Table, []string{"ID", "Color", "Name", "Timestamp"}, []any{id, "blue", "a name of ordinary length", spanner.CommitTimestamp}))
		}
		if _, err := client.Apply(t.Context(), writes); err != nil {
			t.Fatal(err)
		}
	}
}
