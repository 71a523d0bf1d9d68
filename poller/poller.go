package poller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/capture"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/replica"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/stream"
	"github.com/spez/spez/poller/internal/tableplan"
)

// ErrRejected is returned by a Run with [Config.Once] that has sent all it can,
// but whose feed has rejected rows on record. [Poller.Status] lists them.
var ErrRejected = errors.New("some rows were rejected and not sent: list them with `spez status`")

// ErrGap is returned by a Run with [Config.Once] that has sent all it can, but whose
// feed has a [Gap] on record that is not merely Unsure.
var ErrGap = errors.New(state.GapFix)

// Poller is one replica of a feed, and the handle through which the feed is
// inspected and repaired. Its methods are safe for concurrent use, and all but
// Progress work whether or not the feed runs in this process.
type Poller struct {
	cfg Config
	// all is the entry for [AllTables], if any. cfg.Tables then has only the others, until the Poller is expanded.
	all    *Table
	log    *slog.Logger
	feed   *monitor.Feed
	health *health.Board

	busy    atomic.Bool
	current atomic.Pointer[Poller] // the expanded one that last ran
	running atomic.Pointer[capture.Capture]
}

// New returns a Poller. It makes no calls.
func New(cfg Config) (*Poller, error) {
	cfg = cfg.withDefaults()
	if err := cfg.validate(); err != nil {
		return nil, fmt.Errorf("poller: %w", err)
	}
	p := &Poller{cfg: cfg, log: cfg.Logger.With("feed", cfg.Feed)}
	if i := slices.IndexFunc(cfg.Tables, func(t Table) bool { return t.Name == AllTables }); i >= 0 {
		p.all = new(cfg.Tables[i])
		p.cfg.Tables = slices.Delete(cfg.Tables, i, i+1)
	}
	var err error
	if p.health, err = health.New(cfg.Feed, p.log, cfg.TracerProvider, cfg.MeterProvider); err != nil {
		return nil, fmt.Errorf("poller: %w", err)
	}
	p.wire()
	p.current.Store(p)
	return p, nil
}

