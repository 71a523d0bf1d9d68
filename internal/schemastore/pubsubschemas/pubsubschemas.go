// Package pubsubschemas keeps schemas as Pub/Sub schema resources. They are not
// attached to a topic, which would allow only 20 revisions and one table.
package pubsubschemas

import (
	"context"
	"fmt"

	pubsub "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/option"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/schemastore"
)

// Store is a [schemastore.Store].
type Store = schemastore.Store

// New returns the store of a project's schemas.
func New(client *pubsub.SchemaClient, project string) *Store {
	return schemastore.New(backend{client: client, parent: "projects/" + project})
}

// Beside is [New] on the connection of another client. That gives it the caller's
// endpoint and credentials, and leaves nothing of it to close.
func Beside(other *pubsub.TopicAdminClient, project string) (*Store, error) {
	conn := other.Connection() //nolint:staticcheck // any connection of the pool will do
	client, err := pubsub.NewSchemaClient(context.Background(), option.WithGRPCConn(conn))
	if err != nil {
		return nil, fmt.Errorf("open Pub/Sub's schemas: %w", err)
	}
	return New(client, project), nil
}

type backend struct {
	client *pubsub.SchemaClient
	parent string
}

func (b backend) Save(ctx context.Context, name, text string) error {
	_, err := b.client.CreateSchema(ctx, &pubsubpb.CreateSchemaRequest{
		Parent:   b.parent,
		SchemaId: name,
		Schema:   &pubsubpb.Schema{Type: pubsubpb.Schema_AVRO, Definition: text},
	})
	switch status.Code(err) {
	case codes.AlreadyExists:
		return nil
	case codes.PermissionDenied:
		if _, missing := b.Load(ctx, name); missing == nil {
			return nil // an account with more rights has stored it
		}
		return fmt.Errorf("this needs pubsub.schemas.create on %s, which roles/pubsub.editor has: %w", b.parent, err)
	}
	return err
}

func (b backend) Load(ctx context.Context, name string) (string, error) {
	schema, err := b.client.GetSchema(ctx, &pubsubpb.GetSchemaRequest{Name: b.parent + "/schemas/" + name, View: pubsubpb.SchemaView_FULL})
	switch status.Code(err) {
	case codes.NotFound:
		return "", fmt.Errorf("%w in %s", schemastore.ErrNotFound, b.parent)
	case codes.PermissionDenied:
		return "", fmt.Errorf("this needs pubsub.schemas.get on %s, which roles/pubsub.viewer has: %w", b.parent, err)
	}
	return schema.GetDefinition(), err
}
