package proctest

import (
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"sync"
	"testing"
)

var built struct {
	sync.Mutex
	dir      string
	programs map[string]string
}

// Build compiles a main package, given by import path, and returns the program.
// It does so once per test binary, whose TestMain must call [Main] to have the
// program removed. Linking takes seconds: prefer [StartChild] where it will do.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	built.Lock()
	defer built.Unlock()
	if program := built.programs[pkg]; program != "" {
		return program
	}
	if built.dir == "" {
		dir, err := os.MkdirTemp("", "proctest") //nolint:usetesting // It outlives this test.
		if err != nil {
			t.Fatal(err)
		}
		built.dir, built.programs = dir, map[string]string{}
	}
	program := filepath.Join(built.dir, path.Base(pkg))
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, pkg).CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", pkg, err, out)
	}
	built.programs[pkg] = program
	return program
}

func removeBuilt() {
	if built.dir != "" {
		_ = os.RemoveAll(built.dir) // at worst a temporary file stays
	}
}