// wire makes the feed of the Poller's tables.
func (p *Poller) wire() {
	cfg := p.cfg
	f := &monitor.Feed{
		Settings:  state.Settings{Name: cfg.Feed, Stream: strings.ToLower(cfg.ChangeStream), Snapshot: cfg.Snapshot},
		Catalog:   &catalog.Catalog{Client: cfg.Source, Priority: cfg.Priority, StreamName: cfg.ChangeStream, Timeout: cfg.callTimeout()},
		Store:     state.Store{Client: cfg.State, Feed: p.Feed().String(), Timeout: cfg.callTimeout()},
		CheckSink: p.checkSink,
	}
	if cfg.ChangeStream != "" {
		f.Stream = &stream.Stream{Name: cfg.ChangeStream, Catalog: f.Catalog, LatestForMissing: cfg.MissingColumns == Latest, Log: p.log}
	}
	if p.all != nil {
		f.Settings.All = &state.Table{Start: p.all.Start, StartNow: p.all.StartNow}
	}
	for _, t := range cfg.Tables {
		shaping := t.shaping()
		p.health.Add(t.Name)
		f.Settings.Tables = append(f.Settings.Tables, state.Table{
			ID: catalog.Fold(t.Name), Start: t.Start, StartNow: t.StartNow, InCommitOrder: t.inCommitOrder(), Destination: t.destination(), HashKey: shaping.HashKey.ID,
		})
		f.Tables = append(f.Tables, tableplan.New(tableplan.Settings{
			Name: t.Name, Include: t.IncludeColumns, Exclude: t.ExcludeColumns, Namespace: t.Namespace, Format: t.Format, Streaming: f.Stream != nil, OldValues: t.OldValues,
			TimestampColumn: t.TimestampColumn, ShardIndex: t.ShardIndex, InCommitOrder: t.inCommitOrder(), PollInterval: t.PollInterval,
			Shaping: shaping, Dropped: p.health.Dropped(t.Name),
		}, t.target(), f.Catalog))
	}
	p.feed = f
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

// Run captures changes until ctx ends, or with [Config.Once] until it has caught
// up. It then lets the sink confirm what has been read, stores the positions,
// hands back its units, and returns nil.
//
// Run waits out an outage of any length. It returns an error for a fault that
// waiting cannot cure and that stops the whole feed: missing state tables, no
// table fit to read, a source or destination that is not the feed's, or a change
// stream that can no longer be followed exactly.
func (p *Poller) Run(ctx context.Context) error {
	if err := p.requireSinks(); err != nil {
		return err
	}
	if !p.busy.CompareAndSwap(false, true) {
		return errors.New("poller: Run is already running")
	}
	defer p.busy.Store(false)
	err := p.following(ctx, func(expanded *Poller) error {
		p.current.Store(expanded)
		return expanded.run(ctx)
	})
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (p *Poller) run(ctx context.Context) error {
	cfg := p.cfg
	run := capture.New(capture.Config{
		Feed: p.feed, Replica: cfg.Replica, Lease: cfg.LeaseDuration, Checkpoint: cfg.CheckpointInterval, GracePeriod: cfg.GracePeriod,
		Timeout: cfg.callTimeout(), BufferBytes: cfg.MaxBufferBytes, Once: cfg.Once, Probe: cfg.ProbeIdleTables, Health: p.health, Log: p.log,
		Name: func(id state.UnitID) string { return p.unitOf(id).String() },
		OnTake: func(id state.UnitID) {
			if cfg.OnTake != nil {
				cfg.OnTake(p.unitOf(id))
			}
		},
		OnRelease: func(id state.UnitID, reason replica.Reason) {
			if cfg.OnRelease != nil {
				cfg.OnRelease(p.unitOf(id), ReleaseReason(reason))
			}
		},
	})
	p.running.Store(run)
	defer p.running.Store(nil)
	if err := run.Run(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	return p.leftUndone(ctx, run)
}

// leftUndone returns what a run that has caught up could not send.
func (p *Poller) leftUndone(ctx context.Context, run *capture.Capture) error {
	status, err := p.Status(ctx)
	errs, rejected := []error{err}, error(nil)
	for _, t := range p.feed.Tables {
		if errs = append(errs, run.Unfit(t.ID)); status.Rejected[t.Name] > 0 {
			rejected = ErrRejected
		}
		if i := slices.IndexFunc(status.Gaps, func(g Gap) bool { return g.Table == t.Name && !g.Unsure }); i >= 0 {
			errs = append(errs, fmt.Errorf("%s: %w", status.Gaps[i], ErrGap))
		}
	}
	return errors.Join(append(errs, rejected)...)
}

// choose returns the named tables, or all if none is named.
func (p *Poller) choose(names ...string) (chosen tableplan.Tables, err error) {
	if len(names) == 0 {
		return p.feed.Tables, nil
	}
	for _, name := range names {
		if t := p.feed.Tables.Find(name); t == nil {
			err = cmp.Or(err, fmt.Errorf("table %q is not one of this feed's tables", name))
		} else if !slices.Contains(chosen, t) {
			chosen = append(chosen, t)
		}
	}
	return chosen, err
}

// entries returns the entries of [Config.Tables].
func (p *Poller) entries() []Table {
	if p.all == nil {
		return p.cfg.Tables
	}
	return append(slices.Clip(p.cfg.Tables), *p.all)
}

func (p *Poller) requireSinks() error {
	for _, t := range p.entries() {
		if t.Sink == nil {
			return fmt.Errorf("poller: table %q has no sink: set Config.Sink", t.Name)
		} else if err := t.requireHashKey(); err != nil {
			return err
		}
	}
	return nil
}
