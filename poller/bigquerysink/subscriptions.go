package bigquerysink

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/subscription"
)

// StampLabel is a label that each of a table's subscriptions must have, with a new value whenever
// it is made. Pub/Sub keeps nothing else that tells a subscription from an earlier one of its name.
const StampLabel = "spez-made"

const (
	// adoptedPrefix begins the stamp of a subscription that [Sink.Create] found without one.
	adoptedPrefix = "before-"
	// maxAttempts is the most that Pub/Sub allows. It outlasts the while in which a subscription does not know a new
	// column.
	maxAttempts = 100
)

// stamps has the [StampLabel] of the subscription that writes a table, and of that for its dead letters.
type stamps struct {
	Writing string `json:"writing"`
	Dead    string `json:"dead"`
}

func (s stamps) adopted() bool {
	return strings.HasPrefix(s.Writing, adoptedPrefix) && strings.HasPrefix(s.Dead, adoptedPrefix)
}

func (s *Sink) createSubscriptions(ctx context.Context, names Names) (made stamps, err error) {
	client := s.cfg.PubSub
	for _, topic := range []string{names.Topic, names.DeadTopic} {
		_, err := client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: topic})
		if err != nil && status.Code(err) != codes.AlreadyExists {
			return made, fmt.Errorf("create %s: %w", topic, err)
		}
	}
	dead := subscription.Durable(client, names.DeadSubscription, names.DeadTopic)
	if made.Dead, err = s.createSubscription(ctx, dead); err != nil {
		return made, err
	}
	writing := subscription.Durable(client, names.Subscription, names.Topic)
	writing.EnableMessageOrdering = false // the sequence numbers keep the order
	writing.BigqueryConfig = &pubsubpb.BigQueryConfig{Table: names.Table, UseTableSchema: true}
	writing.DeadLetterPolicy = &pubsubpb.DeadLetterPolicy{DeadLetterTopic: names.DeadTopic,
		MaxDeliveryAttempts: maxAttempts}
	made.Writing, err = s.createSubscription(ctx, writing)
	return made, err
}

// createSubscription returns the stamp of a subscription, which it first creates or stamps if need be.
func (s *Sink) createSubscription(ctx context.Context, want *pubsubpb.Subscription) (string, error) {
	admin, stamp := s.cfg.PubSub.SubscriptionAdminClient, strconv.FormatInt(time.Now().UnixNano(), 10)
	want.Labels = map[string]string{StampLabel: stamp}
	if _, err := admin.CreateSubscription(ctx, want); err == nil {
		return stamp, nil
	} else if status.Code(err) != codes.AlreadyExists {
		return "", fmt.Errorf("create %s, for which Pub/Sub's own account needs the grants that `spez setup --print` "+
			"gives: %w", want.GetName(), err)
	}
	have, err := admin.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: want.GetName()})
	if err != nil {
		return "", fmt.Errorf("look at subscription %s: %w", want.GetName(), err)
	} else if stamp := have.GetLabels()[StampLabel]; stamp != "" {
		return stamp, nil
	}
	maps.Copy(want.Labels, have.GetLabels())
	want.Labels[StampLabel] = adoptedPrefix + stamp
	req := &pubsubpb.UpdateSubscriptionRequest{
		Subscription: want, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"labels"}},
	}
	if _, err := admin.UpdateSubscription(ctx, req); err != nil {
		return "", fmt.Errorf("label subscription %s, which needs roles/pubsub.editor: %w", want.GetName(), err)
	}
	return want.Labels[StampLabel], nil
}

func (s *Sink) subscription(ctx context.Context, name string, otherwise error) (*pubsubpb.Subscription, error) {
	req := &pubsubpb.GetSubscriptionRequest{Subscription: name}
	sub, err := s.cfg.PubSub.SubscriptionAdminClient.GetSubscription(ctx, req, failure.NoRetry)
	if status.Code(err) == codes.NotFound {
		return nil, fmt.Errorf("subscription %s does not exist, so %w: run `spez setup`", name, otherwise)
	} else if err != nil {
		return nil, fmt.Errorf("look at subscription %s, which needs roles/pubsub.viewer: %w", name, err)
	}
	return sub, nil
}

var (
	errNothingArrives = failure.Refuse("nothing would reach BigQuery")
	errExpireUnseen   = failure.Refuse("rows that BigQuery refuses would expire unseen")
)

