package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	"github.com/googleapis/gax-go/v2"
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
	{name: "bigquery", stream: true, format: event.Binary},
}

// isCopy reports, by the name of a feed or its destination, whether that mends its gaps by itself.
func isCopy(name string) bool {
	return strings.HasPrefix(name, "postgres") || strings.HasPrefix(name, "bigquery")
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
	// stopWatching ends watchCopies, and returns how often it found the copy in PostgreSQL right.
	stopWatching func() int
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
	schema, err := s.operator(outsideFeeds[3], "").Schema(s.t.Context(), "accounts")
	s.must(err)
	s.must(o.sinks["bigquery"].(*bigquerysink.Sink).Create(s.t.Context(), schema))
	ctx, cancel := context.WithCancel(s.t.Context())
	checks := make(chan int)
	go func() { checks <- s.watchCopies(ctx) }()
	o.stopWatching = sync.OnceValue(func() int {
		cancel()
		return <-checks
	})
	s.t.Cleanup(func() { o.stopWatching() })
}

// watchCopies holds the copy in PostgreSQL against the source as it was at complete_through, again
// and again, and returns how often. Meanwhile it does the work of BigQuery's subscription.
func (s *soak) watchCopies(ctx context.Context) (checks int) {
	pool := pgtest.Open(s.t, s.outside.Postgres)
	for gax.Sleep(ctx, 2*pollInterval()) == nil {
		s.applyToWarehouse()
		at, copied, err := s.readCopy(ctx, pool)
		if err != nil || at == nil { // the server has crashed, or the copy is being filled
			continue
		}
		source := map[int64]string{}
		rows := s.Spanner.Single().WithTimestampBound(spanner.ReadTimestamp(*at)).
			Read(ctx, "accounts", spanner.AllKeys(), []string{"id", "note", "amount", "scan"})
		err = rows.Do(func(row *spanner.Row) error {
			var id int64
			var a account
			err := row.Columns(&id, &a.note, &a.amount, &a.scan)
			source[id] = a.digest()
			return err
		})
		if err != nil { // it has met one of the faults
			continue
		}
		if !maps.EqualFunc(copied, source, func(c change, digest string) bool { return c.Digest == digest }) {
			s.t.Errorf("postgres: torn: as of %s its %d rows are not the source's %d", at.Format(time.RFC3339Nano), len(copied), len(source))
			break
		}
		checks++
	}
	return checks
}

func (s *soak) applyToWarehouse() {
	messages, err := s.Drain(context.WithoutCancel(s.t.Context()), "bigquery-soak-accounts")
	if err = errors.Join(err, s.outside.warehouse.Apply("accounts", messages)); err != nil {
		s.t.Errorf("bigquery: %v", err)
	}
}

// readCopy returns the copy's rows, and up to what time it says that it is complete.
func (s *soak) readCopy(ctx context.Context, pool *pgxpool.Pool) (at *time.Time, copied map[int64]change, err error) {
	const query = `SELECT complete_through, ARRAY(SELECT to_jsonb(a) - 'changed' ||
		jsonb_build_object('scan', translate(encode(scan, 'base64'), E'\n', '')) FROM accounts a)::text[] FROM spez_progress`
	var rows []string
	err = pool.QueryRow(ctx, query, pgx.QueryExecModeExec).Scan(&at, &rows)
	copied = map[int64]change{}
	for _, row := range rows {
		c := s.observePlain(change{Op: event.Snapshot, At: time.Now()}, []byte(row))
		copied[c.Row] = c
	}
	return at, copied, err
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

	if checks := o.stopWatching(); checks == 0 {
		s.t.Error("postgres: it was never found complete")
	} else {
		s.t.Logf("postgres was found right at complete_through %d times", checks)
	}
	// A sweep misses a row that was still on its way into BigQuery, if the stream has missed its delete.
	s.applyToWarehouse()
	for _, m := range o.warehouse.Rows("accounts") {
		c := s.observePlain(change{Op: event.Snapshot, At: time.Now()}, m.Data)
		if last := h.at(c.Row, c.At); last.Op != event.Delete || h.owes(last.At) {
			stored = append(stored, c)
		}
	}
	judge("bigquery", stored, promise{existing: true, once: true})

	_, copied, err := s.readCopy(ctx, pgtest.Open(s.t, o.Postgres))
	s.must(err)
	h.gaps = nil
	judge("postgres", slices.Collect(maps.Values(copied)), promise{existing: true, once: true})
}

// awaitCopies waits until the copies have applied all that their feeds have sent.
func (s *soak) awaitCopies() {
	ctx, cancel := context.WithTimeout(s.t.Context(), 2*time.Minute)
	defer cancel()
	for _, f := range outsideFeeds {
		if isCopy(f.name) {
			s.must(s.operator(f, f.name).Wait(ctx, time.Time{}))
		}
	}
}
