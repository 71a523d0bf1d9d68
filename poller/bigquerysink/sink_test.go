package bigquerysink_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/bigquerytest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/bigquerysink"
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
	schema *avro.Schema
}

func newRig(t *testing.T, env *speztest.Env, schema *avro.Schema) *rig {
	r := &rig{t: t, env: env, server: bigquerytest.Start(t), schema: schema}
	r.Sink = must(bigquerysink.New(bigquerysink.Config{PubSub: env.PubSub, BigQuery: r.server.Client, Project: "p", Dataset: "shop"}))
	must(0, r.Create(t.Context(), schema))
	return r
}

// rows applies what has been published, last first, and returns the table.
func (r *rig) rows() (rows []event.Event) {
	messages := must(r.env.Drain(r.t.Context(), "bigquery-shop-"+r.schema.Table()))
	slices.Reverse(messages)
	must(0, r.server.Apply(r.schema.Table(), messages))
	for _, m := range r.server.Rows(r.schema.Table()) {
		rows = append(rows, event.Event{ID: m.Attributes[event.AttrID], Data: m.Data})
	}
	return rows
}

func (r *rig) send(op event.Op, c event.Change, row string) error {
	return r.Send(r.t.Context(), poller.Batch{Schema: r.schema, Events: []event.Event{{ID: event.NewID(c), Op: op, Format: event.Plain, Data: []byte(row)}}})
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
		source := must(poller.New(poller.Config{Source: env.Spanner, Tables: []poller.Table{{Name: sinktest.Table}}}))
		r := newRig(t, env, must(source.Schema(t.Context(), sinktest.Table)))
		return sinktest.Subject{
			Sink: r.Sink, JSON: true, Copy: true, Take: r.rows,
			Hang: func() func() { return env.Inject(speztest.Fault{Method: "Publish", Stall: true}) },
			Break: func() func() {
				return env.Inject(speztest.Fault{Method: "Publish", Err: status.Error(codes.PermissionDenied, "not this account")})
			},
		}
	})
}

// schemaOf makes a table t of the key k, and of columns given as "name type".
func schemaOf(columns ...string) *avro.Schema {
	all := []avro.Column{{Name: "k", Type: "INT64", Key: true, Nullable: true}}
	for _, c := range columns {
		name, sqlType, _ := strings.Cut(c, " ")
		all = append(all, avro.Column{Name: name, Type: sqlType, Nullable: true})
	}
	return must(avro.NewSchema("", "t", all))
}

func TestValuesArriveExactlyOrAreRejected(t *testing.T) {
	t.Parallel()
	r := newRig(t, speztest.New(t, speztest.Config{}), schemaOf("b BYTES(9)", "f FLOAT32", "j JSON", "l ARRAY<INT64>", "n NUMERIC", "p numeric", "ts TIMESTAMP"))
	const row = `{"k":9223372036854775807,"b":"AQ==","f":0.5,"j":"{\"a\":1}","l":[9007199254740993,null],"n":"1.5e3","p":"NaN","ts":"2026-01-02T03:04:05.123456Z"}`
	at := time.Unix(0, 0)
	must(0, r.send(event.Insert, event.Change{CommitTime: at}, row))
	const want = `{"_CHANGE_SEQUENCE_NUMBER":"e7791f700/0/0/0","_CHANGE_TYPE":"UPSERT","b":"AQ==","f":0.5,"j":"{\"a\":1}","k":9223372036854775807,` +
		`"l":"[9007199254740993,null]","n":"1500.000000000","p":"NaN","ts":"2026-01-02T03:04:05.123456Z"}`
	if got := string(r.rows()[0].Data); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	for reason, swap := range map[string][2]string{"k is NULL": {"9223372036854775807", "null"}, "f is NaN": {"0.5", `"Infinity"`}, "ts has nanoseconds": {"456Z", "4567Z"}} {
		err := r.send(event.Update, event.Change{CommitTime: at}, strings.Replace(row, swap[0], swap[1], 1))
		wantError(t, fmt.Errorf("%v: %w", poller.IsPermanent(err), err), "true", reason)
	}
}

