package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/outage"
)

// DefaultTable is written to unless another is named.
const DefaultTable = "spez_fleet"

const (
	// marker names a check constraint that only this package creates. It shows
	// whose table it is, and adds nothing to the events.
	marker      = "spez_simulate_made_this"
	maxCommit   = 10_000   // rows, which keeps within 80,000 mutations
	commitBytes = 50 << 20 // half of Spanner's limit
	callTimeout = time.Minute
	tag         = "spez-simulate"
)

var columns = []string{"Device", "Sequence", "Temperature", "Status", "Detail", "Timestamp"}

// Config describes a run.
type Config struct {
	// Table, if set, is written to whoever made it. Otherwise DefaultTable is,
	// and only if this package made it. Either is created if it is missing.
	Table         string
	Scenario      Scenario
	Devices       int
	Rate          float64       // reports a second
	Duration      time.Duration // or zero, to go on until stopped
	RowsPerCommit int
	Seed          uint64
	Logger        *slog.Logger
}

// Simulator writes a fleet's reports.
type Simulator struct {
	cfg     Config
	table   string
	written atomic.Int64
}

// New checks cfg. Its errors name the flags of spez simulate.
func New(cfg Config) (*Simulator, error) {
	most := maxCommit
	if cfg.Scenario == Large {
		most = commitBytes / largeBytes
	}
	switch {
	case !slices.Contains(Scenarios, cfg.Scenario):
		return nil, fmt.Errorf("--scenario must be one of %v", Scenarios)
	case cfg.Devices < 1:
		return nil, errors.New("--devices must be at least 1")
	case !(cfg.Rate > 0 && cfg.Rate <= 1e9):
		return nil, errors.New("--rate must be above 0, and at most 1e9")
	case cfg.Duration < 0:
		return nil, errors.New("--duration must not be negative")
	case cfg.RowsPerCommit < 1 || cfg.RowsPerCommit > most:
		return nil, fmt.Errorf("--rows-per-commit must be from 1 to %d in this scenario", most)
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	return &Simulator{cfg: cfg, table: cmp.Or(cfg.Table, DefaultTable)}, nil
}

// Table returns the name of the table that is written to.
func (s *Simulator) Table() string { return s.table }

// Written returns how many reports have been committed. It may be called during Run.
func (s *Simulator) Written() int64 { return s.written.Load() }

// Prepare creates the table if it is missing, and refuses one that Run must not write to.
func (s *Simulator) Prepare(ctx context.Context, admin *database.DatabaseAdminClient, client *spanner.Client) error {
	d, err := dialect.Of(ctx, client)
	if err != nil {
		return err
	}
	schema, table := d.DefaultSchema(), s.table
	if before, after, ok := strings.Cut(table, "."); ok {
		schema, table = before, after
	}
	// Every table has at least its primary key here.
	stmt := d.Statement("SELECT constraint_name FROM information_schema.table_constraints WHERE LOWER(table_schema) = LOWER(@p1) AND LOWER(table_name) = LOWER(@p2)", schema, table)
	var constraints []string
	err = client.Single().QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: tag}).Do(func(r *spanner.Row) error {
		constraints = append(constraints, r.ColumnValue(0).GetStringValue())
		return nil
	})
	switch {
	case err != nil:
		return fmt.Errorf("look for table %s: %w", s.table, err)
	case len(constraints) == 0:
		return ddl.Apply(ctx, admin, client.DatabaseName(), []string{s.createTable(d)})
	case s.cfg.Table == "" && !slices.Contains(constraints, marker):
		return fmt.Errorf("table %[1]s exists, and spez simulate did not create it: pass --table %[1]s to overwrite its rows, or name a new table", s.table)
	}
	return nil
}

func (s *Simulator) createTable(d dialect.Dialect) string {
	mark := ""
	if s.table == DefaultTable {
		mark = ", CONSTRAINT " + marker + " CHECK (" + d.Quote("Device") + " >= 0)"
	}
	return "CREATE TABLE IF NOT EXISTS " + d.Quote(s.table) + d.Pick(
		` (Device INT64 NOT NULL, Sequence INT64 NOT NULL, Temperature FLOAT64 NOT NULL, Status STRING(MAX) NOT NULL, Detail STRING(MAX) NOT NULL,
			Timestamp TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)`+mark+`) PRIMARY KEY (Device)`,
		` ("Device" bigint PRIMARY KEY, "Sequence" bigint NOT NULL, "Temperature" float8 NOT NULL, "Status" text NOT NULL, "Detail" text NOT NULL,
			"Timestamp" spanner.commit_timestamp NOT NULL`+mark+`)`)
}

// Run writes the reports that fall due within the Duration, however long Spanner
// takes over them. It returns nil when they are written or ctx ends.
func (s *Simulator) Run(ctx context.Context, client *spanner.Client) error {
	g, began, trouble := newGenerator(s.cfg), time.Now(), outage.New(s.cfg.Logger, "write")
	more := func() bool { return s.cfg.Duration == 0 || float64(g.made) < s.cfg.Rate*s.cfg.Duration.Seconds() }
	for more() {
		var writes []*spanner.Mutation
		due := g.due()
		for len(writes) < s.cfg.RowsPerCommit && more() {
			r := g.next()
			writes = append(writes, spanner.InsertOrUpdate(s.table, columns, []any{r.Device, r.Sequence, r.Temperature, r.Status, r.Detail, spanner.CommitTimestamp}))
		}
		err := gax.Sleep(ctx, time.Until(began.Add(due)))
		if err == nil {
			err = commit(ctx, client, writes, trouble)
		}
		if err != nil && ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return fmt.Errorf("write to %s, which needs the columns %s: %w", s.table, strings.Join(columns, ", "), err)
		}
		s.written.Add(int64(len(writes)))
	}
	return nil
}

func commit(ctx context.Context, client *spanner.Client, writes []*spanner.Mutation, trouble *outage.Tracker) error {
	for {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		_, err := client.Apply(call, writes, spanner.TransactionTag(tag))
		cancel()
		if code := spanner.ErrCode(err); code != codes.DeadlineExceeded && code != codes.Unavailable {
			if err == nil {
				trouble.Succeeded(ctx)
			}
			return err
		}
		if err := trouble.Wait(ctx, err); err != nil {
			return err
		}
	}
}
