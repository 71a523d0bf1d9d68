package poller_test

import (
	"testing"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/speztest"
)

func TestLongACopyInPostgreSQLHasAJSONColumnForEachEmbed(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, url := shopStack(t, speztest.Config{}), pgtest.Start(t).NewDatabase(t)
	sink, err := postgressink.Open(url)
	must(t, err)
	defer sink.Close()
	s.fillShop(1, 2)
	cfg := s.ordersConfig(sink)
	schema, err := s.poller(cfg).Schema(t.Context(), "orders")
	must(t, err)
	must(t, sink.Create(t.Context(), schema))
	expect := func(want string) {
		t.Helper()
		s.once(cfg)
		var got string
		must(t, pgtest.Open(t, url).QueryRow(t.Context(), `SELECT string_agg(id || ' ' || (customer->>'name') || ' ' ||
			(lines->0->'product'->>'name'), ', ' ORDER BY id) FROM orders`).Scan(&got))
		equal(t, "the copy", got, want)
	}
	expect("1 a customer a product, 2 a customer a product")
	s.apply(write("products id name", 1, "renamed"), spanner.Delete("orders", spanner.Key{2}))
	expect("1 a customer renamed")
}
