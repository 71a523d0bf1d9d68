package poller_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func TestLongAPartitionWhoseEndComesLateIsFinished(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	lineage := &speztest.Lineage{Seed: 2, Partitions: 4, Every: 1, LateEnds: true}
	s := newStack(t, speztest.Config{Lineage: lineage}, itemsDDL(googleSQL, items), createMutableStream(googleSQL, "NEW_ROW"))
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	cfg.LeaseDuration = 200 * time.Millisecond // a query lasts for a multiple of it
	var taken sync.Map
	cfg.OnTake = func(u poller.Unit) { taken.Store(u.Name, true) }
	for n := range 10 {
		s.put(0, 8, 8, fmt.Sprint(n))
	}
	s.once(cfg)
	s.put(0, 8, 8, "last")
	s.once(cfg)
	live := unitNames(s.status(s.poller(cfg)), poller.KindPartition)
	ended := false
	for name := range taken.Range {
		ended = ended || name != "" && !slices.Contains(live, name.(string))
	}
	equal(t, "whether a partition has ended", ended, true)
	equal(t, "rows", fold(t, rec.all()), s.names())
}

// Were a record sent before the rest of its transaction is known, a second change to its row could not mark it.
func TestATransactionThatNeedsReadsIsNotSentInPartWhenItsQueryBreaks(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "ALTER TABLE "+items+" ADD COLUMN loud STRING(MAX) AS (UPPER(Name)) STORED",
		createStream(googleSQL, "changes", items, "NEW_ROW"))
	const rows = 200 // inserts and updates in turn make a record each, and more than one message holds
	var writes, existing []*spanner.Mutation
	for id := range rows {
		if writes = append(writes, item(items, id, "a")); id%2 == 0 {
			existing = append(existing, writes[id])
		}
	}
	s.apply(existing...)
	rec := &recorder{}
	cfg := s.streamConfig(rec)
	cfg.Tables[0].IncludeColumns = []string{"Name", "loud"}
	s.apply(writes...)
	mend := s.Inject(speztest.Fault{After: 1, Err: status.Error(codes.Aborted, "broken"), Match: func(c speztest.Call) bool {
		query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		return tagged("spez-stream")(c) && query.Params.Fields["p3"].GetStringValue() != ""
	}})
	queries := s.counter(tagged("spez-stream"))
	p := s.start(cfg)
	awaitMore(t, queries, 12)
	p.stop()
	equal(t, "events of a part of the transaction", rec.len(), 0)
	mend()
	s.once(cfg)
	exactlyOnce(t, rec.all(), rows)
}
