package main

import (
	"fmt"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/spez/spez/internal/proctest"
)

// recording holds what real processes exported, with time stretched: the seconds between
// two scrapes become as many minutes as an alert needs. No value is made up, but
// for a counter's even steps from one scrape to the next.
type recording struct {
	t       *testing.T
	targets map[string]string    // the URL of each process's metrics, by instance
	minutes []map[string]float64 // values by series
	checks  []promqlTest
}

// promqlTest is a check in promtool's format.
type promqlTest struct {
	Expr    string       `json:"expr"`
	At      string       `json:"eval_time"`
	Samples []promSample `json:"exp_samples"`
}

type promSample struct {
	Labels string  `json:"labels"`
	Value  float64 `json:"value"`
}

var (
	sampleLine = regexp.MustCompile(`(?m)^((?:spez|messaging)_\w+)(?:\{(.*)\})? (\S+)$`)
	cumulative = regexp.MustCompile(`_(total|bucket|count|sum)\{`)
)

// scrape returns Spez's series, each with the label instance as Prometheus adds it.
func (r *recording) scrape() map[string]float64 {
	r.t.Helper()
	values := map[string]float64{}
	for instance, url := range r.targets {
		for _, m := range sampleLine.FindAllStringSubmatch(fetch(r.t, url), -1) {
			value, err := strconv.ParseFloat(m[3], 64)
			if err != nil {
				r.t.Fatal(err)
			}
			values[fmt.Sprintf(`%s{instance=%q,%s}`, m[1], instance, m[2])] = value
		}
	}
	return values
}

// sum adds up the series whose name and labels match a pattern. It is -1 if there is none.
func sum(values map[string]float64, pattern string) float64 {
	total, found, matches := 0.0, false, regexp.MustCompile("^"+pattern)
	for series, value := range values {
		if matches.MatchString(series) {
			total, found = total+value, true
		}
	}
	if !found {
		return -1
	}
	return total
}

// await waits until the series of each pattern add up to a value that holds.
func (r *recording) await(holds func(float64) bool, patterns ...string) {
	r.t.Helper()
	for _, pattern := range patterns {
		proctest.Eventually(r.t, pattern+" is as expected", func() bool { return holds(sum(r.scrape(), pattern)) })
	}
}

// awaitRise waits until the series of each pattern have risen since the last minute on record.
func (r *recording) awaitRise(patterns ...string) {
	r.t.Helper()
	for _, pattern := range patterns {
		before := max(sum(r.minutes[len(r.minutes)-1], pattern), 0)
		r.await(func(v float64) bool { return v > before }, pattern)
	}
}

// pass scrapes once, and records that it took so many minutes to get there.
func (r *recording) pass(minutes int) *recording {
	r.t.Helper()
	var before map[string]float64
	if len(r.minutes) > 0 {
		before = r.minutes[len(r.minutes)-1]
	}
	now := r.scrape()
	for i := 1; i <= minutes; i++ {
		values := maps.Clone(now)
		for series, value := range now {
			if old, had := before[series]; had && old < value && cumulative.MatchString(series) {
				values[series] = value - (value-old)*float64(minutes-i)/float64(minutes)
			}
		}
		r.minutes = append(r.minutes, values)
	}
	return r
}

// now is the time of the last minute on record.
func (r *recording) now() string { return fmt.Sprintf("%dm", len(r.minutes)-1) }

// expect requires that a query gives the value 1 for just these sets of labels, now.
func (r *recording) expect(query string, labels ...string) {
	check := promqlTest{Expr: query, At: r.now()}
	for _, l := range labels {
		check.Samples = append(check.Samples, promSample{l, 1})
	}
	r.checks = append(r.checks, check)
}

// series returns the names and labels of all that was ever exported.
func (r *recording) series() []string {
	all := map[string]float64{}
	for _, values := range r.minutes {
		maps.Copy(all, values)
	}
	return slices.Sorted(maps.Keys(all))
}

// play has promtool evaluate a rule file over the recording, and run the checks.
func (r *recording) play(promtool, rules string, alertTests []map[string]any) {
	r.t.Helper()
	var input []map[string]string
	for _, series := range r.series() {
		values, absent := make([]string, len(r.minutes)), "_"
		for i, minute := range r.minutes {
			if value, ok := minute[series]; ok {
				values[i], absent = strconv.FormatFloat(value, 'f', -1, 64), "stale"
			} else {
				values[i], absent = absent, "_"
			}
		}
		input = append(input, map[string]string{"series": series, "values": strings.Join(values, " ")})
	}
	text, err := yaml.Marshal(map[string]any{"rule_files": []string{rules}, "tests": []map[string]any{
		{"interval": "1m", "input_series": input, "promql_expr_test": r.checks, "alert_rule_test": alertTests},
	}})
	if err != nil {
		r.t.Fatal(err)
	}
	if out, err := exec.CommandContext(r.t.Context(), promtool, "test", "rules", writeFile(r.t, r.t.TempDir(), "test.yaml", string(text))).CombinedOutput(); err != nil {
		r.t.Errorf("%v: %s", err, out)
	}
}
