// Package pubsubschemas keeps schemas as Pub/Sub schema resources. They are not
// attached to a topic, which would allow only 20 revisions and one table.
package pubsubschemas

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	pubsub "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/api/option"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/cache"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/schemastore"
)

// settleTime is how long a schema must stay missing to count as missing. Pub/Sub does
// not promise that a schema can be read everywhere as soon as it has been created.
const settleTime = 3 * time.Second

// New returns the store of a project's schemas.
func New(client *pubsub.SchemaClient, project string) *schemastore.Store {
	return schemastore.New(&backend{client: client, parent: "projects/" + project})
}

// Beside returns the store for the events of a topic or a subscription, given its full
// name. Schemas are in the topic's project, so for a subscription the store asks for its
// topic when it first needs to. It makes no calls itself, and uses the other client's
// connection, which leaves nothing to close.
func Beside(other *pubsub.TopicAdminClient, name string) (*schemastore.Store, error) {
	conn := option.WithGRPCConn(other.Connection()) //nolint:staticcheck // any connection of the pool will do
	b := &backend{parent: projectOf(name)}
	var err error
	if b.client, err = pubsub.NewSchemaClient(context.Background(), conn); err == nil && strings.Contains(name, "/subscriptions/") {
		b.subscription = name
		b.subscriptions, err = pubsub.NewSubscriptionAdminClient(context.Background(), conn)
	}
	if err != nil {
		return nil, fmt.Errorf("open Pub/Sub's schemas: %w", err)
	}
	return schemastore.New(b), nil
}

func projectOf(name string) string {
	project, _, _ := strings.Cut(strings.TrimPrefix(name, "projects/"), "/")
	return "projects/" + project
}

type backend struct {
	client        *pubsub.SchemaClient
	subscriptions *pubsub.SubscriptionAdminClient
	missing       cache.Cache[string, bool] // names that have had their time to appear

	mu     sync.Mutex
	parent string
	// subscription is set for as long as parent is only that subscription's own project.
	subscription string
}

// project returns where the schemas are. With a doubt, it is a guess.
func (b *backend) project(ctx context.Context) (parent string, doubt error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.subscription == "" {
		return b.parent, nil
	}
	sub, err := b.subscriptions.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: b.subscription})
	if err != nil {
		return b.parent, fmt.Errorf("find the topic of %s, whose project has the schemas (roles/pubsub.viewer may look): %w", b.subscription, err)
	}
	if b.subscription = ""; strings.HasPrefix(sub.GetTopic(), "projects/") { // a deleted topic has no project
		b.parent = projectOf(sub.GetTopic())
	}
	return b.parent, nil
}

func (b *backend) Save(ctx context.Context, name, text string) error {
	parent, err := b.project(ctx)
	if err != nil {
		return err
	}
	_, err = b.client.CreateSchema(ctx, &pubsubpb.CreateSchemaRequest{
		Parent:   parent,
		SchemaId: name,
		Schema:   &pubsubpb.Schema{Type: pubsubpb.Schema_AVRO, Definition: text},
	})
	switch status.Code(err) {
	case codes.AlreadyExists:
		return nil
	case codes.PermissionDenied:
		if _, missing := b.get(ctx, parent, name); missing == nil {
			return nil // an account with more rights has stored it
		}
		return fmt.Errorf("this needs pubsub.schemas.create on %s, which roles/pubsub.editor has: %w", parent, err)
	}
	return err
}

// Load says that a schema is missing only when it is sure, since the event is then given up on.
func (b *backend) Load(ctx context.Context, name string) (string, error) {
	parent, doubt := b.project(ctx)
	for began, attempt := time.Now(), 1; ; attempt++ {
		text, err := b.get(ctx, parent, name)
		switch {
		case !errors.Is(err, schemastore.ErrNotFound):
			return text, err
		case doubt != nil:
			return "", doubt
		case b.missing.Get(name) || time.Since(began) >= settleTime:
			b.missing.Put(name, true, 4*len(name))
			return "", err
		}
		if err := gax.Sleep(ctx, failure.Backoff(attempt, 100*time.Millisecond, time.Second)); err != nil {
			return "", err
		}
	}
}

func (b *backend) get(ctx context.Context, parent, name string) (string, error) {
	schema, err := b.client.GetSchema(ctx, &pubsubpb.GetSchemaRequest{Name: parent + "/schemas/" + name, View: pubsubpb.SchemaView_FULL})
	switch status.Code(err) {
	case codes.NotFound:
		return "", fmt.Errorf("%w in %s", schemastore.ErrNotFound, parent)
	case codes.PermissionDenied:
		return "", fmt.Errorf("this needs pubsub.schemas.get on %s, which roles/pubsub.viewer has: %w", parent, err)
	}
	return schema.GetDefinition(), err
}
