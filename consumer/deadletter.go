package consumer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/subscription"
)

// The attributes that a message gains in a dead-letter topic. Its data and its
// own attributes are unchanged, so a [Consumer] can read that topic too.
const (
	AttrDeadReason   = "spez_dead_reason"
	AttrDeadAttempts = "spez_dead_attempts"
	AttrDeadSource   = "spez_dead_source"
)

// Pub/Sub's limits.
const (
	maxAttributes     = 100
	maxAttributeBytes = 1024
	maxRequestBytes   = 10_000_000
)

// publishDeadLetter returns nil only once the dead-letter topic has the message.
func (r *run) publishDeadLetter(ctx context.Context, d *delivery, publishing *outage.Tracker) error {
	if r.cfg.DeadLetterTopic == "" {
		return fmt.Errorf("it failed for good, and Config.DeadLetterTopic is not set: %w", d.result)
	}
	client := r.cfg.Source.pubsub
	request := deadLetterRequest(subscription.TopicName(client, r.cfg.DeadLetterTopic), r.cfg.Source.String(), d)
	for {
		// The client's own retries would hide an outage, and repeat a refusal.
		_, err := client.TopicAdminClient.Publish(ctx, request, gax.WithRetry(nil), gax.WithTimeout(callTimeout))
		if err == nil {
			publishing.Succeeded(ctx)
			return nil
		}
		err = fmt.Errorf("publish a dead letter to %s: %w", request.GetTopic(), err)
		if failure.IsLasting(err) || ctx.Err() != nil {
			return err
		}
		r.report(ctx, err)
		if err := publishing.Wait(ctx, err); err != nil {
			return err
		}
	}
}

func deadLetterRequest(topic, source string, d *delivery) *pubsubpb.PublishRequest {
	own := maps.Clone(d.attributes)
	maps.DeleteFunc(own, func(k, _ string) bool { return strings.HasPrefix(k, "goog") }) // only Pub/Sub may set those
	reason := d.result.Error()
	all := make(map[string]string, len(own)+3)
	maps.Copy(all, own)
	all[AttrDeadReason] = strings.ToValidUTF8(reason[:min(len(reason), maxAttributeBytes)], "?")
	all[AttrDeadAttempts] = strconv.Itoa(d.event.Attempt)
	all[AttrDeadSource] = source

	m := &pubsubpb.PubsubMessage{Data: d.message.Data, Attributes: all}
	request := &pubsubpb.PublishRequest{Topic: topic, Messages: []*pubsubpb.PubsubMessage{m}}
	if len(all) > maxAttributes || proto.Size(request) > maxRequestBytes {
		m.Attributes = own // the message matters more, and the log has the reason
	}
	return request
}

// checkDeadLetterTopic refuses a topic in which dead letters would be lost:
// Pub/Sub accepts a message that nothing subscribes to, and discards it.
func (r *run) checkDeadLetterTopic(ctx context.Context, sourceTopic string) error {
	if r.cfg.DeadLetterTopic == "" {
		return nil
	}
	client := r.cfg.Source.pubsub
	name := subscription.TopicName(client, r.cfg.DeadLetterTopic)
	if name == sourceTopic {
		return fmt.Errorf("dead-letter topic %s is the subscription's own, so a dead letter would come back for ever", name)
	}
	topic, err := client.TopicAdminClient.GetTopic(ctx, &pubsubpb.GetTopicRequest{Topic: name})
	if err == nil && topic.GetMessageRetentionDuration() == nil {
		_, err = client.TopicAdminClient.ListTopicSubscriptions(ctx, &pubsubpb.ListTopicSubscriptionsRequest{Topic: name}).Next()
	}
	switch {
	case status.Code(err) == codes.NotFound:
		return fmt.Errorf("dead-letter topic %s does not exist: consumer.CreateSubscription makes one: %w", name, err)
	case errors.Is(err, iterator.Done):
		return fmt.Errorf("dead-letter topic %s would discard every message: give it a subscription, or message retention", name)
	case err != nil:
		r.log.WarnContext(ctx, "could not check that the dead-letter topic keeps its messages", "topic", name, "error", err)
	}
	return nil
}
