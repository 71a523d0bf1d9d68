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

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/eventline"
	"github.com/spez/spez/internal/webhook"
	"github.com/spez/spez/poller"
)

// maxBodyBytes bounds a request of several events, until the receiver asks for less.
const maxBodyBytes = 1 << 20

// Config configures a [Sink]. It needs at least one of Secrets, Token and Header.
type Config struct {
	// URL is the receiver's. It is required.
	URL string
	// Secrets each sign every request, so that a receiver can move from one to the next.
	// Each is 24 bytes or more in base64, usually after whsec_.
	Secrets []string
	// Token, if set, returns a bearer token for each request.
	Token func(context.Context) (string, error)
	// Header is added to each request, as for an API key. No error shows it.
	Header http.Header
	// Int64AsText sends integers as strings, since JavaScript rounds numbers above 2^53.
	Int64AsText bool
	// Transport makes the requests. The default is like that of package http.
	Transport http.RoundTripper
}

// Sink is a [poller.Sink]. It is safe for concurrent use.
type Sink struct {
	endpoint *webhook.Endpoint
	encode   func([]byte, *event.Event, *avro.Schema) ([]byte, error)
	maxBytes atomic.Int64
}

// New returns a Sink. It makes no calls.
func New(cfg Config) (*Sink, error) {
	endpoint, err := webhook.New(webhook.Config{
		URL: cfg.URL, Secrets: cfg.Secrets, Token: cfg.Token, Header: cfg.Header, Transport: cfg.Transport,
	})
	if err != nil {
		return nil, fmt.Errorf("webhooksink: %w", err)
	}
	s := &Sink{endpoint: endpoint, encode: eventline.Append}
	if cfg.Int64AsText {
		s.encode = eventline.AppendWithTextIntegers
	}
	s.maxBytes.Store(maxBodyBytes)
	return s, nil
}

// Describe names the receiver by its host and a hash of its path, which may be a secret.
func (s *Sink) Describe(string) poller.Destination {
	return poller.Destination{Name: s.endpoint.String(), MaxBatchBytes: maxBodyBytes / 2, Lasting: webhook.Lasting}
}

// usualLimit is a size of request that a sound receiver may refuse. One that refuses less may be broken.
const usualLimit = 1 << 20

// Send posts a batch in one request, so that the receiver takes all of it or none. It gives a
// [poller.Permanent] error for an answer of 422, and for a batch over the receiver's limit on size.
// The poller then sends smaller batches, and repeats none that was confirmed.
func (s *Sink) Send(ctx context.Context, b poller.Batch) (err error) {
	lines, size := make([][]byte, len(b.Events)), int64(0)
	for i := range b.Events {
		if lines[i], err = s.encode(nil, &b.Events[i], b.Schema); err != nil {
			return poller.Unsendable(err)
		}
		if size += int64(len(lines[i])); i > 0 && size > s.maxBytes.Load() {
			return poller.Unsendable(errors.New("the batch is too large for one request"))
		}
	}
	err = s.post(ctx, lines)
	if errors.Is(err, webhook.ErrTooLarge) && len(lines) > 1 {
		s.maxBytes.Store(min(s.maxBytes.Load(), size*3/4))
	}
	if errors.Is(err, webhook.ErrTooLarge) && size > usualLimit {
		return poller.Unsendable(err)
	}
	if errors.Is(err, webhook.ErrTooLarge) || errors.Is(err, webhook.ErrRefused) {
		return poller.Permanent(err)
	}
	return err
}

// Probe posts a batch of no events, to see whether the receiver takes it.
func (s *Sink) Probe(ctx context.Context) error { return s.post(ctx, nil) }

func (s *Sink) post(ctx context.Context, lines [][]byte) error {
	body, header := slices.Concat([]byte(`{"events":[`), bytes.Join(lines, []byte(",")), []byte("]}")), http.Header{"Content-Type": {"application/json"}}
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(header))
	return s.endpoint.Post(ctx, fmt.Sprintf("msg_%.16x", sha256.Sum256(body)), header, body)
}
