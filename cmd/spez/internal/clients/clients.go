// Package clients opens the Google Cloud clients that the settings describe,
// each once and only when a command asks for it.
package clients

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/storage"
	"google.golang.org/api/bigquery/v2"
	"google.golang.org/api/option"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/spezclient"
)

// Emulated reports whether any service is an emulator. Spez then looks for no
// credentials of its own accord, and exports nothing to Google.
func Emulated() bool {
	return os.Getenv("SPANNER_EMULATOR_HOST")+os.Getenv("PUBSUB_EMULATOR_HOST")+os.Getenv("STORAGE_EMULATOR_HOST")+os.Getenv(bigQueryHost) != ""
}

// bigQueryHost names the variable with the HOST:PORT of a stand-in for BigQuery.
const bigQueryHost = "BIGQUERY_EMULATOR_HOST"

// streamChannels is the size of the pool that reads a change stream. A channel
// carries about 100 calls, and each open partition is one.
const streamChannels = 16

// Set holds a process's clients. Its methods are safe for concurrent use, and
// all but Close return the same result each time.
type Set struct {
	// Project is projectId, or else the project of the credentials.
	Project func() (string, error)
	// Credentials are Google's default ones, for the sinks that take its tokens.
	Credentials func() (*auth.Credentials, error)
	// Source is the database that is captured.
	Source func() (*spanner.Client, error)
	// State is the database of positions and queues. Without stateDatabase that is Source's.
	State func() (*spanner.Client, error)
	// Admin changes schemas.
	Admin func() (*database.DatabaseAdminClient, error)
	// PubSub publishes and subscribes.
	PubSub func() (*pubsub.Client, error)
	// Storage is Cloud Storage, over HTTP.
	Storage func() (*storage.Client, error)

	// BigQuery looks at tables.
	BigQuery func() (*bigquery.Service, error)

	settings *config.Settings
	shared   sync.Map
	mu       sync.Mutex
	closers  []func()
}

// New returns a Set with nothing open yet. The clients outlive ctx, since a
// clean stop still needs them.
func New(ctx context.Context, settings *config.Settings) *Set {
	ctx = context.WithoutCancel(ctx)
	s := &Set{settings: settings, Credentials: sync.OnceValues(findCredentials)}
	s.Project = sync.OnceValues(func() (string, error) { return s.findProject(ctx) })
	s.Source = sync.OnceValues(func() (*spanner.Client, error) {
		if settings.ChangeStream != "" {
			return s.openDatabase(ctx, settings.DBName, settings.DatabaseRole, option.WithGRPCConnectionPool(streamChannels))
		}
		return s.openDatabase(ctx, settings.DBName, settings.DatabaseRole)
	})
	s.State = sync.OnceValues(func() (*spanner.Client, error) {
		switch {
		case settings.StateDatabase != "":
			return s.openDatabase(ctx, settings.StateDatabase, "")
		case settings.ChangeStream != "": // a lease's renewal must not queue behind partitions
			return s.openDatabase(ctx, settings.DBName, settings.DatabaseRole)
		}
		return s.Source()
	})
	s.Admin = once(s, "Spanner", func() (*database.DatabaseAdminClient, error) {
		cfg, opts := s.spannerConfig()
		return database.NewDatabaseAdminClientWithConfig(ctx, cfg, opts...)
	})
	s.Storage = once(s, "Cloud Storage", func() (*storage.Client, error) { return storage.NewClient(ctx) })
	s.BigQuery = sync.OnceValues(func() (*bigquery.Service, error) {
		if host := os.Getenv(bigQueryHost); host != "" {
			return bigquery.NewService(ctx, option.WithEndpoint("http://"+host), option.WithoutAuthentication())
		} else if Emulated() {
			return nil, errors.New("the local stack has no BigQuery: set " + bigQueryHost + ", or choose another sink")
		}
		return bigquery.NewService(ctx)
	})
	s.PubSub = once(s, "Pub/Sub", func() (*pubsub.Client, error) {
		if settings.Spanner.Omni() && settings.ProjectID == "" {
			return nil, config.Missing("projectId") // Omni's own is no project of Google Cloud's
		}
		project, err := s.Project()
		if err != nil {
			return nil, err
		}
		var opts []option.ClientOption
		if settings.PubSubEndpoint != "" && os.Getenv("PUBSUB_EMULATOR_HOST") == "" {
			opts = append(opts, option.WithEndpoint(settings.PubSubEndpoint))
		}
		return pubsub.NewClient(ctx, project, opts...)
	})
	return s
}

