// Package fleet makes sample traffic: devices that each keep one row up to date.
package fleet

import (
	"math"
	"math/rand/v2"
	"strings"
	"time"
)

// Scenario is a pattern of traffic.
type Scenario string

// The scenarios.
const (
	Steady Scenario = "steady" // the devices report in turn
	Bursts Scenario = "bursts" // five seconds' worth at once, then silence
	HotKey Scenario = "hot"    // device 0 makes four reports in five
	Large  Scenario = "large"  // each report carries 100 KB
	Faults Scenario = "faults" // some reports make the example's handlers slow, or fail
)

// Scenarios lists them all.
var Scenarios = []Scenario{Steady, Bursts, HotKey, Large, Faults}

const (
	burstEvery = 5 * time.Second
	largeBytes = 100_000
)

// report is one write to a device's row.
type report struct {
	Device      int64
	Sequence    int64 // the report's place in the run
	Temperature float64
	Status      string // ok, hot or broken
	Detail      string
}

// generator gives the same reports for the same seed. It does no I/O.
type generator struct {
	scenario Scenario
	devices  int
	rate     float64
	random   *rand.Rand
	made     int64
}

func newGenerator(cfg Config) *generator {
	return &generator{scenario: cfg.Scenario, devices: cfg.Devices, rate: cfg.Rate, random: rand.New(rand.NewPCG(cfg.Seed, 0))}
}

// due returns when the next report is to be written, counted from the start.
func (g *generator) due() time.Duration {
	at := time.Duration(min(float64(g.made)/g.rate*float64(time.Second), math.MaxInt64/2))
	if g.scenario == Bursts {
		return at.Truncate(burstEvery)
	}
	return at
}

func (g *generator) next() report {
	r := report{Device: g.made % int64(g.devices), Sequence: g.made + 1, Temperature: float64(150+g.random.IntN(150)) / 10, Status: "ok"}
	g.made++
	switch roll := g.random.IntN(100); {
	case g.scenario == HotKey && roll < 80:
		r.Device = 0
	case g.scenario == Large:
		var b strings.Builder
		for range largeBytes {
			b.WriteByte('a' + byte(g.random.IntN(26)))
		}
		r.Detail = b.String()
	case g.scenario == Faults && roll < 5:
		r.Status, r.Temperature = "hot", r.Temperature+60
	case g.scenario == Faults && roll < 7:
		r.Status = "broken"
	}
	return r
}
