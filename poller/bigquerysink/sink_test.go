package bigquerysink_test

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/big"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/bigquerytest"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/bigquerysink"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/sinktest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type rig struct {
	*bigquerysink.Sink
	t      *testing.T
	env    *speztest.Env
	server *bigquerytest.Server
	table  poller.Table
}

func rigOn(t *testing.T, env *speztest.Env, table string) *rig {
	r := &rig{t: t, env: env, server: bigquerytest.Start(t), table: poller.Table{Name: table}}
	r.restart()
	return r
}

// newRig makes a table t, and sets its copy up.
func newRig(t *testing.T, definition string) *rig {
	t.Parallel()
	r := rigOn(t, speztest.New(t, speztest.Config{DDL: append(poller.DDL(0), "CREATE TABLE t "+definition)}), "t")
	must(0, r.Create(t.Context(), r.schema()))
	return r
}

// restart forgets what the sink knew of the copy.
func (r *rig) restart() {
	r.Sink = must(bigquerysink.New(bigquerysink.Config{PubSub: r.env.PubSub, BigQuery: r.server.Client, Project: "p", Dataset: "shop"}))
}

func (r *rig) poller() *poller.Poller {
	return must(poller.New(poller.Config{
		Source: r.env.Spanner, Sink: r.Sink, Tables: []poller.Table{r.table}, Once: true,
		Logger: slog.New(slog.NewTextHandler(r.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	}))
}

func (r *rig) schema() *avro.Schema { return must(r.poller().Schema(r.t.Context(), r.table.Name)) }

func (r *rig) alter(ddl ...string) { must(0, r.env.ApplyDDL(r.t.Context(), ddl...)) }

func (r *rig) put(columns string, values ...any) {
	must(r.env.Spanner.Apply(r.t.Context(), []*spanner.Mutation{spanner.InsertOrUpdate("t", strings.Split(columns, ","), values)}))
}

func (r *rig) once() error {
	r.restart()
	p := r.poller()
	if ddl := must(p.SourceDDL(r.t.Context())); len(ddl.Stream) > 0 {
		r.alter(ddl.Stream...)
	}
	ctx, cancel := context.WithTimeout(r.t.Context(), 2*time.Minute)
	defer cancel()
	return cmp.Or(p.Run(ctx), ctx.Err())
}

func (r *rig) published() []*pubsubpb.PubsubMessage {
	return must(r.env.Drain(r.t.Context(), "bigquery-shop-"+r.table.Name))
}

// events applies what has been published, last first, and returns the table.
func (r *rig) events() (rows []event.Event) {
	messages := r.published()
	slices.Reverse(messages)
	must(0, r.server.Apply(r.table.Name, messages))
	for _, m := range r.server.Rows(r.table.Name) {
		rows = append(rows, event.Event{ID: m.Attributes[event.AttrID], Data: m.Data})
	}
	return rows
}

// expect runs the feed, and fails unless the copy then has these rows, less Spez's IDs.
func (r *rig) expect(want ...string) {
	r.t.Helper()
	if err := r.once(); err != nil && !errors.Is(err, poller.ErrRejected) {
		r.t.Fatal(err)
	}
	var got []string
	for _, e := range r.events() {
		var fields map[string]json.RawMessage
		must(0, json.Unmarshal(e.Data, &fields))
		for _, own := range []string{"_CHANGE_TYPE", "_CHANGE_SEQUENCE_NUMBER", "_spez_id", "_spez_row"} {
			delete(fields, own)
		}
		got = append(got, string(must(json.Marshal(fields))))
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		r.t.Errorf("got  %s\nwant %s", got, want)
	}
}

func (r *rig) rejects() []poller.Reject {
	return must(r.poller().Feed().Rejects(r.t.Context(), poller.Reject{}, 10))
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(err), part) {
			t.Errorf("got %v, want %q", err, part)
		}
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	sinktest.Run(t, func(t *testing.T, env *speztest.Env) sinktest.Subject {
		r := rigOn(t, env, sinktest.Table)
		must(0, r.Create(t.Context(), r.schema()))
		return sinktest.Subject{
			Sink: r.Sink, JSON: true, Copy: true, Take: r.events,
			Hang: func() func() { return env.Inject(speztest.Fault{Method: "Publish", Stall: true}) },
			Break: func() func() {
				return env.Inject(speztest.Fault{Method: "Publish", Err: status.Error(codes.PermissionDenied, "not this account")})
			},
		}
	})
}

func TestValuesArriveWithTheExactOnesBesideThem(t *testing.T) {
	r := newRig(t, "(k INT64, b BYTES(9), f FLOAT32, j JSON, l ARRAY<INT64>, n NUMERIC, ts TIMESTAMP) PRIMARY KEY (k)")
	r.put("k,b,f,j,l,n,ts", 1, []byte{1}, float32(0.5), spanner.NullJSON{Value: map[string]int{"a": 1}, Valid: true},
		[]spanner.NullInt64{{Int64: 1<<53 + 1, Valid: true}, {}}, big.NewRat(1500, 1), time.Unix(0, 1000))
	r.put("k,f,ts", int64(math.MaxInt64), float32(math.Inf(1)), time.Unix(0, 1999))
	r.put("k", nil)
	r.expect(
		`{"_spez_exact":"{\"f\":\"Infinity\",\"k\":\"9223372036854775807\",\"ts\":\"1970-01-01T00:00:00.000001999Z\"}",`+
			`"k":9223372036854775807,"ts":"1970-01-01T00:00:00.000001Z"}`,
		`{"b":"AQ==","f":0.5,"j":"{\"a\":1}","k":1,"l":"[9007199254740993,null]","n":"1500.000000000","ts":"1970-01-01T00:00:00.000001Z"}`,
		`{}`)
}

func TestKeysThatDifferInNanosecondsAreTwoRows(t *testing.T) {
	r := newRig(t, "(k TIMESTAMP) PRIMARY KEY (k)")
	r.put("k", time.Unix(0, 0))
	r.put("k", time.Unix(0, 1))
	r.expect(`{"_spez_exact":"{\"k\":\"1970-01-01T00:00:00.000000001Z\"}","k":"1970-01-01T00:00:00.000000Z"}`, `{"k":"1970-01-01T00:00:00Z"}`)
}

func TestLongTheCopyFollowsColumnsAndSettings(t *testing.T) {
	proctest.Long(t)
	r := newRig(t, "(k INT64, phone STRING(9), n INT64) PRIMARY KEY (k)")
	for k := range 4 {
		r.put("k,phone,n", k, "555", 7)
	}
	must(0, r.once())
	r.events()
	r.alter("ALTER TABLE t DROP COLUMN phone", "ALTER TABLE t ADD COLUMN paid BOOL DEFAULT (true)")
	r.table.Filter = poller.Where(func(row struct{ K int64 }) bool { return row.K == 1 })
	r.expect(`{"k":1,"n":7,"paid":true}`)
	r.table.HashColumns, r.table.HashKey = []string{"n"}, []byte("sixteen bytes or more")
	must(0, r.once())
	if rows := r.events(); len(rows) != 1 || !strings.Contains(string(rows[0].Data), `"n_STRING":"`) || strings.Contains(string(rows[0].Data), `"n":`) {
		t.Errorf("after hashing: %v", rows)
	}
}

func TestDeadLettersAreRejectedRowsThatCanBeResent(t *testing.T) {
	r, ctx := newRig(t, "(k STRING(MAX)) PRIMARY KEY (k)"), t.Context()
	key := strings.Repeat("k", 2000)
	r.put("k", key)
	must(0, r.once())
	refused := r.published()[0]
	refused.Attributes["CloudPubSubDeadLetterSourceDeliveryErrorMessage"] = "no such field"
	must(r.env.PubSub.TopicAdminClient.Publish(ctx, &pubsubpb.PublishRequest{Topic: r.Names("t").DeadTopic,
		Messages: []*pubsubpb.PubsubMessage{{Data: refused.Data, Attributes: refused.Attributes}}}))
	if err := r.once(); !errors.Is(err, poller.ErrRejected) {
		t.Fatal(err)
	}
	wantError(t, fmt.Errorf("%v", r.rejects()), key, "no such field")
	must(r.poller().Feed().Resend(ctx, poller.RejectFilter{All: true}))
	r.expect(`{"k":"` + key + `"}`)
	if rejects := r.rejects(); len(rejects) > 0 {
		t.Errorf("still rejected: %.100v", rejects)
	}
}

func TestLongATableThatMayHaveLostRowsIsResynced(t *testing.T) {
	proctest.Long(t)
	r, ctx := newRig(t, "(k INT64) PRIMARY KEY (k)"), t.Context()
	r.put("k", 1)
	r.expect(`{"k":1}`)
	restored := must(r.server.Client.Tables.Get("p", "shop", "t").Do())
	must(r.server.Client.Tables.Insert("p", "shop", restored).Do())
	r.expect(`{"k":1}`)

	// It is restored after a look at it, and before a change to its record.
	keeper, feed := r.Describe("t").Copy, "default@"+r.env.Spanner.DatabaseName()
	seen := must(keeper.Inspect(ctx, feed, []string{"t"}))
	must(r.server.Client.Tables.Insert("p", "shop", must(r.server.Client.Tables.Get("p", "shop", "t").Do())).Do())
	same := []copysink.Table{{Name: "t", Record: seen.Records["t"]}}
	if err := keeper.Prepare(ctx, feed, seen, same); !errors.Is(err, copysink.ErrStale) {
		t.Errorf("a record for the table as it was gave %v", err)
	}
	r.expect(`{"k":1}`)

	r.put("k", 2)
	must(0, r.once())
	must(0, r.env.PubSub.SubscriptionAdminClient.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: r.Names("t").Subscription}))
	must(0, r.Create(ctx, r.schema()))
	r.expect(`{"k":1}`, `{"k":2}`)

	// A running feed finds it missing, and another hand makes it again, label and all.
	admin, name := r.env.PubSub.SubscriptionAdminClient, r.Names("t").Subscription
	sound := must(admin.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: name}))
	r.put("k", 3)
	must(0, r.once())
	must(0, admin.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: name}))
	wantError(t, r.CheckSchema(ctx, r.schema()), "does not exist") // which ends the last look, as a minute does
	_, err := r.Describe("t").Copy.Inspect(ctx, feed, []string{"absent", "t"})
	wantError(t, err, "absent")
	must(admin.CreateSubscription(ctx, sound))
	r.expect(`{"k":1}`, `{"k":2}`, `{"k":3}`)
}

