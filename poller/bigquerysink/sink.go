// Package bigquerysink keeps a live copy of a poller's tables in BigQuery. It publishes each change to
// a topic whose BigQuery subscription applies it, with a sequence number that makes a repeat harmless.
//
// A publisher never hears of a message that BigQuery refuses, so the sink checks the table and each value first.
package bigquerysink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/poller"
)

const (
	// recheck is how long a look at a table and its subscription holds.
	recheck = time.Minute
	// maxRequestBytes leaves room under Pub/Sub's 10 MB for what is not data.
	maxRequestBytes = 9_700_000
)

// Config configures a [Sink]. All but RoundTimestamps is required.
type Config struct {
	// PubSub publishes, to topics in its own project.
	PubSub *pubsub.Client
	// BigQuery looks at tables, and for [Sink.Create] makes them.
	BigQuery         *bigquery.Service
	Project, Dataset string
	// RoundTimestamps cuts nanoseconds from a timestamp that is not part of the key.
	// Otherwise such a row is rejected, since BigQuery keeps only microseconds.
	RoundTimestamps bool
}

// Sink is a [poller.Sink]. It is safe for concurrent use.
type Sink struct {
	cfg    Config
	tables sync.Map // the last *table that was found ready, by the source's name
}

var projectAndDataset = regexp.MustCompile(`^[a-z0-9][a-z0-9.:-]*/\w{1,100}$`)

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	if cfg.PubSub == nil || cfg.BigQuery == nil || !projectAndDataset.MatchString(cfg.Project+"/"+cfg.Dataset) {
		return nil, errors.New("bigquerysink: it needs both clients, a project's ID, and a dataset of up to 100 letters, digits and underscores")
	}
	return &Sink{cfg: cfg}, nil
}

// Names are the full names of what carries one table's changes.
type Names struct {
	// Table is PROJECT.DATASET.TABLE. A source's sales.Orders is sales-Orders, which no other source table can be.
	Table               string
	Topic, Subscription string
	// DeadTopic gets the messages that BigQuery refuses, and DeadSubscription keeps them.
	DeadTopic, DeadSubscription string
}

func tableID(table string) string { return strings.ReplaceAll(table, ".", "-") }

// Names returns the names for a table.
func (s *Sink) Names(table string) Names {
	client, id := s.cfg.PubSub, "bigquery-"+s.cfg.Dataset+"-"+table
	return Names{
		Table: s.cfg.Project + "." + s.cfg.Dataset + "." + tableID(table),
		Topic: subscription.TopicName(client, id), Subscription: subscription.Name(client, id),
		DeadTopic: subscription.TopicName(client, id+"-dead"), DeadSubscription: subscription.Name(client, id+"-dead"),
	}
}

// Describe names a table's copy.
func (s *Sink) Describe(table string) poller.Destination {
	return poller.Destination{Name: "bigquery://" + s.Names(table).Table, MaxBatchBytes: 1 << 20, Lasting: func(err error) bool {
		return failure.IsRefusal(err) || failure.IsLasting(err) || status.Code(err) == codes.FailedPrecondition
	}}
}

// Send publishes a batch. A value that BigQuery cannot hold gives a [poller.Permanent] error.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	known, _ := s.tables.Load(b.Schema.Table())
	t, _ := known.(*table)
	if t == nil || t.schema.Name() != b.Schema.Name() || time.Since(t.seen) > recheck {
		var err error
		if t, err = s.look(ctx, b.Schema); err != nil {
			return err
		}
		s.tables.Store(b.Schema.Table(), t)
	}
	req, size := &pubsubpb.PublishRequest{Topic: s.Names(b.Schema.Table()).Topic}, 0
	for i := range b.Events {
		data, err := t.message(&b.Events[i])
		if size += len(data); err == nil && size > maxRequestBytes {
			err = errors.New("its message is over Pub/Sub's 10 MB: leave out the large columns")
		}
		if err != nil {
			return poller.Permanent(err)
		}
		req.Messages = append(req.Messages, &pubsubpb.PubsubMessage{Data: data, Attributes: map[string]string{event.AttrID: b.Events[i].ID}})
	}
	_, err := s.cfg.PubSub.TopicAdminClient.Publish(ctx, req, failure.NoRetry)
	if err != nil {
		return fmt.Errorf("publish to %s, which `spez setup` creates, and which needs roles/pubsub.publisher: %w", req.Topic, err)
	}
	return nil
}

// CheckSchema returns an error, with its fix, unless a table's copy has every column and its subscription works.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	_, err := s.look(ctx, schema)
	return err
}

func (s *Sink) look(ctx context.Context, schema *avro.Schema) (*table, error) {
	t, err := newTable(schema, s.cfg.RoundTimestamps)
	if err != nil {
		return nil, err
	}
	names := s.Names(schema.Table())
	found, err := s.cfg.BigQuery.Tables.Get(s.cfg.Project, s.cfg.Dataset, tableID(schema.Table())).Context(ctx).Do()
	if err != nil {
		return nil, explain(names, err)
	}
	t.seen = time.Now()
	return t, cmp.Or(t.fit(names.Table, found), s.checkSubscription(ctx, names))
}

func explain(names Names, err error) error {
	switch e, _ := errors.AsType[*googleapi.Error](err); {
	case e != nil && e.Code == http.StatusNotFound:
		return failure.Refuse("table %s or its dataset does not exist: create the dataset, and run `spez setup`", names.Table)
	case e != nil && e.Code < http.StatusInternalServerError && e.Code != http.StatusTooManyRequests:
		return failure.Refuse("BigQuery refuses a call about %s, which needs roles/bigquery.metadataViewer to run and roles/bigquery.dataEditor to set up: %w", names.Table, err)
	}
	return failure.Outage(fmt.Errorf("call BigQuery about %s: %w", names.Table, err))
}

func (s *Sink) checkSubscription(ctx context.Context, names Names) error {
	sub, err := s.cfg.PubSub.SubscriptionAdminClient.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: names.Subscription}, failure.NoRetry)
	if status.Code(err) == codes.NotFound {
		return failure.Refuse("subscription %s does not exist, so nothing would reach BigQuery: run `spez setup`", names.Subscription)
	} else if err != nil {
		return fmt.Errorf("look at subscription %s, which needs roles/pubsub.viewer: %w", names.Subscription, err)
	}
	return judge(names, sub)
}

func judge(names Names, sub *pubsubpb.Subscription) error {
	switch c := sub.GetBigqueryConfig(); {
	case sub.GetTopic() != names.Topic || strings.ReplaceAll(c.GetTable(), ":", ".") != strings.ReplaceAll(names.Table, ":", ".") || !c.GetUseTableSchema():
		return failure.Refuse("subscription %s must write topic %s to table %s, by the table's schema: correct it", names.Subscription, names.Topic, names.Table)
	case c.GetDropUnknownFields():
		return failure.Refuse("subscription %s drops unknown fields, which would lose a new column's values in silence: turn that off", names.Subscription)
	case c.GetState() != pubsubpb.BigQueryConfig_ACTIVE && c.GetState() != pubsubpb.BigQueryConfig_STATE_UNSPECIFIED:
		return failure.Refuse("subscription %s is in state %s, and writes nothing: check the table, and the grants that `spez setup --print` gives", names.Subscription, c.GetState())
	}
	return nil
}
