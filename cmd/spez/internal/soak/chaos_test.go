package soak

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

var errUnavailable = status.Error(codes.Unavailable, "the soak's fault")

// member is a place that one process after another fills.
type member struct {
	*proctest.Process
	kind, name string
	// elder is never killed, so that a leak has time to show.
	elder bool
	// dead is set while the place is empty on purpose.
	dead bool
	// mend ends the present abuse, if any, at next. Otherwise the next begins then.
	mend func()
	next time.Time
}

type chaos struct {
	*soak
	random  *rand.Rand
	members []*member
	lives   uint64
	tally   map[string]int
}

func newChaos(s *soak) *chaos {
	return &chaos{soak: s, random: rand.New(rand.NewPCG(*seed, 1<<32)), tally: map[string]int{}}
}

func (c *chaos) add(kind string, n int) {
	for i := range n {
		m := &member{kind: kind, name: fmt.Sprint(kind, i), elder: i == 0}
		c.members = append(c.members, m)
		c.spawn(m)
	}
}

func (c *chaos) spawn(m *member) {
	c.lives++
	args, _ := json.Marshal(orders{c.Project, c.Spanner.DatabaseName(), *seed, c.lives, lease, *load, c.outside.addresses}) // strings and numbers
	m.Process, m.dead = proctest.StartChild(c.t, c.EnvironFor(m.name), m.kind, string(args)), false
}

// run abuses each member in its own rhythm, so that abuses overlap.
func (c *chaos) run(d time.Duration) {
	// By turns alone, a short run can end with no fault on a given path. So all the
	// while one delivery in twenty fails, and another loses its reply.
	sometimes := func(call speztest.Call) bool { return call.Caller != "" && delivers(call) && rand.IntN(20) == 0 }
	defer c.Inject(speztest.Fault{Match: sometimes, Err: errUnavailable})()
	defer c.Inject(speztest.Fault{Match: sometimes, DropReply: true})()
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
		c.checkAlive()
		for _, m := range c.members {
			switch {
			case time.Now().Before(m.next):
			case m.mend != nil:
				m.mend()
				m.mend, m.next = nil, c.within(3*lease)
			default:
				m.mend, m.next = c.abuse(m), c.within(2*lease)
			}
		}
	}
}

func (c *chaos) within(d time.Duration) time.Time {
	return time.Now().Add(time.Duration(c.random.Int64N(int64(d))))
}

func (c *chaos) abuse(m *member) (mend func()) {
	switch n := c.random.IntN(10); {
	case n < 2 && !m.elder:
		// The worst time to die is with work taken on and not yet stored.
		c.tally["kill"]++
		release := c.Inject(speztest.Fault{Caller: m.name, Match: stores, Stall: true, Err: errUnavailable})
		return func() {
			m.Kill()
			release()
			c.spawn(m)
		}
	case n < 3 && !m.elder:
		c.tally["kill"]++
		m.Kill()
	case n < 4 && !m.elder:
		c.tally["stop"]++
		c.terminate(m)
	case n < 6:
		c.tally["freeze"]++
		m.Freeze()
		return m.Thaw
	default:
		return c.Inject(c.fault(m))
	}
	m.dead = true
	return func() { c.spawn(m) }
}

// fault disturbs all, or every second or third, of a member's calls.
func (c *chaos) fault(m *member) speztest.Fault {
	share := 1 + c.random.IntN(3)
	f := speztest.Fault{Caller: m.name, Match: func(speztest.Call) bool { return rand.IntN(share) == 0 }}
	failures := []codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.Aborted, codes.Internal, codes.ResourceExhausted}
	err := status.Error(failures[c.random.IntN(len(failures))], "the soak's fault")
	// Half of the faults spare all but the calls that deliver, which a process
	// that cannot even read would never get to.
	if c.random.IntN(2) == 0 {
		f.Match = func(call speztest.Call) bool { return delivers(call) && rand.IntN(share) == 0 }
	}
	kind := []string{"fail", "drop reply", "drop reply", "delay", "stall", "break stream"}[c.random.IntN(6)]
	switch c.tally[kind]++; kind {
	case "fail":
		f.Err = err
	case "drop reply":
		f.DropReply = true
	case "delay":
		f.Delay = time.Duration(c.random.Int64N(int64(lease)))
	case "stall":
		f.Stall = true
	case "break stream":
		f.After, f.Err = 1+c.random.IntN(3), err
	}
	return f
}

func stores(call speztest.Call) bool {
	return slices.Contains([]string{"Commit", "Publish", "WriteObject"}, call.Method)
}

func delivers(call speztest.Call) bool { return stores(call) || call.Method == "Acknowledge" }

// calm ends all abuse.
func (c *chaos) calm() {
	for _, m := range c.members {
		if m.mend != nil {
			m.mend()
			m.mend = nil
		}
	}
}

// checkAlive fails if a process has given up: all must outlast any outage.
func (c *chaos) checkAlive() {
	for _, m := range c.members {
		select {
		case <-m.Done():
			if !m.dead {
				c.t.Fatalf("%s ended by itself:\n%s", m.name, m.lastWords())
			}
		default:
		}
	}
}

// explainFailure logs where the feeds stand and what the pollers last said,
// which tells a stuck unit from an emulator that cannot keep up.
func (c *chaos) explainFailure() {
	if !c.t.Failed() {
		return
	}
	for _, f := range feeds {
		status := c.status(f)
		for _, u := range status.Units {
			c.t.Logf("%s: %s is %s behind, with owner %q", f.name, u.Unit, u.Lag.Round(time.Second), u.Owner)
		}
	}
	for _, m := range c.members {
		if m.kind == "poller" {
			c.t.Logf("%s last said:\n%s", m.name, m.lastWords())
		}
	}
}

func (m *member) lastWords() string { return m.Stderr()[max(0, len(m.Stderr())-2000):] }

func (c *chaos) terminate(m *member) {
	m.Await("level") // until then it has no handler for the signal
	if code := m.Stop(); code != 0 {
		c.t.Errorf("%s ended with code %d at SIGTERM:\n%s", m.name, code, m.lastWords())
	}
	m.dead = true
}

func (c *chaos) stop(kinds ...string) {
	for _, m := range c.members {
		if slices.Contains(kinds, m.kind) {
			c.terminate(m)
		}
	}
}

// checkLevels compares the elders' last quarter with their second, by when the
// caches and connections are warm.
func (c *chaos) checkLevels() {
	const spareGoroutines, spareBytes = 60, 4 << 20
	for _, m := range c.members {
		if !m.elder {
			continue
		}
		var goroutines, bytes []int
		for line := range strings.Lines(m.Stdout()) {
			var g, b int
			_, err := fmt.Sscanf(line, levelFormat, &g, &b)
			c.must(err)
			goroutines, bytes = append(goroutines, g), append(bytes, b)
		}
		g0, g1, b0, b1 := quarter(goroutines, 1), quarter(goroutines, 3), quarter(bytes, 1), quarter(bytes, 3)
		report := c.t.Logf
		verdict := "level"
		if g1 > g0+spareGoroutines || b1 > b0+spareBytes {
			report, verdict = c.t.Errorf, "leak"
		}
		report("%s: %s went from %d to %d goroutines, and from %d to %d KiB of heap", verdict, m.name, g0, g1, b0>>10, b1>>10)
	}
}

// quarter returns the median of the nth quarter of some samples, counted from 0.
func quarter(samples []int, n int) int {
	part := slices.Sorted(slices.Values(samples[len(samples)*n/4 : (len(samples)*(n+1)+3)/4]))
	return part[len(part)/2]
}
