package poller_test

import (
	"fmt"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller"
)

func TestTheLatestRejectsComeFirst(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Other"))
	s.once(s.config(new(recorder), items, "Other"))
	reject := func(i int) *spanner.Mutation { // pairs of rows share a time
		return spanner.InsertMap("spez_rejects", map[string]any{
			"feed": "default", "table_name": []string{items, "other"}[i%2], "event_id": fmt.Sprint(i), "row_key": []byte{},
			"row_key_text": fmt.Sprint("Tag=", i%3), "committed_at": time.Unix(int64(i/2), 0), "reason": "too large",
		})
	}
	for i := range 7 {
		s.apply(reject(i))
	}
	feed, all := poller.Feed{State: s.Spanner}, poller.RejectFilter{All: true}
	var order []string
	for after, more := (poller.Reject{}), true; more; {
		page, err := feed.LatestRejects(t.Context(), all, after, 2)
		must(t, err)
		equal(t, "the total", page.Total, 7)
		for _, after = range page.Rejects {
			order = append(order, after.ID)
		}
		more = page.More
	}
	equal(t, "the order", order, []string{"6", "4", "5", "2", "3", "0", "1"})

	found := poller.RejectFilter{All: true, Key: "tag=0"}
	page, err := feed.LatestRejects(t.Context(), found, poller.Reject{}, 1)
	must(t, err)
	s.apply(reject(9))
	found.AsOf = page.Time
	dismissed, err := feed.Dismiss(t.Context(), found)
	must(t, err)
	equal(t, "found and dismissed", []int{page.Total, dismissed}, []int{3, 3})
}

func TestATableThatNoReplicaListsIsOmitted(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, itemsDDL(googleSQL, "Other"))
	s.once(s.config(new(recorder), items, "Other"))
	p := s.start(s.config(new(recorder), items))
	s.awaitStatus(p.Poller, "only the table that is listed is covered", func(st poller.Status) bool {
		listed := st.ByTable[items]
		return st.ByTable["Other"].Omitted && !listed.Omitted && !listed.Unmoved
	})
}
