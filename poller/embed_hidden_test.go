package poller_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func TestADocumentShowsNothingThatIsHiddenElsewhere(t *testing.T) {
	t.Parallel()
	s := shopStack(t, speztest.Config{})
	plan := func(tables ...poller.Table) error {
		cfg := s.config(nil)
		cfg.ChangeStream, cfg.Tables = "changes", tables
		_, err := s.poller(cfg).Schema(t.Context(), "orders")
		return err
	}
	chain := poller.Table{Name: "orders", HashColumns: []string{"id"}, Embed: []poller.Embed{{
		Name: "lines", ExcludeColumns: []string{"id"},
		Embed: []poller.Embed{{Name: "notes", On: map[string]string{"id": "order_id", "line": "line"}}},
	}}}
	wantError(t, plan(chain), "column order_id equals id of orders")

	orders := poller.Table{Name: "orders", Embed: []poller.Embed{{Name: "customers"}}}
	wantError(t, plan(orders, poller.Table{Name: "customers", HashColumns: []string{"email"}}), "would show column email")
	wantError(t, plan(orders, poller.Table{Name: poller.AllTables, HashColumns: []string{"email"}}), "would show column email")
	excluding := poller.Table{Name: "customers", ExcludeColumns: []string{"email"}}
	wantError(t, plan(orders, excluding), "would show column email")
	orders.Embed[0].IncludeColumns = []string{"email"}
	must(t, plan(orders, excluding))
}

// The long lease keeps the feed from looking at the schema by itself, so the reader meets the column first.
func TestANewColumnThatItsTableHidesIsInNoDocument(t *testing.T) {
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	s.fillShop(1, 1)
	s.ddl("CREATE CHANGE STREAM changes FOR orders, customers OPTIONS (value_capture_type = 'NEW_ROW_AND_OLD_VALUES')")
	cfg := s.config(rec)
	cfg.ChangeStream, cfg.Snapshot, cfg.LeaseDuration = "changes", true, time.Hour
	cfg.Tables = []poller.Table{
		{Name: "orders", Embed: []poller.Embed{{Name: "customers", ExcludeColumns: []string{"email"}}}},
		{Name: "customers", IncludeColumns: []string{"name"}},
	}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	rec.before = func(_ context.Context, b poller.Batch) error {
		if strings.Contains(b.Schema.String(), "phone") {
			stop()
		}
		return nil
	}
	ended := make(chan error, 1)
	go func() { ended <- s.poller(cfg).Run(ctx) }()
	rec.await(t, 2)
	s.ddl("ALTER TABLE customers ADD COLUMN phone STRING(MAX)")
	s.apply(write("customers id name phone", 1, "another name", "555"))
	wantError(t, <-ended, "would show column phone")
	equal(t, "a document with the column was sent", ctx.Err() != nil, false)
}

func TestLongDocumentsAfterColumnsChangeDuringAStop(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	s.fillShop(1, 1)
	cfg := s.ordersConfig(rec)
	s.once(cfg)

	s.apply(spanner.Delete("orders", spanner.Key{1}))
	s.ddl("ALTER TABLE orders ADD COLUMN region STRING(MAX)")
	cfg.Tables[0].AttributeColumns = []string{"region"}
	s.once(cfg)
	equal(t, "a delete from before the attribute's column", rec.len() == 1 && rec.all()[0].Op == "delete", true)

	s.ddl("ALTER TABLE makers DROP COLUMN name")
	s.ddl("ALTER TABLE makers ADD COLUMN name STRING(MAX)")
	wantError(t, s.tryOnce(cfg), "in table makers, did not exist")
}
