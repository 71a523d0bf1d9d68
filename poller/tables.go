package poller

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/poller/internal/catalog"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/stream"
)

// Tables returns the names of the feed's tables. For [AllTables] it asks the
// database which ones the stream now watches. Otherwise it makes no calls.
func (p *Poller) Tables(ctx context.Context) (names []string, err error) {
	if p, err = p.live(ctx); err != nil {
		return nil, err
	}
	for _, t := range p.cfg.Tables {
		names = append(names, t.Name)
	}
	return names, nil
}

// expanded returns a Poller that has an entry for each table that [AllTables] stands for.
func (p *Poller) expanded(ctx context.Context) (*Poller, error) {
	if p.all == nil {
		return p, nil
	}
	d, err := p.feed.Discover(ctx, nil)
	return p.with(d), err
}

// live is like expanded, without the tables that are gone.
func (p *Poller) live(ctx context.Context) (*Poller, error) {
	if p.all == nil {
		return p, nil
	}
	d, err := p.feed.Discover(ctx, nil)
	return p.with(monitor.Discovery{Live: d.Live}), err
}

func (p *Poller) with(d monitor.Discovery) *Poller {
	q, known := &Poller{cfg: p.cfg, all: p.all, log: p.log, health: p.health}, map[string]bool{}
	q.cfg.Tables = slices.Clone(p.cfg.Tables)
	for _, name := range slices.Concat(d.Live, d.Gone) {
		if t := *p.all; p.feed.Tables.Find(name) == nil {
			t.Name = name
			q.cfg.Tables = append(q.cfg.Tables, t)
		}
	}
	q.wire()
	for i, t := range q.feed.Tables {
		known[t.ID], t.Discovered = true, i >= len(p.cfg.Tables)
		q.feed.Settings.Tables[i].Gone = t.Discovered && slices.Contains(d.Gone, t.Name)
	}
	for _, name := range d.Passed {
		known[catalog.Fold(name)] = true
	}
	q.feed.Stream.Known = known
	return q
}

// following calls do with an expanded Poller, and again whenever that has failed because the tables changed.
func (p *Poller) following(ctx context.Context, do func(*Poller) error) (failed error) {
	if p.all == nil {
		return do(p)
	}
	var met []*stream.NewTable
	var last monitor.Discovery
	for tracker := outage.New(p.log, "list tables"); ; {
		d, err := p.feed.Discover(ctx, met)
		if failure.IsOutage(err) {
			p.health.Failed(ctx, "", err)
			if err = tracker.Wait(ctx, err); err == nil {
				continue
			}
		}
		if err != nil {
			return err
		} else if tracker.Succeeded(ctx); failed != nil && reflect.DeepEqual(d, last) {
			return failed
		}
		if failed, last = do(p.with(d)), d; !problem.Is(failed) || errors.Is(failed, state.ErrDeleted) {
			return failed
		} else if t, ok := errors.AsType[*stream.NewTable](failed); ok {
			p.log.InfoContext(ctx, "found another table", "table", t.Name)
			met, failed = append(met, t), nil
		}
	}
}
