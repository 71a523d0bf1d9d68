package doctor

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// checkTimeout bounds each check that the poller does not make itself.
	checkTimeout = 30 * time.Second
	// concurrentChecks is how many checks of one kind run at a time.
	concurrentChecks = 16
)

// check looks at one thing. It reports its own failure, a timeout included.
type check func(context.Context) findings

// runChecks gives each check its own deadline, and returns the findings in the
// order of the checks. Once as many have timed out as run at a time, it takes
// the service to be away, and reports the rest as a problem without trying them.
func runChecks(ctx context.Context, subject string, checks []check) findings {
	results := make([]findings, len(checks))
	var timedOut, skipped atomic.Int64
	var g errgroup.Group
	g.SetLimit(concurrentChecks)
	for i, c := range checks {
		g.Go(func() error {
			if timedOut.Load() >= concurrentChecks || ctx.Err() != nil {
				skipped.Add(1)
				return nil
			}
			ctx, cancel := context.WithTimeout(ctx, checkTimeout)
			defer cancel()
			if results[i] = c(ctx); ctx.Err() != nil {
				timedOut.Add(1)
			}
			return nil
		})
	}
	_ = g.Wait() // failures are findings
	if n := skipped.Load(); n > 0 {
		results = append(results, problem(subject, tryAgain, "%d more were not checked, because %d got no answer in %v", n, timedOut.Load(), checkTimeout))
	}
	return slices.Concat(results...)
}
