package setup

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/subscription"
)

// topic takes a full name.
func (p *planner) topic(name string) Step {
	return Step{
		What:     "topic " + name,
		Commands: []string{Command("gcloud", "pubsub", "topics", "create", name)},
		Apply: func(ctx context.Context) error {
			client, err := p.Clients.PubSub()
			if err != nil {
				return err
			}
			_, err = client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: name})
			switch status.Code(err) {
			case codes.AlreadyExists:
				return nil
			case codes.PermissionDenied:
				if _, missing := client.TopicAdminClient.GetTopic(ctx, &pubsubpb.GetTopicRequest{Topic: name}); missing == nil {
					return nil
				}
				return fmt.Errorf("creating a topic needs roles/pubsub.editor: %w", err)
			}
			return err
		},
	}
}

// reader gives a topic a subscription of its own name, unless it has one that will last.
// Pub/Sub drops what is published to a topic with none.
func (p *planner) reader(topic string) Step {
	name := strings.Replace(topic, "/topics/", "/subscriptions/", 1)
	return Step{
		What:     "a subscription to " + path.Base(topic),
		Commands: []string{createSubscription(name, topic, "--enable-message-ordering")},
		Apply: func(ctx context.Context) error {
			client, err := p.Clients.PubSub()
			if err != nil {
				return err
			}
			list := &pubsubpb.ListTopicSubscriptionsRequest{Topic: topic}
			existing := client.TopicAdminClient.ListTopicSubscriptions(ctx, list)
			other, err := existing.Next()
			for err == nil && strings.HasPrefix(path.Base(other), temporarySubscription) {
				other, err = existing.Next()
			}
			if !errors.Is(err, iterator.Done) && status.Code(err) != codes.PermissionDenied {
				return err
			}
			if _, err = subscription.Create(ctx, client, subscription.Durable(client, name, topic)); err != nil {
				return fmt.Errorf("%w; any subscription to the topic will do", err)
			}
			return nil
		},
	}
}

// temporarySubscription begins the name of one that `spez tail` makes, and deletes as it ends.
const temporarySubscription = "spez-watch-"

// createSubscription returns the command for what [subscription.Durable] describes, but for its ordering.
func createSubscription(name, topic string, flags ...string) string {
	return Command(append([]string{
		"gcloud", "pubsub", "subscriptions", "create", name, "--topic=" + topic,
		"--ack-deadline=60", "--expiration-period=never", "--min-retry-delay=1s", "--max-retry-delay=60s",
	}, flags...)...)
}
