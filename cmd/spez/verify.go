package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller/copycheck"
)

// verifier is the sink of a copy that can be compared with its source.
type verifier interface {
	Verify(context.Context, copycheck.Config) (copycheck.Report, error)
}

func (a *app) verifyCommand() *cobra.Command {
	var cfg copycheck.Config
	cmd := &cobra.Command{
		Use:   "verify [TABLE...]",
		Short: "Compare a PostgreSQL copy or a search index with its source",
		Long: `Compare each table's copy with the source, while both are written.
The feed must be running. It prints the key of each row that differs, and exits
with 1 if any is left so. Without --repair it changes nothing.`,
		Example: `  spez verify
  spez verify Orders --repair`,
		Args: cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, tables []string) error {
			return a.verifyAll(cmd.Context(), cfg, tables, cmd.OutOrStdout())
		},
	}
	cmd.Flags().BoolVar(&cfg.Repair, "repair", false, "resync each table that differs or has rejected rows")
	cmd.Flags().DurationVar(&cfg.Timeout, "timeout", time.Minute, "how long to wait for the feed to catch up")
	return cmd
}

func (a *app) verifyAll(ctx context.Context, cfg copycheck.Config, tables []string, out io.Writer) error {
	f, err := a.newFeed(feed.Config{Sinks: true})
	if err != nil {
		return err
	}
	unverifiable := func(name string) bool {
		t := a.settings.Table(name)
		return !t.IsCopy() || t.Sink == config.BigQuery
	}
	if len(tables) == 0 {
		if tables, err = f.Tables(ctx); err != nil {
			return err
		}
		tables = slices.DeleteFunc(tables, unverifiable)
	}
	if len(tables) == 0 || slices.ContainsFunc(tables, unverifiable) {
		return usagef("verify is for tables whose sink is postgres:// or a search index")
	}
	// With one time for all tables, only the first has to wait for the feed.
	err = withDeadline(ctx, func(ctx context.Context) error {
		status, err := f.Feed().Status(ctx)
		cfg.Feed, cfg.After = f.Poller, status.Time
		return err
	})
	if err != nil {
		return err
	}
	var left int64
	for _, cfg.Table = range tables {
		began := time.Now()
		report, err := a.verify(ctx, cfg, out)
		if err != nil && time.Since(began) >= cfg.Timeout { // it may have waited in vain
			return fmt.Errorf("%w\n%s", err, whyBehind(ctx, f, cfg.Table))
		} else if err != nil {
			return err
		}
		left += report.Differences - report.Repaired
	}
	if left > 0 {
		return fmt.Errorf("rows that differ: %d", left)
	}
	return nil
}

// whyBehind returns what `spez status` knows of why a table has not caught up, if that can be read at once.
func whyBehind(ctx context.Context, f *feed.Feed, table string) string {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	s, err := feed.Stored(ctx, f.Feed())
	if err != nil {
		return ""
	}
	var causes strings.Builder
	if len(s.Replicas) == 0 {
		causes.WriteString("No replica is running: start `spez run` with these settings.\n")
	}
	for _, t := range s.Tables {
		if len(s.Replicas) > 0 && sameTable(t.Name, table) && t.Problem.What == "" && t.State != admin.Running {
			fmt.Fprintf(&causes, "%s is %s.\n", t.Name, describeState(t))
		}
	}
	printProblems(&causes, s.View())
	return strings.TrimSpace(strings.ReplaceAll(causes.String(), "\n\n", "\n"))
}

func (a *app) verify(ctx context.Context, cfg copycheck.Config, out io.Writer) (copycheck.Report, error) {
	var last atomic.Pointer[copycheck.Report]
	cfg.OnProgress = func(r copycheck.Report) { last.Store(&r) }
	cfg.OnDifference = func(d copycheck.Difference) {
		if d.Repaired {
			d.Problem += ", repaired"
		}
		fmt.Fprintf(out, "%s %s: %s\n", cfg.Table, printable(d.Key), d.Problem)
	}
	stop := a.progress(func() string {
		if r := last.Load(); r != nil {
			return fmt.Sprintf("verifying %s: %s", cfg.Table, feed.Share(r.Rows, max(r.Total, 1)))
		}
		return "waiting for the feed to catch up"
	})
	sinks, _ := feed.NewSinks(a.clients, a.settings.Table(cfg.Table)) // the feed has made the like
	r, err := sinks[""].(verifier).Verify(ctx, cfg)
	stop()
	if err == nil {
		fmt.Fprintf(out, "%s as of %s: %d rows, %d differ, %d repaired\n", cfg.Table, stamp(r.Time), r.Rows,
			r.Differences, r.Repaired)
	}
	return r, err
}
