package poller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/capture"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/replica"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/tableplan"
)

// ErrRejected is returned by a Run with [Config.Once] that has sent all it can,
// but whose feed has rejected rows on record. [Feed.Status] lists them.
var ErrRejected = errors.New("some rows were rejected and not sent: list them with `spez status`")

// ErrGap is returned by a Run with [Config.Once] that has sent all it can, but whose
// feed has a [Gap] on record that is not merely Unsure.
var ErrGap = errors.New(state.GapFix)

// Poller is one replica of a feed. What is stored of the feed is seen and mended through [Poller.Feed].
// Its methods are safe for concurrent use.
type Poller struct {
	wiring *wiring

	busy    atomic.Bool
	last    atomic.Pointer[monitor.Feed] // that it ran, or would run
	running atomic.Pointer[capture.Capture]
}

// New returns a Poller. It makes no calls.
func New(cfg Config) (*Poller, error) {
	cfg = cfg.withDefaults()
	if err := cfg.validate(); err != nil {
		return nil, fmt.Errorf("poller: %w", err)
	}
	w := &wiring{cfg: cfg, log: cfg.Logger.With("feed", cfg.Feed)}
	if i := slices.IndexFunc(cfg.Tables, func(t Table) bool { return t.Name == AllTables }); i >= 0 {
		w.all = new(cfg.Tables[i])
		w.cfg.Tables = slices.Delete(cfg.Tables, i, i+1)
	}
	var err error
	if w.health, err = health.New(cfg.Feed, w.log, cfg.TracerProvider, cfg.MeterProvider); err != nil {
		return nil, fmt.Errorf("poller: %w", err)
	}
	p := &Poller{wiring: w}
	w.store = store.Store{Client: cfg.State, Feed: p.Feed().String(), Timeout: cfg.callTimeout()}
	p.last.Store(w.named())
	return p, nil
}

// DDL returns statements that create the state tables where they are missing,
// for a migration tool. All feeds share them.
func DDL(d databasepb.DatabaseDialect) []string { return store.DDL(dialect.Dialect(d)) }

// UpgradeDDL returns what the state tables of an earlier release lack, for a migration tool. It is safe to repeat.
func UpgradeDDL(d databasepb.DatabaseDialect) []string { return store.UpgradeDDL(dialect.Dialect(d)) }

// Create creates the state tables in client's database, or brings those of an earlier
// release up to date. It is safe to repeat and to race.
func Create(ctx context.Context, admin *database.DatabaseAdminClient, client *spanner.Client) error {
	d, err := dialect.Of(ctx, client)
	if err != nil {
		return err
	}
	return ddl.Apply(ctx, admin, client.DatabaseName(), store.UpgradeDDL(d))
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
	if err := p.wiring.requireSinks(); err != nil {
		return err
	}
	if !p.busy.CompareAndSwap(false, true) {
		return errors.New("poller: Run is already running")
	}
	defer p.busy.Store(false)
	err := p.wiring.follow(ctx, func(f *monitor.Feed) (capture.Outcome, error) { return p.run(ctx, f) })
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (p *Poller) run(ctx context.Context, f *monitor.Feed) (capture.Outcome, error) {
	w, cfg := p.wiring, p.wiring.cfg
	unit := func(id state.UnitID) Unit {
		return Unit{Kind: UnitKind(id.Kind), Table: f.Tables.Name(id.Table), Name: id.Part}
	}
	run := capture.New(capture.Config{
		Feed: f, Replica: cfg.Replica, Once: cfg.Once, Probe: cfg.ProbeIdleTables, Health: w.health, Log: w.log,
		Lease: cfg.LeaseDuration, Checkpoint: cfg.CheckpointInterval, GracePeriod: cfg.GracePeriod,
		Timeout: cfg.callTimeout(), BufferBytes: cfg.MaxBufferBytes, Owner: w.owner(), Copies: w.copiesOf(f),
		Name: func(id state.UnitID) string { return unit(id).String() },
		OnTake: func(id state.UnitID) {
			if cfg.OnTake != nil {
				cfg.OnTake(unit(id))
			}
		},
		OnRelease: func(id state.UnitID, reason replica.Reason) {
			if cfg.OnRelease != nil {
				cfg.OnRelease(unit(id), ReleaseReason(reason))
			}
		},
	})
	p.last.Store(f)
	p.running.Store(run)
	defer p.running.Store(nil)
	outcome, err := run.Run(ctx)
	if err != nil || outcome.Outdated || ctx.Err() != nil {
		return outcome, err
	}
	return outcome, leftUndone(ctx, f, run)
}

// leftUndone returns what a run that has caught up could not send.
func leftUndone(ctx context.Context, f *monitor.Feed, run *capture.Capture) error {
	status, err := readStatus(ctx, f.Store, f.Tables)
	errs := []error{err}
	for _, t := range f.Tables {
		errs = append(errs, run.Unfit(t.ID))
		if i := slices.IndexFunc(status.Gaps, func(g Gap) bool { return g.Table == t.Name && !g.Unsure }); i >= 0 {
			errs = append(errs, fmt.Errorf("%s: %w", status.Gaps[i], ErrGap))
		}
	}
	if slices.ContainsFunc(f.Tables, func(t *tableplan.Table) bool { return status.Rejected[t.Name] > 0 }) {
		errs = append(errs, ErrRejected)
	}
	return errors.Join(errs...)
}
