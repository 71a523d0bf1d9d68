package feed

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
	"github.com/twmb/franz-go/pkg/sr"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/kafkasink"
)

var codecs = map[string]kgo.CompressionCodec{
	"gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(), "lz4": kgo.Lz4Compression(),
	"zstd": kgo.ZstdCompression(),
}

func newKafkaSink(c *clients.Set, t config.Table) (poller.Sink, error) {
	s, k := c.Settings(), t.Kafka
	cfg := kafkasink.Config{
		Brokers: t.Brokers(), Topic: t.Topic, SharedTopic: s.SharesTopic(t),
		MaxBytes: k.MaxBytes, Compression: codecs[k.Compression],
		NewTopics: kafkasink.NewTopics{Partitions: k.Partitions, Replicas: k.Replicas, Compact: k.Compact},
	}
	if strings.ContainsAny(strings.Join(cfg.Brokers, ""), "@/?") || len(cfg.Brokers) == 0 {
		return nil, errors.New("write kafka://HOST:PORT,HOST:PORT, and put the rest into topic, kafkaUser and kafkaPassword")
	}
	if k.Debezium {
		database, _ := c.DatabaseName(s.DBName) // a replay may have none
		cfg.Debezium = &kafkasink.Debezium{
			Name: s.FeedName, Database: database, ChangeStream: s.ChangeStream,
			Schemas: k.Schemas, ExcludedColumns: len(t.ExcludeColumns),
		}
	}
	type key struct {
		config.Kafka
		url, topic string
		shared     bool
		excluded   int
	}
	same := key{k, t.SinkURL, t.Topic, cfg.SharedTopic, len(t.ExcludeColumns)}
	return clients.Shared(c, same, func() (*kafkasink.Sink, error) {
		if err := connectKafka(c, k, &cfg); err != nil {
			return nil, err
		}
		return kafkasink.New(cfg)
	})
}

// connectKafka fills in how the brokers and the registry are reached.
func connectKafka(c *clients.Set, k config.Kafka, cfg *kafkasink.Config) error {
	tlsConfig, err := clients.KafkaTLS(k)
	if err != nil {
		return err
	}
	// Certificates mean nothing without TLS, and a token for all of Google Cloud must never travel without it.
	if k.TLS || k.CAFile != "" || k.CertFile != "" || k.Mechanism == config.OAuthBearer {
		cfg.TLS = tlsConfig
	}
	if cfg.SASL, err = kafkaLogin(c, k); err != nil || k.Registry == "" {
		return err
	}
	options, err := registryOptions(c, k)
	if err != nil {
		return err
	}
	if k.CAFile != "" || k.CertFile != "" {
		options = append(options, sr.DialTLSConfig(tlsConfig.Clone()))
	}
	cfg.Registry, err = sr.NewClient(options...)
	return err
}

func kafkaLogin(c *clients.Set, k config.Kafka) (sasl.Mechanism, error) {
	switch login := (scram.Auth{User: k.User, Pass: k.Password}); {
	case k.Mechanism == config.OAuthBearer:
		creds, err := c.Credentials()
		if err != nil {
			return nil, fmt.Errorf("kafkaMechanism is oauthbearer: %w", err)
		}
		get := clients.KafkaToken(creds, k.User)
		return oauth.Oauth(func(ctx context.Context) (oauth.Auth, error) {
			token, err := get(ctx)
			return oauth.Auth{Token: token}, err
		}), nil
	case k.User == "":
		return nil, nil //nolint:nilnil // there is no login
	case k.Mechanism == config.SCRAM256:
		return login.AsSha256Mechanism(), nil
	case k.Mechanism == config.SCRAM512:
		return login.AsSha512Mechanism(), nil
	}
	return plain.Auth{User: k.User, Pass: k.Password}.AsMechanism(), nil
}

func registryOptions(c *clients.Set, k config.Kafka) ([]sr.ClientOpt, error) {
	u, err := url.Parse(k.Registry)
	if err != nil || u.Host == "" || strings.Contains(u.Path, "@") || strings.ContainsAny(k.Registry, "?#") {
		return nil, errors.New("write schemaRegistry as https://USER:PASSWORD@HOST, with no query, " +
			"and with signs such as /, ? and @ in the password percent-encoded")
	}
	login := u.User
	u.User = nil
	options := []sr.ClientOpt{sr.URLs(strings.TrimSuffix(u.String(), "/"))}
	if password, has := login.Password(); has {
		return append(options, sr.BasicAuth(login.Username(), password)), nil
	}
	if !wantsGoogleToken(u) {
		return options, nil
	}
	creds, err := c.Credentials()
	if err != nil {
		return nil, fmt.Errorf("schemaRegistry is Google's: %w", err)
	}
	return append(options, bearer(clients.AccessToken(creds))), nil
}

// wantsGoogleToken reports whether a registry is Google's. No other may see a token that opens all of Google Cloud.
func wantsGoogleToken(registry *url.URL) bool {
	return registry.Scheme == "https" && strings.EqualFold(registry.Hostname(), "managedkafka.googleapis.com")
}

func bearer(get clients.TokenFunc) sr.ClientOpt {
	return sr.PreReq(func(req *http.Request) error {
		token, err := get(req.Context())
		req.Header.Set("Authorization", "Bearer "+token)
		return err
	})
}