func (s *Sink) checkSubscriptions(ctx context.Context, names Names) (made stamps, err error) {
	sub, err := s.subscription(ctx, names.Subscription, errNothingArrives)
	if err != nil {
		return made, err
	}
	dead, err := s.subscription(ctx, names.DeadSubscription, errExpireUnseen)
	if err != nil {
		return made, err
	}
	if err := cmp.Or(judge(names, sub, dead), judgeStamp(sub), judgeStamp(dead)); err != nil {
		return made, err
	}
	return stamps{sub.GetLabels()[StampLabel], dead.GetLabels()[StampLabel]}, s.checkGrants(ctx, names)
}

func (s *Sink) checkGrants(ctx context.Context, names Names) error {
	// A policy that this account may not read is no fault: `spez setup` and `spez doctor` check it for one that may.
	topicPolicy, err1 := s.cfg.PubSub.TopicAdminClient.GetIamPolicy(ctx,
		&iampb.GetIamPolicyRequest{Resource: names.DeadTopic}, failure.NoRetry)
	subPolicy, err2 := s.cfg.PubSub.SubscriptionAdminClient.GetIamPolicy(ctx,
		&iampb.GetIamPolicyRequest{Resource: names.Subscription}, failure.NoRetry)
	if err1 != nil || err2 != nil {
		return nil
	}
	return judgeGrants(names, topicPolicy, subPolicy)
}

func judge(names Names, sub, dead *pubsubpb.Subscription) error {
	c, dotted := sub.GetBigqueryConfig(), strings.NewReplacer(":", ".").Replace
	switch {
	case sub.GetTopic() != names.Topic || dotted(c.GetTable()) != dotted(names.Table) || !c.GetUseTableSchema():
		return failure.Refuse("subscription %s must write topic %s to table %s, by the table's schema: correct it",
			names.Subscription, names.Topic, names.Table)
	case c.GetDropUnknownFields():
		return failure.Refuse("subscription %s drops unknown fields, which would lose a new column's values in "+
			"silence: turn that off",
			names.Subscription)
	case c.GetState() != pubsubpb.BigQueryConfig_ACTIVE && c.GetState() != pubsubpb.BigQueryConfig_STATE_UNSPECIFIED:
		return failure.Refuse("subscription %s is in state %s, and writes nothing: check the table, and the grants "+
			"that `spez setup --print` gives",
			names.Subscription, c.GetState())
	case sub.GetDeadLetterPolicy().GetDeadLetterTopic() != names.DeadTopic:
		return failure.Refuse("subscription %s must have the dead-letter topic %s, or %s: correct it",
			names.Subscription, names.DeadTopic, errExpireUnseen)
	case dead.GetTopic() != names.DeadTopic:
		return failure.Refuse("subscription %s must be of topic %s, or %s: delete it, and run `spez setup`",
			names.DeadSubscription, names.DeadTopic, errExpireUnseen)
	}
	return nil
}

func judgeStamp(sub *pubsubpb.Subscription) error {
	if sub.GetLabels()[StampLabel] == "" {
		return failure.Refuse("subscription %s lacks the label %s, so it may have been made again, and have missed "+
			"rows: run `spez setup`", sub.GetName(), StampLabel)
	}
	return nil
}

// judgeGrants refuses policies under which Pub/Sub's own account could not move a message to the dead letters.
func judgeGrants(names Names, deadTopic, subscription *iampb.Policy) error {
	for _, need := range []struct {
		policy         *iampb.Policy
		resource, role string
	}{
		{deadTopic, names.DeadTopic, "roles/pubsub.publisher"},
		{subscription, names.Subscription, "roles/pubsub.subscriber"},
	} {
		isAgent := func(member string) bool { return strings.HasSuffix(member, "@gcp-sa-pubsub.iam.gserviceaccount.com") }
		granted := slices.ContainsFunc(need.policy.GetBindings(), func(b *iampb.Binding) bool {
			return b.GetRole() == need.role && slices.ContainsFunc(b.GetMembers(), isAgent)
		})
		if !granted {
			return failure.Refuse("%s does not grant %s to Pub/Sub's own account, so %s: grant it there, as `spez setup "+
				"--print` shows",
				need.resource, need.role, errExpireUnseen)
		}
	}
	return nil
}
