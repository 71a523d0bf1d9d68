package speztest

import (
	"context"
	"fmt"
	"os"
	"path"
	"strings"

	"cloud.google.com/go/pubsub/v2"
	pubsubapi "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/storage"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
)

// connect opens the default endpoint, and makes the clients and the database.
func (e *Env) connect(ctx context.Context, cfg Config) (err error) {
	if _, err := e.listen("", cfg.Port); err != nil {
		return err
	}
	for _, pair := range e.Environ() {
		name, value, _ := strings.Cut(pair, "=")
		if strings.HasSuffix(name, "_EMULATOR_HOST") {
			if err := os.Setenv(name, value); err != nil {
				return err
			}
		}
	}

	// Clients keep their context, so it must not be the one that bounds the start.
	forever, opts := context.WithoutCancel(ctx), e.ClientOptions("")
	if e.Admin, err = database.NewDatabaseAdminClient(forever, opts...); err != nil {
		return err
	}
	e.onClose(e.Admin.Close)
	if e.PubSub, err = pubsub.NewClient(forever, e.Project, opts...); err != nil {
		return err
	}
	e.onClose(func() error { _ = e.PubSub.Close(); return nil }) // the test may have closed it
	if e.Schemas, err = pubsubapi.NewSchemaClient(forever, opts...); err != nil {
		return err
	}
	e.onClose(e.Schemas.Close)
	if e.Storage, err = storage.NewClient(forever, e.StorageOptions("")...); err != nil {
		return err
	}
	e.onClose(e.Storage.Close)
	statements, err := ddl.Read(strings.NewReader(strings.Join(cfg.DDL, "\n;")))
	if err != nil {
		return fmt.Errorf("Config.DDL: %w", err)
	}
	e.Spanner, err = e.createDatabase(ctx, e.Database, cfg.Dialect, statements)
	return err
}

// Environ returns the variables that point a child process at e, as NAME=value.
// They include a stand-in for the metadata server, which no client should ask.
func (e *Env) Environ() []string { return e.EnvironFor("") }

// EnvironFor is like [Env.Environ], with addresses that belong to one caller.
// Calls to them carry that name in [Call], so a [Fault] can single them out.
func (e *Env) EnvironFor(caller string) []string {
	at := e.endpoint(caller)
	return []string{
		"SPANNER_EMULATOR_HOST=" + at.grpc,
		"PUBSUB_EMULATOR_HOST=" + at.grpc,
		"STORAGE_EMULATOR_HOST=http://" + at.http,
		"GOOGLE_CLOUD_PROJECT=" + e.Project,
		"GCE_METADATA_HOST=" + at.http,
	}
}

// ClientOptions points a Spanner or Pub/Sub client of your own at e. The caller
// is as in [Env.EnvironFor], and may be empty.
func (e *Env) ClientOptions(caller string) []option.ClientOption {
	return []option.ClientOption{
		option.WithEndpoint("passthrough:///" + e.endpoint(caller).grpc),
		option.WithoutAuthentication(),
		option.WithGRPCDialOption(grpc.WithTransportCredentials(insecure.NewCredentials())),
	}
}

// StorageOptions is [Env.ClientOptions] for a Storage client.
func (e *Env) StorageOptions(caller string) []option.ClientOption {
	return []option.ClientOption{
		option.WithEndpoint("http://" + e.endpoint(caller).http + "/storage/v1/"),
		option.WithoutAuthentication(),
	}
}

// ApplyDDL changes the schema of e's first database, and waits for the change.
func (e *Env) ApplyDDL(ctx context.Context, statements ...string) error {
	return ddl.Apply(ctx, e.Admin, e.Spanner.DatabaseName(), statements)
}

// NewDatabase creates another database in e's instance. The Env closes the client.
func (e *Env) NewDatabase(ctx context.Context, d databasepb.DatabaseDialect, statements ...string) (*spanner.Client, error) {
	return e.createDatabase(ctx, randomID("db"), d, statements)
}

// NewClient returns another client of e's first database, whose calls carry the
// caller's name. The Env closes it.
func (e *Env) NewClient(ctx context.Context, caller string) (*spanner.Client, error) {
	return e.openDatabase(ctx, e.Spanner.DatabaseName(), caller)
}

func (e *Env) createDatabase(ctx context.Context, id string, d databasepb.DatabaseDialect, statements []string) (*spanner.Client, error) {
	name := e.instanceName() + "/databases/" + id
	op, err := e.Admin.CreateDatabase(ctx, &databasepb.CreateDatabaseRequest{
		Parent:          e.instanceName(),
		CreateStatement: "CREATE DATABASE " + dialect.Dialect(d).Quote(id),
		DatabaseDialect: d,
	})
	if err == nil {
		_, err = op.Wait(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("create database %s: %w", id, err)
	}
	if e.cloud {
		e.onClose(func() error {
			return e.Admin.DropDatabase(context.WithoutCancel(ctx), &databasepb.DropDatabaseRequest{Database: name})
		})
	}
	if len(statements) > 0 {
		if err := ddl.Apply(ctx, e.Admin, name, statements); err != nil {
			return nil, err
		}
	}
	return e.openDatabase(ctx, name, "")
}

func (e *Env) openDatabase(ctx context.Context, name, caller string) (*spanner.Client, error) {
	client, err := spanner.NewClientWithConfig(context.WithoutCancel(ctx), name,
		spanner.ClientConfig{DisableNativeMetrics: true}, e.ClientOptions(caller)...)
	if err != nil {
		return nil, fmt.Errorf("open database %s: %w", path.Base(name), err)
	}
	e.onClose(func() error { client.Close(); return nil })
	return client, nil
}

func (e *Env) instanceName() string { return "projects/" + e.Project + "/instances/" + e.Instance }

// Subscribe creates an ordered subscription, and its topic if that is missing.
// Both are given by id.
func (e *Env) Subscribe(ctx context.Context, topic, subscription string) error {
	name := "projects/" + e.Project + "/topics/" + topic
	_, err := e.PubSub.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: name})
	if err != nil && status.Code(err) != codes.AlreadyExists {
		return fmt.Errorf("create topic %s: %w", topic, err)
	}
	_, err = e.PubSub.SubscriptionAdminClient.CreateSubscription(ctx, &pubsubpb.Subscription{
		Name: e.subscriptionName(subscription), Topic: name, EnableMessageOrdering: true,
	})
	if err != nil {
		return fmt.Errorf("create subscription %s: %w", subscription, err)
	}
	return nil
}

// Drain acknowledges and returns the messages that wait on a subscription now,
// in the order of delivery. It does not wait for more.
func (e *Env) Drain(ctx context.Context, subscription string) ([]*pubsubpb.PubsubMessage, error) {
	var msgs []*pubsubpb.PubsubMessage
	client, name := e.PubSub.SubscriptionAdminClient, e.subscriptionName(subscription)
	for {
		// Unreliable in production, but exact on a local server.
		resp, err := client.Pull(ctx, &pubsubpb.PullRequest{Subscription: name, MaxMessages: maxPublishCount, ReturnImmediately: true})
		if len(resp.GetReceivedMessages()) == 0 {
			return msgs, err
		}
		ack := &pubsubpb.AcknowledgeRequest{Subscription: name}
		for _, m := range resp.ReceivedMessages {
			msgs, ack.AckIds = append(msgs, m.Message), append(ack.AckIds, m.AckId)
		}
		if err := client.Acknowledge(ctx, ack); err != nil {
			return msgs, err
		}
	}
}

func (e *Env) subscriptionName(id string) string {
	return "projects/" + e.Project + "/subscriptions/" + id
}
