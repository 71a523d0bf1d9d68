package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel/propagation"

	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/internal/webhook"
	"github.com/spez/spez/queue"
)

func (a *app) queuePush() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "push NAME",
		Short: "Hand each job to a URL",
		Long: `Posts each due job as the JSON that "spez queue receive" prints, with "attempts".
Requests are signed with webhookSecret, or carry webhookHeaders or a token for
webhookAudience.

A 2xx answer acknowledges the job, and 422 or 413 makes it a dead letter. Any other
answer with Retry-After puts it off for that long, at no cost in attempts. All else
is a failed attempt.`,
		Example:     "  SPEZ_WEBHOOK_SECRET=whsec_... spez queue push jobs --url https://shop.example.com/jobs",
		Annotations: map[string]string{runsUntilStopped: ""},
	}
	url := cmd.Flags().String("url", "", "the `URL` that handles the jobs")
	_ = cmd.MarkFlagRequired("url")
	var cfg queue.ReceiverConfig
	cmd.Flags().IntVar(&cfg.Concurrency, "concurrency", 10, "the most requests at one time")
	cmd.Flags().IntVar(&cfg.MaxAttempts, "max-attempts", 20, "failures before a job is a dead letter; -1 is no limit")
	cmd.Flags().DurationVar(&cfg.Timeout, "timeout", 30*time.Second, "how long to wait for an answer")
	cmd.Flags().BoolVar(&cfg.Once, "once", false, "end when nothing is due")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) (err error) {
		s := a.settings
		to := webhook.Config{URL: *url, Secrets: s.Defaults.WebhookSecrets, Header: s.Defaults.HeadersFor(*url)}
		if audience := s.Defaults.WebhookAudience; audience != "" {
			if to.Token, err = a.clients.IDToken(audience, s.Defaults.WebhookServiceAccount); err != nil {
				return err
			}
		}
		cfg.PollInterval, cfg.LeaseDuration, cfg.GracePeriod, cfg.MaxBufferBytes = a.pollInterval(), s.LeaseDuration, s.GracePeriod, s.MaxBufferBytes
		endpoint, endpointErr := webhook.New(to)
		r, err := q.NewReceiver(cfg)
		if err = cmp.Or(endpointErr, err); err != nil {
			return usagef("%v", err)
		} else if err := q.Check(ctx); err != nil {
			return err
		}
		a.log.Info("pushing jobs", "queue", q.Name(), "to", endpoint.String())
		return r.Run(ctx, func(ctx context.Context, d *queue.Delivery) error { return push(ctx, endpoint, d) })
	})
}

func push(ctx context.Context, to *webhook.Endpoint, d *queue.Delivery) error {
	line, body, header := queueline.From(d.Envelope), new(bytes.Buffer), http.Header{"Content-Type": {"application/json"}}
	line.Attempts = d.Attempt
	if err := line.Print(body); err != nil {
		return err
	}
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(header))
	switch retryAfter, err := to.Try(ctx, "msg_"+d.IdempotencyKey(), header, body.Bytes()); {
	case errors.Is(err, webhook.ErrRefused), errors.Is(err, webhook.ErrTooLarge):
		return queue.Permanent(err)
	case retryAfter > 0:
		return queue.Snooze(retryAfter)
	default:
		return err
	}
}
