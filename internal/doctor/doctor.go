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
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/archive"
	"github.com/spez/spez/internal/clients"
	"github.com/spez/spez/internal/config"
	"github.com/spez/spez/internal/feed"
	"github.com/spez/spez/internal/schemastore/pubsubschemas"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/poller"
)

// checkTimeout bounds each check that the poller does not make itself.
const checkTimeout = 30 * time.Second

// Config says what to check. All its fields are required.
type Config struct {
	Settings *config.Settings
	Clients  *clients.Set
	Logger   *slog.Logger
}

type findings = []poller.Finding

// Check returns the findings, problems before warnings. It returns an error only
// if the settings or the credentials leave nothing to check.
func Check(ctx context.Context, cfg Config) ([]poller.Finding, error) {
	f, err := feed.New(feed.Config{Settings: cfg.Settings, Clients: cfg.Clients, Sinks: true, Logger: cfg.Logger})
	if err != nil {
		return nil, err
	}
	// The checks run side by side, so that a service that is away costs one timeout.
	short, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var results [3]findings
	var wg sync.WaitGroup
	wg.Go(func() { results[0] = f.Check(ctx) })
	wg.Go(func() { results[1] = cfg.checkPubSub(short, f) })
	wg.Go(func() { results[2] = cfg.checkBucket(short) })
	wg.Wait()

	var problems, warnings findings
	for _, finding := range slices.Concat(results[:]...) {
		if finding.Warning {
			warnings = append(warnings, finding)
		} else {
			problems = append(problems, finding)
		}
	}
	return append(problems, warnings...), ctx.Err()
}

func problem(subject, fix, format string, args ...any) findings {
	return findings{{Subject: subject, Problem: fmt.Sprintf(format, args...), Fix: fix}}
}

func warning(subject, fix, format string, args ...any) findings {
	return findings{{Subject: subject, Problem: fmt.Sprintf(format, args...), Fix: fix, Warning: true}}
}

// unchecked is only a warning: run needs none of these looks, so an account with
// the least roles is refused them.
func unchecked(subject, role string, err error) findings {
	return warning(subject, "none is needed to run; to check it, use an account with "+role, "could not be checked: %v", err)
}

func (c Config) checkPubSub(ctx context.Context, f *feed.Feed) (found findings) {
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
		found = append(found, checkHeard(ctx, client, topics[i])...)
	}
	if id := c.Settings.Subscription; id != "" {
		found = append(found, checkSubscription(ctx, client, subscription.Name(client, id), topics)...)
	}
	return append(found, c.checkSchemas(ctx, client, f)...)
}

func checkHeard(ctx context.Context, client *pubsub.Client, topic string) findings {
	_, err := client.TopicAdminClient.ListTopicSubscriptions(ctx, &pubsubpb.ListTopicSubscriptionsRequest{Topic: topic}).Next()
	if err == iterator.Done { //nolint:errorlint // iterators return it bare
		// The emulators list nothing for a topic that is missing, which is the sink's to report.
		if _, err = client.TopicAdminClient.GetTopic(ctx, &pubsubpb.GetTopicRequest{Topic: topic}); err == nil {
			return warning(topic, "create one before Spez runs: gcloud pubsub subscriptions create NAME --topic="+topic+" --enable-message-ordering --expiration-period=never",
				"the topic has no subscription, so nobody will receive what is published now")
		}
	}
	if err == nil || status.Code(err) == codes.NotFound {
		return nil
	}
	return unchecked("the subscriptions of "+topic, "roles/pubsub.viewer", err)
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
// no way to ask for that right without using it.
func (c Config) checkSchemas(ctx context.Context, client *pubsub.Client, f *feed.Feed) (found findings) {
	for _, t := range c.Settings.Tables {
		for _, topic := range feed.Topics([]config.Table{t}) {
			schema, err := f.Schema(ctx, t.Name)
			if err != nil {
				continue // the poller's check says why
			}
			project := strings.Split(subscription.TopicName(client, topic), "/")[1]
			schemas, err := pubsubschemas.Beside(client.TopicAdminClient, project)
			if err == nil {
				err = schemas.Put(ctx, schema)
			}
			if err != nil {
				found = append(found, problem(t.Name, "grant the roles that `spez setup --print` lists", "its schema cannot be stored: %v", err)...)
			}
		}
	}
	return found
}

func (c Config) checkBucket(ctx context.Context) findings {
	if c.Settings.BucketName == "" {
		return nil
	}
	location, err := archive.ParseLocation(c.Settings.BucketName)
	if err != nil {
		return problem("bucketName", "", "%v", err)
	}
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
