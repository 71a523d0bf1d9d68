// Package copycheck holds a copy against its source, for the sinks that can compare the two.
package copycheck

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spez/spez/poller"
)

// maxRemembered bounds the differences of which a repair says whether it has mended them.
const maxRemembered = 10_000

var errBehind = errors.New("has not caught up")

// Config says what to check.
type Config struct {
	// Feed is the feed that fills the copy, with its sink, and Table one of its tables. Both are required.
	Feed  *poller.Poller
	Table string
	// After is a time that the copy must have reached. The default is the present.
	After time.Time
	// Timeout bounds the wait for the feed, which must be running, to get there. The default is a minute.
	// A repair waits longer, for as long as the feed runs and the table has no problem.
	Timeout time.Duration
	// Repair resyncs the table if it differs or has rejected rows, and then checks it again.
	Repair bool
	// OnDifference and OnProgress may be nil.
	OnDifference func(Difference)
	OnProgress   func(Report)
}

// Difference is a row that the copy has wrong.
type Difference struct {
	// Key is the row's key, as in ID=7. It is row data.
	Key string
	// Problem is "missing", "extra", "differs in" some columns, or why the copy cannot hold the row.
	Problem  string
	Repaired bool
}

// Report is how far a check has got.
type Report struct {
	// Time is the moment as of which the copy stood, and the source is read.
	Time time.Time
	// Rows have been read from the source, and the copy has Total.
	Rows, Total           int64
	Differences, Repaired int64
}

// Compare compares a table's copy with the source once, and tells of each difference.
type Compare func(ctx context.Context, cfg Config, tell func(Difference)) (Report, error)

// Run waits for the feed and compares, and then repairs if it is asked to.
func Run(ctx context.Context, cfg Config, compare Compare) (Report, error) {
	if err := cfg.wait(ctx); err != nil {
		return Report{}, err
	}
	tell := cfg.OnDifference
	if tell == nil {
		tell = func(Difference) {}
	}
	if !cfg.Repair {
		return compare(ctx, cfg, tell)
	}
	var found []Difference
	report, err := compare(ctx, cfg, func(d Difference) {
		if len(found) < maxRemembered {
			found = append(found, d)
		} else {
			tell(d)
		}
	})
	if err != nil {
		return report, err
	}
	left := map[string]bool{}
	stay, err := repair(ctx, cfg, compare, report, func(d Difference) {
		if len(left) < maxRemembered {
			left[d.Key] = true
		}
	})
	for _, d := range found {
		d.Repaired = err == nil && !left[d.Key] && stay <= maxRemembered
		tell(d)
	}
	if err == nil {
		report.Repaired = max(report.Differences-stay, 0)
	}
	return report, err
}

func (cfg Config) wait(ctx context.Context) error {
	timeout := cmp.Or(cfg.Timeout, time.Minute)
	deadline := time.Now().Add(timeout)
	limited, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	err := cfg.Feed.Wait(limited, cfg.After)
	if err != nil && !time.Now().Before(deadline) { // a call may end by its deadline before its context says so
		return fmt.Errorf("feed %s %w within %v: see `spez status --feed-name %[1]s`, or raise the timeout",
			cfg.Feed.Feed().Name, errBehind, timeout)
	}
	return err
}

// waitWhileAtWork has no time limit, since a resync may take hours. It gives up once the feed cannot get there.
func (cfg Config) waitWhileAtWork(ctx context.Context) error {
	for cfg.After = (time.Time{}); ; {
		behind := cfg.wait(ctx)
		if !errors.Is(behind, errBehind) {
			return behind
		}
		s, err := cfg.Feed.Feed().Status(ctx)
		if err != nil || !atWork(s, cfg.Table) {
			return cmp.Or(err, fmt.Errorf("the resync of %s is on record, but %w", cfg.Table, behind))
		}
		cfg.After = cmp.Or(cfg.After, s.Time)
	}
}

func atWork(s poller.Status, table string) bool {
	for name, t := range s.ByTable {
		if strings.EqualFold(name, table) && (t.Problem.What != "" || t.Omitted || len(t.WaitsFor) > 0) {
			return false
		}
	}
	return len(s.Replicas) > 0 && s.PausedSince.IsZero()
}

// repair resyncs a table that needs it, and returns how many differences stay.
func repair(ctx context.Context, cfg Config, compare Compare, found Report, tell func(Difference)) (int64, error) {
	rejects, err := cfg.Feed.Feed().Rejects(ctx, poller.Reject{Table: cfg.Table}, 1)
	rejected := len(rejects) > 0 && strings.EqualFold(rejects[0].Table, cfg.Table)
	if err != nil || found.Differences == 0 && !rejected {
		return 0, err
	}
	if err := cfg.Feed.Feed().Resync(ctx, cfg.Table); err != nil {
		return 0, err
	}
	if err := cfg.waitWhileAtWork(ctx); err != nil {
		return 0, err
	}
	after, err := compare(ctx, cfg, tell)
	return after.Differences, err
}
