// Package doctor checks all that the settings refer to, and finds everything
// that is wrong in one pass.
package doctor

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/schemastore/pubsubschemas"
)

// Config says what to check. All its fields are required.
type Config struct {
	Settings *config.Settings
	Clients  *clients.Set
	Logger   *slog.Logger
}

type findings = []poller.Finding

// Check returns the findings, problems before warnings, and notes that need no fix. It returns
// an error only if the settings or the credentials leave nothing to check.
func Check(ctx context.Context, cfg Config) (_ []poller.Finding, notes []string, err error) {
	f, err := feed.New(feed.Config{Settings: cfg.Settings, Clients: cfg.Clients, Sinks: true, Logger: cfg.Logger})
	if err != nil {
		return nil, nil, err
	}
	// The checks run side by side, so that a service that is away costs one timeout.
	// Each call has its own: no deadline covers them all, however many tables there are.
	var capture, topics, schemas, unread, samples, webhooks, bucket findings
	var wg sync.WaitGroup
	wg.Go(func() { capture = cfg.adviseGrants(f.Check(ctx)) })
	wg.Go(func() { topics = cfg.checkTopics(ctx) })
	wg.Go(func() { schemas, unread = cfg.checkSchemas(ctx, f) })
	wg.Go(func() { webhooks = cfg.checkWebhooks(ctx) })
	wg.Go(func() { bucket = cfg.checkBucket(ctx) })
	wg.Go(func() { notes, samples = cfg.checkSamples(ctx, f) })
	wg.Wait()

	// Where the poller's check failed on a table too, it has said why.
	failed := map[string]bool{}
	for _, finding := range capture {
		failed[finding.Subject] = failed[finding.Subject] || !finding.Warning
	}
	unread = slices.DeleteFunc(append(unread, samples...), func(u poller.Finding) bool { return failed["source"] || failed[u.Subject] })

	var problems, warnings findings
	for _, finding := range slices.Concat(capture, topics, schemas, unread, webhooks, bucket) {
		if finding.Warning {
			warnings = append(warnings, finding)
		} else {
			problems = append(problems, finding)
		}
	}
	return append(problems, warnings...), notes, ctx.Err()
}

func problem(subject, fix, format string, args ...any) findings {
	return findings{{Subject: subject, Problem: fmt.Sprintf(format, args...), Fix: fix}}
}

func warning(subject, fix, format string, args ...any) findings {
	return findings{{Subject: subject, Problem: fmt.Sprintf(format, args...), Fix: fix, Warning: true}}
}

// unchecked reports a look that failed. A refusal is only a warning: run needs
// none of these looks, so an account with the least roles is refused them.
func unchecked(subject, role string, err error) findings {
	if denied(err) {
		return warning(subject, "none is needed to run; to check it, use an account with "+role, "could not be checked: %v", err)
	}
	return problem(subject, tryAgain, "could not be checked: %v", err)
}

const tryAgain = "check the network and the service, and run `spez doctor` again"

func denied(err error) bool {
	return status.Code(err) == codes.PermissionDenied || archive.HTTPStatus(err) == http.StatusForbidden
}

// adviseGrants replaces advice to grant an IAM role where a database role is in
// use, since Spanner then goes by that role's privileges alone.
func (c Config) adviseGrants(found findings) findings {
	role := c.Settings.DatabaseRole
	for i, f := range found {
		if role == "" || f.Subject == "state" && c.Settings.StateDatabase != "" || !strings.Contains(f.Problem+f.Fix, "roles/spanner.database") {
			continue
		}
		if strings.Contains(f.Problem, "roles/spanner.database") {
			found[i].Problem = "database role " + role + " lacks a privilege on Spez's own tables"
		}
		found[i].Fix = "run the GRANT statements for database role " + role + " that `spez setup --print` gives"
	}
	return found
}

func (c Config) checkTopics(ctx context.Context) findings {
	topics := feed.Topics(c.Settings.Tables)
	if len(topics) == 0 {
		return nil
	}
	client, err := c.Clients.PubSub()
	if err != nil {
		return problem("Pub/Sub", "", "%v", err)
	}
	for i, id := range topics {
		topics[i] = subscription.TopicName(client, id)
	}
	var checks []check
	if id := c.Settings.Subscription; id != "" {
		checks = append(checks, func(ctx context.Context) findings {
			return checkSubscription(ctx, client, subscription.Name(client, id), topics)
		})
	}
	for _, topic := range topics {
		checks = append(checks, func(ctx context.Context) findings { return checkVisible(ctx, client, topic) })
	}
	return runChecks(ctx, "topics", checks)
}

