package clients

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/spez/spez/cmd/spez/internal/config"
)

// TrustingTLS returns a TLS that trusts the authority in a setting's file, if it names one, beside the system's.
func TrustingTLS(setting, caFile string) (*tls.Config, error) {
	cfg := &tls.Config{MinVersion: tls.VersionTLS12}
	if caFile == "" {
		return cfg, nil
	}
	text, err := config.ReadFile(setting, caFile)
	if err != nil {
		return nil, err
	}
	if cfg.RootCAs, err = x509.SystemCertPool(); err != nil {
		cfg.RootCAs = x509.NewCertPool()
	}
	if !cfg.RootCAs.AppendCertsFromPEM(text) {
		return nil, errors.New(setting + " holds no certificate in PEM form")
	}
	return cfg, nil
}

// KafkaTLS returns the TLS that a table's settings describe, for its brokers and its registry.
func KafkaTLS(k config.Kafka) (*tls.Config, error) {
	cfg, err := TrustingTLS("kafkaCAFile", k.CAFile)
	if err != nil || k.CertFile == "" {
		return cfg, err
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
