package soak

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var plant = flag.Bool("soak.plant", false, "run the soak against each planted fault")

// Each planted fault breaks one promise, by replacing a piece of one file in an
// overlay for the compiler. The soak must then fail with the right complaint.
var plantedFaults = []struct{ name, file, old, new, complaint string }{
	{
		"failed publish counts as sent", "poller/pubsubsink/sink.go",
		"cheaply); err != nil {", "cheaply); err != nil && false {", `topic \w+: lost`,
	},
	{
		"floats lose digits", "avro/encode.go",
		"math.Float64bits(x))", "math.Float64bits(x)&^1)", `topic stream_topic: altered`,
	},
	{
		"batch is sent backwards", "internal/delivery/send.go",
		"b.Events[i] = it.Event", "b.Events[len(items)-1-i] = it.Event", `stream_\w+: out of order`,
	},
	{
		"queue commit is repeated after a lost reply", "poller/internal/capture/unit.go",
		"if stored.Seq >= r.Mark.Seq {", "if stored.Seq > r.Mark.Seq {", `queue \w+_queue: repeated`,
	},
	{
		"ack ignores a lost claim", "queue/internal/run/settle.go",
		"if s.results[l].action != ack {", "if s.results[l].action != ack && false {", `queue \w+: repeated`,
	},
	{
		"a schedule moves on by two ticks", "queue/schedule.go",
		"r.NextTick = cmp.Or(tick, store.Never)", "r.NextTick = times.Next(tick)", `schedule: the tick`,
	},
	{
		"an ack frees a unique key", "queue/internal/store/settle.go",
		"case f.UniqueFor > 0:", "case f.UniqueFor < 0:", `tasks: unique`,
	},
	{
		"each claim has the limits in flight to itself", "queue/internal/claim/limit.go",
		"int(l.InFlight)-held)", "int(l.InFlight))", `limits: \d+ tasks were in flight`,
	},
	{
		"a tenant's messages in flight are not counted", "queue/internal/run/tenants.go",
		"held[tenant]++", "held[tenant] = 0", `tenants: .* ran beside`,
	},
	{
		"a death has no hook", "queue/internal/run/hook.go",
		"|| l.Rule.OnDead == nil {", "|| l.Rule != nil {", `tasks: .* and handled 0`,
	},
	{
		"a result is dropped", "queue/internal/store/settle.go",
		`"result": f.Result,`, `"result": []byte(nil),`, `tasks: .* has the result`,
	},
	{
		"a step commits without its result", "queue/workflow/run.go",
		"\ttx.PutStep(r.Key(), s)\n", "", `sagas: order\d+ has the steps`,
	},
	{
		"a signal wakes no run", "queue/internal/store/workflow_signals.go",
		"tx.wakeRun(message)", "_ = message", `queue sagas is stuck`,
	},
	{
		"consumer forgets the ids it has handled", "consumer/once.go",
		"[]any{id, source, spanner.CommitTimestamp}", "[]any{fmt.Sprintf(\"%s%p\", id, tx), source, spanner.CommitTimestamp}", `consumer of \w+: repeated`,
	},
	{
		"archiver acks before the upload", "archiver/roller.go",
		"o.stored, o.links = append(o.stored, m.stored),", "m.stored()\no.stored, o.links = append(o.stored, func() {}),", `archive of \w+: lost`,
	},
	{
		"a gap is reported too short", "poller/internal/state/history.go",
		"h.Gaps[i].To = o.At", "h.Gaps[i].To = g.From", `stream_\w+: lost`,
	},
	{
		"a descending index is taken for ascending", "poller/internal/catalog/table.go",
		`strings.HasPrefix(ordering, "DESC")`, `ordering == ""`, `topic scan_topic: lost`,
	},
	{
		"a copy applies all that is staged", "poller/postgressink/apply.go",
		"literal(from), literal(s.to),", `literal(from), literal("z"),`, `postgres: torn`,
	},
	{
		"each read leaks a goroutine", "poller/internal/reading/request.go",
		"\t\tcase <-ctx.Done():\n\t\t\treturn\n", "", `leak: poller0`,
	},
}

// Without the flag, this only checks that the faults can still be planted.
func TestPlantedFaultsAreCaught(t *testing.T) {
	for _, f := range plantedFaults {
		t.Run(f.name, func(t *testing.T) {
			must := (&soak{t: t}).must
			file, err := filepath.Abs("../../../../" + f.file)
			must(err)
			source, err := os.ReadFile(file)
			must(err)
			if n := strings.Count(string(source), f.old); n != 1 {
				t.Fatalf("%s has %q %d times: plant the fault anew", f.file, f.old, n)
			}
			if !*plant {
				return
			}
			broken, overlay := filepath.Join(t.TempDir(), "broken.go"), filepath.Join(t.TempDir(), "overlay.json")
			replacements, err := json.Marshal(map[string]map[string]string{"Replace": {file: broken}})
			must(err)
			must(os.WriteFile(broken, []byte(strings.Replace(string(source), f.old, f.new, 1)), 0o600))
			must(os.WriteFile(overlay, replacements, 0o600))
			// Some faults show only if a kill lands well, which one minute does not promise.
			var out []byte
			outside := strings.HasPrefix(f.complaint, "postgres")
			for run := range 3 {
				out, err = exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", overlay, "-run", "TestSoak", ".",
					"-soak.duration=1m", fmt.Sprint("-soak.seed=", run+1), fmt.Sprint("-soak.outside=", outside)).CombinedOutput()
				if complaint := regexp.MustCompile(f.complaint + ".*").Find(out); err != nil && complaint != nil {
					t.Logf("in run %d: %s", run+1, complaint)
					return
				}
			}
			t.Fatalf("the soak did not say %q:\n%.3000s", f.complaint, out)
		})
	}
}
