package poller_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// shopHistory makes seeded changes to a few rows of each table.
type shopHistory struct {
	stack
	random *rand.Rand
	orders map[int]bool
}

func newShopHistory(s stack, seed uint64) *shopHistory {
	for id := range 3 {
		s.apply(write("customers id name", id, "first"))
	}
	return &shopHistory{s, rand.New(rand.NewPCG(seed, 28)), map[int]bool{}}
}

// commit makes one transaction of up to three changes.
func (h *shopHistory) commit() {
	var writes []*spanner.Mutation
	for range 1 + h.random.IntN(3) {
		writes = append(writes, h.change())
	}
	h.apply(writes...)
}

func (h *shopHistory) change() *spanner.Mutation {
	n, name := h.random.IntN, fmt.Sprint("name ", h.random.Int32())
	orNull := func(below int) spanner.NullInt64 { return spanner.NullInt64{Int64: int64(n(below)), Valid: n(8) > 0} }
	order := n(6)
	switch kind := n(16); {
	case !h.orders[order] || kind == 0:
		h.orders[order] = true
		return write("orders id status customer_id", order, name, orNull(3))
	case kind == 1:
		h.orders[order] = false
		return spanner.Delete("orders", spanner.Key{order})
	case kind < 5:
		return write("lines id line product_id", order, n(2), orNull(3))
	case kind == 5:
		return spanner.Delete("lines", spanner.Key{order, n(2)})
	case kind < 8:
		return write("notes note order_id line words", n(5), orNull(6), n(2), name)
	case kind == 8: // half of the columns that join it
		return write("notes note order_id words", n(5), order, "moved")
	case kind == 9:
		return write("notes note words", n(5), name)
	case kind < 12:
		return write("products id name maker_id", n(3), name, orNull(2))
	case kind == 12:
		return write("makers id name", n(2), name)
	case kind == 13:
		return write("customers id name", n(3), name)
	}
	return spanner.Delete([]string{"notes", "products", "makers"}[n(3)], spanner.Key{n(3)})
}

// The tests with kills check the same in GoogleSQL, with the other capture types.
func TestLongDocumentsAreTheJoinAtTheirTime(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{Dialect: postgreSQL}), &recorder{}
	h := newShopHistory(s, uint64(postgreSQL))
	for range 25 {
		h.commit()
	}
	// Spanner's default, whose records lack some old values.
	s.ddl(createStream(postgreSQL, "changes", "customers, makers, products, orders, lines, notes", "OLD_AND_NEW_VALUES"))
	cfg := s.ordersConfig(rec)
	cfg.Snapshot = true
	p := s.start(cfg)
	for range 6 {
		for range 6 {
			h.commit()
		}
		must(t, p.Wait(t.Context(), time.Time{}))
		s.checkDocuments(rec.all())
	}
}

func TestDocumentsSurviveKillsAndSplits(t *testing.T) { followShop(t, 1, "NEW_VALUES") }

func TestLongDocumentsSurviveKillsAndSplitsWithWholeRows(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for seed, captureType := range map[int]string{0: "NEW_ROW_AND_OLD_VALUES", 2: "NEW_ROW"} {
		t.Run(captureType, func(t *testing.T) { followShop(t, seed, captureType) })
	}
}

func followShop(t *testing.T, seed int, captureType string) {
	t.Parallel()
	s := shopStack(t, speztest.Config{Lineage: &speztest.Lineage{Seed: uint64(seed), Partitions: 3, Every: 8}})
	out, h := s.outletOf(sinkKinds[seed%2], "orders"), newShopHistory(s, uint64(seed))
	for range 20 {
		h.commit()
	}
	s.ddl(createStream(googleSQL, "changes", "customers, makers, products, orders, lines, notes", captureType))
	j, sent := s.job(), s.counter(sends)
	j.Stream, j.Snapshot, j.Queue, j.Tables = "changes", true, seed%2 == 1, []poller.Table{ordersTable()}
	for range 3 {
		victim := s.spawn("victim", j)
		for range 3 {
			before := sent.Load()
			for range 10 {
				h.commit()
			}
			s.apply(write("orders id", 100))
			s.apply(write("orders id status", 100, fmt.Sprint(before))) // so that there is something to wait for
			proctest.Eventually(t, "more documents", func() bool { return sent.Load() > before })
		}
		victim.Kill()
	}
	s.finish(j)
	s.checkDocuments(out.collect())
}