func TestLateArrivalsLose(t *testing.T) {
	t.Parallel()
	r, at := newRig(t, speztest.New(t, speztest.Config{}), schemaOf("v INT64")), time.Unix(15, 999_999_999)
	changes := []event.Change{{CommitTime: at, Place: 9}, {CommitTime: at, Place: 16}, {CommitTime: at, Snapshot: true}, {CommitTime: at.Add(1)}}
	for n := 1; n <= len(changes); n++ {
		for v, c := range changes[:n] {
			must(0, r.send(event.Update, c, fmt.Sprintf(`{"k":1,"v":%d}`, v)))
		}
		wantError(t, fmt.Errorf("%s", r.rows()[0].Data), fmt.Sprintf(`"v":%d}`, n-1))
	}
	must(0, r.send(event.Update, changes[0], `{"k":1,"v":0}`))
	must(0, r.send(event.Delete, event.Change{CommitTime: at.Add(2)}, `{"k":1,"v":null}`))
	if rows := r.rows(); len(rows) > 0 {
		t.Errorf("after the delete: %s", rows[0].Data)
	}
}

func TestNothingIsPublishedThatBigQueryWouldDrop(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, speztest.New(t, speztest.Config{}), schemaOf()), t.Context()
	must(0, r.send(event.Insert, event.Change{}, `{"k":1}`))
	r.schema = schemaOf("added BOOL")
	err := r.send(event.Insert, event.Change{}, `{"k":2,"added":true}`)
	wantError(t, fmt.Errorf("%v: %w", r.Describe("t").Lasting(err), err), "true", "lacks `added` BOOL, which `spez setup` adds")
	must(0, r.Create(ctx, r.schema))
	must(0, r.send(event.Insert, event.Change{}, `{"k":2,"added":true}`))
	if rows := r.rows(); len(rows) != 2 {
		t.Errorf("%d rows", len(rows))
	}

	admin, name := r.env.PubSub.SubscriptionAdminClient, r.Names("t").Subscription
	sub := must(admin.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: name}))
	for want, config := range map[string]*pubsubpb.BigQueryConfig{
		"drops unknown fields":  {Table: "p.shop.t", UseTableSchema: true, DropUnknownFields: true},
		"by the table's schema": {Table: "p.shop.t"},
	} {
		must(0, admin.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: name}))
		wantError(t, r.CheckSchema(ctx, r.schema), "nothing would reach BigQuery")
		sub.BigqueryConfig = config
		must(admin.CreateSubscription(ctx, sub))
		wantError(t, r.CheckSchema(ctx, r.schema), want)
	}

	must(r.server.Client.Tables.Insert("p", "shop", &bigquery.Table{TableReference: &bigquery.TableReference{TableId: "t"}, Schema: &bigquery.TableSchema{
		Fields: []*bigquery.TableFieldSchema{{Name: "k", Type: "FLOAT64"}, {Name: "added", Type: "BOOL", Mode: "REQUIRED"}},
	}}).Do())
	wantError(t, r.Create(ctx, r.schema), "primary key is not the source's", "k must be INT64", "added must be NULLABLE")
}

// BigQuery has no schemas within a dataset. Its copy's name is stored there, so it may never change.
func TestTablesOfNamedSchemasHaveCopiesOfTheirOwn(t *testing.T) {
	t.Parallel()
	named := func(table string) *avro.Schema { return must(avro.NewSchema("", table, schemaOf().Columns())) }
	r := newRig(t, speztest.New(t, speztest.Config{}), named("Orders"))
	for table, id := range map[string]string{"Orders": "Orders", "sales.Orders": "sales-Orders", "sales_Orders": "sales_Orders"} {
		r.schema = named(table)
		must(0, r.Create(t.Context(), r.schema))
		must(r.server.Client.Tables.Get("p", "shop", id).Do())
		wantError(t, fmt.Errorf("%s", must(r.DDL(r.schema))), "`p.shop."+id+"`")
		sub := must(r.env.PubSub.SubscriptionAdminClient.GetSubscription(t.Context(), &pubsubpb.GetSubscriptionRequest{Subscription: r.Names(table).Subscription}))
		if got := sub.GetBigqueryConfig().GetTable(); got != "p.shop."+id {
			t.Errorf("the subscription of %s writes to %s", table, got)
		}
		must(0, r.send(event.Insert, event.Change{}, `{"k":1}`))
		must(0, r.server.Apply(id, must(r.env.Drain(t.Context(), "bigquery-shop-"+table))))
		if rows := r.server.Rows(id); len(rows) != 1 {
			t.Errorf("%s has %d rows", id, len(rows))
		}
	}
}
