package speztest_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// topic is an environment with the topic "events" and its subscription "sub".
type topic struct {
	*speztest.Env
	t         *testing.T
	name, sub string
}

func newTopic(t *testing.T, cfg speztest.Config) topic {
	t.Helper()
	t.Parallel()
	env := speztest.New(t, cfg)
	must(t, env.Subscribe(t.Context(), "events", "sub"))
	return topic{env, t, "projects/" + env.Project + "/topics/events", "projects/" + env.Project + "/subscriptions/sub"}
}

func (tp topic) publish(msgs ...*pubsubpb.PubsubMessage) error {
	_, err := tp.PubSub.TopicAdminClient.Publish(tp.t.Context(), &pubsubpb.PublishRequest{Topic: tp.name, Messages: msgs})
	return err
}

// numbered returns messages whose data counts from 0.
func numbered(key string, n int) []*pubsubpb.PubsubMessage {
	msgs := make([]*pubsubpb.PubsubMessage, n)
	for i := range msgs {
		msgs[i] = &pubsubpb.PubsubMessage{Data: []byte(strconv.Itoa(i)), OrderingKey: key}
	}
	return msgs
}

// pull waits for some messages, checks their data, and returns their ack ids.
func (tp topic) pull(limit int32, want ...string) (ids []string) {
	tp.t.Helper()
	var got []string
	proctest.Eventually(tp.t, "messages arrive", func() bool {
		resp, err := tp.PubSub.SubscriptionAdminClient.Pull(tp.t.Context(), &pubsubpb.PullRequest{Subscription: tp.sub, MaxMessages: limit})
		must(tp.t, err)
		for _, m := range resp.ReceivedMessages {
			got, ids = append(got, string(m.Message.Data)), append(ids, m.AckId)
		}
		return len(got) > 0
	})
	if !slices.Equal(got, want) {
		tp.t.Fatalf("pulled %q, want %q", got, want)
	}
	return ids
}

func (tp topic) extend(seconds int32, ids ...string) {
	tp.t.Helper()
	must(tp.t, tp.PubSub.SubscriptionAdminClient.ModifyAckDeadline(tp.t.Context(),
		&pubsubpb.ModifyAckDeadlineRequest{Subscription: tp.sub, AckIds: ids, AckDeadlineSeconds: seconds}))
}

func (tp topic) wantWaiting(subscription string, want int) {
	tp.t.Helper()
	if msgs, err := tp.Drain(tp.t.Context(), subscription); len(msgs) != want || err != nil {
		tp.t.Errorf("%s had %d messages (%v), want %d", subscription, len(msgs), err, want)
	}
}

// A batching subscriber acknowledges nothing until it has many messages of a
// key. Google's emulator stalls on that, so there each is acknowledged at once.
func TestOrderedDelivery(t *testing.T) {
	const keys, each = 4, 200
	for name, cfg := range map[string]speztest.Config{"ours": {}, "Google's": {GooglePubSub: true}} {
		t.Run(name, func(t *testing.T) {
			tp := newTopic(t, cfg)
			for key := range keys {
				must(t, tp.publish(numbered(fmt.Sprint("key", key), each)...))
			}
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var mu sync.Mutex
			var held []*pubsub.Message
			next := map[string]int{}
			sub := tp.PubSub.Subscriber("sub")
			sub.ReceiveSettings.MaxOutstandingMessages = keys * each
			if !cfg.GooglePubSub {
				sub.ReceiveSettings.NumGoroutines = 2 // a key must stay with one stream
			}
			must(t, sub.Receive(ctx, func(_ context.Context, m *pubsub.Message) {
				mu.Lock()
				defer mu.Unlock()
				if want := strconv.Itoa(next[m.OrderingKey]); string(m.Data) != want {
					t.Errorf("%s: got %s, want %s", m.OrderingKey, m.Data, want)
				}
				next[m.OrderingKey]++
				if cfg.GooglePubSub {
					m.Ack()
				}
				if held = append(held, m); len(held) == keys*each {
					for _, m := range held {
						m.Ack()
					}
					cancel()
				}
			}))
		})
	}
}

func TestRedeliveryRepeatsLaterMessagesOfTheKey(t *testing.T) {
	tp := newTopic(t, speztest.Config{})
	must(t, tp.publish(numbered("k", 4)...))
	ids := tp.pull(3, "0", "1", "2")
	tp.wantWaiting("sub", 0) // the key is with another puller
	must(t, tp.PubSub.SubscriptionAdminClient.Acknowledge(t.Context(), &pubsubpb.AcknowledgeRequest{Subscription: tp.sub, AckIds: []string{ids[0], ids[2]}}))
	tp.extend(0, ids[1])
	ids = tp.pull(10, "1", "2", "3")
	tp.extend(1, ids[0]) // and now by a deadline that passes
	tp.pull(10, "1", "2", "3")
}

