package main

import (
	"bytes"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/speztest"
	"github.com/spez/spez/speztest/queuetest"
)

// The command works off 10,000 messages, with a delay on every call and with none. The time is the whole command's,
// its start included.
func BenchmarkReachFarQueueReceive(b *testing.B) {
	const n = 10_000
	receive := func(delay time.Duration) (rate, calls float64) {
		env := speztest.New(b, speztest.Config{})
		q := queuetest.New(b, env, "jobs")
		for range n / 100 {
			check(b, q.Send(b.Context(), slices.Repeat([]queue.Message{{Payload: bytes.Repeat([]byte("x"), 200)}}, 100)...))
		}
		var made atomic.Int64
		env.Inject(speztest.Fault{Delay: delay, Match: func(speztest.Call) bool { return made.Add(1) > 0 }})
		self, _ := os.Executable()
		cmd := exec.CommandContext(b.Context(), self, "queue", "receive", "jobs", "--once", "--instance-name", env.Instance, "--db-name", env.Database)
		cmd.Dir, cmd.Env = b.TempDir(), append(env.Environ(), asCommand+"=1")
		began := time.Now()
		if out, err := cmd.Output(); err != nil || bytes.Count(out, []byte("\n")) != n {
			b.Fatalf("%d lines, %v", bytes.Count(out, []byte("\n")), err)
		}
		return n / time.Since(began).Seconds(), float64(made.Load()) / n
	}
	near, nearCalls := receive(0)
	far, farCalls := receive(benchkit.Delay())
	benchkit.Ratio(b, "messages/s", far, near, benchkit.AtLeast(0.6))
	benchkit.Ratio(b, "calls/message", farCalls, nearCalls, benchkit.Target{})
}
