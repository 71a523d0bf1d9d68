package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/spez/spez/internal/pgtest"
	"github.com/spez/spez/internal/proctest"
)

// One shell runs the tutorial's sh blocks, from its first step on. The lines of a text
// block must be among those that the sh block before it printed, in order.
func TestReleaseTutorial(t *testing.T) {
	releaseTest(t)
	proctest.Need(t, "psql")
	self, err := os.Executable()
	bin := t.TempDir()
	if err != nil || os.Symlink(self, filepath.Join(bin, "spez")) != nil {
		t.Fatal("cannot put spez on the PATH", err)
	}
	c := newCLI(t, ownProject(), "PATH="+bin+":"+os.Getenv("PATH"), "DATABASE_URL="+pgtest.Start(t).NewDatabase(t)).with(emulatorEnviron()...)
	c.program = proctest.Need(t, "bash")

	const separator = "-- the next block --"
	_, steps, _ := strings.Cut(strings.ReplaceAll(readFile(t, "../../docs/tutorial.md"), "\r\n", "\n"), "\n## 1. ")
	script := `trap 'kill $(jobs -p) 2>/dev/null || true' EXIT` + "\n"
	var shown []string // for each sh block
	for _, block := range regexp.MustCompile("(?s)```(\\w*)\n(.*?)```").FindAllStringSubmatch(steps, -1) {
		if block[1] == "sh" {
			script, shown = script+block[2]+"echo '"+separator+"'\n", append(shown, "")
		} else {
			shown[len(shown)-1] = block[2]
		}
	}
	shell := c.start("-euo", "pipefail", "-c", script)
	t.Cleanup(func() { // after a failure, so that the trap ends the shell's jobs
		_ = shell.cmd.Process.Signal(syscall.SIGTERM)
		<-shell.done
	})
	printed := strings.Split(shell.exits(0).stdout.String(), separator)
	if len(shown) == 0 || len(printed) != len(shown)+1 {
		t.Fatalf("%d blocks printed %d parts: %v", len(shown), len(printed), shell)
	}
	for i, want := range shown {
		pattern := "(?m)"
		for line := range strings.Lines(want) {
			pattern += "(?s:.*)^" + strings.ReplaceAll(regexp.QuoteMeta(strings.TrimRight(line, "\n")), "…", ".*") + " *$"
		}
		if !regexp.MustCompile(pattern).MatchString(printed[i]) {
			t.Errorf("the tutorial shows\n%sand its commands printed%s", want, printed[i])
		}
	}
}
