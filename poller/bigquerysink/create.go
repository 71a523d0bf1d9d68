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
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/subscription"
)

const (
	maxClusterColumns = 4
	// maxAttempts is the most that Pub/Sub allows. It outlasts the while in which a subscription does not know a new column.
	maxAttempts = 100
)

// DDL returns the statement that creates a table's copy.
func (s *Sink) DDL(schema *avro.Schema) (string, error) {
	t, err := newTable(schema, false)
	if err != nil {
		return "", err
	}
	var lines, keys []string
	for _, c := range t.columns {
		if lines = append(lines, c.definition()); c.key {
			keys = append(keys, "`"+c.name+"`")
		}
	}
	sql := fmt.Sprintf("CREATE TABLE IF NOT EXISTS `%s` (\n  %s,\n  PRIMARY KEY (%s) NOT ENFORCED\n)", s.Names(schema.Table()).Table, strings.Join(lines, ",\n  "), strings.Join(keys, ", "))
	if cluster := t.cluster(); len(cluster) > 0 {
		sql += " CLUSTER BY `" + strings.Join(cluster, "`, `") + "`"
	}
	return sql, nil
}

func (t *table) cluster() (names []string) {
	for _, c := range t.columns {
		if c.key && c.kind != "BYTES" && len(names) < maxClusterColumns { // BigQuery cannot cluster by bytes
			names = append(names, c.name)
		}
	}
	return names
}

// Create makes a table's copy, topics and subscriptions where they are missing, and adds the columns
// that the copy lacks. The dataset must exist. It is safe to repeat.
func (s *Sink) Create(ctx context.Context, schema *avro.Schema) error {
	t, err := newTable(schema, false)
	if err != nil {
		return err
	}
	names, client := s.Names(schema.Table()), s.cfg.PubSub
	if err := s.createTable(ctx, t); err != nil {
		return explain(names, err)
	}
	for _, topic := range []string{names.Topic, names.DeadTopic} {
		if _, err := client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: topic}); err != nil && status.Code(err) != codes.AlreadyExists {
			return fmt.Errorf("create %s: %w", topic, err)
		}
	}
	writing, dead := subscription.Durable(client, names.Subscription, names.Topic), subscription.Durable(client, names.DeadSubscription, names.DeadTopic)
	writing.EnableMessageOrdering = false // the sequence numbers keep the order
	writing.BigqueryConfig = &pubsubpb.BigQueryConfig{Table: names.Table, UseTableSchema: true}
	writing.DeadLetterPolicy = &pubsubpb.DeadLetterPolicy{DeadLetterTopic: names.DeadTopic, MaxDeliveryAttempts: maxAttempts}
	for _, sub := range []*pubsubpb.Subscription{dead, writing} {
		if _, err := client.SubscriptionAdminClient.CreateSubscription(ctx, sub); err != nil && status.Code(err) != codes.AlreadyExists {
			return fmt.Errorf("create %s, for which Pub/Sub's own account needs the grants that `spez setup --print` gives: %w", sub.GetName(), err)
		}
	}
	return s.CheckSchema(ctx, schema)
}

func (s *Sink) createTable(ctx context.Context, t *table) error {
	tables, ref := s.cfg.BigQuery.Tables, &bigquery.TableReference{ProjectId: s.cfg.Project, DatasetId: s.cfg.Dataset, TableId: tableID(t.schema.Table())}
	found, err := tables.Get(ref.ProjectId, ref.DatasetId, ref.TableId).Context(ctx).Do()
	e, _ := errors.AsType[*googleapi.Error](err)
	missing := e != nil && e.Code == http.StatusNotFound
	if err != nil && !missing {
		return err
	}
	had, key := fieldsOf(found), &bigquery.TableConstraintsPrimaryKey{}
	wanted := &bigquery.Table{Schema: &bigquery.TableSchema{Fields: slices.Clone(had)}}
	for _, c := range t.columns {
		if findField(had, c.name) == nil {
			wanted.Schema.Fields = append(wanted.Schema.Fields, &bigquery.TableFieldSchema{Name: c.name, Type: c.kind})
		}
		if c.key {
			key.Columns = append(key.Columns, c.name)
		}
	}
	if missing {
		if wanted.TableReference, wanted.TableConstraints = ref, (&bigquery.TableConstraints{PrimaryKey: key}); t.cluster() != nil {
			wanted.Clustering = &bigquery.Clustering{Fields: t.cluster()}
		}
		_, err = tables.Insert(ref.ProjectId, ref.DatasetId, wanted).Context(ctx).Do()
	} else if len(wanted.Schema.Fields) > len(had) && t.sameKey(found) {
		_, err = tables.Patch(ref.ProjectId, ref.DatasetId, ref.TableId, wanted).Context(ctx).Do()
	}
	if e, ok := errors.AsType[*googleapi.Error](err); ok && e.Code == http.StatusConflict {
		return nil // a rival has made it
	}
	return err
}
