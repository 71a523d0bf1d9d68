// Package subscription creates Pub/Sub subscriptions the way Spez needs them, and
// receives from them for readers that hold many messages before they ack.
package subscription

import (
	"context"
	"fmt"
	"strings"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

// Name returns the full name of a subscription, given that or its ID.
func Name(client *pubsub.Client, id string) string { return fullName(client, "subscriptions", id) }

// TopicName returns the full name of a topic, given that or its ID.
func TopicName(client *pubsub.Client, id string) string { return fullName(client, "topics", id) }

func fullName(client *pubsub.Client, collection, id string) string {
	if strings.HasPrefix(id, "projects/") {
		return id
	}
	return "projects/" + client.Project() + "/" + collection + "/" + id
}

// Durable describes a subscription that is ordered, never expires, and backs off
// before it delivers a message again.
func Durable(client *pubsub.Client, id, topic string) *pubsubpb.Subscription {
	return &pubsubpb.Subscription{
		Name:                  Name(client, id),
		Topic:                 TopicName(client, topic),
		AckDeadlineSeconds:    60,
		EnableMessageOrdering: true,
		ExpirationPolicy:      &pubsubpb.ExpirationPolicy{}, // with no policy at all, it would go after 31 idle days
		RetryPolicy:           &pubsubpb.RetryPolicy{MinimumBackoff: durationpb.New(time.Second), MaximumBackoff: durationpb.New(time.Minute)},
	}
}

// Create creates a subscription and returns it. One that exists
// is left as it is, and is an error only if its topic differs or it lacks the
// ordering that was asked for, since neither can be changed.
func Create(ctx context.Context, client *pubsub.Client, want *pubsubpb.Subscription) (*pubsubpb.Subscription, error) {
	admin := client.SubscriptionAdminClient
	have, err := admin.CreateSubscription(ctx, want)
	switch status.Code(err) {
	case codes.OK:
		return have, nil
	case codes.AlreadyExists:
	case codes.NotFound:
		return nil, fmt.Errorf("topic %s does not exist: spez setup creates it: %w", want.GetTopic(), err)
	case codes.PermissionDenied:
		return nil, fmt.Errorf("create %s, which needs roles/pubsub.editor: %w", want.GetName(), err)
	default:
		return nil, fmt.Errorf("create %s: %w", want.GetName(), err)
	}
	have, err = admin.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: want.GetName()})
	switch {
	case err != nil:
		return nil, fmt.Errorf("look up %s: %w", want.GetName(), err)
	case have.GetTopic() != want.GetTopic():
		return nil, fmt.Errorf("%s exists on %s, not on %s: choose another name", want.GetName(), have.GetTopic(), want.GetTopic())
	case want.GetEnableMessageOrdering() && !have.GetEnableMessageOrdering():
		return nil, fmt.Errorf("%s exists without message ordering, which cannot be turned on later: choose another name", want.GetName())
	}
	return have, nil
}
