package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest/queuetest"
)

func TestAllReturnsWhenEachChildHasEndedOrDied(t *testing.T) {
	t.Parallel()
	g := newRig(t, postgreSQL)
	var passes atomic.Int64
	var mended atomic.Bool
	parent := func(ctx context.Context, r *workflow.Run, n int) (string, error) {
		passes.Add(1)
		return fanOut(ctx, r, n)
	}
	part := func(ctx context.Context, r *workflow.Run, i int) (string, error) {
		if i == 2 && !mended.Load() {
			return "", errors.New("jammed")
		}
		return effect(ctx, r, fmt.Sprint(i))
	}
	g.start("k", 5)
	_, err := g.finish("k", parent, part)
	wantError(t, err, "1 of 5 children", "number 2: jammed")
	equal(t, "passes of the parent", passes.Load(), 2)
	equal(t, "steps", show(must(workflow.Steps(t.Context(), g.q, "k"))), "parts failed")

	mended.Store(true)
	must(g.q.Retry(t.Context(), "k"))
	equal(t, "the result", must(g.finish("k", parent, part)), "01234")
	equal(t, "effects", len(g.column("effects", "name")), 5)
}

func TestAParentWaitsForAChildThatWasRetriedMeanwhile(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	var mended atomic.Bool
	part := func(ctx context.Context, r *workflow.Run, i int) (string, error) {
		if i == 0 && !mended.Load() {
			return "", queue.Permanent(errors.New("jammed"))
		}
		return workflow.Await[string](ctx, r, "go", days)
	}
	g.start("k", 2)
	children := queuetest.UntilAsleep(t, g.q, g.worker(fanOut, part), "k")[0].Children
	equal(t, "the first child", children[0].State, "failed")
	mended.Store(true)
	must(g.q.Retry(ctx, children[0].Key))
	must(0, workflow.Signal(ctx, g.q, children[1].Key, "go", "b"))
	equal(t, "steps once the other has ended", g.untilAsleep("k", fanOut, part), "parts waiting")
	must(0, workflow.Signal(ctx, g.q, children[0].Key, "go", "a"))
	equal(t, "the result", must(g.finish("k", fanOut, part)), "ab")
}

func TestCancellingSeveralParentsAtOnce(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	keys := []string{"a", "b", "c"}
	for _, key := range keys {
		g.start(key, 2)
		g.untilAsleep(key, fanOut, saga)
	}
	equal(t, "cancelled", must(g.q.Cancel(ctx, keys...)), 3)
	equal(t, "cancelled in that commit", must(g.q.Count(ctx, queue.ListOptions{State: queue.StateCancelled})), 3)
	for _, key := range keys {
		_, err := g.finish(key, fanOut, saga)
		equal(t, "the result", err, workflow.ErrCancelled)
	}
	equal(t, "jobs left", must(g.q.Count(ctx, queue.ListOptions{})), 0)
}

// One commit has room for the children of only one parent, and a dead child is not cancelled.
func TestNoChildStartsAfterItsParentsCancellation(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	var mended atomic.Bool
	part := func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
		if !mended.Load() {
			return "", queue.Permanent(errors.New("jammed"))
		}
		return effect(ctx, r, "charge")
	}
	g.start("dead", 1)
	_, err := g.finish("dead", fanOut, part)
	wantError(t, err, "jammed")
	must(g.q.Purge(ctx, "dead"))
	must(g.q.RedriveAll(ctx))

	mended.Store(true)
	g.start("a", 2)
	g.start("b", 2)
	g.runOnly(flow, fanOut)
	must(g.q.Cancel(ctx, "a", "b"))
	g.runOnly(child, part)
	equal(t, "effects", g.effects(), "")
}

// runOnly works off the due runs of one kind.
func (g rig) runOnly(kind workflow.Kind[int, string], f body) {
	w := must(queue.NewWorker(queue.WorkerConfig{Queues: []queue.Weighted{{Queue: g.q}}, Receiver: queue.ReceiverConfig{Once: true}}))
	workflow.Handle(w, kind, queue.KindConfig{}, f)
	must(0, w.Run(g.t.Context()))
}

func jammed(context.Context, *workflow.Run, int) (string, error) {
	return "", queue.Permanent(errors.New("jammed"))
}

func TestPurgingAParentCancelsAChildThatWasRedrivenAndIsRunning(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	g.start("k", 1)
	_, err := g.finish("k", fanOut, jammed)
	wantError(t, err, "jammed")
	must(g.q.Retry(ctx, must(workflow.Steps(ctx, g.q, "k"))[0].Children[0].Key))
	g.runOnly(child, func(ctx context.Context, r *workflow.Run, _ int) (string, error) {
		must(g.q.Purge(ctx, "k"))
		return effect(ctx, r, "charge")
	})
	equal(t, "effects", g.effects(), "")
}

func TestARetriedParentFindsAChildThatFinishedJustBeforeItDied(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	g.start("k", 1)
	g.runOnly(flow, fanOut)
	g.runOnly(child, jammed)
	must(g.q.RedriveAll(ctx))
	g.runOnly(child, func(context.Context, *workflow.Run, int) (string, error) { return "done", nil })
	_, err := g.finish("k", fanOut, jammed)
	wantError(t, err, "jammed")
	must(g.q.Retry(ctx, "k"))
	equal(t, "the result", must(g.finish("k", fanOut, jammed)), "done")
}

func TestChildrenHaveTheirParentsTenant(t *testing.T) {
	t.Parallel()
	g := newRig(t, googleSQL)
	must(0, flow.Start(t.Context(), g.q, "k", 2, workflow.Tenant("acme")))
	tenant := func(_ context.Context, r *workflow.Run, _ int) (string, error) { return r.Delivery().Tenant, nil }
	equal(t, "the result", must(g.finish("k", fanOut, tenant)), "acmeacme")
}

func TestCancellingARunCancelsItsDescendants(t *testing.T) {
	t.Parallel()
	g, ctx := newRig(t, googleSQL), t.Context()
	part := func(ctx context.Context, r *workflow.Run, i int) (string, error) {
		if i == 1 && strings.Count(r.Key(), "@") == 1 {
			return fanOut(ctx, r, 2)
		}
		return saga(ctx, r, i)
	}
	g.start("k", 3)
	children := queuetest.UntilAsleep(t, g.q, g.worker(fanOut, part), "k")[0].Children
	must(g.q.Cancel(ctx, children[0].Key))
	equal(t, "what its parent knows", must(workflow.Steps(ctx, g.q, "k"))[0].Children[0].Error, "it was cancelled")

	must(g.q.Cancel(ctx, "k"))
	_, err := flow.Result(ctx, g.q, "k")
	equal(t, "the result", err, workflow.ErrCancelled)
	equal(t, "a child", must(g.q.Get(ctx, children[2].Key)).State, queue.StateCancelled)
	g.untilAsleep(children[1].Key, fanOut, part)
	equal(t, "jobs left", must(g.q.Count(ctx, queue.ListOptions{})), 0)
	equal(t, "cancelled", must(g.q.Count(ctx, queue.ListOptions{State: queue.StateCancelled})), 6)
}
