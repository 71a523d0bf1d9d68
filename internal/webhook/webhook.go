// Package webhook posts signed requests by the Standard Webhooks scheme, and says what each answer means.
package webhook

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/googleapis/gax-go/v2"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/httperr"
)

const (
	timeout = 30 * time.Second
	// An answer's body is read only to keep its connection, which is worth no more than this.
	maxReply     = 64 << 10
	maxReplyWait = 20 * time.Millisecond
)

// The answers by which a receiver refuses what it was sent. Every other failure is an outage.
var (
	ErrRefused  = errors.New("the receiver refuses it with status 422")
	ErrTooLarge = errors.New("the receiver finds it too large, with status 413")
)

// Config configures an [Endpoint]. It needs at least one of Secrets, Token and Header.
type Config struct {
	URL string
	// Secrets each give a signature. They are in base64, perhaps after whsec_.
	Secrets []string
	// Token, if set, returns a bearer token.
	Token func(context.Context) (string, error)
	// Header is added to each request.
	Header http.Header
	// Transport may be nil.
	Transport http.RoundTripper
}

// Endpoint is a receiver. It is safe for concurrent use. Its errors have neither
// the URL's path, which may be a secret, nor an answer's body, which may echo a row.
type Endpoint struct {
	cfg     Config
	url     *url.URL
	client  http.Client
	signers []*standardwebhooks.Webhook
	resume  atomic.Int64 // when the receiver's last Retry-After ends, in Unix nanoseconds
}

// New makes no calls.
func New(cfg Config) (_ *Endpoint, err error) {
	e := &Endpoint{cfg: cfg, client: http.Client{
		Transport:     cfg.Transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	if e.url, err = url.Parse(cfg.URL); err != nil || e.url.Host == "" || e.url.Scheme != "http" && e.url.Scheme != "https" {
		return nil, errors.New("a webhook needs a URL of the form https://HOST/PATH")
	} else if len(cfg.Secrets) == 0 && cfg.Token == nil && len(cfg.Header) == 0 {
		return nil, errors.New("a webhook needs a secret, a token or a header, or its receiver cannot tell who calls: " +
			"set webhookSecret, as to whsec_$(openssl rand -base64 32)")
	}
	if e.cfg.Header, err = checkHeaders(cfg); err != nil {
		return nil, err
	}
	for _, secret := range cfg.Secrets {
		signer, err := standardwebhooks.NewWebhook(secret)
		if err != nil || len(strings.TrimPrefix(secret, "whsec_")) < 32 {
			return nil, errors.New("a webhook's secret must be 24 bytes or more in base64, as in whsec_$(openssl rand -base64 32)")
		}
		e.signers = append(e.signers, signer)
	}
	if cfg.Transport == nil {
		transport := http.DefaultTransport.(*http.Transport).Clone()
		transport.MaxIdleConns, transport.MaxIdleConnsPerHost = 1024, 1024
		e.client.Transport = transport
	}
	return e, nil
}

// String names the endpoint by its host and a hash of its path.
func (e *Endpoint) String() string {
	return fmt.Sprintf("%s://%s/#%.4x", e.url.Scheme, e.url.Host, sha256.Sum256([]byte(e.url.Path)))
}

// misconfigured is an answer that will stay the same until someone acts.
type misconfigured struct{ error }

// Lasting reports whether an error of Post will come back until a person mends its cause.
func Lasting(err error) bool {
	return errors.As(err, new(misconfigured)) || errors.As(err, new(*tls.CertificateVerificationError))
}

// Post makes one attempt, once any Retry-After has passed. A repeat must have the same ID.
func (e *Endpoint) Post(ctx context.Context, id string, header http.Header, body []byte) error {
	for time.Now().UnixNano() < e.resume.Load() {
		if resume := time.Unix(0, e.resume.Load()); gax.Sleep(ctx, time.Until(resume)) != nil {
			return failure.Outage(fmt.Errorf("webhook %s has asked for a pause until %s: %w", e, resume.UTC().Format(time.RFC3339), ctx.Err()))
		}
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	pause, err := e.Try(ctx, id, header, body)
	if pause > 0 {
		e.resume.Store(max(e.resume.Load(), time.Now().Add(pause).UnixNano()))
	}
	return err
}

// Try makes one attempt now, for as long as ctx lasts. It leaves any Retry-After to its caller.
func (e *Endpoint) Try(ctx context.Context, id string, header http.Header, body []byte) (time.Duration, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	req, err := e.request(ctx, id, header, body)
	if err != nil {
		return 0, err
	}
	reply, err := e.client.Do(req)
	if err != nil {
		return 0, failure.Outage(fmt.Errorf("post to webhook %s: %w", e, httperr.Cause(err)))
	}
	defer reply.Body.Close()
	defer time.AfterFunc(maxReplyWait, hangUp).Stop()
	_, _ = io.CopyN(io.Discard, reply.Body, maxReply) // the status says all
	return e.judge(reply)
}

func (e *Endpoint) request(ctx context.Context, id string, header http.Header, body []byte) (*http.Request, error) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, e.cfg.URL, bytes.NewReader(body)) // New has parsed it
	now, signatures := time.Now(), make([]string, len(e.signers))
	for i, signer := range e.signers {
		signatures[i], _ = signer.Sign(id, now, body) // it cannot fail
	}
	req.Header = header.Clone()
	req.Header.Set("User-Agent", "spez")
	maps.Copy(req.Header, e.cfg.Header)
	req.Header.Set("webhook-id", id)
	req.Header.Set("webhook-timestamp", strconv.FormatInt(now.Unix(), 10))
	if len(signatures) > 0 {
		req.Header.Set("webhook-signature", strings.Join(signatures, " "))
	}
	if e.cfg.Token != nil {
		token, err := e.cfg.Token(ctx)
		if err != nil {
			return nil, failure.Outage(fmt.Errorf("get a token for webhook %s: %w", e, err))
		}
		req.Header.Set("Authorization", "Bearer "+token)
	}
	return req, nil
}

func (e *Endpoint) judge(reply *http.Response) (time.Duration, error) {
	code := reply.StatusCode
	if code/100 == 2 {
		return 0, nil
	}
	pause, onlyForNow := retryAfter(reply.Header, time.Now())
	err := fmt.Errorf("webhook %s answers %d %s", e, code, http.StatusText(code))
	switch {
	case code == http.StatusUnprocessableEntity:
		return 0, ErrRefused
	case code/100 == 3:
		return pause, misconfigured{fmt.Errorf("%w, and Spez follows no redirect: give it the final URL", err)}
	case onlyForNow, code == http.StatusRequestTimeout, code == http.StatusTooManyRequests:
	case code == http.StatusRequestEntityTooLarge:
		return 0, ErrTooLarge
	case code/100 == 4:
		return 0, misconfigured{fmt.Errorf("%w: check its URL, and the secret, headers or audience that it expects", err)}
	}
	return pause, failure.Outage(err)
}
