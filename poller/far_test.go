package poller_test

import (
	"cmp"
	"sync"
	"testing"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

// intoQueue works off rows into a queue, with a delay on every call, and counts all calls and the most rows in a commit.
func intoQueue(t testing.TB, rows, batch int, stream bool, delay time.Duration) (took time.Duration, calls, fullest int) {
	s := itemsStack(t, googleSQL)
	must(t, queuesink.Create(t.Context(), s.Admin, s.Spanner, queuesink.QueueName(items)))
	j := s.job()
	if j.Queue, j.Once, j.Lease, j.Checkpoint, j.Tables[0].PollInterval = true, true, 0, 0, 0; stream {
		j.Stream, j.Tables[0].Start = "changes", s.streamConfig(nil).Tables[0].Start
	}
	j.Tables[0].BatchSize = batch
	s.put(0, rows, 100, "a name of ordinary length")
	var mu sync.Mutex
	s.Inject(speztest.Fault{Caller: "far", Delay: delay, Match: func(c speztest.Call) bool {
		commit, _ := c.Request.(*sppb.CommitRequest)
		n := 0
		for _, m := range commit.GetMutations() {
			if w := cmp.Or(m.GetInsert(), m.GetInsertOrUpdate()); w.GetTable() == queuesink.QueueName(items) {
				n += len(w.GetValues())
			}
		}
		mu.Lock()
		defer mu.Unlock()
		calls, fullest = calls+1, max(fullest, n)
		return true
	}})
	took = benchkit.Run(t, s.EnvironFor("far"), "ours", j.String()).Wall
	q, err := queue.New(queue.Config{Client: s.Spanner, Name: queuesink.QueueName(items)})
	must(t, err)
	stats, err := q.Stats(t.Context())
	must(t, err)
	equal(t, "messages", int(stats.Pending()), rows)
	mu.Lock()
	defer mu.Unlock()
	return took, calls, fullest
}

func TestABacklogSharesCommitsIntoAQueue(t *testing.T) {
	t.Parallel()
	if _, _, fullest := intoQueue(t, 300, 5, false, 100*time.Millisecond); fullest <= 5 || fullest > 50 {
		t.Errorf("the fullest commit had %d rows, want two to ten batches of 5", fullest)
	}
}

func BenchmarkReachFarQueueSink(b *testing.B) {
	const rows = 20_000
	for _, source := range []string{"scan", "stream"} {
		near, nearCalls, _ := intoQueue(b, rows, 0, source == "stream", 0)
		far, farCalls, _ := intoQueue(b, rows, 0, source == "stream", benchkit.Delay())
		benchkit.Ratio(b, source+"-rows/s", rows/far.Seconds(), rows/near.Seconds(), benchkit.AtLeast(0.6))
		benchkit.Ratio(b, source+"-calls", float64(farCalls), float64(nearCalls), benchkit.Target{})
	}
}
