package clients

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/spez/spez/cmd/spez/internal/config"
)

// KafkaTLS returns the TLS that a table's settings describe, for its brokers and its registry.
func KafkaTLS(k config.Kafka) (*tls.Config, error) {
	cfg := &tls.Config{MinVersion: tls.VersionTLS12}
	if k.CAFile != "" {
		text, err := config.ReadFile("kafkaCAFile", k.CAFile)
		if err != nil {
			return nil, err
		}
		if cfg.RootCAs, err = x509.SystemCertPool(); err != nil {
			cfg.RootCAs = x509.NewCertPool()
		}
		if !cfg.RootCAs.AppendCertsFromPEM(text) {
			return nil, errors.New("kafkaCAFile holds no certificate in PEM form")
		}
	}
	if k.CertFile == "" {
		return cfg, nil
	}
	first, err := readKeyPair(k)
	if err != nil {
		return nil, err
	}
	// The files are read for each connection, so that a renewed certificate needs no restart.
	// Halfway through a renewal they do not match, and the last pair serves.
	var last atomic.Pointer[tls.Certificate]
	last.Store(first)
	cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if pair, err := readKeyPair(k); err == nil {
			last.Store(pair)
		}
		return last.Load(), nil
	}
	return cfg, nil
}

func readKeyPair(k config.Kafka) (*tls.Certificate, error) {
	cert, err := config.ReadFile("kafkaCertFile", k.CertFile)
	if err != nil {
		return nil, err
	}
	key, err := config.ReadFile("kafkaKeyFile", k.KeyFile)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("kafkaCertFile and kafkaKeyFile must be a pair in PEM form, with no passphrase: %w", err)
	}
	return &pair, nil
}
