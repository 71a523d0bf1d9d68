package poller_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

// shopDDL has every kind of join: a foreign key, interleaving, and columns that only the settings pair.
func shopDDL(d databasepb.DatabaseDialect) (ddl []string) {
	for _, t := range [][3]string{
		{"customers (id INT64, name STRING(MAX), email STRING(MAX)", "id"},
		{"makers (id INT64, name STRING(MAX)", "id"},
		{"products (id INT64, name STRING(MAX), stock INT64, maker_id INT64", "id"},
		{"orders (id INT64, status STRING(MAX), customer_id INT64, FOREIGN KEY (customer_id) REFERENCES customers (id)", "id"},
		{"lines (id INT64, line INT64, product_id INT64", "id, line", "INTERLEAVE IN PARENT orders ON DELETE CASCADE"},
		{"notes (note INT64, line INT64, order_id INT64, words STRING(MAX)", "note"},
	} {
		sql := strings.TrimSuffix(fmt.Sprintf("CREATE TABLE %s) PRIMARY KEY (%s), %s", t[0], t[1], t[2]), ", ")
		if d == postgreSQL {
			sql = fmt.Sprintf("CREATE TABLE %s, PRIMARY KEY (%s)) %s", t[0], t[1], t[2])
			sql = strings.NewReplacer("INT64", "bigint", "STRING(MAX)", "text").Replace(sql)
		}
		ddl = append(ddl, sql)
	}
	return append(ddl, "CREATE INDEX lines_by_product ON lines (product_id)",
		"CREATE INDEX products_by_maker ON products (maker_id DESC, stock)", "CREATE INDEX notes_by_line ON notes (order_id, line)")
}

func ordersTable() poller.Table {
	return poller.Table{Name: "orders", Format: event.Plain, Embed: []poller.Embed{
		{Name: "customer", Table: "customers", IncludeColumns: []string{"name"}},
		{Name: "lines", Embed: []poller.Embed{
			{Name: "notes", On: map[string]string{"id": "order_id", "line": "line"}},
			{
				Name: "product", Table: "products", On: map[string]string{"product_id": "id"}, ExcludeColumns: []string{"stock"},
				Embed: []poller.Embed{{Name: "maker", Table: "makers", On: map[string]string{"maker_id": "id"}}},
			},
		}},
	}}
}

func shopStack(t testing.TB, cfg speztest.Config, ddl ...string) stack {
	return newStack(t, cfg, append(shopDDL(cfg.Dialect), ddl...)...)
}

// ordersConfig returns the settings of a feed of documents that starts now, and makes its stream if there is none.
func (s stack) ordersConfig(sink poller.Sink) poller.Config {
	cfg := s.config(sink)
	cfg.ChangeStream, cfg.Tables = "changes", []poller.Table{ordersTable()}
	ddl, err := s.poller(cfg).SourceDDL(s.t.Context())
	if must(s.t, err); len(ddl.Stream) > 0 {
		s.ddl(ddl.Stream...)
	}
	cfg.Tables[0].Start = s.status(s.poller(cfg)).Time
	return cfg
}

// write sets some columns of a row, as in write("orders id status", 7, "paid").
func write(tableAndColumns string, values ...any) *spanner.Mutation {
	names := strings.Fields(tableAndColumns)
	return spanner.InsertOrUpdate(names[0], names[1:], values)
}

type (
	orderDocument struct {
		ID       int64
		Status   spanner.NullString
		Customer *named
		Lines    []orderLine
	}
	orderLine struct {
		Line    int64
		Notes   []struct{ Words string }
		Product *product
	}
	product struct {
		Name  string
		Maker *named
	}
	named struct{ Name string }
)

func documentOf(t testing.TB, e seen) (doc orderDocument) {
	must(t, json.Unmarshal(e.Data, &doc))
	return doc
}

// joinAt joins the shop's tables as they were at a time, without the poller's help.
func (s stack) joinAt(at time.Time) map[int64]orderDocument {
	const sql = `SELECT o.id, o.status, c.name, l.line, p.name, m.name, n.words FROM orders o
		LEFT JOIN customers c ON c.id = o.customer_id LEFT JOIN lines l ON l.id = o.id
		LEFT JOIN products p ON p.id = l.product_id LEFT JOIN makers m ON m.id = p.maker_id
		LEFT JOIN notes n ON n.order_id = l.id AND n.line = l.line ORDER BY o.id, l.line, n.note`
	docs := map[int64]orderDocument{}
	nameOf := func(name spanner.NullString) *named {
		if !name.Valid {
			return nil
		}
		return &named{name.StringVal}
	}
	rows := s.Spanner.Single().WithTimestampBound(spanner.ReadTimestamp(at)).Query(s.t.Context(), spanner.NewStatement(sql))
	must(s.t, rows.Do(func(r *spanner.Row) error {
		var id int64
		var line spanner.NullInt64
		var status, customer, productName, maker, words spanner.NullString
		err := r.Columns(&id, &status, &customer, &line, &productName, &maker, &words)
		doc := orderDocument{ID: id, Status: status, Customer: nameOf(customer), Lines: append([]orderLine{}, docs[id].Lines...)}
		if n := len(doc.Lines); line.Valid && (n == 0 || doc.Lines[n-1].Line != line.Int64) {
			doc.Lines = append(doc.Lines, orderLine{Line: line.Int64, Notes: []struct{ Words string }{}})
			if productName.Valid {
				doc.Lines[n].Product = &product{productName.StringVal, nameOf(maker)}
			}
		}
		if words.Valid {
			last := &doc.Lines[len(doc.Lines)-1]
			last.Notes = append(last.Notes, struct{ Words string }{words.StringVal})
		}
		docs[id] = doc
		return err
	}))
	return docs
}

// checkDocuments fails unless each event is the join at its time, and the latest of each are the join now.
func (s stack) checkDocuments(events []seen) {
	s.t.Helper()
	joins, latest := map[time.Time]map[int64]orderDocument{}, map[int64]seen{}
	for _, e := range events {
		if joins[e.CommitTime] == nil {
			joins[e.CommitTime] = s.joinAt(e.CommitTime)
		}
		doc := documentOf(s.t, e)
		want, exists := joins[e.CommitTime][doc.ID]
		equal(s.t, fmt.Sprintf("whether order %d existed at its %s", doc.ID, e.Op), exists, e.Op != event.Delete)
		if exists {
			equal(s.t, "the document at "+e.CommitTime.String(), doc, want)
		}
		if e.CommitTime.After(latest[doc.ID].CommitTime) {
			latest[doc.ID] = e
		}
	}
	held := map[int64]orderDocument{}
	for id, e := range latest {
		if e.Op != event.Delete {
			held[id] = documentOf(s.t, e)
		}
	}
	equal(s.t, "the latest documents", held, s.joinAt(s.apply(write("makers id name", -1, "a write for its time"))))
}

// fillShop writes n orders from one on, each with a line of the same product.
func (s stack) fillShop(from, n int) {
	s.addOrders(from, n, write("customers id name", 1, "a customer"), write("products id name", 1, "a product"))
}

// addOrders writes orders of the first customer for the first product, after some other writes.
func (s stack) addOrders(from, n int, writes ...*spanner.Mutation) {
	for id := from; id < from+n; id++ {
		writes = append(writes, write("orders id customer_id", id, 1), write("lines id line product_id", id, 1, 1))
		if len(writes) >= 1000 || id == from+n-1 {
			s.apply(writes...)
			writes = nil
		}
	}
}
