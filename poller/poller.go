package poller

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"go.opentelemetry.io/otel/metric"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/catalog"
	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/state"
)

// Poller is one replica of a feed, and the handle through which the feed is
// inspected and repaired. Its methods are safe for concurrent use, and all but
// Progress work whether or not the feed runs in this process.
type Poller struct {
	cfg       Config
	log       *slog.Logger
	store     state.Store
	telemetry *telemetry
	tables    []*table
	byID      map[string]*table

	dialect atomic.Int32           // zero until the source has been asked
	stream  atomic.Pointer[string] // the change stream as the source spells it, once known
	running atomic.Pointer[replica]
}

// table is a configured table, with what this process has learned of it.
type table struct {
	Table
	id          string               // the folded name, which state and event IDs use
	plan        atomic.Pointer[plan] // nil until the table is found fit to read
	rows, bytes atomic.Int64
	labels      metric.MeasurementOption

	mu        sync.Mutex
	lastErr   error
	lastErrAt time.Time
}

func (t *table) setError(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastErr, t.lastErrAt = err, time.Now()
}

// New returns a Poller. It makes no calls.
func New(cfg Config) (*Poller, error) {
	cfg = cfg.withDefaults()
	if err := cfg.validate(); err != nil {
		return nil, fmt.Errorf("poller: %w", err)
	}
	p := &Poller{
		cfg:   cfg,
		log:   cfg.Logger.With("feed", cfg.Feed),
		store: state.Store{Client: cfg.State, Feed: cfg.Feed},
		byID:  map[string]*table{},
	}
	if source := cfg.Source.DatabaseName(); source != cfg.State.DatabaseName() {
		p.store.Feed += "@" + source // several sources may share a state database
	}
	var err error
	if p.telemetry, err = newTelemetry(cfg); err != nil {
		return nil, fmt.Errorf("poller: %w", err)
	}
	for _, tc := range cfg.Tables {
		t := &table{Table: tc, id: catalog.Fold(tc.Name)}
		p.telemetry.ready(t)
		p.tables = append(p.tables, t)
		p.byID[t.id] = t
	}
	return p, nil
}

// DDL returns statements that create the state tables where they are missing,
// for a migration tool. All feeds share them.
func DDL(d databasepb.DatabaseDialect) []string { return state.DDL(dialect.Dialect(d)) }

// Create creates the state tables in client's database where they are missing.
// It is safe to repeat and to race.
func Create(ctx context.Context, admin *database.DatabaseAdminClient, client *spanner.Client) error {
	d, err := dialect.Of(ctx, client)
	if err != nil {
		return err
	}
	return ddl.Apply(ctx, admin, client.DatabaseName(), state.DDL(d))
}

// Schema returns the schema that a configured table's events would have now.
// It needs neither the state tables nor a sink.
func (p *Poller) Schema(ctx context.Context, table string) (*avro.Schema, error) {
	t, err := p.table(table)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, p.cfg.sendTimeout())
	defer cancel()
	pl, err := p.describe(ctx, t, latest)
	if err != nil {
		return nil, err
	}
	return pl.schema, nil
}

func (p *Poller) table(name string) (*table, error) {
	if t := p.byID[catalog.Fold(name)]; t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("table %q is not one of this feed's tables", name)
}

func (p *Poller) streaming() bool { return p.cfg.ChangeStream != "" }

func (p *Poller) catalog(ctx context.Context) (catalog.Catalog, error) {
	d := dialect.Dialect(p.dialect.Load())
	if d == 0 {
		var err error
		if d, err = dialect.Of(ctx, p.cfg.Source); err != nil {
			return catalog.Catalog{}, err
		}
		p.dialect.Store(int32(d))
	}
	return catalog.Catalog{Client: p.cfg.Source, Dialect: d}, nil
}

func (p *Poller) requireSinks() error {
	for _, t := range p.tables {
		if t.Sink == nil {
			return fmt.Errorf("poller: table %q has no sink: set Config.Sink", t.Name)
		}
	}
	return nil
}
