package postgressink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/poller"
)

// maxRemembered bounds the differences of which a repair says whether it has mended them.
const maxRemembered = 10_000

// VerifyConfig says what [Sink.Verify] is to check.
type VerifyConfig struct {
	// Feed is the feed that fills the copy, with this sink, and Table one of its tables. Both are required.
	Feed  *poller.Poller
	Table string
	// After is a time that the copy must have reached. The default is the present.
	After time.Time
	// Timeout bounds the wait for the feed, which must be running, to get there. The default is a minute.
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

// Verify compares a table's copy with its source, while both may be written. It takes one snapshot of the
// copy, and reads the source as of the time up to which that is complete. The source must keep old versions
// for as long as that takes. It changes nothing unless it is to repair, and its memory does not grow with the table.
func (s *Sink) Verify(ctx context.Context, cfg VerifyConfig) (Report, error) {
	if err := cfg.wait(ctx); err != nil {
		return Report{}, err
	}
	tell := cfg.OnDifference
	if tell == nil {
		tell = func(Difference) {}
	}
	if !cfg.Repair {
		return s.compare(ctx, cfg, tell)
	}
	var found []Difference
	report, err := s.compare(ctx, cfg, func(d Difference) {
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
	stay, err := s.repair(ctx, cfg, report, func(d Difference) {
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

func (cfg VerifyConfig) wait(ctx context.Context) error {
	timeout := cmp.Or(cfg.Timeout, time.Minute)
	deadline := time.Now().Add(timeout)
	limited, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	err := cfg.Feed.Wait(limited, cfg.After)
	if err != nil && !time.Now().Before(deadline) { // a call may end by its deadline before its context says so
		return fmt.Errorf("feed %s has not caught up within %v: see `spez status --feed-name %[1]s`, or raise the timeout",
			cfg.Feed.Feed().Name, timeout)
	}
	return err
}

// repair resyncs a table that needs it, and returns how many differences stay.
func (s *Sink) repair(ctx context.Context, cfg VerifyConfig, found Report, tell func(Difference)) (stay int64, err error) {
	rejects, err := cfg.Feed.Feed().Rejects(ctx, poller.Reject{Table: cfg.Table}, 1)
	rejected := len(rejects) > 0 && strings.EqualFold(rejects[0].Table, cfg.Table)
	if err != nil || found.Differences == 0 && !rejected {
		return 0, err
	}
	if err := cfg.Feed.Feed().Resync(ctx, cfg.Table); err != nil {
		return 0, err
	}
	if err := cfg.Feed.Wait(ctx, time.Time{}); err != nil {
		return 0, err
	}
	after, err := s.compare(ctx, cfg, tell)
	return after.Differences, err
}

// errNoCommit ends the transaction of a comparison, which has nothing to keep.
var errNoCommit = errors.New("the comparison is over")

func (s *Sink) compare(ctx context.Context, cfg VerifyConfig, tell func(Difference)) (Report, error) {
	c := &comparison{VerifyConfig: cfg, tell: tell}
	err := s.transact(ctx, oneMoment, func(tx session) error {
		c.session = tx
		return cmp.Or(c.run(ctx), errNoCommit)
	})
	source, ofSource := errors.AsType[sourceError](err)
	switch {
	case errors.Is(err, errNoCommit):
		return c.Report, nil
	case !ofSource:
		return c.Report, s.explainFor(ctx, []string{cfg.Table}, err)
	case spanner.ErrCode(source.error) == codes.FailedPrecondition:
		return c.Report, fmt.Errorf("the check outlasted the source's old versions: raise version_retention_period: %w", source.error)
	}
	return c.Report, source.error
}

// sourceError is an error that is not PostgreSQL's.
type sourceError struct{ error }