func TestRetryAndDeadLetterPolicies(t *testing.T) {
	tp := newTopic(t, speztest.Config{})
	must(t, tp.Subscribe(t.Context(), "dead", "dead"))
	tp.sub += "-with-policies"
	_, err := tp.PubSub.SubscriptionAdminClient.CreateSubscription(t.Context(), &pubsubpb.Subscription{
		Name: tp.sub, Topic: tp.name,
		RetryPolicy:      &pubsubpb.RetryPolicy{MinimumBackoff: durationpb.New(20 * time.Millisecond)},
		DeadLetterPolicy: &pubsubpb.DeadLetterPolicy{DeadLetterTopic: "projects/" + tp.Project + "/topics/dead", MaxDeliveryAttempts: 5},
	})
	must(t, err)
	must(t, tp.publish(numbered("", 1)...))
	start := time.Now()
	for range 5 {
		tp.wantWaiting("dead", 0)
		tp.extend(0, tp.pull(1, "0")...)
	}
	if took := time.Since(start); took < (20+40+80+160)*time.Millisecond {
		t.Errorf("five attempts took only %v", took)
	}
	tp.wantWaiting("dead", 1)
	tp.wantWaiting("sub", 1)
}

func TestPubSubLimits(t *testing.T) {
	tp := newTopic(t, speztest.Config{})
	with := func(attrs map[string]string) []*pubsubpb.PubsubMessage {
		return []*pubsubpb.PubsubMessage{{Attributes: attrs}}
	}
	many := map[string]string{}
	for i := range 101 {
		many[strconv.Itoa(i)] = ""
	}
	for name, msgs := range map[string][]*pubsubpb.PubsubMessage{
		"no messages":     nil,
		"1001 messages":   numbered("", 1001),
		"empty message":   with(nil),
		"101 attributes":  with(many),
		"long key":        with(map[string]string{strings.Repeat("k", 257): ""}),
		"long value":      with(map[string]string{"k": strings.Repeat("v", 1025)}),
		"reserved key":    with(map[string]string{"google": ""}),
		"long order key":  numbered(strings.Repeat("k", 1025), 1),
		"10,000,000 data": {{Data: make([]byte, 10_000_000)}},
	} {
		wantCode(t, name, tp.publish(msgs...), codes.InvalidArgument)
	}
	wantCode(t, "mixed keys", tp.publish(append(numbered("a", 1), numbered("b", 1)...)...), codes.FailedPrecondition)
	for _, id := range []string{"ab", "google", "1st", "a b"} {
		wantCode(t, "topic "+id, tp.Subscribe(t.Context(), id, "other"), codes.InvalidArgument)
	}
	must(t, tp.publish(&pubsubpb.PubsubMessage{Data: make([]byte, 9_999_000)}))
	tp.wantWaiting("sub", 1)

	_, err := tp.PubSub.SubscriptionAdminClient.CreateSubscription(t.Context(), &pubsubpb.Subscription{Name: tp.sub + "2", Topic: tp.name, Filter: "attributes:a"})
	wantCode(t, "filter", err, codes.Unimplemented)
	must(t, tp.PubSub.TopicAdminClient.DeleteTopic(t.Context(), &pubsubpb.DeleteTopicRequest{Topic: tp.name}))
	wantCode(t, "deleted topic", tp.publish(numbered("", 1)...), codes.NotFound)
}

func TestPublishFaults(t *testing.T) {
	tp := newTopic(t, speztest.Config{})
	refusal := status.Error(codes.PermissionDenied, "no")
	tp.Inject(speztest.Fault{Method: "Publish", Times: 1, Err: refusal})
	wantCode(t, "refused", tp.publish(numbered("", 1)...), codes.PermissionDenied)
	tp.wantWaiting("sub", 0)

	tp.Inject(speztest.Fault{Method: "Publish", Times: 1, Err: refusal, DropReply: true})
	wantCode(t, "unanswered", tp.publish(numbered("", 1)...), codes.PermissionDenied)
	tp.wantWaiting("sub", 1)

	tp.Inject(speztest.Fault{Method: "Publish", Delay: 50 * time.Millisecond})
	start := time.Now()
	must(t, tp.publish(numbered("", 1)...))
	if took := time.Since(start); took < 50*time.Millisecond {
		t.Errorf("a delayed call took %v", took)
	}
}
