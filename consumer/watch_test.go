package consumer_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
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
		"does not exist":           {Name: "none", Topic: "nope"},
		"choose another name":      {Name: "orders", Topic: "dead"},
		"without message ordering": {Name: "loose", Topic: "orders"},
		"retains messages for 0s":  {Name: "new", Topic: "orders", Start: time.Now().Add(-time.Minute)},
	} {
		if err := consumer.CreateSubscription(ctx, client, cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
	for _, start := range []time.Time{{}, time.Now()} { // once it is in use it keeps its place, though a start had failed
		must(0, consumer.CreateSubscription(ctx, client, consumer.SubscriptionConfig{Name: "new", Topic: "orders", Start: start}))
	}
}

// No local server can seek an ordered subscription, so the test answers in its place.
func TestANewSubscriptionSeeksUntilThatHasOnceSucceeded(t *testing.T) {
	t.Parallel()
	env, ctx := speztest.New(t, speztest.Config{}), t.Context()
	cfg, seeks := consumer.SubscriptionConfig{Name: "late", Topic: "kept", Start: time.Now().Add(-time.Minute)}, 0
	answer := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		seek, ok := req.(*pubsubpb.SeekRequest)
		if !ok {
			return call(ctx, method, req, reply, cc, opts...)
		} else if seeks++; seeks == 1 || !seek.GetTime().AsTime().Equal(cfg.Start) {
			return status.Error(codes.PermissionDenied, "no")
		}
		return nil
	}
	client := must(pubsub.NewClient(ctx, env.Project, append(env.ClientOptions(""), option.WithGRPCDialOption(grpc.WithChainUnaryInterceptor(answer)))...))
	defer client.Close()
	must(client.TopicAdminClient.CreateTopic(ctx, &pubsubpb.Topic{Name: subscription.TopicName(client, "kept"), MessageRetentionDuration: durationpb.New(time.Hour)}))
	env.Inject(speztest.Fault{Method: "CreateSubscription", Times: 1, DropReply: true, Err: status.Error(codes.Unavailable, "lost")})
	for i, want := range []int{1, 2, 2} {
		if err := consumer.CreateSubscription(ctx, client, cfg); seeks != want || (err != nil) != (i == 0) {
			t.Fatalf("call %d gave %v, after %d seeks", i, err, seeks)
		}
	}
}
