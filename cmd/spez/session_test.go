package main

import (
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/speztest"
)

func TestAFeedOutlivesItsSpannerSessions(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	var known sync.Map // by session, the era in which it was first used
	var era atomic.Int64
	s.stack.Inject(speztest.Fault{
		Caller: "replica", Err: status.Error(codes.NotFound, "Session not found"),
		Match: func(c speztest.Call) bool {
			req, ok := c.Request.(interface{ GetSession() string })
			if !ok {
				return false
			}
			born, _ := known.LoadOrStore(req.GetSession(), era.Load())
			return born != era.Load()
		},
	})
	replica := s.with(s.stack.EnvironFor("replica")...).start("run")
	for id := 1; id <= 3; id++ {
		s.paint("Paints", id, id)
		s.ok("wait")
		era.Add(1)
	}
	wantNone(t, replica.stop().stderr.String(), "spez setup")
	s.expect(1, 2, 3)
}
