// Package pubsubsink publishes a poller's events to Pub/Sub, at least once and in
// order per row.
//
// It stores each schema as a Pub/Sub schema resource before the first event that
// names it. Order holds only within one region, so give the client a regional
// endpoint if replicas run in several.
//
// It publishes nothing while it can see that a topic has neither a subscription nor
// retention. Seeing that takes the permission pubsub.topics.get.
package pubsubsink

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/pubsub/v2"
	"github.com/googleapis/gax-go/v2"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/codec"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/pubsubschemas"
)

// Config configures a [Sink].
type Config struct {
	// Client publishes, and stores the schemas in the topic's project. It is required.
	Client *pubsub.Client
	// Topic is a topic's ID or full name. By default each table goes to the topic
	// [TopicID] in Client's project. The sink creates no topic.
	Topic string
}

// Sink is a [poller.Sink]. It is safe for concurrent use.
type Sink struct {
	cfg      Config
	project  string
	schemas  *schemastore.Store
	audience audience
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	if cfg.Client == nil {
		return nil, errors.New("pubsubsink: Config.Client is required")
	}
	s := &Sink{cfg: cfg, project: cfg.Client.Project(), audience: audience{trusted: map[string]time.Time{}}}
	if parts := strings.Split(cfg.Topic, "/"); len(parts) == 4 && parts[0] == "projects" && parts[2] == "topics" {
		s.project, s.cfg.Topic = parts[1], parts[3]
	} else if len(parts) > 1 {
		return nil, fmt.Errorf("pubsubsink: Config.Topic %q must be an ID or projects/PROJECT/topics/ID", cfg.Topic)
	}
	var err error
	if s.schemas, err = pubsubschemas.Beside(cfg.Client.TopicAdminClient, s.topic("any")); err != nil {
		return nil, fmt.Errorf("pubsubsink: %w", err)
	}
	return s, nil
}

// TopicID returns the topic that a table's events go to by default: its name,
// after "spez-" if Pub/Sub would refuse the name alone.
func TopicID(table string) string {
	lower := strings.ToLower(table)
	if len(table) < 3 || strings.HasPrefix(lower, "goog") || lower[0] < 'a' || lower[0] > 'z' {
		return "spez-" + table
	}
	return table
}

func (s *Sink) topic(table string) string {
	id := s.cfg.Topic
	if id == "" {
		id = TopicID(table)
	}
	return "projects/" + s.project + "/topics/" + id
}

// Describe names a table's topic.
func (s *Sink) Describe(table string) poller.Destination {
	return poller.Destination{Name: s.topic(table), Lasting: func(err error) bool {
		// Pub/Sub answers so for a disabled key or a region that the topic's policy forbids.
		return failure.IsLasting(err) || failure.IsRefusal(err) || status.Code(err) == codes.FailedPrecondition
	}}
}

var (
	spaces  = sync.Pool{New: func() any { return new([]byte) }}
	cheaply = gax.WithGRPCOptions(codec.NoReply)
)

// Send publishes a batch, in as many requests as its size needs, and tries each
// once. An event too large for any request gives a [poller.Permanent] error
// before anything is published.
func (s *Sink) Send(ctx context.Context, b poller.Batch) error {
	if len(b.Events) == 0 {
		return nil
	}
	topic := s.topic(b.Events[0].Table)
	if err := s.requireReader(ctx, topic); err != nil {
		return err
	}
	if err := s.schemas.Put(ctx, b.Schema); err != nil {
		return err
	}
	carrier := propagation.MapCarrier{}
	if trace.SpanContextFromContext(ctx).IsSampled() {
		propagation.TraceContext{}.Inject(ctx, carrier)
	}
	space, _ := spaces.Get().(*[]byte)
	defer spaces.Put(space) // gRPC has made its own copy by the time Publish returns
	requests, err := marshal(space, topic, b, carrier.Get(traceAttribute))
	if err != nil {
		return poller.Unsendable(err)
	}
	for _, req := range requests {
		if _, err := s.cfg.Client.TopicAdminClient.Publish(ctx, req, failure.NoRetry, cheaply); err != nil {
			return explain(topic, err)
		}
	}
	return nil
}

// Check returns an error, with its fix, if a table's topic is missing, this
// account may not publish to it, or it would drop what is published.
func (s *Sink) Check(ctx context.Context, table string) error {
	const publish = "pubsub.topics.publish"
	topic, admin := s.topic(table), s.cfg.Client.TopicAdminClient
	// An emulator cannot answer this, so only a clear no counts.
	granted, err := admin.TestIamPermissions(ctx, &iampb.TestIamPermissionsRequest{Resource: topic, Permissions: []string{publish}}, failure.NoRetry)
	if err == nil && !slices.Contains(granted.GetPermissions(), publish) {
		err = status.Error(codes.PermissionDenied, "the account lacks "+publish)
	}
	if code := status.Code(err); code == codes.PermissionDenied || code == codes.NotFound {
		return explain(topic, err)
	}
	return s.requireReader(ctx, topic)
}

func explain(topic string, err error) error {
	switch status.Code(err) {
	case codes.NotFound:
		return fmt.Errorf("topic %s does not exist: run `spez setup`, or correct the topic setting: %w", topic, err)
	case codes.PermissionDenied:
		return fmt.Errorf("this account may not publish to %s: grant it roles/pubsub.publisher: %w", topic, err)
	}
	return fmt.Errorf("publish to %s: %w", topic, err)
}
