package pubsubsink

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/failure"
)

// Pub/Sub confirms a message to a topic that has neither a subscription nor retention, and
// drops it. So the sink looks at a topic before it publishes, unless it has just done so.
const (
	// A look holds for minLookInterval, or for lookIntervalPerTopic times the number of the
	// sink's topics if that is longer. A project may make only 100 such calls a second.
	minLookInterval      = time.Second
	lookIntervalPerTopic = 200 * time.Millisecond
	// deniedLookInterval is for an account that may not look, since each refusal is an entry in an audit log.
	deniedLookInterval = time.Minute
	lookTimeout        = 5 * time.Second
)

// audience remembers which topics were last seen to keep their messages.
type audience struct {
	mu sync.Mutex
	// trusted says until when each topic needs no look. A topic is absent until it has passed one, and after it fails one.
	trusted map[string]time.Time
}

// claimLook reports whether a topic is due for a look, and whether it passed the last.
// If it did, other callers go on publishing meanwhile.
func (a *audience) claimLook(topic string) (due, passed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	until, passed := a.trusted[topic]
	due = time.Now().After(until)
	if due && passed {
		a.trusted[topic] = time.Now().Add(lookTimeout)
	}
	return due, passed
}

func (a *audience) trust(topic string, atLeast time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.trusted[topic] = time.Now().Add(max(atLeast, time.Duration(len(a.trusted))*lookIntervalPerTopic))
}

func (a *audience) distrust(topic string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.trusted, topic)
}

// requireReader returns an error if the topic is known to drop what is published.
func (s *Sink) requireReader(ctx context.Context, topic string) error {
	due, passed := s.audience.claimLook(topic)
	if !due {
		return nil
	}
	err := s.lookForReader(ctx, topic)
	switch code := status.Code(err); {
	case code == codes.PermissionDenied, code == codes.Unimplemented:
		s.audience.trust(topic, deniedLookInterval)
	case err == nil, passed && failure.IsOutage(err): // publishing does not depend on the calls that look
		s.audience.trust(topic, minLookInterval)
	default:
		s.audience.distrust(topic)
		return err
	}
	return nil
}

func (s *Sink) lookForReader(ctx context.Context, topic string) error {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	admin := s.cfg.Client.TopicAdminClient
	list := &pubsubpb.ListTopicSubscriptionsRequest{Topic: topic}
	_, err := admin.ListTopicSubscriptions(ctx, list, failure.NoRetry).Next()
	if errors.Is(err, iterator.Done) {
		var info *pubsubpb.Topic
		info, err = admin.GetTopic(ctx, &pubsubpb.GetTopicRequest{Topic: topic}, failure.NoRetry)
		if err == nil && info.GetMessageRetentionDuration().AsDuration() == 0 {
			return failure.Refuse("topic %s has no subscription and no retention, so Pub/Sub would drop its events: "+
				"run `spez setup`, or create a subscription", topic)
		}
	}
	switch status.Code(err) {
	case codes.OK:
		return nil
	case codes.NotFound:
		return explain(topic, err)
	}
	return fmt.Errorf("look for a subscription to %s: %w", topic, err)
}
