package feed

import (
	"context"
	"crypto/tls"
	"errors"
	"net/url"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
	"github.com/twmb/franz-go/pkg/sr"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/bigquerysink"
	"github.com/spez/spez/poller/kafkasink"
	"github.com/spez/spez/poller/postgressink"
	"github.com/spez/spez/poller/webhooksink"
)

// These are the sinks that a URL names. It may hold a password, so no parser's error about it is passed on.

func newPostgresSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	pool, err := clients.Shared(c, t.SinkURL, func() (*pgxpool.Pool, error) {
		cfg, err := pgxpool.ParseConfig(t.SinkURL)
		if err != nil || strings.Count(t.SinkURL, "@") > 0 && !strings.Contains(strings.SplitN(t.SinkURL, "/", 4)[2], "@") {
			return nil, errors.New("write postgres://USER:PASSWORD@HOST:PORT/DATABASE?OPTIONS, with signs such as / and @ in the password percent-encoded, or the password in PGPASSWORD")
		}
		cfg.ConnConfig.RuntimeParams["client_encoding"] = "UTF8"
		return pgxpool.NewWithConfig(context.Background(), cfg)
	})
	if err != nil {
		return nil, err
	}
	return postgressink.New(postgressink.Config{Pool: pool, RoundTimestamps: t.RoundTimestamps})
}

// Brokers returns the brokers of a Kafka sink.
func Brokers(t config.Table) []string {
	return strings.Fields(strings.ReplaceAll(strings.TrimSuffix(strings.TrimPrefix(t.SinkURL, config.KafkaSink), "/"), ",", " "))
}

func newKafkaSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	k, cfg := t.Kafka, kafkasink.Config{Brokers: Brokers(t), Topic: t.Topic, MaxBytes: t.Kafka.MaxBytes}
	if strings.ContainsAny(strings.Join(cfg.Brokers, ""), "@/?") || len(cfg.Brokers) == 0 {
		return nil, errors.New("write kafka://HOST:PORT,HOST:PORT, and put the rest into topic, kafkaUser and kafkaPassword")
	}
	if k.TLS {
		cfg.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	switch login := (scram.Auth{User: k.User, Pass: k.Password}); {
	case k.User == "":
	case k.SCRAMBits == 256:
		cfg.SASL = login.AsSha256Mechanism()
	case k.SCRAMBits == 512:
		cfg.SASL = login.AsSha512Mechanism()
	default:
		cfg.SASL = plain.Auth{User: k.User, Pass: k.Password}.AsMechanism()
	}
	if s := c.Settings(); k.Debezium {
		database, _ := c.DatabaseName(s.DBName) // a replay may have none
		cfg.Debezium = &kafkasink.Debezium{Name: s.FeedName, Database: database, ChangeStream: s.ChangeStream, Schemas: k.Schemas}
	}
	type key struct {
		url, topic string
		config.Kafka
	}
	return clients.Shared(c, key{t.SinkURL, t.Topic, k}, func() (_ *kafkasink.Sink, err error) {
		if cfg.Registry, err = newRegistry(k.Registry); err != nil {
			return nil, err
		}
		return kafkasink.New(cfg)
	})
}

func newRegistry(address string) (*sr.Client, error) {
	if address == "" {
		return nil, nil //nolint:nilnil // there is none
	}
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || strings.Contains(u.Path, "@") || strings.ContainsAny(address, "?#") { // errors quote all but the login
		return nil, errors.New("write schemaRegistry as https://USER:PASSWORD@HOST, with no query, and with signs such as /, ? and @ in the password percent-encoded")
	}
	var options []sr.ClientOpt
	if password, has := u.User.Password(); has {
		options = append(options, sr.BasicAuth(u.User.Username(), password))
	}
	u.User = nil
	return sr.NewClient(append(options, sr.URLs(strings.TrimSuffix(u.String(), "/")))...)
}

// newWebhookSink gives all the tables of a receiver one sink, so that all heed its Retry-After.
func newWebhookSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	return clients.Shared(c, [...]string{t.SinkURL, t.WebhookAudience, strings.Join(t.WebhookSecrets, " ")}, func() (_ *webhooksink.Sink, err error) {
		cfg := webhooksink.Config{URL: t.SinkURL, Secrets: t.WebhookSecrets}
		if t.WebhookAudience != "" {
			if cfg.Token, err = clients.IDToken(t.WebhookAudience); err != nil {
				return nil, err
			}
		}
		return webhooksink.New(cfg)
	})
}

func newBigQuerySink(c *clients.Set, t config.Table) (_ poller.Sink, err error) {
	cfg := bigquerysink.Config{RoundTimestamps: t.RoundTimestamps}
	if cfg.Project, cfg.Dataset, _ = strings.Cut(strings.TrimSuffix(strings.TrimPrefix(t.SinkURL, config.BigQuery), "/"), "/"); cfg.Dataset == "" {
		return nil, errors.New("write bigquery://PROJECT/DATASET")
	}
	if cfg.PubSub, err = c.PubSub(); err != nil {
		return nil, err
	}
	if cfg.BigQuery, err = c.BigQuery(); err != nil {
		return nil, err
	}
	return bigquerysink.New(cfg)
}
