package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
	"github.com/spez/spez/speztest"
)

// program returns the operations of the workflow with a number. Those below 100 may have children.
func program(n int) (ops []string) {
	random := rand.New(rand.NewPCG(uint64(n), 1))
	kinds := []string{"step", "tx", "tx", "fail", "sleep", "silence", "signal", "sql", "overtaking", "all"}
	if n >= 100 {
		kinds = kinds[:len(kinds)-1]
	}
	for i := range 2 + random.IntN(4) {
		ops = append(ops, fmt.Sprint(kinds[random.IntN(len(kinds))], " ", i))
	}
	return ops
}

func childrenOf(n int) []int { return []int{100 + n, 200 + n} }

// expected returns what a program gives, and how many effects it has.
func expected(n int) (result string, effects int) {
	for _, op := range program(n) {
		switch kind, _, _ := strings.Cut(op, " "); kind {
		case "tx":
			result, effects = result+op, effects+1
		case "step", "signal", "sql", "overtaking":
			result += op
		case "fail", "silence":
			result += "!"
		case "all":
			for _, c := range childrenOf(n) {
				theirs, more := expected(c)
				result, effects = result+theirs, effects+more
			}
		}
	}
	return result, effects
}

type mishap int

const (
	none mishap = iota
	killedBefore
	killedAfter
	lostReply
	frozen
	mishaps
)

// model is one worker at a time, each of whose commits meets a mishap before it gets through.
type model struct {
	rig
	receiver *queue.Receiver

	mu     sync.Mutex
	random *rand.Rand
	// at is the run and the operation that is under way, and next what will befall its commit.
	at       [2]string
	next     mishap
	killed   bool
	suffered map[[2]string]int
	seen     [mishaps]int
	keys     map[[2]string]string
	// waits has what each sleeping run waits for.
	waits map[string]string
}

func (m *model) locked(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

// approach picks the next commit's mishap. An operation makes at most two kinds of commit.
func (m *model) approach(run, op string) {
	m.locked(func() {
		if m.at, m.next = [2]string{run, op}, none; m.suffered[m.at] < 2 {
			m.next = 1 + mishap(m.random.IntN(int(mishaps-1)))
		}
	})
}

// strikes reports whether one of some mishaps is next, and has it happen.
func (m *model) strikes(some ...mishap) (struck bool) {
	m.locked(func() {
		if struck = slices.Contains(some, m.next); struck {
			m.suffered[m.at]++
			m.seen[m.next]++
			m.killed, m.next = m.next == killedBefore || m.next == killedAfter, none
		}
	})
	return struck
}

func (m *model) injectFaults() {
	ofWorker := func(c speztest.Call) bool {
		tag := c.Request.(*spannerpb.CommitRequest).GetRequestOptions().GetTransactionTag()
		return tag == "spez-queue-step" || tag == "spez-queue-settle"
	}
	m.Inject(speztest.Fault{Method: "Commit", Err: status.Error(codes.Canceled, "killed"), Match: func(c speztest.Call) bool {
		return ofWorker(c) && m.strikes(killedBefore)
	}})
	m.Inject(speztest.Fault{Method: "Commit", DropReply: true, Match: func(c speztest.Call) bool {
		return ofWorker(c) && m.strikes(killedAfter, lostReply)
	}})
	m.Inject(speztest.Fault{Method: "StreamingRead", Match: func(c speztest.Call) bool {
		if c.Request.(*spannerpb.ReadRequest).GetRequestOptions().GetRequestTag() == "spez-queue-fence" && m.strikes(frozen) {
			var run string
			m.locked(func() { run = m.at[0] })
			m.lapse(run)
			m.work()
			m.locked(func() { m.next, m.killed = none, false })
		}
		return false
	}})
}

// lapse ends the lease on a run, as time would.
func (m *model) lapse(run string) {
	must(m.Spanner.ReadWriteTransaction(m.t.Context(), func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		_, err := tx.Update(ctx, spanner.Statement{
			SQL:    "UPDATE jobs SET due_at = CURRENT_TIMESTAMP() WHERE message_key = @run AND state = 'claimed'",
			Params: map[string]any{"run": run},
		})
		return err
	}))
}

func (m *model) body(ctx context.Context, r *workflow.Run, n int) (result string, _ error) {
	for _, op := range program(n) {
		m.approach(r.Key(), op)
		got, err := m.do(ctx, r, n, op)
		if errors.As(err, new(*workflow.StepError)) || errors.Is(err, workflow.ErrTimeout) {
			got, err = "!", nil
		}
		if result += got; err != nil {
			m.locked(func() { m.waits[r.Key()] = op })
			return "", err
		}
	}
	m.approach(r.Key(), "end")
	return result, nil
}

