package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

var errAway = status.Error(codes.Unavailable, "gone fishing")

// pod is a replica of a feed into the queue events, and a receiver of that queue.
type pod struct {
	name              string
	replica, receiver *process
}

func (p pod) stop() {
	p.replica.stop()
	p.receiver.stop()
}

// roll replaces two pods of the first release by two of today's, one at a time, while rows are
// written. Today's setup runs in the middle, and a pod of the first release starts after it.
// A queue promises each change exactly once, so nothing may be missing and nothing repeated.
func (u *upgrade) roll(stream bool) {
	t := u.t
	u.cli = u.with("SPEZ_TABLE_NAME=Paints,Tins", "SPEZ_FORMAT=plain", "SPEZ_PUBLISH_TO_PUBSUB=false", "SPEZ_QUEUE=events")
	if stream {
		u.cli = u.with("SPEZ_CHANGE_STREAM=changes")
	}
	u.old().ok("setup")

	// Write n has the color n. A scan sees only a row's last version, so for it each write has a row of its own.
	var written atomic.Int64
	writing, stopWriting := context.WithCancel(t.Context())
	var writer errgroup.Group
	t.Cleanup(func() { _ = writer.Wait() })
	writer.Go(func() error {
		for n, tick := 0, time.Tick(100*time.Millisecond); writing.Err() == nil; n++ {
			id := n
			if stream {
				id %= 14
			}
			if _, err := u.stack.Spanner.Apply(t.Context(), []*spanner.Mutation{recolor([]string{"Paints", "Tins"}[n%2], id, strconv.Itoa(n))}); err != nil {
				return err
			}
			written.Add(1)
			<-tick
		}
		return nil
	})

	var all []pod
	start := func(c cli, name string) pod {
		p := pod{name, c.with(u.stack.EnvironFor(name)...).start("run", "--replica-name", name), c.start("queue", "receive", "events")}
		all = append(all, p)
		return p
	}
	received := func(pods ...pod) (n int) {
		for _, p := range pods {
			n += strings.Count(p.receiver.stdout.String(), "\n")
		}
		return n
	}
	awaitUnit := func(p pod) {
		t.Helper()
		proctest.Eventually(t, p.name+" owns a unit", func() bool {
			return slices.ContainsFunc(u.status().Units, func(unit admin.Unit) bool { return strings.HasPrefix(unit.Owner, p.name) })
		})
	}
	// flows waits until each pod has received more, and all that was written by then has come through.
	flows := func(pods ...pod) {
		t.Helper()
		for _, p := range pods {
			before := received(p)
			proctest.Eventually(t, p.name+" receives", func() bool { return received(p) > before })
		}
		goal := int(written.Load()) + 5
		proctest.Eventually(t, "rows flow", func() bool { return received(all...) >= goal })
	}
	// Replicas of two releases do not balance their work: a free unit goes to whichever
	// comes first. So replace keeps the pod that stays from committing meanwhile.
	replace := func(leaving, staying pod, c cli, name string) pod {
		t.Helper()
		p := start(c, name)
		release := u.stack.Inject(speztest.Fault{Caller: staying.name, Method: "Commit", Err: errAway})
		leaving.stop()
		awaitUnit(p)
		release()
		flows(staying, p)
		return p
	}

	old1, old2 := start(u.old(), "old-1"), start(u.old(), "old-2")
	awaitUnit(old1)
	awaitUnit(old2)
	flows(old1, old2)
	new1 := replace(old1, old2, u.cli, "new-1")
	u.ok("setup")
	u.ok("queue", "create", "events")
	flows(old2, new1)
	// The first release knows no pause, and takes over the whole feed.
	u.fails(1, "feeds", "pause").says("replica old-2", "may go on sending")
	flows(old2, new1)
	u.ok("feeds", "resume")
	old3 := replace(old2, new1, u.old(), "old-3")
	u.old().ok("setup")
	wantAll(t, u.old().ok("status"), "new-1", "old-3")
	for _, c := range []cli{u.old(), u.cli} {
		c.input(`{"payload": "by hand"}`).ok("queue", "send", "events")
	}
	new2 := replace(old3, new1, u.cli, "new-2")

	if stopWriting(); writer.Wait() != nil {
		t.Fatal(writer.Wait())
	}
	u.ok("wait", "--timeout", "1m")
	proctest.Eventually(t, "the queue is empty", func() bool {
		return strings.Contains(u.ok("queue", "stats", "events", "--json"), `"due":0,"delayed":0,"blocked":0,"in_flight":0,"dead":0`)
	})
	new1.stop()
	new2.stop()

	times := map[string]int{}
	for _, p := range all {
		last := map[string]int{}
		for _, m := range parseLines(t, p.receiver.stdout.String()) {
			if m.Attributes[event.AttrID] == "" {
				times[m.Payload]++
				continue
			}
			row := parseRow(t, m.Payload)
			n, _ := strconv.Atoi(row.Color)
			if times[row.Color]++; n < last[m.Group] {
				t.Errorf("%s got write %d after write %d to the same row", p.name, n, last[m.Group])
			}
			last[m.Group] = n
		}
	}
	for n := range written.Load() {
		if got := times[fmt.Sprint(n)]; got != 1 {
			t.Errorf("write %d of %d arrived %d times", n, written.Load(), got)
		}
	}
	if times["by hand"] != 2 || len(times) != int(written.Load())+1 {
		t.Errorf("%d of 2 messages sent by hand arrived, and %d distinct ones for %d writes", times["by hand"], len(times), written.Load())
	}
	if s := u.status(); len(s.Gaps)+len(s.Rejects) > 0 {
		t.Errorf("gaps %v, rejects %v", s.Gaps, s.Rejects)
	}
}
