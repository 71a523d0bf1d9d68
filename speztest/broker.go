package speztest

import (
	"context"
	"errors"
	"io"
	"strconv"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

const (
	sweepEvery = 50 * time.Millisecond
	pullWait   = time.Second
)

// broker carries Pub/Sub's messages, and leaves topics, subscriptions and
// schemas to pstest. pstest's own delivery allows one unacknowledged message
// per ordering key, hands out about one every 10 ms, and never frees any.
type broker struct {
	admin backend

	mu     sync.Mutex // guards the subscriptions' contents too
	topics map[string]bool
	subs   map[string]*subscription
	lastID int64
}

func newBroker(admin backend) *broker {
	return &broker{admin: admin, topics: map[string]bool{}, subs: map[string]*subscription{}}
}

func (b *broker) serve(ctx context.Context, x *exchange) error {
	var (
		reply proto.Message = &emptypb.Empty{}
		err   error
	)
	switch r := x.request.(type) {
	case *pubsubpb.PublishRequest:
		reply, err = b.publish(r)
	case *pubsubpb.PullRequest:
		reply, err = b.pull(ctx, r)
	case *pubsubpb.StreamingPullRequest:
		return b.stream(ctx, x, r)
	case *pubsubpb.AcknowledgeRequest:
		err = b.with(r.Subscription, func(s *subscription) { s.ack(r.AckIds...) })
	case *pubsubpb.ModifyAckDeadlineRequest:
		err = b.with(r.Subscription, func(s *subscription) { s.extend(time.Now(), r.AckDeadlineSeconds, r.AckIds...) })
	default:
		if unsupported(r) {
			return status.Error(codes.Unimplemented, "speztest's Pub/Sub has no filters, push or seek: set Config.GooglePubSub")
		}
		x.onReply(func(reply proto.Message) { b.follow(r, reply) })
		return b.admin(ctx, x)
	}
	if err != nil {
		return err
	}
	return x.send(reply)
}

func unsupported(request proto.Message) bool {
	s, _ := request.(*pubsubpb.Subscription)
	_, seek := request.(*pubsubpb.SeekRequest)
	return seek || s.GetFilter() != "" || s.GetPushConfig().GetPushEndpoint() != ""
}

// follow mirrors an administrative call that has succeeded.
func (b *broker) follow(request, reply proto.Message) {
	b.mu.Lock()
	defer b.mu.Unlock()
	config, _ := reply.(*pubsubpb.Subscription)
	switch r := request.(type) {
	case *pubsubpb.Topic:
		b.topics[r.Name] = true
	case *pubsubpb.DeleteTopicRequest:
		delete(b.topics, r.Topic)
		for _, s := range b.subs {
			if s.topic == r.Topic {
				s.topic = "" // a new topic of that name is another topic
			}
		}
	case *pubsubpb.Subscription:
		b.subs[r.Name] = newSubscription(config, b.append)
	case *pubsubpb.UpdateSubscriptionRequest:
		if s := b.subs[config.Name]; s != nil {
			s.config = config
		}
	case *pubsubpb.DeleteSubscriptionRequest:
		delete(b.subs, r.Subscription)
	}
}

func (b *broker) with(name string, f func(*subscription)) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.subs[name]
	if s == nil {
		return status.Errorf(codes.NotFound, "Resource not found (resource=%s).", name)
	}
	f(s)
	return nil
}

func (b *broker) publish(r *pubsubpb.PublishRequest) (*pubsubpb.PublishResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.topics[r.Topic] {
		return nil, status.Errorf(codes.NotFound, "Resource not found (resource=%s).", r.Topic)
	}
	resp, now := &pubsubpb.PublishResponse{}, timestamppb.Now()
	for _, m := range r.Messages {
		b.lastID++
		m.MessageId, m.PublishTime = strconv.FormatInt(b.lastID, 10), now
		resp.MessageIds = append(resp.MessageIds, m.MessageId)
	}
	b.append(r.Topic, r.Messages...)
	return resp, nil
}

