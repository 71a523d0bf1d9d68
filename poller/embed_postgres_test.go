package poller_test

import (
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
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
		var through time.Time
		must(t, pgtest.Open(t, url).QueryRow(t.Context(), "SELECT complete_through FROM spez_progress").Scan(&through))
		equal(t, "the fraction of complete_through", through.Nanosecond(), 0)
	}
	expect("1 a customer a product, 2 a customer a product")
	s.apply(write("products id name", 1, "renamed"), spanner.Delete("orders", spanner.Key{2}))
	expect("1 a customer renamed")
}

type atomicSink struct{ poller.Sink }

func (atomicSink) Describe(string) poller.Destination { return poller.Destination{Atomic: true} }

// The changes are a backlog, which would otherwise share one read.
func TestAnAtomicCopyGetsEachDocumentAsOfEachSecond(t *testing.T) {
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	cfg := s.ordersConfig(atomicSink{rec})
	lastOf := map[int64]time.Time{}
	proctest.Eventually(t, "commits in three seconds", func() bool {
		at := s.apply(write("orders id status", 1, time.Now().String()))
		lastOf[at.Add(-1).Unix()] = at
		return len(lastOf) == 3
	})
	s.once(cfg)
	for _, at := range lastOf {
		if !slices.ContainsFunc(rec.all(), func(e seen) bool { return e.CommitTime.Equal(at) }) {
			t.Errorf("no document is as of %v, the last commit of its second", at)
		}
	}
}
