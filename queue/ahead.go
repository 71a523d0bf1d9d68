package queue

import (
	"context"
	"slices"
	"sync"
)

// While claims follow one another with no pause, each looks for the next one's candidates while its
// own transaction is on its way. That takes one of three round trips off their path, at no extra call.

// candidates returns due messages, and the limit that they were found under.
func (r *Receiver) candidates(ctx context.Context, b budget) (found []*row, limit int, err error) {
	found, r.scanner.ahead, limit = r.scanner.ahead, nil, max(b.messages, minScan, r.parkedLast*2)
	if b.backToBack && 2*len(found) >= limit {
		return found, len(found), nil
	}
	found, err = r.look(ctx, limit)
	return found, limit, err
}

// executeAndLook is [Receiver.execute], with a look for up to limit further candidates beside it.
func (r *Receiver) executeAndLook(ctx context.Context, pl plan, limit int) (*claimTxn, error) {
	planned := map[string]bool{}
	for _, m := range slices.Concat(pl.runs...) {
		planned[m.key] = true
	}
	var found []*row
	var looking sync.WaitGroup
	looking.Go(func() { found, _ = r.look(ctx, limit) }) // if it fails, the next claim looks for itself
	c, err := r.execute(ctx, pl)
	if looking.Wait(); err == nil && !c.contended {
		// A scan goes on at the next shard, so few are the same.
		r.scanner.ahead = slices.DeleteFunc(found, func(m *row) bool { return planned[m.key] })
	}
	return c, err
}