func TestWhichChangesSendADocument(t *testing.T) {
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	s.fillShop(1, 2)
	s.apply(write("notes note order_id line words", 1, 1, 1, "a note"))
	p := s.start(s.ordersConfig(rec))
	whole := []*spanner.Mutation{write("orders id", 3)}
	for line := range 20 {
		whole = append(whole, write("lines id line", 3, line))
	}
	for _, c := range []struct {
		what, want string
		writes     []*spanner.Mutation
	}{
		{"an order with its lines", "upsert 3", whole},
		{"columns that are not embedded, and a value as it was", "", []*spanner.Mutation{
			write("customers id email", 1, "new"), write("products id name stock", 1, "a product", 7),
		}},
		{"a rename", "upsert 1, upsert 2", []*spanner.Mutation{write("products id name", 1, "renamed")}},
		{"a move", "upsert 1, upsert 2", []*spanner.Mutation{write("notes note order_id", 1, 2)}},
		{"a cascading delete", "delete 2", []*spanner.Mutation{spanner.Delete("orders", spanner.Key{2})}},
		{"a row of no document", "", []*spanner.Mutation{write("notes note words", 1, "left behind")}},
	} {
		before := rec.len()
		must(t, p.Wait(t.Context(), s.apply(c.writes...)))
		var got []string
		for _, e := range rec.all()[before:] {
			got = append(got, fmt.Sprint(e.Op, " ", e.row["id"]))
		}
		slices.Sort(got)
		equal(t, c.what, strings.Join(got, ", "), c.want)
	}
}

func TestAnEmbeddedTableCanBeSentByItselfToo(t *testing.T) {
	t.Parallel()
	s, documents, rows := shopStack(t, speztest.Config{}), &recorder{}, &recorder{}
	s.fillShop(1, 2)
	cfg := s.ordersConfig(documents)
	cfg.Tables = append(cfg.Tables, poller.Table{Name: "customers", Sink: rows, StartNow: true})
	s.apply(write("customers id name", 1, "first"))
	s.apply(write("customers id name", 1, "second"))
	s.once(cfg)
	equal(t, "names", column(rows.all(), "name"), []string{"first", "second"})
	s.checkDocuments(documents.all())
}

func TestLongDocumentsAreSentAfterAnOutageThatOutlastsOldVersions(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}, itemsDDL(googleSQL, items)), &recorder{}
	cfg := s.ordersConfig(rec)
	s.once(cfg)
	s.fillShop(1, 2)
	s.apply(spanner.Delete("orders", spanner.Key{2}))
	s.expireVersions()
	s.once(cfg)
	s.checkDocuments(rec.all())
}

func TestShapingHoldsInsideADocument(t *testing.T) {
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	cfg := s.ordersConfig(rec)
	table := &cfg.Tables[0]
	table.HashKey, table.Filter = hashKey, poller.Where(func(row struct{ Status string }) bool { return row.Status == "open" })
	table.Embed = []poller.Embed{
		{Name: "customer", Table: "customers", HashColumns: []string{"email"}, ExcludeColumns: []string{"id", "name"}},
		{Name: "lines", IncludeColumns: []string{"line"}, Filter: poller.Where(func(row struct {
			Product int `spanner:"product_id"`
		}) bool {
			return row.Product > 0
		})},
	}
	s.apply(write("customers id name email", 1, "secret", "secret"), write("orders id status customer_id", 1, "open", 1),
		write("lines id line product_id", 1, 1, 0), write("lines id line product_id", 1, 2, 5), write("orders id status", 2, "secret"))
	s.once(cfg)
	s.apply(write("orders id status", 1, "closed"), write("lines id line product_id", 2, 1, 5))
	s.once(cfg)
	var got []string
	for _, e := range rec.all() {
		got = append(got, string(e.Op)+" "+string(e.Data))
	}
	equal(t, "events", got, []string{
		`upsert {"id":1,"status":"open","customer_id":1,"customer":{"email":"` + hashOf("secret") + `"},"lines":[{"id":1,"line":2}]}`,
		`delete {"id":1,"status":null,"customer_id":null,"customer":null,"lines":null}`,
	})
	table.Embed[0].HashColumns = nil
	table.HashColumns = []string{"status"}
	wantError(t, s.tryOnce(cfg), "customer.email", "in the clear")
}

