package speztest_test

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// Each installation holds a script that names itself and fails, so that the error tells which one was started.
func TestWhereTheEmulatorIsFound(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("it needs sh")
	}
	t.Parallel()
	root := t.TempDir()
	write := func(name, says string, mode os.FileMode) {
		name = filepath.Join(root, name)
		must(t, os.MkdirAll(filepath.Dir(name), 0o700))
		must(t, os.WriteFile(name, []byte("#!/bin/sh\necho \""+says+"\"; exit 1\n"), mode))
	}
	for _, sdk := range []string{"sdk", "lib64/google-cloud-sdk", "bare", "new"} {
		write(sdk+"/bin/gcloud", "gcloud was run", 0o700)
	}
	write("sdk/bin/cloud_spanner_emulator/emulator_main", "from the component", 0o700)
	write("lib64/google-cloud-sdk/bin/cloud_spanner_emulator/emulator_main", "from the package", 0o700)
	write("new/bin/cloud_spanner_emulator/emulator_main", "libstdc++.so.6: version 'GLIBCXX_3.4.32' not found", 0o700)
	write("tarball/emulator_main", "from the tarball", 0o700)
	write("unpacked/emulator_main", "", 0o600)
	must(t, os.Symlink(root+"/lib64/google-cloud-sdk/bin/gcloud", root+"/gcloud"))

	closed := "127.0.0.1:" + proctest.FreePort(t)
	start := func(environ string) *proctest.Process {
		return proctest.StartChild(t, append(freshMachine(t), strings.Fields(strings.ReplaceAll(environ, "~", root))...), "stack")
	}
	for environ, want := range map[string]string{
		"PATH=~/tarball:~/sdk/bin":  "from the component",
		"PATH=~/bare/bin:~":         "from the package",
		"PATH=~/bare/bin:~/tarball": "from the tarball",
		"PATH=~/bare/bin":           "no Spanner emulator found",
		"PATH=~/new/bin":            "cannot run on this system",
		"PATH=~/sdk/bin SPEZ_SPANNER_EMULATOR=~/tarball/emulator_main":  "from the tarball",
		"PATH=~/sdk/bin SPEZ_SPANNER_EMULATOR=~/unpacked/emulator_main": "permission denied\nSPEZ_SPANNER_EMULATOR must be",
		"SPANNER_EMULATOR_HOST=" + closed:                               "no Spanner emulator answers at",
	} {
		if p := start(environ); p.Wait() != 1 || !strings.Contains(p.Stderr(), want) {
			t.Errorf("with %s, want %q: %s", environ, want, p.Stderr())
		}
	}

	running := speztest.New(t, speztest.Config{})
	p := start("PATH=~/new/bin " + strings.Join(running.Environ(), " "))
	p.Await("ready")
	if p.Stop(); running.Count("Commit") != 1 {
		t.Error("the running emulator did not stand in for one that cannot run")
	}
}
