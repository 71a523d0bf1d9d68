package consumer_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/internal/subscription"
	"github.com/spez/spez/speztest"
)

func subscriptions(f *feed) (subs []*pubsubpb.Subscription) {
	for s, err := range f.env.PubSub.SubscriptionAdminClient.ListSubscriptions(f.Context(), &pubsubpb.ListSubscriptionsRequest{Project: "projects/" + f.env.Project}).All() {
		subs = append(subs, must(s, err))
	}
	return subs
}

func TestWatchSeesNewEventsAndDisturbsNobody(t *testing.T) {
	onBoth(t, func(t *testing.T, f *feed) {
		f.send(change(schema, 99, 1)) // before the watch
		before := len(subscriptions(f))
		handled, seen := newLedger(t), newLedger(t)
		started, sent, undecodable := make(chan struct{}), false, 0
		deadline := time.Now().Add(proctest.Patience)
		for e, err := range consumer.Watch(t.Context(), f.cfg.Source, consumer.WatchConfig{MaxWait: time.Millisecond, OnStart: func() { close(started) }}) {
			switch {
			case errors.Is(err, consumer.ErrUndecodable):
				undecodable++
			case err != nil || time.Now().After(deadline):
				t.Fatalf("after %d events: %v", seen.size(), err)
			case e != nil:
				_ = seen.handle(t.Context(), e)
			case !sent: // an idle tick
				receive(t, "the start", started)
				if f.queue == nil && !slices.ContainsFunc(subscriptions(f), func(s *pubsubpb.Subscription) bool { return s.GetExpirationPolicy().GetTtl() != nil }) {
					t.Error("the watch has no subscription that expires")
				}
				f.run(handled.handle)
				f.send(append(changes(5, 3), message{data: []byte("foreign")})...)
				sent = true
			}
			if seen.size() == 15 && undecodable == 1 {
				break
			}
		}
		handled.await(16)
		if seen.counts[order{99, 1}] > 0 || len(subscriptions(f)) != before {
			t.Errorf("saw %v, and left %d subscriptions of %d", seen.counts, len(subscriptions(f)), before)
		}
	})
}

func TestWatchOfAMissingSource(t *testing.T) {
	t.Parallel()
	env := speztest.New(t, speztest.Config{})
	for _, source := range []consumer.Source{consumer.Topic(env.PubSub, "nope"), consumer.Subscription(env.PubSub, "nope"), consumer.Queue(env.Spanner, "nope")} {
		var errs []error
		for _, err := range consumer.Watch(t.Context(), source, consumer.WatchConfig{}) {
			errs = append(errs, err)
		}
		if len(errs) != 1 || !strings.Contains(errs[0].Error(), "nope") {
			t.Errorf("%s: %v", source, errs)
		}
	}
}

func TestCreateSubscription(t *testing.T) {
	t.Parallel()
	f := newFeed(t, "pubsub", speztest.Config{})
	client, ctx := f.env.PubSub, t.Context()
	for _, s := range subscriptions(f) {
		if !s.GetEnableMessageOrdering() || s.GetExpirationPolicy() == nil || s.GetExpirationPolicy().GetTtl() != nil || s.GetRetryPolicy() == nil {
			t.Errorf("created %v", s)
		}
	}
	must(0, consumer.CreateSubscription(ctx, client, consumer.SubscriptionConfig{Name: "orders", Topic: "orders", DeadLetterTopic: "dead", Start: epoch}))
	must(client.SubscriptionAdminClient.CreateSubscription(ctx, &pubsubpb.Subscription{Name: subscription.Name(client, "loose"), Topic: subscription.TopicName(client, "orders"), AckDeadlineSeconds: 10}))
	for want, cfg := range map[string]consumer.SubscriptionConfig{
		"does not exist":           {Name: "new", Topic: "nope"},
		"choose another name":      {Name: "orders", Topic: "dead"},
		"without message ordering": {Name: "loose", Topic: "orders"},
		"retains messages for 0s":  {Name: "new", Topic: "orders", Start: time.Now().Add(-time.Minute)},
	} {
		if err := consumer.CreateSubscription(ctx, client, cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
	if subs := subscriptions(f); len(subs) != 3 {
		t.Errorf("a failure left a subscription behind: %v", subs)
	}

	// The local stack retains no messages, so this can check only what is asked
	// for, and that a seek which fails leaves nothing behind.
	must(client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: subscription.TopicName(client, "kept"), MessageRetentionDuration: durationpb.New(time.Hour)}))
	start, seeks := time.Now().Add(-time.Minute), make(chan *pubsubpb.SeekRequest, 1)
	f.env.Inject(speztest.Fault{Method: "Seek", Err: status.Error(codes.PermissionDenied, "no"), Match: func(c speztest.Call) bool {
		seeks <- c.Request.(*pubsubpb.SeekRequest)
		return true
	}})
	err := consumer.CreateSubscription(ctx, client, consumer.SubscriptionConfig{Name: "new", Topic: "kept", Start: start})
	if seek := receive(t, "a seek", seeks); !seek.GetTime().AsTime().Equal(start) || err == nil || len(subscriptions(f)) != 3 {
		t.Errorf("%v gave %v, and left %v", seek, err, subscriptions(f))
	}
}