func TestALinkTableMaySendNoColumnOfItsOwn(t *testing.T) {
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	cfg := s.ordersConfig(rec)
	cfg.Tables[0].Embed = []poller.Embed{{Name: "lines", ExcludeColumns: []string{"id", "line", "product_id"}, Embed: []poller.Embed{
		{Name: "product", Table: "products", On: map[string]string{"product_id": "id"}, IncludeColumns: []string{"name"}},
	}}}
	s.fillShop(1, 1)
	s.once(cfg)
	equal(t, "document", string(rec.all()[0].Data), `{"id":1,"status":null,"customer_id":1,"lines":[{"product":{"id":1,"name":"a product"}}]}`)
}

func TestADocumentOnWhichTheFilterFailsIsRejectedAndNotDeleted(t *testing.T) {
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	cfg := s.ordersConfig(rec)
	type order struct {
		ID     int64
		Status string
	}
	cfg.Tables[0].Filter = poller.Where(func(row order) bool { return row.Status == "open" })
	s.apply(write("orders id status", 1, "open"))
	s.once(cfg)
	s.apply(write("orders id status", 1, nil)) // which a string cannot hold
	if err := s.tryOnce(cfg); !errors.Is(err, poller.ErrRejected) || rec.len() != 1 {
		t.Errorf("%d events, and %v", rec.len(), err)
	}
}

// Spanner need not work out that a parameter is a date, though the emulator does.
func TestAnEmbedsExcludedColumnStaysOutWhenAnotherTakesItsName(t *testing.T) {
	t.Parallel()
	const add = "ALTER TABLE rates ADD COLUMN note STRING(MAX)"
	s, rec := newStack(t, speztest.Config{}, "CREATE TABLE rates (id INT64, rate INT64) PRIMARY KEY (id)", add,
		"CREATE TABLE payments (id INT64) PRIMARY KEY (id)",
		createStream(googleSQL, "changes", "payments, rates", "NEW_ROW_AND_OLD_VALUES")), &recorder{}
	cfg := s.streamConfig(rec, "payments")
	cfg.Tables[0].Embed = []poller.Embed{{
		Name: "rate", Table: "rates", On: map[string]string{"id": "id"}, ExcludeColumns: []string{"note"},
	}}
	s.once(cfg)
	s.apply(write("payments id", 1), write("rates id note", 1, "secret"))
	s.ddl("ALTER TABLE rates DROP COLUMN note")
	s.ddl(add)
	cfg.Tables[0].Embed[0].ExcludeColumns = nil
	s.once(cfg)
	shows := func(e seen) bool { return strings.Contains(string(e.Data), "secret") }
	if rec.len() == 0 || slices.ContainsFunc(rec.all(), shows) {
		t.Errorf("sent %v", column(rec.all(), "rate"))
	}
}

// payments is enough documents for a fan-out.
const payments = 1100

// paymentsAtANewRate returns a feed whose one change is in the documents of all payments.
func paymentsAtANewRate(t *testing.T) (stack, poller.Config, *recorder) {
	s, rec := newStack(t, speztest.Config{}, "CREATE TABLE rates (day DATE, rate INT64) PRIMARY KEY (day)",
		"CREATE TABLE payments (id INT64, sum INT64, day DATE) PRIMARY KEY (id)", "CREATE INDEX by_day ON payments (day)"), &recorder{}
	var writes []*spanner.Mutation
	for id := range payments {
		writes = append(writes, write("payments id day", id, "2026-01-01"))
	}
	s.apply(writes...)
	s.ddl(createStream(googleSQL, "changes", "payments, rates", "NEW_ROW_AND_OLD_VALUES"))
	cfg := s.streamConfig(rec, "payments")
	cfg.Tables[0].IncludeColumns = []string{"sum"}
	cfg.Tables[0].Embed = []poller.Embed{{Name: "rate", Table: "rates", On: map[string]string{"day": "day"}}}
	s.apply(write("rates day rate", "2026-01-01", 2))
	return s, cfg, rec
}

