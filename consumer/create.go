package consumer

import (
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/spez/spez/internal/subscription"
)

// seekLabel marks a subscription that has yet to be moved to its start, in case its creator hears no reply or crashes.
// It goes before any call succeeds, so a subscription that is in use is never moved.
const seekLabel = "spez-seek"

// SubscriptionConfig describes a consumer group. Names are IDs or full names.
type SubscriptionConfig struct {
	// Name and Topic are required.
	Name, Topic string
	// Start, if set, begins a new subscription with the messages published since
	// then. The topic must retain messages for that long.
	Start time.Time
	// DeadLetterTopic, if set, is created too, with a subscription of the same ID.
	// It keeps messages for 31 days, which is Pub/Sub's longest. Name it in [Config] as well.
	DeadLetterTopic string
}

// CreateSubscription creates a subscription that is ordered, never expires and
// backs off between deliveries. It is safe to call at every start: one that
// exists keeps its place.
func CreateSubscription(ctx context.Context, client *pubsub.Client, cfg SubscriptionConfig) error {
	if cfg.Name == "" || cfg.Topic == "" {
		return errors.New("consumer: SubscriptionConfig needs a Name and a Topic")
	}
	if dead := cfg.DeadLetterTopic; dead != "" {
		_, err := client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{
			Name: subscription.TopicName(client, dead), MessageRetentionDuration: durationpb.New(31 * 24 * time.Hour),
		})
		if err != nil && status.Code(err) != codes.AlreadyExists {
			return fmt.Errorf("create dead-letter topic %s: %w", dead, err)
		}
		if _, err := subscription.Create(ctx, client, subscription.Durable(client, path.Base(dead), dead)); err != nil {
			return err
		}
	}
	want := subscription.Durable(client, cfg.Name, cfg.Topic)
	if !cfg.Start.IsZero() {
		want.Labels = map[string]string{seekLabel: "pending"}
	}
	have, err := subscription.Create(ctx, client, want)
	if err != nil || have.GetLabels()[seekLabel] == "" {
		return err
	}
	if !cfg.Start.IsZero() {
		if err := seek(ctx, client, want, cfg.Start); err != nil {
			return err
		}
	}
	delete(have.Labels, seekLabel)
	_, err = client.SubscriptionAdminClient.UpdateSubscription(ctx, &pubsubpb.UpdateSubscriptionRequest{
		Subscription: have, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"labels"}},
	})
	return err
}

func seek(ctx context.Context, client *pubsub.Client, sub *pubsubpb.Subscription, to time.Time) error {
	topic, err := client.TopicAdminClient.GetTopic(ctx, &pubsubpb.GetTopicRequest{Topic: sub.GetTopic()})
	if err != nil {
		return fmt.Errorf("look up %s: %w", sub.GetTopic(), err)
	}
	// Pub/Sub would start from what it has, and say nothing of the gap.
	if kept := topic.GetMessageRetentionDuration().AsDuration(); time.Since(to) > kept {
		return fmt.Errorf("cannot start from %s, because %s retains messages for %v: start later, or send the changes again with spez rewind",
			to.Format(time.RFC3339), sub.GetTopic(), kept)
	}
	_, err = client.SubscriptionAdminClient.Seek(ctx, &pubsubpb.SeekRequest{Subscription: sub.GetName(), Target: &pubsubpb.SeekRequest_Time{Time: timestamppb.New(to)}})
	if err != nil {
		return fmt.Errorf("seek %s: %w", sub.GetName(), err)
	}
	return nil
}

// deleteSubscription is for cleaning up, and so works after ctx has ended.
func deleteSubscription(ctx context.Context, client *pubsub.Client, name string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	err := client.SubscriptionAdminClient.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: name})
	if err != nil && status.Code(err) != codes.NotFound {
		return fmt.Errorf("delete %s: %w", name, err)
	}
	return nil
}
