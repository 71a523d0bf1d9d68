package bench

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/spez/spez/internal/benchkit"
	"github.com/spez/spez/internal/proctest"
)

func TestMain(m *testing.M) {
	proctest.Main(m, proctest.Children{
		"poller": benchkit.Measured(capture), "loop": benchkit.Measured(scanLoop),
		"kafka-loop": benchkit.Measured(kafkaLoop), "reader": benchkit.Measured(readStream),
		"worker": benchkit.Measured(workSpez), "receiver": benchkit.Measured(receive),
		"river": benchkit.Measured(workRiver),
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// result is what a contender took for so many rows or jobs.
type result struct {
	name  string
	items int
	calls int64
	benchkit.Usage
}

func (r result) perCore() float64      { return float64(r.items) / r.CPU.Seconds() }
func (r result) rate() float64         { return float64(r.items) / r.Wall.Seconds() }
func (r result) microseconds() float64 { return 1e6 / r.perCore() }
func (r result) trips() float64        { return float64(r.calls) / float64(r.items) }

func (r result) String() string {
	return fmt.Sprintf("%s: %.0f a second for each core, %.0f a second in all, %.4f round trips each, %.0f MiB",
		r.name, r.perCore(), r.rate(), r.trips(), r.PeakMiB)
}

// contender does the work once.
type contender struct {
	name string
	run  func() result
}

// race runs the contenders in turn, several times, and returns each one's run of median CPU.
func race(b *testing.B, work string, contenders ...contender) []result {
	runs := make([][]result, len(contenders))
	for range benchkit.Rounds(3) {
		for i, c := range contenders {
			runs[i] = append(runs[i], c.run())
		}
	}
	var medians []result
	var lines []string
	for i, c := range contenders {
		slices.SortFunc(runs[i], func(a, b result) int { return cmp.Compare(a.CPU, b.CPU) })
		r := runs[i][len(runs[i])/2]
		r.name = c.name
		medians, lines = append(medians, r), append(lines, r.String())
	}
	b.Logf("reach: %s:\n%s", work, strings.Join(lines, "\n"))
	return must(medians, draw(work, medians))
}