func TestLongOnceWaitsForAFanOutThatBeginsWithinATick(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, cfg, rec := paymentsAtANewRate(t)
	// The fan-out is stored after a tick's read has begun, and that read lasts until the partition has gone on.
	var adding atomic.Bool
	reading := make(chan struct{})
	read := sync.OnceFunc(func() { close(reading) })
	defer read()
	s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		if tagged("spez-fan-out")(c) && !adding.Swap(true) {
			<-reading
		}
		return false
	}})
	s.Inject(speztest.Fault{Delay: 1500 * time.Millisecond, Times: 1, Match: func(c speztest.Call) bool {
		req, _ := c.Request.(*spannerpb.ReadRequest)
		held := adding.Load() && req.GetTable() == "spez_units" && req.GetRequestOptions().GetTransactionTag() == ""
		if held {
			read()
		}
		return held
	}})
	s.once(cfg)
	equal(t, "documents", rec.len(), payments)
}

func TestLongAFanOutFollowsADateThatIsNotSent(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, cfg, rec := paymentsAtANewRate(t)
	untyped := s.counter(func(c speztest.Call) bool {
		req, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		return req.GetParams().GetFields()["p1"].GetStringValue() == "2026-01-01" && req.ParamTypes["p1"].GetCode() != spannerpb.TypeCode_DATE
	})
	s.once(cfg)
	equal(t, "documents", rec.len(), payments)
	equal(t, "queries with a date of no type", untyped.Load(), 0)
}

func TestLongAChangedEmbedOrSchemaSendsEveryDocumentAgain(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	s.fillShop(1, 1)
	cfg := s.ordersConfig(rec)
	run := func(wantEvents int, wantText string) {
		t.Helper()
		before := rec.len()
		s.once(cfg)
		equal(t, "events", rec.len()-before, wantEvents)
		for _, e := range rec.all()[before:] {
			wantError(t, errors.New(string(e.Op)+string(e.Data)), "snapshot", wantText)
		}
	}
	run(0, "")
	cfg.Tables[0].Embed[0].IncludeColumns = []string{"email"}
	run(1, `"email":null`)
	s.ddl("ALTER TABLE products ADD COLUMN color STRING(MAX) DEFAULT ('red')")
	run(1, `"color":"red"`)
	s.ddl("ALTER TABLE customers ADD COLUMN phone STRING(MAX)")
	run(0, "")
}

func TestEmbedsThatAreRefused(t *testing.T) {
	t.Parallel()
	s := shopStack(t, speztest.Config{},
		"CREATE TABLE gifts (id INT64, giver INT64, taker INT64, FOREIGN KEY (giver) REFERENCES orders (id), "+
			"FOREIGN KEY (taker) REFERENCES orders (id)) PRIMARY KEY (id)", "CREATE INDEX customers_by_name ON customers (name)",
		createStream(googleSQL, "changes", "orders, customers(name), gifts", "NEW_ROW"))
	on := func(outer, inner string) map[string]string { return map[string]string{outer: inner} }
	for want, e := range map[string]poller.Embed{
		"neither interleaving nor a foreign key":         {Name: "makers"},
		"on { id = giver } on { id = taker }":            {Name: "gifts"},
		"CREATE INDEX `products_by_stock` ON `products`": {Name: "products", On: on("id", "stock")},
		"CREATE INDEX `orders_by_status` ON `orders`":    {Name: "customers", On: on("status", "name")},
		"status is STRING(MAX), and id is INT64":         {Name: "makers", On: on("status", "id")},
		"a cycle":                                        {Name: "lines", Embed: []poller.Embed{{Name: "order", Table: "Orders"}}},
		"a column of that name":                          {Name: "Status", Table: "customers"},
		"table absent does not exist":                    {Name: "absent"},
		"no column emale":                                {Name: "customers", ExcludeColumns: []string{"emale"}},
		"cannot keep up with column email":               {Name: "customers", IncludeColumns: []string{"email"}},
		"customer_id equals id of customers":             {Name: "customers", HashColumns: []string{"id"}},
		"SET FOR `customers`(`name`), `gifts`, `orders`": {Name: "lines"},
	} {
		cfg := s.config(&recorder{})
		cfg.ChangeStream, cfg.Once = "changes", true
		cfg.Tables = []poller.Table{{Name: "orders", StartNow: true, HashKey: hashKey, Embed: []poller.Embed{e}}}
		cfg.Feed = fmt.Sprint("feed", feeds.Add(1))
		p, err := poller.New(cfg)
		if err == nil {
			err = p.Run(t.Context())
		}
		wantError(t, err, want)
	}
	cfg := s.config(&recorder{})
	cfg.Tables = []poller.Table{ordersTable()}
	wantError(t, s.tryOnce(cfg), "a scan would not notice", "changeStream")
}

