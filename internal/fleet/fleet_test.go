package fleet

import (
	"testing"
	"time"
)

func TestScenarios(t *testing.T) {
	type tally struct{ device0, hot, broken, bytes, moments int }
	for scenario, ok := range map[Scenario]func(tally) bool{
		Steady: func(n tally) bool { return n == tally{device0: 20, moments: 200} },
		Bursts: func(n tally) bool { return n == tally{device0: 20, moments: 4} },
		HotKey: func(n tally) bool { return n.device0 > 140 && n.device0 < 190 },
		Large:  func(n tally) bool { return n.bytes == 200*largeBytes },
		Faults: func(n tally) bool { return n.hot > 0 && n.broken > 0 && n.hot+n.broken < 30 },
	} {
		cfg := Config{Scenario: scenario, Devices: 10, Rate: 10, Seed: 1}
		g, twin := newGenerator(cfg), newGenerator(cfg)
		cfg.Seed++
		other, differs := newGenerator(cfg), false
		var n tally
		moments, statuses := make(map[time.Duration]bool), make(map[string]int)
		for range 200 {
			moments[g.due()] = true
			r := g.next()
			if r != twin.next() {
				t.Fatalf("%s: one seed gave two reports", scenario)
			}
			differs = differs || r != other.next()
			if statuses[r.Status]++; r.Device == 0 {
				n.device0++
			}
			n.bytes += len(r.Detail)
		}
		n.hot, n.broken, n.moments = statuses["hot"], statuses["broken"], len(moments)
		if !ok(n) || !differs || g.due() != 20*time.Second {
			t.Errorf("%s: %+v; another seed differs: %v; the next is due at %v", scenario, n, differs, g.due())
		}
	}
}
