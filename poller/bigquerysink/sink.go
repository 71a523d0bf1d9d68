// Package bigquerysink keeps a live copy of a poller's tables in BigQuery. It publishes each change to
// a topic whose BigQuery subscription applies it, with a sequence number that makes a repeat harmless.
//
// A publisher never hears of a message that BigQuery refuses. So the sink checks the table and each
// value first, and has the feed put on record as rejected whatever comes back as a dead letter.
package bigquerysink

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/poller"
)

const (
	// maxRequestBytes leaves room under Pub/Sub's 10 MB for what is neither data nor attribute.
	maxRequestBytes   = 9_700_000
	maxAttributeBytes = 1024
	// keyAttribute and a number name the parts of a row's key, by which a dead letter can be resent.
	keyAttribute = "spez_key_"
)

// Config configures a [Sink]. All of it is required.
type Config struct {
	// PubSub publishes, to topics in its own project.
	PubSub *pubsub.Client
	// BigQuery looks at tables, adds their columns, and finds the rows that a resync must remove.
	BigQuery         *bigquery.Service
	Project, Dataset string
}

// Sink is a [poller.Sink] that keeps a copy. It is safe for concurrent use.
type Sink struct {
	cfg   Config
	looks sync.Map // the last *look at each table, by the source's name
	// taken has the dead letters of each table that are yet to be acknowledged.
	taken sync.Map
}

var projectAndDataset = regexp.MustCompile(`^[a-z0-9][a-z0-9.:-]*/\w{1,100}$`)

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	if cfg.PubSub == nil || cfg.BigQuery == nil || !projectAndDataset.MatchString(cfg.Project+"/"+cfg.Dataset) {
		return nil, errors.New("bigquerysink: it needs both clients, a project's ID, " +
			"and a dataset of up to 100 letters, digits and underscores")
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

// Describe names a table's copy, and asks for typed rows.
func (s *Sink) Describe(table string) poller.Destination {
	return poller.Destination{
		Name: "bigquery://" + s.Names(table).Table, MaxBatchBytes: 1 << 20, Lasting: lasting, Rows: true, Copy: keeper{s},
	}
}

// lasting asks first whether an error is marked as an outage, since a 403 for a rate limit also reads as
// PermissionDenied.
func lasting(err error) bool {
	if failure.IsOutage(err) {
		return false
	}
	return failure.IsRefusal(err) || failure.IsLasting(err) || status.Code(err) == codes.FailedPrecondition
}

// Send publishes a batch. A row that BigQuery cannot hold gives a [poller.Unsendable] error.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	if b.Feed == "" || len(b.Rows) != len(b.Events) {
		return failure.Refuse("a copy takes rows only from its own feed: to fill it again, run `spez resync`")
	}
	l, err := s.lookFor(ctx, b)
	if err != nil {
		return err
	}
	t, err := l.table(b.Schema)
	if err != nil || t == nil {
		return err
	}
	var messages []*pubsubpb.PubsubMessage
	size := 0
	for i := range b.Events {
		if b.Events[i].CommitTime.Before(l.note.Since) { // the resync has its row, or has removed it
			continue
		}
		data, err := t.message(&b.Events[i], b.Rows[i])
		if size += len(data) + 2*len(b.Keys[i]); size > maxRequestBytes {
			err = errors.New("its message is over Pub/Sub's 10 MB: leave out the large columns")
		}
		if err != nil {
			return poller.Unsendable(err)
		}
		messages = append(messages, &pubsubpb.PubsubMessage{Data: data, Attributes: attributes(b.Events[i].ID, b.Keys[i])})
	}
	return s.publish(ctx, b.Schema.Table(), messages)
}

// lookFor returns a look at a table that is ready for a batch.
func (s *Sink) lookFor(ctx context.Context, b poller.Batch) (*look, error) {
	source := b.Schema.Table()
	l, err := s.recent(ctx, source)
	if err == nil && !l.takes(b) {
		l, err = s.look(ctx, source)
	}
	if err != nil {
		return nil, err
	} else if !l.takes(b) {
		return nil, failure.Outage(fmt.Errorf("feed %s has yet to prepare %s for these rows", b.Feed, s.Names(source).Table))
	}
	return l, nil
}

func attributes(id string, key []byte) map[string]string {
	all := map[string]string{event.AttrID: id}
	for part := range slices.Chunk([]byte(base64.StdEncoding.EncodeToString(key)), maxAttributeBytes) {
		all[fmt.Sprint(keyAttribute, len(all))] = string(part)
	}
	return all
}

// keyOf returns the key in a message's attributes, or none.
func keyOf(attributes map[string]string) []byte {
	var text strings.Builder
	for n := 1; attributes[fmt.Sprint(keyAttribute, n)] != ""; n++ {
		text.WriteString(attributes[fmt.Sprint(keyAttribute, n)])
	}
	key, err := base64.StdEncoding.DecodeString(text.String())
	if err != nil {
		return nil
	}
	return key
}

func (s *Sink) publish(ctx context.Context, source string, messages []*pubsubpb.PubsubMessage) error {
	if len(messages) == 0 {
		return nil
	}
	req := &pubsubpb.PublishRequest{Topic: s.Names(source).Topic, Messages: messages}
	if _, err := s.cfg.PubSub.TopicAdminClient.Publish(ctx, req, failure.NoRetry); err != nil {
		return fmt.Errorf("publish to %s, which `spez setup` creates, and which needs roles/pubsub.publisher: %w",
			req.Topic, err)
	}
	return nil
}

func hasStatus(err error, code int) bool {
	e, ok := errors.AsType[*googleapi.Error](err)
	return ok && e.Code == code
}

// passes reports whether an error ends by itself. BigQuery answers 403 for a rate limit or a quota too.
func passes(e *googleapi.Error) bool {
	limited := slices.ContainsFunc(e.Errors, func(item googleapi.ErrorItem) bool {
		return slices.Contains([]string{"rateLimitExceeded", "jobRateLimitExceeded", "quotaExceeded"}, item.Reason)
	})
	return limited || e.Code >= http.StatusInternalServerError || e.Code == http.StatusTooManyRequests
}

func explain(names Names, err error) error {
	switch e, _ := errors.AsType[*googleapi.Error](err); {
	case err == nil:
		return nil
	case e == nil || passes(e):
		return failure.Outage(fmt.Errorf("call BigQuery about %s: %w", names.Table, err))
	case e.Code == http.StatusNotFound:
		return failure.Refuse("table %s or its dataset does not exist: create the dataset, and run `spez setup`", names.Table)
	}
	return failure.Refuse("BigQuery refuses a call about %s, which needs roles/bigquery.dataEditor on it "+
		"and roles/bigquery.jobUser on its project: %w", names.Table, err)
}
