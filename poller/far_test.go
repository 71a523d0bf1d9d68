package poller_test

import (
	"cmp"
	"sync"
	"testing"
	"time"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
)

func TestLongABacklogSharesCommitsIntoAQueue(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL)
	must(t, queuesink.Create(t.Context(), s.Admin, s.Spanner, queuesink.QueueName(items)))
	j := s.job()
	j.Queue, j.Once, j.Lease, j.Checkpoint, j.Tables[0].BatchSize = true, true, 0, 0, 5
	s.put(0, 300, 100, "a name of ordinary length")
	var mu sync.Mutex
	var fullest int
	s.Inject(speztest.Fault{Caller: "far", Delay: 100 * time.Millisecond, Match: func(c speztest.Call) bool {
		commit, _ := c.Request.(*sppb.CommitRequest)
		n := 0
		for _, m := range commit.GetMutations() {
			if w := cmp.Or(m.GetInsert(), m.GetInsertOrUpdate()); w.GetTable() == queuesink.QueueName(items) {
				n += len(w.GetValues())
			}
		}
		mu.Lock()
		defer mu.Unlock()
		fullest = max(fullest, n)
		return true
	}})
	equal(t, "the exit code", s.spawn("far", j).Wait(), 0)
	q, err := queue.New(queue.Config{Client: s.Spanner, Name: queuesink.QueueName(items)})
	must(t, err)
	stats, err := q.Stats(t.Context())
	must(t, err)
	equal(t, "messages", stats.Pending(), 300)
	mu.Lock()
	defer mu.Unlock()
	if fullest <= 5 || fullest > 50 {
		t.Errorf("the fullest commit had %d rows, want two to ten batches of 5", fullest)
	}
}