func TestLongATruncatedTableIsResynced(t *testing.T) {
	proctest.Long(t)
	r := newRig(t, "(k INT64) PRIMARY KEY (k)")
	var want []string
	add := func(n int) {
		for range n {
			r.put("k", len(want))
			want = append(want, fmt.Sprintf(`{"k":%d}`, len(want)))
		}
	}
	quiet := func(after string) {
		must(0, r.once())
		if again := r.published(); len(again) > 0 {
			t.Errorf("after %s, %d rows were sent again", after, len(again))
		}
	}
	add(1)
	r.expect(want...)
	quiet("the first row")
	r.server.Truncate("t")
	r.expect(want...)

	// It has grown since, and a row arrives between the truncation and the next look.
	add(7)
	r.expect(want...)
	quiet("its growth")
	add(1)
	must(0, r.once())
	r.server.Truncate("t")
	r.events()
	r.expect(want...)
	quiet("its resync")

	must(r.env.Spanner.Apply(t.Context(), []*spanner.Mutation{spanner.Delete("t", spanner.KeyRange{
		Start: spanner.Key{5}, End: spanner.Key{9},
	})}))
	r.expect(want[:5]...)
	quiet("the source deleted less than half")
}

// remake deletes a subscription with all that it holds, and makes it again as another hand would.
func (r *rig) remake(name string, labels map[string]string) {
	ctx, admin := r.t.Context(), r.env.PubSub.SubscriptionAdminClient
	sub := must(admin.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: name}))
	must(0, admin.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: name}))
	sub.Labels = labels
	must(admin.CreateSubscription(ctx, sub))
}

