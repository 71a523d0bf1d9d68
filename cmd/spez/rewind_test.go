package main

import (
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

func TestRewindUnderTwoLiveReplicas(t *testing.T) {
	t.Parallel()
	s := newShop(t, strings.Replace(paintsDDL, "Paints", "Inks", 1))
	s.cli = s.with("SPEZ_TABLE_NAME=Paints,Inks", "SPEZ_TOPIC=Paints")
	s.setUp()
	to := s.paint("Paints", 1, 2)
	s.paint("Paints", 3, 4)
	last := s.paint("Inks", 9, 9)
	a := s.with(s.stack.EnvironFor("replica")...).start("run", "--replica-name", "a")
	b := s.with(s.stack.EnvironFor("replica")...).start("run", "--replica-name", "b")
	caughtUp := func(since time.Time) {
		t.Helper()
		proctest.Eventually(t, "each replica has a table and is past the writes", func() bool {
			st := s.status()
			return len(st.Replicas) == 2 && st.Replicas[0].Units == 1 && st.Replicas[1].Units == 1 &&
				st.Tables[0].Position.After(since) && st.Tables[1].Position.After(since)
		})
	}
	caughtUp(last)
	s.expect(1, 2, 3, 4, 9)

	// Hold the replicas' transactions at their start, so that the checkpoints which
	// they made before the rewind reach Spanner after it.
	held := make(chan struct{}, 1)
	release := s.stack.Inject(speztest.Fault{Caller: "replica", Stall: true, Match: func(c speztest.Call) bool {
		r, ok := c.Request.(interface {
			GetTransaction() *spannerpb.TransactionSelector
		})
		begins := c.Method == "BeginTransaction" || ok && r.GetTransaction().GetBegin().GetReadWrite() != nil
		if begins {
			select {
			case held <- struct{}{}:
			default:
			}
		}
		return begins
	}})
	proctest.Eventually(t, "a checkpoint is held", func() bool { return len(held) > 0 })
	out := s.ok("rewind", "--to", stamp(to), "--table", "Paints")
	release()
	wantAll(t, out, "Paints: moved from ", " to "+stamp(to)+"; what follows is sent again")
	wantNone(t, out, "Inks")

	s.awaitMessages(7)
	caughtUp(s.status().Time)
	a.stop()
	b.stop()
	s.expect(1, 2, 3, 3, 4, 4, 9)
}

func TestRewindForwardSkips(t *testing.T) {
	t.Parallel()
	s := newShop(t).setUp()
	s.paint("Paints", 1, 1)
	s.ok("run", "--once")
	s.paint("Paints", 2, 2)
	wantAll(t, s.ok("rewind", "--to", "now"), "is skipped")
	s.paint("Paints", 3, 3)
	s.ok("run", "--once")
	s.expect(1, 3)

	s.fails(1, "rewind", "--to", "2999-01-01").says("future")
	s.fails(1, "rewind", "--to", "-2h", "--table", "Absent").says("Absent")
	s.ok("rewind", "--to", "-2h")
	s.ok("run", "--once")
	s.expect(1, 1, 2, 3, 3)
}
