package main

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/speztest"
)

func (s *shop) unsubscribe(id string) {
	s.t.Helper()
	request := &pubsubpb.DeleteSubscriptionRequest{Subscription: subscription.Name(s.stack.PubSub, id)}
	if err := s.stack.PubSub.SubscriptionAdminClient.DeleteSubscription(s.t.Context(), request); err != nil {
		s.t.Fatal(err)
	}
}

func (s *shop) subscriptionNamed(id string) (*pubsubpb.Subscription, error) {
	request := &pubsubpb.GetSubscriptionRequest{Subscription: subscription.Name(s.stack.PubSub, id)}
	return s.stack.PubSub.SubscriptionAdminClient.GetSubscription(s.t.Context(), request)
}

func TestSetupLeavesEachTopicAReader(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.paint("Paints", 1, 20)
	wantAll(t, s.ok("setup", "--print"), "subscriptions/Paints --topic=", "--expiration-period=never",
		"--enable-message-ordering")
	s.ok("setup")
	s.ok("run", "--once")
	if got, err := s.stack.Drain(t.Context(), "Paints"); len(got) != 20 {
		t.Errorf("%d rows wait: %v", len(got), err)
	}
	if sub, err := s.subscriptionNamed("Paints"); !sub.GetEnableMessageOrdering() ||
		sub.GetExpirationPolicy() == nil || sub.GetExpirationPolicy().GetTtl() != nil {
		t.Errorf("the subscription is %v: %v", sub, err)
	}

	// Beside another reader, one that nobody asked for would only pile up.
	s.subscribe("Heard")
	s.ok("setup", "--topic=Heard")
	s.ok("setup", "--topic=Archived", "--bucket-name=archive")
	for _, id := range []string{"Heard", "Archived"} {
		if _, err := s.subscriptionNamed(id); status.Code(err) != codes.NotFound {
			t.Errorf("subscription %s: %v", id, err)
		}
	}
}

func TestRunHoldsATableWhoseTopicWouldDropIt(t *testing.T) {
	t.Parallel()
	const why = "has no subscription and no retention"
	s := newShop(t)
	s.ok("setup")
	s.unsubscribe("Paints")
	s.paint("Paints", 1, 2)
	s.fails(1, "run", "--once").says(why, "spez setup")
	wantFindings(t, s.fails(1, "doctor").stdout.String(), "problem: Paints|"+why)
	s.subscribe("Paints")
	run := s.start("run")
	s.awaitMessages(2)
	s.expect(1, 2)

	s.unsubscribe("test")
	looks := s.stack.Count("GetTopic") // which follows a list with no subscription in it
	proctest.Eventually(t, "the run has looked again", func() bool {
		s.paint("Paints", 3, 3)
		return s.stack.Count("GetTopic") > looks
	})
	run.says(why)
	s.paint("Paints", 4, 4)
	refusals := s.stack.Count("GetTopic")
	proctest.Eventually(t, "the run has tried again", func() bool { return s.stack.Count("GetTopic") > refusals })
	s.subscribe("Paints")
	proctest.Eventually(t, "the row that was held arrives", func() bool {
		return slices.ContainsFunc(s.received(),
			func(m *pubsubpb.PubsubMessage) bool { return bytes.Contains(m.Data, []byte(`"ID":4`)) })
	})
}

func TestRunPublishesWithRetentionOrWhenItCannotSee(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.ok("setup")
	s.unsubscribe("Paints")
	s.paint("Paints", 1, 2)
	kept := &pubsubpb.Topic{Name: subscription.TopicName(s.stack.PubSub, "Kept"),
		MessageRetentionDuration: durationpb.New(time.Hour)}
	if _, err := s.stack.PubSub.TopicAdminClient.CreateTopic(t.Context(), kept); err != nil {
		t.Fatal(err)
	}
	s.ok("run", "--once", "--topic=Kept", "--feed-name=kept")
	s.stack.Inject(speztest.Fault{Method: "ListTopicSubscriptions", Err: status.Error(codes.PermissionDenied, "denied")})
	s.ok("run", "--once")
}
