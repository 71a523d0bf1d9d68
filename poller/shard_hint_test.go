package poller_test

import (
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestLongAQueryOfAShardInANamedSchemaNamesItsIndex(t *testing.T) {
	proctest.Long(t)
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		table, index := "sales.items", "sales.by_id ON sales.items (ID, Timestamp)"
		if d == postgreSQL {
			index = `by_id ON sales.items ("ID", "Timestamp")`
		}
		s := newStack(t, speztest.Config{Dialect: d}, "CREATE SCHEMA sales", itemsDDL(d, table), "CREATE INDEX "+index)
		rec := &recorder{}
		cfg := s.config(rec)
		settings := &cfg.Tables[0] // an order among rows takes a query
		settings.Name, settings.ShardIndex, settings.OrderingColumns, settings.StartNow = table, "by_id", []string{"ID"}, true
		s.once(cfg)
		hinted := s.counter(func(c speztest.Call) bool {
			query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
			return strings.Contains(query.GetSql(), "FORCE_INDEX")
		})
		s.apply(spanner.Insert(table, []string{"ID", "Timestamp"}, []any{1, spanner.CommitTimestamp}))
		s.once(cfg)
		equal(t, "rows", rec.len(), 1)
		equal(t, "whether a query named the index", hinted.Load() > 0, true)
	})
}