func TestLongASubscriptionThatIsMadeAgainUnseenLosesNoRow(t *testing.T) {
	proctest.Long(t)
	r, ctx := newRig(t, "(k INT64) PRIMARY KEY (k)"), t.Context()
	names := r.Names("t")
	var want []string
	publish := func() {
		r.put("k", len(want))
		want = append(want, fmt.Sprintf(`{"k":%d}`, len(want)))
		must(0, r.once())
	}

	// By the printed script.
	publish()
	r.remake(names.Subscription, map[string]string{"spez-made": "1800000000"})
	r.expect(want...)

	// By hand, twice. The row that is drained stands for one that BigQuery refused.
	for _, name := range []string{names.Subscription, names.Subscription, names.DeadSubscription} {
		publish()
		r.published()
		r.remake(name, map[string]string{"team": "shop"})
		wantError(t, r.once(), name, "run `spez setup`")
		must(0, r.Create(ctx, r.schema()))
		r.expect(want...)
		sub := must(r.env.PubSub.SubscriptionAdminClient.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: name}))
		if sub.GetLabels()["team"] != "shop" {
			t.Errorf("%s now has the labels %v", name, sub.GetLabels())
		}
	}

	must(0, r.Create(ctx, r.schema()))
	must(0, r.once())
	if again := r.published(); len(again) > 0 {
		t.Errorf("a setup that found nothing to do had %d rows sent again", len(again))
	}
}

