package demo

import (
	"context"
	"maps"
	"sync"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
)

var shopDDL = []string{
	`CREATE TABLE Orders (ID INT64 NOT NULL, Customer STRING(MAX), Item STRING(MAX), Cents INT64,
		Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)) PRIMARY KEY (ID)`,
	// The key is new for each write, so an order that is charged twice shows twice.
	`CREATE TABLE Payments (ID STRING(36) NOT NULL DEFAULT (GENERATE_UUID()), OrderID INT64, Cents INT64) PRIMARY KEY (ID)`,
}

type order struct {
	ID       int64
	Customer string `json:",omitempty"`
	Item     string `json:",omitempty"`
	Cents    int64  `json:",omitempty"`
}

func (o order) write() *spanner.Mutation {
	return spanner.InsertOrUpdate("Orders", []string{"ID", "Customer", "Item", "Cents", "Timestamp"},
		[]any{o.ID, o.Customer, o.Item, o.Cents, spanner.CommitTimestamp})
}

// shop writes orders, and remembers them apart from the database.
type shop struct {
	client *spanner.Client
	lastID int64
	ledger map[int64]order // the orders as they should be now; nil when nobody checks
}

func (s *shop) next() order {
	s.lastID++
	items := [...]string{"teapot", "lamp", "kite", "atlas", "compass", "blanket", "radio"}
	return order{ID: s.lastID, Customer: "customer-" + string(rune('a'+s.lastID%5)), Item: items[s.lastID%7], Cents: 500 + s.lastID*731%9000}
}

func (s *shop) note(orders ...order) {
	for _, o := range orders {
		if s.ledger != nil {
			s.ledger[o.ID] = o
		}
	}
}

// sell writes n orders in one commit.
func (s *shop) sell(ctx context.Context, n int) error {
	var ms []*spanner.Mutation
	for range n {
		o := s.next()
		ms = append(ms, o.write())
		s.note(o)
	}
	_, err := s.client.Apply(ctx, ms)
	return err
}

// change is a decoded event.
type change struct {
	id  string
	op  event.Op
	row order
}

// eventLog records what a consumer is given.
type eventLog struct {
	mu     sync.Mutex
	closed bool
	all    []change
}

func (l *eventLog) record(_ context.Context, e *consumer.Event, row order) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.all = append(l.all, change{e.ID, e.Op, row})
	}
	return nil
}

func (l *eventLog) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed, l.all = true, nil
}

func (l *eventLog) changes() []change {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.all[:len(l.all):len(l.all)]
}

// shows reports whether the log's changes add up to these orders.
func (l *eventLog) shows(orders map[int64]order) bool { return maps.Equal(fold(l.changes()), orders) }

// distinct drops the repeats that delivery at least once allows.
func distinct(all []change) (first []change) {
	seen := map[string]bool{}
	for _, c := range all {
		if !seen[c.id] {
			seen[c.id], first = true, append(first, c)
		}
	}
	return first
}

// fold builds the table that the changes describe.
func fold(all []change) map[int64]order {
	table := map[int64]order{}
	for _, c := range distinct(all) {
		if table[c.row.ID] = c.row; c.op == event.Delete {
			delete(table, c.row.ID)
		}
	}
	return table
}