// checkVisible warns if this account cannot list a topic's subscriptions. The sink reports that there are none.
func checkVisible(ctx context.Context, client *pubsub.Client, topic string) findings {
	_, err := client.TopicAdminClient.ListTopicSubscriptions(ctx, &pubsubpb.ListTopicSubscriptionsRequest{Topic: topic}).Next()
	if !denied(err) {
		return nil
	}
	return warning(topic, "grant the account of `spez run` roles/pubsub.viewer on the topic",
		"its subscriptions could not be checked, so a run would publish even if there were none")
}

func checkSubscription(ctx context.Context, client *pubsub.Client, name string, topics []string) findings {
	sub, err := client.SubscriptionAdminClient.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: name})
	switch {
	case status.Code(err) == codes.NotFound:
		return problem(name, "run `spez setup` with bucketName set, or correct the subscription setting", "the subscription does not exist")
	case err != nil:
		return unchecked(name, "roles/pubsub.viewer", err)
	case !slices.Contains(topics, sub.GetTopic()):
		return problem(name, "correct the subscription setting", "it is attached to %s, which this feed does not publish to", sub.GetTopic())
	}
	return nil
}

// checkSchemas stores each table's schema, as the first event would. Pub/Sub has
// no way to ask for that right without using it. The findings in unread are of
// tables that could not be described.
func (c Config) checkSchemas(ctx context.Context, f *feed.Feed) (found, unread findings) {
	names, err := f.Tables(ctx)
	if err != nil {
		return nil, problem("source", tryAgain, "the tables could not be listed: %v", err)
	}
	var tables []config.Table
	for _, name := range names {
		if t := c.Settings.Table(name); t.Sink == config.PubSub {
			tables = append(tables, t)
		}
	}
	schemas := make([]*avro.Schema, len(tables))
	var reads, writes []check
	for i, t := range tables {
		reads = append(reads, func(ctx context.Context) (found findings) {
			var err error
			if schemas[i], err = f.Schema(ctx, t.Name); err != nil {
				return problem(t.Name, tryAgain, "its schema could not be checked: %v", err)
			}
			return nil
		})
	}
	unread = runChecks(ctx, "tables", reads)
	for i, t := range tables {
		if schemas[i] != nil {
			writes = append(writes, func(ctx context.Context) findings { return c.storeSchema(ctx, t, schemas[i]) })
		}
	}
	return runChecks(ctx, "schemas", writes), unread
}

func (c Config) storeSchema(ctx context.Context, t config.Table, schema *avro.Schema) findings {
	client, err := c.Clients.PubSub()
	if err != nil {
		return nil // checkTopics reports it
	}
	topic := subscription.TopicName(client, feed.Topics([]config.Table{t})[0])
	schemas, err := pubsubschemas.Beside(client.TopicAdminClient, topic)
	if err == nil {
		err = schemas.Put(ctx, schema)
	}
	switch {
	case denied(err):
		return problem(t.Name, "grant the roles that `spez setup --print` lists", "its schema cannot be stored: %v", err)
	case err != nil:
		return problem(t.Name, tryAgain, "its schema was not stored: %v", err)
	}
	return nil
}

func (c Config) checkBucket(ctx context.Context) findings {
	if c.Settings.BucketName == "" {
		return nil
	}
	location, err := archive.ParseLocation(c.Settings.BucketName)
	if err != nil {
		return problem("bucketName", "", "%v", err)
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	client, err := c.Clients.Storage()
	if err == nil {
		_, err = client.Bucket(location.Bucket).Attrs(ctx)
	}
	switch {
	case archive.HTTPStatus(err) == http.StatusNotFound:
		return problem(location.URL(""), "run `spez setup`, or correct bucketName", "the bucket does not exist")
	case err != nil:
		return unchecked(location.URL(""), "roles/storage.bucketViewer", err)
	}
	return nil
}
