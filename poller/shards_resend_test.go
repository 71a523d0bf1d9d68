package poller_test

import (
	"context"
	"sync"
	"testing"

	"github.com/spez/spez/poller"
)

func TestAResendOfAShardedTableNeverFollowsANewerVersion(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "CREATE INDEX by_id ON "+items+" (ID, Timestamp)")
	rec, held, release := &recorder{}, make(chan struct{}), make(chan struct{})
	cfg := s.config(rec)
	cfg.Tables[0].ShardIndex = "by_id"
	s.put(0, 2, 2, "old")
	s.once(cfg)
	s.once(cfg)
	shards := func(status poller.Status) int { return len(unitNames(status, poller.KindShard)) }
	equal(t, "shards", shards(s.status(s.poller(cfg))), 2)

	_, err := s.poller(cfg).Feed().ResendWhere(t.Context(), items, "ID = 0")
	must(t, err)
	hold := sync.OnceFunc(func() { close(held); <-release })
	rec.before = func(context.Context, poller.Batch) error { hold(); return nil }
	p := s.start(cfg)
	<-held
	sending := shards(s.status(p.Poller))
	last := s.apply(item(items, 0, "new"))
	close(release)
	equal(t, "shards that could overtake the resend", sending, 0)
	must(t, p.Wait(t.Context(), last))
	equal(t, "names", column(rec.all(), "Name"), []string{"old", "old", "old", "new"})
	s.awaitStatus(p.Poller, "the shards are back", func(status poller.Status) bool { return shards(status) == 2 })
}
