package consumer

import (
	"context"

	"github.com/spez/spez/queue"
)

// maxPerRow is the most that a queue hands out of one group at a time.
const maxPerRow = 1000

// openQueue leaves order, leases, backoff and dead letters to the queue, where
// the poller makes each row a group.
func (c *Consumer) openQueue() (err error) {
	cfg := c.cfg
	c.queue, err = queue.New(queue.Config{
		Client: cfg.Source.spanner, Name: cfg.Source.name,
		Logger: cfg.Logger, TracerProvider: cfg.TracerProvider, MeterProvider: cfg.MeterProvider,
	})
	if err != nil {
		return err
	}
	c.receiver, err = c.queue.NewReceiver(queue.ReceiverConfig{
		Concurrency: cfg.Concurrency, MaxBufferBytes: cfg.MaxBufferBytes,
		BatchSize: cfg.BatchSize, BatchBytes: cfg.BatchBytes, BatchWait: cfg.BatchWait, MaxPerGroup: min(cfg.BatchSize, maxPerRow),
		MaxAttempts: cfg.MaxAttempts, MinBackoff: cfg.MinBackoff, MaxBackoff: cfg.MaxBackoff,
		PollInterval: cfg.PollInterval, LeaseDuration: cfg.LeaseDuration, GracePeriod: cfg.GracePeriod,
		Timeout: queue.Unlimited, // ours is per call, and leaves out the wait for a schema
	})
	return err
}

func (r *run) receiveQueue(intake context.Context) error {
	handle := func(work context.Context, claims []*queue.Delivery) error {
		batch := make([]*delivery, len(claims))
		for i, claim := range claims {
			d := r.newDelivery(claim.Key, claim.Attributes, claim.Payload)
			d.claim, d.event.Attempt, batch[i] = claim, claim.Attempt, d
		}
		r.process(intake, work, batch)
		if len(batch) == 1 {
			return r.verdict(work, batch[0])
		}
		for _, d := range batch {
			d.claim.Fail(r.verdict(work, d))
		}
		return nil
	}
	if r.batches {
		return r.receiver.RunBatch(intake, handle)
	}
	return r.receiver.Run(intake, func(work context.Context, claim *queue.Delivery) error {
		return handle(work, []*queue.Delivery{claim})
	})
}

// verdict puts d's result in the queue's terms.
func (r *run) verdict(ctx context.Context, d *delivery) error {
	switch r.cfg.judge(d.event.Attempt, d.result) {
	case giveBack:
		return queue.Snooze(0)
	case retry:
		r.tel.retries.Add(ctx, 1, r.tel.labels)
	case deadLetter:
		r.tel.deadLetters.Add(ctx, 1, r.tel.labels)
		return queue.Permanent(d.result)
	}
	return d.result
}