func TestLongACopyOfTheFirstFormatIsMigratedWithNoSnapshot(t *testing.T) {
	proctest.Long(t)
	r, ctx := newRig(t, "(k INT64) PRIMARY KEY (k)"), t.Context()
	r.remake(r.Names("t").Subscription, nil)
	r.remake(r.Names("t").DeadSubscription, nil)
	r.put("k", 1)
	r.alter("CREATE CHANGE STREAM spez_default FOR t OPTIONS (value_capture_type = 'NEW_ROW')")
	first := &bigquery.Table{
		TableReference:   &bigquery.TableReference{TableId: "t"},
		Schema:           &bigquery.TableSchema{Fields: []*bigquery.TableFieldSchema{{Name: "k", Type: "INT64"}}},
		TableConstraints: &bigquery.TableConstraints{PrimaryKey: &bigquery.TableConstraintsPrimaryKey{Columns: []string{"k"}}},
	}
	must(r.server.Client.Tables.Insert("p", "shop", first).Do())
	now := must(r.env.Spanner.Apply(ctx, []*spanner.Mutation{spanner.Insert("spez_feeds", []string{"feed", "format_version", "source"},
		[]any{"default", 1, `{"stream":"spez_default","tables":["t"],"snapshotted":["t"]}`})}))
	must(r.env.Spanner.Apply(ctx, []*spanner.Mutation{spanner.Insert("spez_units", strings.Fields("feed kind table_name part owner token seq position"),
		[]any{"default", "partition", "", "", "", 1, 0, fmt.Sprintf(`{"time":%q}`, now.Format(time.RFC3339Nano))})}))
	r.put("k", 2)
	wantError(t, r.once(), "run `spez setup`")
	must(0, r.Create(ctx, r.schema()))
	r.expect(`{"k":2}`)

	// The same table, from a backup, lacks what the feed has sent since.
	must(r.server.Client.Tables.Insert("p", "shop", first).Do())
	must(0, r.Create(ctx, r.schema()))
	r.expect(`{"k":1}`, `{"k":2}`)
}

func TestNothingIsPublishedThatCouldBeLostUnseen(t *testing.T) {
	r, ctx := newRig(t, "(k INT64, added BOOL) PRIMARY KEY (k)"), t.Context()
	schema, admin, names := r.schema(), r.env.PubSub.SubscriptionAdminClient, r.Names("t")
	r.server.Limit(1)
	if err := r.CheckSchema(ctx, schema); err == nil || r.Describe("t").Lasting(err) {
		t.Errorf("a rate limit gave %v, which must pass", err)
	}

	sound := must(admin.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: names.Subscription}))
	for want, spoil := range map[string]func(*pubsubpb.Subscription){
		"drops unknown fields":            func(s *pubsubpb.Subscription) { s.BigqueryConfig.DropUnknownFields = true },
		"by the table's schema":           func(s *pubsubpb.Subscription) { s.BigqueryConfig.UseTableSchema = false },
		"must have the dead-letter topic": func(s *pubsubpb.Subscription) { s.DeadLetterPolicy = nil },
	} {
		must(0, admin.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: names.Subscription}))
		wantError(t, r.CheckSchema(ctx, schema), "nothing would reach BigQuery")
		sub := proto.CloneOf(sound)
		spoil(sub)
		must(admin.CreateSubscription(ctx, sub))
		wantError(t, r.CheckSchema(ctx, schema), want)
	}
	must(0, admin.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: names.DeadSubscription}))
	wantError(t, r.CheckSchema(ctx, schema), "would expire unseen")

	must(0, admin.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: names.Subscription}))
	must(r.server.Client.Tables.Insert("p", "shop", &bigquery.Table{TableReference: &bigquery.TableReference{TableId: "t"}, Schema: &bigquery.TableSchema{
		Fields: []*bigquery.TableFieldSchema{{Name: "k", Type: "FLOAT64"}, {Name: "added", Type: "BOOL", Mode: "REQUIRED"}},
	}}).Do())
	wantError(t, r.Create(ctx, schema), "primary key is not the source's", "k must be INT64", "added must be NULLABLE")
}

// BigQuery has no schemas within a dataset. Its copy's name is stored there, so it may never change.
func TestTablesOfNamedSchemasHaveCopiesOfTheirOwn(t *testing.T) {
	t.Parallel()
	r := rigOn(t, speztest.New(t, speztest.Config{}), "")
	for table, id := range map[string]string{"Orders": "Orders", "sales.Orders": "sales-Orders", "sales_Orders": "sales_Orders"} {
		schema := must(avro.NewSchema("", table, []avro.Column{{Name: "k", Type: "INT64", Key: true}, {Name: "_odd name", Type: "BOOL"}}))
		must(0, r.Create(t.Context(), schema))
		must(r.server.Client.Tables.Get("p", "shop", id).Do())
		wantError(t, errors.New(must(r.DDL(schema))), "`p.shop."+id+"`", "`"+bigquerysink.Renamed(schema)[table+"._odd name"]+"` BOOL")
		sub := must(r.env.PubSub.SubscriptionAdminClient.GetSubscription(t.Context(), &pubsubpb.GetSubscriptionRequest{Subscription: r.Names(table).Subscription}))
		if got := sub.GetBigqueryConfig().GetTable(); got != "p.shop."+id {
			t.Errorf("the subscription of %s writes to %s", table, got)
		}
	}
}
