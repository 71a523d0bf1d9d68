package poller

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sync/errgroup"

	"github.com/spez/spez/internal/catalog"
)

// surveyParallelism bounds the tables that are looked into at once.
const surveyParallelism = 8

var errUnsurveyed = errors.New("the table has not been looked at yet")

// keepSurveying notices what no read runs into: a table or a topic that has
// appeared, a new shard index, a stream that no longer watches a table.
func (r *replica) keepSurveying(ctx context.Context) {
	for gax.Sleep(ctx, r.cfg.surveyInterval()) == nil {
		// The reads themselves report an outage.
		if err := r.survey(ctx); isFatal(err) {
			r.fail(err)
		}
	}
}

// survey plans every table afresh, and admits those that have become fit. It
// returns an error only for what concerns them all.
func (r *replica) survey(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, r.cfg.sendTimeout())
	defer cancel()
	cat, infos, err := r.tableInfos(ctx)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(surveyParallelism)
	for _, t := range r.tables {
		group.Go(func() error {
			r.surveyTable(ctx, cat, t, infos[t.id])
			return nil
		})
	}
	if err := group.Wait(); err != nil || !r.streaming() {
		return err
	}
	// A stream's positions are shared, so it cannot go on without a table.
	for _, t := range r.tables {
		if err := r.unfit(t); err != nil {
			return err
		}
	}
	return r.checkStream(ctx, cat, latest, r.plans()...)
}

func (p *Poller) tableInfos(ctx context.Context) (catalog.Catalog, map[string]*catalog.Table, error) {
	cat, err := p.catalog(ctx)
	if err != nil {
		return cat, nil, err
	}
	infos, err := cat.Tables(ctx, time.Time{}, tableIDs(p.tables)...)
	return cat, infos, err
}

func (p *Poller) plans() []*plan {
	plans := make([]*plan, len(p.tables))
	for i, t := range p.tables {
		plans[i] = t.plan.Load()
	}
	return plans
}

func (r *replica) surveyTable(ctx context.Context, cat catalog.Catalog, t *table, info *catalog.Table) {
	before := r.unfit(t)
	if r.cfg.Once && isLasting(before) {
		return // the run has given up on it
	}
	pl, err := r.planFor(ctx, cat, t, info, latest)
	if err == nil && before != nil {
		// A sink that is merely away is waited for when there is something to send.
		if err = checkSink(ctx, t); isOutage(err) {
			err = nil
		}
	}
	switch {
	case err == nil:
		t.plan.Store(pl)
		r.setFitness(t, nil)
	case before != nil: // once it has been fit, its reads report what is wrong
		r.setFitness(t, err)
		t.setError(err)
		if len(r.tables) > 1 && !r.streaming() && ctx.Err() == nil {
			r.telemetry.failed(ctx, t, err)
			r.log.ErrorContext(ctx, "a table cannot be captured; the others go on", "table", t.Name, "error", err)
		}
	}
}

// checkSink asks a sink whether a table's destination is ready. A refusal is a
// problem in the sink's own words, which name the fix.
func checkSink(ctx context.Context, t *table) error {
	sink, ok := t.Sink.(Checker)
	if !ok {
		return nil
	}
	err := sink.Check(ctx, t.Name)
	if err == nil || isOutage(err) {
		return err
	}
	return &problem{what: fmt.Sprintf("the events of table %s have nowhere to go", t.Name), fix: err.Error()}
}

// unfit returns why a table is not being captured, or nil.
func (r *replica) unfit(t *table) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err, known := r.fitness[t]; known {
		return err
	}
	return errUnsurveyed
}

func (r *replica) setFitness(t *table, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fitness[t] = err
}

// anyFit returns nil if some table can be captured, and otherwise why not.
func (r *replica) anyFit() error {
	var errs []error
	for _, t := range r.tables {
		err := r.unfit(t)
		if err == nil {
			return nil
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func tableIDs(tables []*table) []string {
	ids := make([]string, len(tables))
	for i, t := range tables {
		ids[i] = t.id
	}
	return ids
}
