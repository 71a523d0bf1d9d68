package consumer_test

import (
	"testing"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/speztest"
)

// handlesAll runs a consumer on three events, and wants none to become a dead letter.
func handlesAll(t *testing.T, f *feed) {
	t.Helper()
	f.send(changes(3, 1)...)
	l := newLedger(t)
	f.run(l.handle)
	l.await(3)
	f.deadLetters(0)
}

func TestAFailedLookUpOfTheTopicIsRepeated(t *testing.T) {
	t.Parallel()
	for _, code := range []codes.Code{codes.Internal, codes.PermissionDenied} {
		t.Run(code.String(), func(t *testing.T) {
			t.Parallel()
			f := newFeed(t, "pubsub", speztest.Config{})
			const name = "projects/another-team/subscriptions/orders"
			must(f.env.PubSub.SubscriptionAdminClient.CreateSubscription(t.Context(), &pubsubpb.Subscription{
				Name: name, Topic: subscription.TopicName(f.env.PubSub, "orders"), EnableMessageOrdering: true,
			}))
			f.cfg.Source = consumer.Subscription(f.env.PubSub, name)
			f.env.Inject(speztest.Fault{Method: "GetSubscription", Times: 3, Err: status.Error(code, "not now")})
			handlesAll(t, f)
		})
	}
}

func TestASchemaThatPubSubShowsLateIsWaitedFor(t *testing.T) {
	t.Parallel()
	f := newFeed(t, "pubsub", speztest.Config{})
	f.env.Inject(speztest.Fault{Method: "GetSchema", Times: 2, Err: status.Error(codes.NotFound, "not yet")})
	handlesAll(t, f)
}