// Shared returns what open gave when it was first called with an equal key. The Set closes it, if it can be.
func Shared[C any](s *Set, key any, open func() (C, error)) (C, error) {
	get, _ := s.shared.LoadOrStore(key, sync.OnceValues(func() (C, error) {
		c, err := open()
		if closer, ok := any(c).(interface{ Close() }); ok && err == nil {
			s.onClose(closer.Close)
		}
		return c, err
	}))
	return get.(func() (C, error))()
}

// Settings returns the settings that the Set was made with.
func (s *Set) Settings() *config.Settings { return s.settings }

func once[C interface{ Close() error }](s *Set, service string, open func() (C, error)) func() (C, error) {
	return sync.OnceValues(func() (C, error) {
		c, err := open()
		if err != nil {
			return c, fmt.Errorf("connect to %s: %w", service, err)
		}
		s.onClose(func() { _ = c.Close() })
		return c, nil
	})
}

func (s *Set) findProject(ctx context.Context) (string, error) {
	if s.settings.ProjectID != "" {
		return s.settings.ProjectID, nil
	}
	if s.settings.Spanner.Omni() {
		return config.OmniName, nil
	}
	if Emulated() {
		return "", config.Missing("projectId")
	}
	creds, err := s.Credentials()
	if err != nil {
		return "", fmt.Errorf("%w; run `gcloud auth application-default login`, or `spez dev` for a local stack", err)
	}
	project, err := creds.ProjectID(ctx)
	if err != nil {
		return "", fmt.Errorf("ask the credentials for their project: %w", err)
	}
	if project == "" {
		return "", config.Missing("projectId")
	}
	return project, nil
}

// DatabaseName returns the full name of a database of the configured instance.
// A name that is full already stays as it is.
func (s *Set) DatabaseName(db string) (string, error) {
	if strings.Contains(db, "/") {
		return db, nil
	}
	if db == "" || s.settings.InstanceName == "" {
		return "", s.settings.NeedDatabase()
	}
	project, err := s.Project()
	return fmt.Sprintf("projects/%s/instances/%s/databases/%s", project, s.settings.InstanceName, db), err
}

func (s *Set) openDatabase(ctx context.Context, db, role string, opts ...option.ClientOption) (*spanner.Client, error) {
	name, err := s.DatabaseName(db)
	if err != nil {
		return nil, err
	}
	cfg, endpoint := s.spannerConfig()
	cfg.DatabaseRole = role
	opts = append(opts, spezclient.Options()...)
	client, err := spanner.NewClientWithConfig(ctx, name, cfg, append(endpoint, opts...)...)
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", name, err)
	}
	s.onClose(client.Close)
	return client, nil
}

// spannerConfig says how to reach Spanner. An emulator takes the place of any endpoint.
func (s *Set) spannerConfig() (spanner.ClientConfig, []option.ClientOption) {
	if os.Getenv("SPANNER_EMULATOR_HOST") != "" {
		return endpointConfig(config.Spanner{})
	}
	return endpointConfig(s.settings.Spanner)
}

func endpointConfig(to config.Spanner) (spanner.ClientConfig, []option.ClientOption) {
	// The client's own metrics would go to Cloud Monitoring unasked.
	cfg := spanner.ClientConfig{DisableNativeMetrics: true}
	if to.Endpoint == "" {
		return cfg, nil
	}
	if to.Omni() {
		cfg.Type, cfg.UsePlainText = spanner.OMNI, to.PlainText
		cfg.CaCertificateFile, cfg.ClientCertificateFile, cfg.ClientKeyFile = to.CAFile, to.CertFile, to.KeyFile
		cfg.Username, cfg.Password = to.User, []byte(to.Password)
	}
	return cfg, []option.ClientOption{option.WithEndpoint(to.Endpoint)}
}

func (s *Set) onClose(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closers = append(s.closers, f)
}

// Close closes the clients that were opened.
func (s *Set) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range slices.Backward(s.closers) {
		f()
	}
	s.closers = nil
}
