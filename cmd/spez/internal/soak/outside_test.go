package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kfake"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/api/option"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/bigquerytest"
	"github.com/spez/spez/internal/kafkatest"
	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/bigquerysink"
	"github.com/spez/spez/poller/kafkasink"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/poller/webhooksink"
)

// outsideFeeds each go to one of the destinations that a URL names.
var outsideFeeds = []feed{
	{name: "postgres", stream: true, format: event.Binary},
	{name: "kafka", stream: true, format: event.Plain},
	{name: "webhook", format: event.Binary},
	{name: "bigquery", format: event.Binary},
}

// chooseFeeds empties one of the two lists.
func chooseFeeds(outside bool) {
	if outside {
		feeds = nil
	} else {
		outsideFeeds = nil
	}
}

func allFeeds() []feed { return slices.Concat(feeds, outsideFeeds) }

// addresses are those of the outside destinations.
type addresses struct {
	Postgres, Webhook, BigQuery string
	Kafka                       []string
}

// sinks returns a sink for each outside feed, by its name.
func (a addresses) sinks(topics *pubsub.Client) (map[string]poller.Sink, error) {
	if outsideFeeds == nil {
		return map[string]poller.Sink{}, nil
	}
	pool, err1 := pgxpool.New(context.Background(), a.Postgres)
	copied, err2 := postgressink.New(postgressink.Config{Pool: pool})
	kafka, err3 := kafkasink.New(kafkasink.Config{Brokers: a.Kafka})
	webhook, err4 := webhooksink.New(webhooksink.Config{URL: a.Webhook, Secrets: []string{"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"}})
	service, err5 := bigquery.NewService(context.Background(), option.WithEndpoint("http://"+a.BigQuery), option.WithoutAuthentication())
	warehouse, err6 := bigquerysink.New(bigquerysink.Config{PubSub: topics, BigQuery: service, Project: "soak", Dataset: "soak"})
	return map[string]poller.Sink{"postgres": copied, "kafka": kafka, "webhook": webhook, "bigquery": warehouse}, errors.Join(err1, err2, err3, err4, err5, err6)
}

// outside is the far ends of the outside feeds.
type outside struct {
	addresses
	sinks     map[string]poller.Sink
	postgres  *pgtest.Server
	kafka     *kafkatest.Cluster
	warehouse *bigquerytest.Server

	mu     sync.Mutex
	posted []change
}

// plainRow is an account in plain JSON, which has bytes in base64, as Spanner does.
type plainRow struct {
	ID                 int64
	Note, Amount, Scan any
	Changed            time.Time
	Secret             json.RawMessage
}

func (s *soak) observePlain(c change, data []byte) change {
	var row plainRow
	if err := json.Unmarshal(data, &row); err != nil || row.Secret != nil {
		s.t.Errorf("leaked or altered: %s: %v", data, err)
	}
	if c.Row, c.At = row.ID, cmp.Or(c.At, row.Changed); c.Op != event.Delete {
		c.Digest = digest(row.Note, row.Amount, row.Scan)
	}
	return c
}

func (s *soak) startOutside() {
	o := &outside{postgres: pgtest.Start(s.t), kafka: kafkatest.Start(s.t, kfake.SeedTopics(3, "accounts")), warehouse: bigquerytest.Start(s.t)}
	receiver := httptest.NewServer(http.HandlerFunc(s.receive))
	s.t.Cleanup(receiver.Close)
	o.addresses = addresses{o.postgres.NewDatabase(s.t), receiver.URL, o.warehouse.Host, o.kafka.ListenAddrs()}
	var err error
	o.sinks, err = o.addresses.sinks(s.PubSub)
	s.must(err)
	s.outside = o
	s.setUpBigQuery()
}

// setUpBigQuery gives the table the source's columns, as an operator must after adding one.
func (s *soak) setUpBigQuery() {
	if outsideFeeds == nil {
		return
	}
	schema, err := s.operator(outsideFeeds[3], "").Schema(s.t.Context(), "accounts")
	s.must(err)
	s.must(s.outside.sinks["bigquery"].(*bigquerysink.Sink).Create(s.t.Context(), schema))
}

// receive is a webhook that fails now and then, before or after it has taken the events.
func (s *soak) receive(w http.ResponseWriter, r *http.Request) {
	var batch struct {
		Events []struct {
			ID  string
			Op  event.Op
			At  time.Time `json:"commit_ts"`
			Row json.RawMessage
		}
	}
	fate := rand.IntN(20)
	if json.NewDecoder(r.Body).Decode(&batch) != nil || fate == 0 {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	s.outside.mu.Lock()
	defer s.outside.mu.Unlock()
	for _, e := range batch.Events {
		s.outside.posted = append(s.outside.posted, s.observePlain(change{ID: e.ID, Op: e.Op, At: e.At}, e.Row))
	}
	if fate == 1 {
		panic(http.ErrAbortHandler)
	}
}

// disturbOutside crashes PostgreSQL, and has Kafka hang up for a while and move its leaders.
func (s *soak) disturbOutside() {
	if outsideFeeds == nil {
		return
	}
	mend := s.outside.kafka.OnProduce(func() error { return errors.New("hang up") })
	s.outside.postgres.Crash()
	s.outside.kafka.ShufflePartitionLeaders()
	time.AfterFunc(lease, mend)
}

// checkOutside judges what Kafka and the webhook got, and what the two copies hold.
func (s *soak) checkOutside(h *history, gaps map[string][]poller.Gap, judge func(string, []change, promise)) {
	o, ctx := s.outside, s.t.Context()
	var produced, stored []change
	for _, e := range o.kafka.TakeEvents("accounts") {
		produced = append(produced, s.observePlain(change{ID: e.ID, Op: e.Op, At: e.CommitTime}, e.Data))
	}
	h.gaps = gaps["kafka"]
	judge("kafka", produced, promise{everyChange: true, existing: true, ordered: true})
	o.mu.Lock()
	defer o.mu.Unlock()
	judge("webhook", o.posted, promise{existing: true})

	messages, err := s.Drain(ctx, "bigquery-soak-accounts")
	s.must(errors.Join(err, o.warehouse.Apply("accounts", messages)))
	for _, m := range o.warehouse.Rows("accounts") {
		stored = append(stored, s.observePlain(change{Op: event.Upsert}, m.Data))
	}
	judge("bigquery", stored, promise{existing: true, once: true})

	// Each row must be the last that the ledger has, unless that is a delete that the stream missed.
	rows, _ := pgtest.Open(s.t, o.Postgres).Query(ctx, "SELECT to_jsonb(a) - 'changed' || jsonb_build_object('scan', translate(encode(scan, 'base64'), E'\\n', '')) FROM accounts a")
	copied, err := pgx.CollectRows(rows, pgx.RowTo[[]byte])
	s.must(err)
	stored, h.gaps = nil, gaps["postgres"]
	for _, row := range copied {
		c := s.observePlain(change{Op: event.Snapshot, At: time.Now()}, row)
		if last := h.at(c.Row, c.At); last.Op != event.Delete || h.owes(last.At) {
			stored = append(stored, c)
		}
	}
	judge("postgres", stored, promise{existing: true, once: true})
}