func TestADocumentThatIsTooLargeIsRejectedAndTheOthersFlow(t *testing.T) {
	t.Parallel()
	s, rec := shopStack(t, speztest.Config{}), &recorder{}
	cfg := s.ordersConfig(rec)
	s.fillShop(1, 3)
	// Order 1 has rows of its own that are too many to read, and order 2 has one row too many times.
	large := strings.Repeat("x", 1<<20)
	s.apply(write("products id name", 2, large))
	for n := range 11 {
		s.apply(write("notes note order_id line words", n, 1, 1, large), write("lines id line product_id", 2, n, 2))
	}
	cfg.Snapshot = true
	wantError(t, s.tryOnce(cfg), "rejected")
	equal(t, "documents", column(rec.all(), "id"), []string{"3"})
	feed := s.poller(cfg).Feed()
	rejects, err := feed.Rejects(t.Context(), poller.Reject{}, 10)
	must(t, err)
	equal(t, "rejected", len(rejects), 2)
	wantError(t, errors.New(rejects[0].Reason), "over 10 MiB")

	s.apply(spanner.Delete("notes", spanner.AllKeys()), write("products id name", 2, "small"))
	_, err = feed.Resend(t.Context(), poller.RejectFilter{All: true})
	must(t, err)
	s.checkDocuments(rec.all())
}

func TestLongARowInManyDocumentsLetsOtherChangesPass(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	const orders = 1100
	s := shopStack(t, speztest.Config{})
	s.fillShop(1, orders)
	var holding atomic.Bool
	rec := &recorder{}
	rec.before = func(_ context.Context, b poller.Batch) error {
		if last := b.Events[len(b.Events)-1]; holding.Load() && strings.HasPrefix(string(last.Data), fmt.Sprintf(`{"id":%d,`, orders)) {
			return errors.New("the last document must wait")
		}
		return nil
	}
	cfg := s.ordersConfig(rec)
	cfg.Tables[0].OrderingLanes = 1
	cfg.GracePeriod = time.Millisecond
	holding.Store(true)
	p := s.start(cfg)
	renamed := s.apply(write("products id name", 1, "first"))
	rec.await(t, 1)
	s.apply(write("products id name", 1, "second"))
	s.apply(write("orders id", 0))
	proctest.Eventually(t, "a new order passes", func() bool { return slices.Contains(column(rec.all(), "id"), "0") })
	status := s.status(p.Poller)
	equal(t, "fan-outs", len(unitNames(status, poller.KindFanOut)), 1)
	for _, u := range status.Units {
		if u.Kind == poller.KindFanOut && !u.Position.Before(renamed) {
			t.Error("the fan-out's position has passed a change that it has not sent")
		}
	}
	p.stop()
	holding.Store(false)
	s.once(cfg)
	s.checkDocuments(rec.all())
}

func TestPreviewAndSchemaShowTheDocument(t *testing.T) {
	t.Parallel()
	s := shopStack(t, speztest.Config{})
	s.fillShop(1, 2)
	cfg := s.config(nil)
	cfg.ChangeStream, cfg.Tables = "changes", []poller.Table{ordersTable()}
	preview, err := s.poller(cfg).Preview(t.Context(), "orders", 5)
	must(t, err)
	rec := &recorder{}
	must(t, rec.Send(t.Context(), poller.Batch{Schema: preview.Schema, Events: preview.Events}))
	s.checkDocuments(rec.all())
	wantError(t, errors.New(preview.Schema.String()), "spez.orders_lines_product_maker")
	equal(t, "op", preview.Events[0].Op, event.Snapshot)
}
