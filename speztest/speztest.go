// Package speztest gives a test its own Spanner database, Pub/Sub and Cloud
// Storage on loopback, with the official clients.
//
// Spanner is Google's emulator, which is fetched if it is not installed, unless
// SPEZ_EMULATOR_URL is off. Pub/Sub and Storage run in this process. Every
// call passes through a relay that refuses what production refuses, counts
// calls, and can fail, delay or stall them: see [Env.Inject].
//
// Google's clients look for credentials unless SPANNER_EMULATOR_HOST,
// PUBSUB_EMULATOR_HOST and STORAGE_EMULATOR_HOST are set, so starting an Env
// points those variables of this process at it, and they stay set. Tests that
// run in parallel must use their Env's clients or options, not the variables.
package speztest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2"
	pubsubapi "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/storage"
)

// Config describes an environment. The zero value is an empty GoogleSQL database.
type Config struct {
	// Dialect is the database's SQL dialect. The default is GoogleSQL.
	Dialect databasepb.DatabaseDialect
	// DDL is applied to the new database. An element may be the text of a whole
	// schema file, with comments and semicolons.
	DDL []string
	// GooglePubSub uses Google's Pub/Sub emulator, which needs Java and takes
	// seconds to start, but checks messages against a topic's schema.
	GooglePubSub bool
	// PartitionLifetime makes change-stream partitions end after one to two
	// times this long, in whole seconds. The emulator's default is 20s.
	PartitionLifetime time.Duration
	// Lineage, if set, gives every change stream partitions of the relay's making.
	Lineage *Lineage
	// EmulatorFlags are passed to the Spanner emulator, unless it is already running.
	EmulatorFlags []string
	// Project, Instance and Database are the ids to use. By default the project
	// and the database get random ones.
	Project, Instance, Database string
	// Port serves Spanner and Pub/Sub, and the next one Storage. By default
	// both are free ports.
	Port int
}

// Env is a running local stack. Its methods are safe for concurrent use.
type Env struct {
	// Project, Instance and Database are ids, not full names.
	Project, Instance, Database string

	// The clients belong to the Env, which closes them.
	Spanner *spanner.Client
	Admin   *database.DatabaseAdminClient
	PubSub  *pubsub.Client
	Schemas *pubsubapi.SchemaClient
	Storage *storage.Client

	spanner, pubsub backend
	storage         http.Handler
	cloud           bool // Spanner is a real instance
	faults          faults
	rows            atomic.Int64
	metadataCalls   atomic.Int64

	mu        sync.Mutex
	endpoints map[string]*endpoint // by caller
	cleanups  []func() error
}

// New starts an environment that ends with the test. It fails the test if the Spanner
// emulator cannot be had. If only Java or Google's Pub/Sub emulator is missing, it
// skips the test, unless the variable CI is set.
func New(t testing.TB, cfg Config) *Env {
	t.Helper()
	env, err := Start(t.Context(), cfg)
	if errors.Is(err, errNoPubSubEmulator) && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := env.Close(); err != nil {
			t.Error(err)
		}
	})
	return env
}

// Start starts an environment, which the caller must close. The context bounds
// only the start.
func Start(ctx context.Context, cfg Config) (*Env, error) {
	e := &Env{
		Project:   cmp.Or(cfg.Project, randomID("project")),
		Instance:  cmp.Or(cfg.Instance, "local"),
		Database:  cmp.Or(cfg.Database, randomID("db")),
		faults:    faults{counts: map[string]int{}},
		endpoints: map[string]*endpoint{},
	}
	if err := e.startSpanner(ctx, cfg); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for _, step := range []func(context.Context, Config) error{e.startPubSub, e.startStorage, e.connect} {
		if err := step(ctx, cfg); err != nil {
			return nil, errors.Join(err, e.Close())
		}
	}
	return e, nil
}

// Close closes the clients, stops the servers and discards their data. It
// reports an error if anything asked for Google's metadata server meanwhile.
func (e *Env) Close() error {
	e.mu.Lock()
	cleanups := e.cleanups
	e.cleanups = nil
	e.mu.Unlock()

	e.faults.removeAll()
	var errs []error
	for _, cleanup := range slices.Backward(cleanups) {
		errs = append(errs, cleanup())
	}
	if n := e.metadataCalls.Swap(0); n > 0 {
		errs = append(errs, fmt.Errorf("speztest: %d requests for the metadata server: a client was made without the emulator variables or a project id", n))
	}
	return errors.Join(errs...)
}

// onClose adds to what Close does, last first.
func (e *Env) onClose(cleanup func() error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.cleanups = append(e.cleanups, cleanup)
}

func randomID(prefix string) string {
	return prefix + "-" + strings.ToLower(rand.Text()[:10])
}