func (m *model) do(ctx context.Context, r *workflow.Run, n int, op string) (string, error) {
	switch kind, _, _ := strings.Cut(op, " "); kind {
	case "tx":
		return effect(ctx, r, op)
	case "step", "fail":
		return workflow.Step(ctx, r, op, func(_ context.Context, key string) (string, error) {
			m.locked(func() {
				if earlier, ok := m.keys[[2]string{r.Key(), op}]; ok && earlier != key {
					m.t.Errorf("%s of %s has had two keys", op, r.Key())
				}
				m.keys[[2]string{r.Key(), op}] = key
			})
			if kind == "fail" {
				return "", queue.Permanent(errors.New("no"))
			}
			return op, nil
		})
	case "sleep":
		return "", workflow.Sleep(ctx, r, op, days)
	case "all":
		results, err := workflow.All(ctx, r, op, flow, childrenOf(n))
		return strings.Join(results, ""), err
	case "overtaking": // its signal comes after the pass has read the steps, and before it sleeps
		must(0, workflow.Signal(ctx, m.q, r.Key(), op, op))
	}
	return workflow.Await[string](ctx, r, op, days)
}

// work takes one run through one pass, and reports whether any was due.
func (m *model) work() bool {
	ctx := m.t.Context()
	ds := must(m.receiver.Claim(ctx, 1))
	if len(ds) == 0 {
		return false
	}
	d := ds[0]
	err := workflow.Handler(m.body)(ctx, d, must(queue.Kind[int]{}.Decode(d.Payload)))
	var killed bool
	m.locked(func() { killed = m.killed })
	// A settlement that fails, or finds the claim lost, leaves the run to its lease.
	if !killed && err == nil {
		_ = m.receiver.Ack(ctx, d)
	} else if !killed {
		_ = m.receiver.Nack(ctx, err, d)
	}
	m.locked(func() { m.next, m.killed = none, false })
	m.lapse(d.Key)
	return true
}

// letTimePass ends the waits of the sleeping runs. It wakes no run that another part should.
func (m *model) letTimePass() {
	ctx := m.t.Context()
	var waits map[string]string
	m.locked(func() { waits, m.waits = m.waits, map[string]string{} })
	for run, op := range waits {
		switch kind, _, _ := strings.Cut(op, " "); kind {
		case "signal":
			must(0, workflow.Signal(ctx, m.q, run, op, op))
		case "sql":
			m.signalBySQL(googleSQL, run, op, fmt.Sprintf("%q", op))
		case "sleep", "silence":
			if steps := show(must(workflow.Steps(ctx, m.q, run))); strings.HasSuffix(steps, op+" waiting") {
				must(workflow.Hurry(ctx, m.q, run))
			}
		}
	}
}

func testModel(t *testing.T, first, runs int) {
	t.Parallel()
	m := &model{
		rig: newRig(t, googleSQL), random: rand.New(rand.NewPCG(uint64(first), 2)),
		suffered: map[[2]string]int{}, keys: map[[2]string]string{}, waits: map[string]string{},
	}
	m.receiver = must(m.q.NewReceiver(queue.ReceiverConfig{
		LeaseDuration: time.Hour, MaxAttempts: queue.Unlimited, MinBackoff: time.Millisecond, MaxBackoff: time.Millisecond,
	}))
	for n := first; n < first+runs; n++ {
		m.start(fmt.Sprint(n), n)
	}
	m.injectFaults()
	proctest.Eventually(t, "no run is left asleep", func() bool {
		for m.work() {
		}
		m.letTimePass()
		return must(m.q.Count(t.Context(), queue.ListOptions{})) == 0
	})
	effects := 0
	for n := first; n < first+runs; n++ {
		want, its := expected(n)
		equal(t, fmt.Sprint("the result of ", program(n)), must(flow.Result(t.Context(), m.q, fmt.Sprint(n))), want)
		effects += its
	}
	committed := m.column("effects", "name")
	equal(t, "effects, and distinct ones", fmt.Sprint(len(committed), len(slices.Compact(committed))), fmt.Sprint(effects, effects))
	distinct := map[string]bool{}
	for _, key := range m.keys {
		distinct[key] = true
	}
	equal(t, "distinct keys", len(distinct), len(m.keys))
	equal(t, fmt.Sprint("a mishap is missing from ", m.seen), slices.Contains(m.seen[1:], 0), false)
}

func TestRandomWorkflowsWithAMishapAtEveryCommit(t *testing.T) { testModel(t, 0, 5) }

func TestLongRandomWorkflowsWithAMishapAtEveryCommit(t *testing.T) {
	proctest.Long(t)
	testModel(t, 5, 15)
}
