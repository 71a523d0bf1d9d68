package poller_test

import (
	"sync/atomic"
	"testing"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

// intoQueue works off rows into a queue, with a delay on every call, and counts all calls and the commits that send.
func intoQueue(t testing.TB, rows int, stream bool, delay time.Duration) (took time.Duration, calls, commits int) {
	s := itemsStack(t, googleSQL)
	must(t, queuesink.Create(t.Context(), s.Admin, s.Spanner, queuesink.QueueName(items)))
	j := s.job()
	if j.Queue, j.Once, j.Lease, j.Checkpoint, j.Tables[0].PollInterval = true, true, 0, 0, 0; stream {
		j.Stream, j.Tables[0].Start = "changes", s.streamConfig(nil).Tables[0].Start
	}
	s.put(0, rows, 100, "a name of ordinary length")
	var all, sends atomic.Int64
	s.Inject(speztest.Fault{Caller: "far", Delay: delay, Match: func(c speztest.Call) bool {
		req, _ := c.Request.(interface{ GetRequestOptions() *sppb.RequestOptions })
		if all.Add(1); req != nil && req.GetRequestOptions().GetTransactionTag() == "spez-send" && c.Method == "Commit" {
			sends.Add(1)
		}
		return true
	}})
	took = benchkit.Run(t, s.EnvironFor("far"), "ours", j.String()).Wall
	q, err := queue.New(queue.Config{Client: s.Spanner, Name: queuesink.QueueName(items)})
	must(t, err)
	stats, err := q.Stats(t.Context())
	must(t, err)
	equal(t, "messages", int(stats.Pending()), rows)
	return took, int(all.Load()), int(sends.Load())
}

func TestABacklogSharesCommitsIntoAQueue(t *testing.T) {
	t.Parallel()
	if _, _, commits := intoQueue(t, 3000, false, 50*time.Millisecond); commits >= 3000/200 {
		t.Errorf("%d commits, which is one for each batch of 200", commits)
	}
}

func BenchmarkReachFarQueueSink(b *testing.B) {
	const rows = 20_000
	for _, source := range []string{"scan", "stream"} {
		near, nearCalls, _ := intoQueue(b, rows, source == "stream", 0)
		far, farCalls, _ := intoQueue(b, rows, source == "stream", benchkit.Delay())
		benchkit.Ratio(b, source+"-rows/s", rows/far.Seconds(), rows/near.Seconds(), benchkit.AtLeast(0.6))
		benchkit.Ratio(b, source+"-calls", float64(farCalls), float64(nearCalls), benchkit.Target{})
	}
}
