package feed

import (
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/bigquerysink"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/poller/webhooksink"
)

// These are the sinks that a URL names. It may hold a password, so no parser's error about it is passed on.

func newPostgresSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	return clients.Shared(c, t.SinkURL, func() (*postgressink.Sink, error) {
		if err := checkPostgresFiles(t.SinkURL); err != nil {
			return nil, err
		}
		return postgressink.Open(t.SinkURL)
	})
}

// checkPostgresFiles looks at the files that a URL's options name, which the driver would read whole.
func checkPostgresFiles(address string) error {
	_, query, _ := strings.Cut(address, "?")
	options, _ := url.ParseQuery(query) // the driver reports what is malformed
	for _, name := range []string{"sslrootcert", "sslcert", "sslkey", "passfile", "servicefile"} {
		if err := config.CheckFile(name, options.Get(name)); err != nil {
			return err
		}
	}
	return nil
}

// newWebhookSink gives all the tables of a receiver one sink, so that all heed its Retry-After.
func newWebhookSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	cfg := webhooksink.Config{
		URL: t.SinkURL, Secrets: t.WebhookSecrets, Header: t.WebhookHeaders, Int64AsText: t.WebhookInt64AsText,
	}
	key := [...]string{fmt.Sprint(cfg), t.WebhookAudience, t.WebhookServiceAccount}
	return clients.Shared(c, key, func() (_ *webhooksink.Sink, err error) {
		if t.WebhookAudience != "" {
			if cfg.Token, err = c.IDToken(t.WebhookAudience, t.WebhookServiceAccount); err != nil {
				return nil, err
			}
		}
		return webhooksink.New(cfg)
	})
}

func newBigQuerySink(c *clients.Set, t config.Table) (_ poller.Sink, err error) {
	var cfg bigquerysink.Config
	if cfg.Project, cfg.Dataset, _ = strings.Cut(strings.TrimSuffix(strings.TrimPrefix(t.SinkURL, config.BigQuery), "/"), "/"); cfg.Dataset == "" {
		return nil, errors.New("write bigquery://PROJECT/DATASET")
	}
	if cfg.PubSub, err = c.PubSub(); err != nil {
		return nil, err
	}
	if cfg.BigQuery, err = c.BigQuery(); err != nil {
		return nil, err
	}
	return clients.Shared(c, t.SinkURL, func() (*bigquerysink.Sink, error) { return bigquerysink.New(cfg) })
}
