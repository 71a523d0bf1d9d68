package capture

import (
	"context"
	"errors"
	"time"

	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/copying"
	"github.com/spez/spez/poller/internal/health"
	"github.com/spez/spez/poller/internal/problem"
)

// copies is a run's part in keeping the feed's copies. With none it does nothing.
type copies struct {
	*copying.Driver
	run   *Capture
	watch *health.Watch
}

func newCopies(c *Capture) *copies {
	k := &copies{run: c, watch: c.cfg.Health.Watch(func(problem.Activity) bool { return false })}
	k.Driver = copying.New(copying.Config{
		Feed: c.cfg.Feed, Owner: c.cfg.Owner, Copies: c.cfg.Copies, Timeout: c.cfg.Timeout, Log: c.cfg.Log,
		Refresh: c.monitor.Refresh, Done: k.done, Changed: c.replica.Wake,
		Advanced: func() {
			if c.cfg.Once {
				c.replica.Wake()
			}
		},
	})
	return k
}

// outlive reports whether a run has ended because the stream no longer has its position, and a resync will do.
func (k *copies) outlive(ctx context.Context) bool {
	left, _ := k.LeaveExpired(ctx) // the run's own error says more
	return left
}

// done notes how a pass over a copy has ended.
func (k *copies) done(ctx context.Context, c copying.Copy, tried time.Time, err error) {
	if err == nil {
		k.watch.Ended(func(table string, _ problem.Activity) bool { return c.Tables.Find(table) != nil })
		return
	}
	for _, t := range c.Tables {
		k.watch.Failed(t.ID, problem.Sending, err)
		k.run.cfg.Health.Failed(ctx, t.ID, err)
	}
	if problem.IsFatal(err) || k.run.cfg.Once && k.final(err, tried) {
		k.run.fail(err)
	}
}

// final reports whether a run that is to catch up should give up on a copy.
// A constraint that holds it back may be mended by a change that is yet to be read.
func (k *copies) final(err error, tried time.Time) bool {
	held, ok := errors.AsType[*copysink.Held](err)
	if !ok {
		return problem.IsLasting(err)
	}
	return !held.Passing && !tried.Before(k.run.began)
}
