// Package webhooksink posts a poller's events to a URL, at least once and in order per row.
//
// A request's body is {"events":[…]}, with each event as `spez tail` prints it. It is signed by
// the Standard Webhooks scheme. A 2xx answer confirms it, and 422 refuses one of its events for good.
package webhooksink

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"

	"go.opentelemetry.io/otel/propagation"

	"github.com/spez/spez/internal/eventline"
	"github.com/spez/spez/internal/webhook"
	"github.com/spez/spez/poller"
)

// maxBodyBytes bounds a request of several events, until the receiver asks for less.
const maxBodyBytes = 1 << 20

// Config configures a [Sink]. It needs Secrets, a Token, or both.
type Config struct {
	// URL is the receiver's. It is required.
	URL string
	// Secrets each sign every request, so that a receiver can move from one to the next.
	// Each is 24 bytes or more in base64, usually after whsec_.
	Secrets []string
	// Token, if set, returns a bearer token for each request.
	Token func(context.Context) (string, error)
	// Transport makes the requests. The default is like that of package http.
	Transport http.RoundTripper
}

// Sink is a [poller.Sink]. It is safe for concurrent use.
type Sink struct {
	endpoint *webhook.Endpoint
	maxBytes atomic.Int64
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	endpoint, err := webhook.New(webhook.Config(cfg))
	if err != nil {
		return nil, fmt.Errorf("webhooksink: %w", err)
	}
	s := &Sink{endpoint: endpoint}
	s.maxBytes.Store(maxBodyBytes)
	return s, nil
}

// Describe names the receiver by its host and a hash of its path, which may be a secret.
func (s *Sink) Describe(string) poller.Destination {
	return poller.Destination{Name: s.endpoint.String(), Lasting: webhook.Lasting}
}

// Send posts a batch, in as many requests as the receiver's limit on size needs. It gives a
// [poller.Permanent] error for an answer of 422, and for an event that is too large by itself.
func (s *Sink) Send(ctx context.Context, b poller.Batch) (err error) {
	lines := make([][]byte, len(b.Events))
	for i := range b.Events {
		if lines[i], err = eventline.Append(nil, &b.Events[i], b.Schema); err != nil {
			return poller.Permanent(err)
		}
	}
	for len(lines) > 0 {
		n, size := 1, int64(len(lines[0]))
		for ; n < len(lines) && size+int64(len(lines[n])) <= s.maxBytes.Load(); n++ {
			size += int64(len(lines[n]))
		}
		switch err := s.post(ctx, lines[:n]); {
		case err == nil:
			lines = lines[n:]
		case errors.Is(err, webhook.ErrTooLarge) && n > 1:
			s.maxBytes.Store(min(s.maxBytes.Load(), size/2))
		case errors.Is(err, webhook.ErrTooLarge), errors.Is(err, webhook.ErrRefused):
			return poller.Permanent(err)
		default:
			return err
		}
	}
	return nil
}

// Probe posts a batch of no events, to see whether the receiver takes it.
func (s *Sink) Probe(ctx context.Context) error { return s.post(ctx, nil) }

func (s *Sink) post(ctx context.Context, lines [][]byte) error {
	body, header := slices.Concat([]byte(`{"events":[`), bytes.Join(lines, []byte(",")), []byte("]}")), http.Header{"Content-Type": {"application/json"}}
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(header))
	return s.endpoint.Post(ctx, fmt.Sprintf("msg_%.16x", sha256.Sum256(body)), header, body)
}
