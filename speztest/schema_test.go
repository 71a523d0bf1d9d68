package speztest_test

import (
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/speztest"
)

func TestRememberedCatalogAnswersFitTheSchema(t *testing.T) {
	altered, plain := newItems(t), speztest.New(t, speztest.Config{DDL: []string{itemsDDL}})
	hasColumns := func(what string, env *speztest.Env, bound spanner.TimestampBound, want int64) time.Time {
		t.Helper()
		read, got := env.Spanner.Single().WithTimestampBound(bound), int64(0)
		query := spanner.NewStatement("SELECT COUNT(*) FROM information_schema.columns WHERE table_name = 'items'")
		must(t, read.QueryWithOptions(t.Context(), query, spanner.QueryOptions{RequestTag: "spez-catalog"}).Do(func(r *spanner.Row) error { return r.Columns(&got) }))
		if got != want {
			t.Errorf("%s: %d columns, want %d", what, got, want)
		}
		at, err := read.Timestamp()
		must(t, err)
		return at
	}
	before := hasColumns("at first", altered, spanner.StrongRead(), 3)
	both := []string{"ALTER TABLE items ADD COLUMN a INT64", "ALTER TABLE items ADD COLUMN b INT64"}
	must(t, altered.ApplyDDL(t.Context(), both...))
	hasColumns("after a change", altered, spanner.StrongRead(), 5)
	hasColumns("before the change", altered, spanner.ReadTimestamp(before), 3)
	hasColumns("in another database", plain, spanner.StrongRead(), 3)

	// The same statements, which here fail halfway because of a row.
	half := []string{"ALTER TABLE items DROP COLUMN body", "CREATE UNIQUE INDEX by_n ON items (n)", "ALTER TABLE items ADD COLUMN c INT64"}
	empty := speztest.New(t, speztest.Config{DDL: []string{itemsDDL}})
	must(t, empty.ApplyDDL(t.Context(), half...))
	hasColumns("after all three", empty, spanner.StrongRead(), 3)
	_, err := plain.Spanner.Apply(t.Context(), items(2, ""))
	must(t, err)
	if plain.ApplyDDL(t.Context(), half...) == nil {
		t.Fatal("a unique index took two equal values")
	}
	hasColumns("after the first of three", plain, spanner.StrongRead(), 2)
}