// append gives messages to a topic's subscriptions. The caller holds the mutex.
func (b *broker) append(topic string, msgs ...*pubsubpb.PubsubMessage) {
	for _, s := range b.subs {
		if s.topic == topic {
			s.add(msgs)
		}
	}
}

// next leases messages to p. If there are none, it waits a moment for a change
// and returns none.
func (b *broker) next(ctx context.Context, name string, p *puller, wait bool) (msgs []*pubsubpb.ReceivedMessage, err error) {
	var changed <-chan struct{}
	err = b.with(name, func(s *subscription) { msgs, changed = s.take(time.Now(), p), s.changed })
	if err != nil || len(msgs) > 0 || !wait {
		return msgs, err
	}
	select {
	case <-changed:
	case <-time.After(sweepEvery):
	case <-ctx.Done():
	}
	return nil, context.Cause(ctx)
}

func (b *broker) pull(ctx context.Context, r *pubsubpb.PullRequest) (*pubsubpb.PullResponse, error) {
	if r.MaxMessages <= 0 {
		return nil, invalid("max_messages must be positive.")
	}
	p := &puller{maxMessages: int64(r.MaxMessages), gone: connEnded(ctx)}
	wait := !r.ReturnImmediately //nolint:staticcheck // Deprecated, but still served.
	for start := time.Now(); ; {
		msgs, err := b.next(ctx, r.Subscription, p, wait)
		if err != nil || len(msgs) > 0 || !wait || time.Since(start) > pullWait {
			return &pubsubpb.PullResponse{ReceivedMessages: msgs}, err
		}
	}
}

func (b *broker) stream(ctx context.Context, x *exchange, first *pubsubpb.StreamingPullRequest) error {
	p := &puller{
		maxMessages: first.MaxOutstandingMessages, maxBytes: first.MaxOutstandingBytes,
		ackSeconds: first.StreamAckDeadlineSeconds, gone: connEnded(ctx),
	}
	properties := &pubsubpb.StreamingPullResponse_SubscriptionProperties{}
	if err := b.with(first.Subscription, func(s *subscription) {
		properties.MessageOrderingEnabled = s.config.EnableMessageOrdering
		properties.ExactlyOnceDeliveryEnabled = s.config.EnableExactlyOnceDelivery
	}); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer func() { _ = b.with(first.Subscription, func(s *subscription) { s.hangUp(time.Now(), p) }) }()
	pinged := make(chan struct{}, 1)
	go func() { cancel(b.listen(x, first.Subscription, pinged)) }()
	for ctx.Err() == nil {
		msgs, err := b.next(ctx, first.Subscription, p, true)
		answer := len(msgs) > 0
		select {
		case <-pinged: // newer clients reconnect if a ping goes unanswered
			answer = answer || first.ProtocolVersion > 0
		default:
		}
		if err == nil && answer {
			err = x.send(&pubsubpb.StreamingPullResponse{ReceivedMessages: msgs, SubscriptionProperties: properties})
		}
		if err != nil {
			cancel(err)
		}
	}
	if err := context.Cause(ctx); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// listen serves the later requests of a stream until it ends.
func (b *broker) listen(x *exchange, name string, pinged chan<- struct{}) error {
	for {
		m, err := x.recv()
		if err != nil {
			return err
		}
		r, _ := m.(*pubsubpb.StreamingPullRequest)
		if len(r.ModifyDeadlineAckIds) != len(r.ModifyDeadlineSeconds) {
			return invalid("modify_deadline_ack_ids and modify_deadline_seconds differ in length.")
		}
		if err := b.with(name, func(s *subscription) {
			s.ack(r.AckIds...)
			for i, id := range r.ModifyDeadlineAckIds {
				s.extend(time.Now(), r.ModifyDeadlineSeconds[i], id)
			}
		}); err != nil {
			return err
		}
		select {
		case pinged <- struct{}{}:
		default:
		}
	}
}
