// Package benchkit measures Spez beside a baseline in one run.
//
// A benchmark keeps the local stack in its own process, and runs each contender
// as a child, so that the servers' work is not counted:
//
//	func TestMain(m *testing.M) {
//		proctest.Main(m, proctest.Children{"ours": benchkit.Measured(ours), "bare": benchkit.Measured(bare)})
//	}
//
//	ours, bare := benchkit.Run(b, env.Environ(), "ours"), benchkit.Run(b, env.Environ(), "bare")
//	benchkit.Ratio(b, "cpu-s", ours.CPU.Seconds(), bare.CPU.Seconds(), benchkit.AtMost(0.85))
package benchkit

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
)

const usageMark = "\nbenchkit usage: "

// Scale is what a benchmark multiplies its sizes by: SPEZ_BENCH_SCALE, or 1.
func Scale() int {
	n, _ := strconv.Atoi(os.Getenv("SPEZ_BENCH_SCALE"))
	return max(n, 1)
}

// Rounds returns how often each contender runs, in turn, given how often it does at the
// usual size. The median counts. A larger size evens out noise by itself, and takes fewer.
func Rounds(usual int) int { return max(usual/Scale(), 1) }

// Median returns the middle one of several results, in any order.
func Median[T cmp.Ordered](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }

// OneSize skips a benchmark that does not grow with [Scale], except at the usual size.
func OneSize(b *testing.B) {
	if Scale() > 1 {
		b.SkipNow()
	}
}

// Delay is what a benchmark of distance adds to every call: SPEZ_BENCH_DELAY, or
// the 50 ms of a Spanner instance of several regions.
func Delay() time.Duration {
	d, _ := time.ParseDuration(os.Getenv("SPEZ_BENCH_DELAY"))
	return cmp.Or(d, 50*time.Millisecond)
}

// Usage is what a piece of work cost its process.
type Usage struct {
	// Wall and CPU cover the work alone. CPU is user and system time.
	Wall, CPU time.Duration
	// PeakMiB is the most memory that the process has ever had resident.
	PeakMiB float64
	// Output is what a child printed on stdout.
	Output string `json:"-"`
}

// Measure runs f, and returns what this whole process used meanwhile.
func Measure(f func()) Usage {
	start, cpu := time.Now(), cpuTime()
	f()
	return Usage{Wall: time.Since(start), CPU: cpuTime() - cpu, PeakMiB: peakMiB()}
}

// Measured makes f a child for [Run]. If SPEZ_BENCH_PROFILE names a directory,
// the child leaves a CPU profile there.
func Measured(f func(ctx context.Context, args []string) error) func(context.Context, []string) error {
	return func(ctx context.Context, args []string) (err error) {
		if dir := os.Getenv("SPEZ_BENCH_PROFILE"); dir != "" {
			file, err := os.Create(filepath.Join(dir, fmt.Sprintf("cpu-%d.pprof", os.Getpid())))
			if err != nil {
				return err
			}
			defer file.Close()
			if err := pprof.StartCPUProfile(file); err != nil {
				return err
			}
			defer pprof.StopCPUProfile()
		}
		usage := Measure(func() { err = f(ctx, args) })
		if err != nil {
			return err
		}
		fmt.Print(usageMark)
		return json.NewEncoder(os.Stdout).Encode(usage)
	}
}

// Run runs a [Measured] child to its end, and returns what it used.
func Run(b testing.TB, env []string, name string, args ...string) Usage {
	b.Helper()
	return Wait(b, proctest.StartChild(b, env, name, args...))
}

// Wait is the second half of [Run], for a child that the benchmark must stop itself.
func Wait(b testing.TB, p *proctest.Process) Usage {
	b.Helper()
	<-p.Done()
	if code := p.Wait(); code != 0 {
		b.Fatalf("the child ended with code %d", code)
	}
	output, report, _ := strings.Cut(p.Stdout(), usageMark)
	usage := Usage{Output: output}
	if err := json.Unmarshal([]byte(report), &usage); err != nil {
		b.Fatalf("the child reported no usage: wrap it in benchkit.Measured: %v", err)
	}
	return usage
}

// Target is the bound that a figure should keep. The zero value is none.
type Target struct {
	sign  string
	bound float64
}

// AtMost returns an upper bound.
func AtMost(bound float64) Target { return Target{"<=", bound} }

// AtLeast returns a lower bound.
func AtLeast(bound float64) Target { return Target{">=", bound} }

func (t Target) verdict(v float64) string {
	switch {
	case t.sign == "":
		return ""
	case t.sign == "<=" && v <= t.bound, t.sign == ">=" && v >= t.bound:
		return fmt.Sprintf("; target %s %g: met", t.sign, t.bound)
	}
	return fmt.Sprintf("; target %s %g: MISSED", t.sign, t.bound)
}

// Ratio reports our figure, the baseline's, and the first over the second. The
// unit has no spaces. A missed target is shown, but fails nothing: timings vary.
func Ratio(b *testing.B, unit string, ours, baseline float64, target Target) {
	b.Helper()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(ours/baseline, unit+"-ratio")
	b.Logf("reach: %s: %.4g against %.4g, ratio %.2f%s", unit, ours, baseline, ours/baseline, target.verdict(ours/baseline))
}

// Figure is [Ratio] for a figure that has no baseline.
func Figure(b *testing.B, unit string, value float64, target Target) {
	b.Helper()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(value, unit)
	b.Logf("reach: %s: %.4g%s", unit, value, target.verdict(value))
}
