package bigquerysink

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/poller/copysink"
)

const (
	maxClusterColumns = 4
	// maxAttempts is the most that Pub/Sub allows. It outlasts the while in which a subscription does not know a new
	// column.
	maxAttempts = 100
)

func backquoted(names []string) string { return "`" + strings.Join(names, "`, `") + "`" }

// DDL returns the statement that creates a table's copy.
func (s *Sink) DDL(schema *avro.Schema) (string, error) {
	t, err := newTable(schema)
	if err != nil {
		return "", err
	}
	var lines []string
	for _, f := range t.fields() {
		lines = append(lines, "`"+f.Name+"` "+f.Type)
	}
	return fmt.Sprintf("CREATE TABLE IF NOT EXISTS `%s` (\n  %s,\n  PRIMARY KEY (%s) NOT ENFORCED\n) CLUSTER BY %s",
		s.Names(schema.Table()).Table, strings.Join(lines, ",\n  "), backquoted(t.primaryKey()), backquoted(t.cluster())), nil
}

// cluster returns the columns by which queries find rows: the source's key, as far as BigQuery can cluster by it.
func (t *table) cluster() (names []string) {
	for _, c := range t.columns {
		if c.Key && c.kind != "FLOAT64" && len(names) < maxClusterColumns {
			names = append(names, c.name)
		}
	}
	if names == nil {
		return []string{rowColumn}
	}
	return names
}

// Create makes a table's copy, topics and subscriptions where they are missing, and migrates a copy that an earlier
// release made. It leaves any other change to the feed that owns the copy. The dataset must exist. It is safe to
// repeat.
func (s *Sink) Create(ctx context.Context, schema *avro.Schema) error {
	t, err := newTable(schema)
	if err != nil {
		return err
	}
	names := s.Names(schema.Table())
	_, err = s.cfg.PubSub.SubscriptionAdminClient.GetSubscription(ctx,
		&pubsubpb.GetSubscriptionRequest{Subscription: names.Subscription})
	subscribed := err == nil
	if !subscribed && status.Code(err) != codes.NotFound {
		return fmt.Errorf("look at subscription %s: %w", names.Subscription, err)
	}
	for err = copysink.ErrStale; errors.Is(err, copysink.ErrStale); {
		err = s.createTable(ctx, schema.Table(), t, subscribed)
	}
	if err != nil {
		return err
	}
	if err := s.createSubscriptions(ctx, names); err != nil {
		return err
	}
	return s.CheckSchema(ctx, schema)
}

func (s *Sink) createTable(ctx context.Context, source string, t *table, subscribed bool) error {
	names := s.Names(source)
	found, err := s.get(ctx, source)
	if hasStatus(err, http.StatusNotFound) {
		key := &bigquery.TableConstraintsPrimaryKey{Columns: t.primaryKey()}
		ref := &bigquery.TableReference{ProjectId: s.cfg.Project, DatasetId: s.cfg.Dataset, TableId: tableID(source)}
		_, err = s.cfg.BigQuery.Tables.Insert(s.cfg.Project, s.cfg.Dataset, &bigquery.Table{
			TableReference:   ref,
			Schema:           &bigquery.TableSchema{Fields: t.fields()},
			TableConstraints: &bigquery.TableConstraints{PrimaryKey: key},
			Clustering:       &bigquery.Clustering{Fields: t.cluster()},
		}).Context(ctx).Do()
		if hasStatus(err, http.StatusConflict) { // a rival has made it
			return nil
		}
		return explain(names, err)
	} else if err != nil {
		return explain(names, err)
	}
	n, err := noteOf(names, found)
	if err != nil {
		return err
	}
	changed := &bigquery.Table{Schema: withFields(found, ownFields())}
	switch {
	case n.Format != 0 && !subscribed:
		changed.Description = describe(found, withoutSubscription(n.Record))
	case len(changed.Schema.Fields) == len(fieldsOf(found)):
		return nil
	case n.Format == 0 && subscribed:
		changed.Description = describe(found, migrated(t, found))
	}
	return s.patch(ctx, source, found, changed)
}

// migrated returns the record of a table of the first format, which has no owner yet. It calls for a resync
// if the table may have values that are no longer sent: in a column that is hashed now, or is not sent at all.
func migrated(t *table, found *bigquery.Table) (r copysink.Record) {
	for _, c := range t.columns {
		if f := findField(found, c.name); f != nil && c.takes(f) && c.base != avro.Hashed {
			r.Columns = append(r.Columns, copysink.Tag(c.Column))
		}
	}
	for _, f := range fieldsOf(found) {
		if !slices.ContainsFunc(t.columns, func(c *column) bool { return strings.EqualFold(c.name, f.Name) }) {
			r.Columns = append(r.Columns, copysink.Tag(avro.Column{Name: f.Name}))
		}
	}
	return r
}

func (s *Sink) createSubscriptions(ctx context.Context, names Names) error {
	client := s.cfg.PubSub
	for _, topic := range []string{names.Topic, names.DeadTopic} {
		_, err := client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: topic})
		if err != nil && status.Code(err) != codes.AlreadyExists {
			return fmt.Errorf("create %s: %w", topic, err)
		}
	}
	dead := subscription.Durable(client, names.DeadSubscription, names.DeadTopic)
	writing := subscription.Durable(client, names.Subscription, names.Topic)
	writing.EnableMessageOrdering = false // the sequence numbers keep the order
	writing.BigqueryConfig = &pubsubpb.BigQueryConfig{Table: names.Table, UseTableSchema: true}
	writing.DeadLetterPolicy = &pubsubpb.DeadLetterPolicy{DeadLetterTopic: names.DeadTopic,
		MaxDeliveryAttempts: maxAttempts}
	for _, sub := range []*pubsubpb.Subscription{dead, writing} {
		_, err := client.SubscriptionAdminClient.CreateSubscription(ctx, sub)
		if err != nil && status.Code(err) != codes.AlreadyExists {
			return fmt.Errorf("create %s, for which Pub/Sub's own account needs the grants that `spez setup --print` "+
				"gives: %w", sub.GetName(), err)
		}
	}
	return nil
}
