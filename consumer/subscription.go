package consumer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/grace"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/internal/subscription"
)

const (
	callTimeout = 30 * time.Second
	// minHeld is the Pub/Sub client's own default. Holding more would keep events
	// from other instances.
	minHeld = 1000
	// maxHold outlasts the default retries. A message held longer comes again.
	maxHold = 24 * time.Hour
)

var errStopped = errors.New("the consumer stopped")

// receiveSubscription retries in this process and never nacks one message. A nack
// would repeat every later message of the lane, and Pub/Sub counts attempts only
// for its own dead-letter policy, which keeps no reason.
func (r *run) receiveSubscription(intake context.Context) error {
	limits := subscription.Limits{Messages: max(minHeld, r.cfg.Concurrency), Bytes: r.cfg.MaxBufferBytes, Hold: maxHold}
	limits.Lease = min(max(r.cfg.LeaseDuration, 10*time.Second), 10*time.Minute)
	s := newScheduler(1, r.cfg.BatchBytes, 0)
	if r.batches {
		limits.Messages = max(minHeld, r.cfg.BatchSize*(r.cfg.Concurrency+1))
		s = newScheduler(r.cfg.BatchSize, r.cfg.BatchBytes, r.cfg.BatchWait)
	}
	work, cancelWork := grace.Context(intake, r.cfg.GracePeriod, errStopped)
	defer cancelWork()
	var workers, receiver sync.WaitGroup
	publishing := outage.New(r.log, "publish a dead letter")
	for range r.cfg.Concurrency {
		workers.Go(func() {
			for batch := s.next(); batch != nil && intake.Err() == nil; batch = s.next() {
				r.process(intake, work, batch)
				for _, d := range batch {
					r.settle(work, d, publishing)
				}
				s.finish(batch)
			}
		})
	}
	// The stream outlives the handlers. Giving messages back any sooner would let
	// another instance start on a row that one of them still works on.
	leases, endLeases := context.WithCancel(context.WithoutCancel(intake))
	receiver.Go(func() {
		r.fail(subscription.Receive(leases, r.cfg.Source.pubsub, r.cfg.Source.name, limits, func(m *subscription.Message) {
			d := r.newDelivery(m.ID, m.Attributes, m.Data)
			d.message, d.size = m, m.Size
			r.tel.consumed.Add(leases, 1, r.tel.processLabels)
			s.add(d)
		}))
	})

	<-intake.Done()
	s.close()
	workers.Wait()
	endLeases()
	receiver.Wait()
	return nil
}

// settle acknowledges d, or leaves it to be scheduled again.
func (r *run) settle(ctx context.Context, d *delivery, publishing *outage.Tracker) {
	d.pause = 0
	switch r.cfg.judge(d.event.Attempt, d.result) {
	case giveBack:
		return
	case retry:
		r.log.WarnContext(ctx, "a handler failed", "event", d.event.ID, "attempt", d.event.Attempt, "error", d.result)
		r.tel.retries.Add(ctx, 1, r.tel.labels)
		d.pause = r.cfg.policy().Backoff(d.event.Attempt)
		d.event.Attempt++
		return
	case deadLetter:
		if err := r.publishDeadLetter(ctx, d, publishing); err != nil {
			if ctx.Err() == nil {
				r.fail(fmt.Errorf("message %s stays in %s: %w", d.id, r.cfg.Source, err))
			}
			return
		}
		r.log.ErrorContext(ctx, "an event became a dead letter", "event", d.event.ID, "message_id", d.id, "attempts", d.event.Attempt, "error", d.result)
		r.tel.deadLetters.Add(ctx, 1, r.tel.labels)
	}
	d.message.Ack()
	d.settled = true
}

// checkSubscription finds what it can before any event is at stake. Looking needs
// more rights than receiving, and Pub/Sub may be down, so no answer is no failure.
func (r *run) checkSubscription(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	source := r.cfg.Source
	sub, err := source.pubsub.SubscriptionAdminClient.GetSubscription(ctx, &pubsubpb.GetSubscriptionRequest{Subscription: source.String()})
	switch {
	case status.Code(err) == codes.NotFound:
		return fmt.Errorf("subscription %s does not exist: consumer.CreateSubscription makes one: %w", source, err)
	case err != nil:
		r.log.WarnContext(ctx, "could not check the subscription", "error", err)
	case !sub.GetEnableMessageOrdering():
		r.log.WarnContext(ctx, "the subscription has no message ordering, so a row's events can arrive out of order")
	}
	return r.checkDeadLetterTopic(ctx, sub.GetTopic())
}
