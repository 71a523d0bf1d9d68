//go:build image && linux

// The Dockerfile's flags rebuild every dependency, which takes minutes, so this
// file has a tag of its own: go test -tags image -run Dockerfile ./cmd/spez

package main

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
)

func TestDockerfileBuildsAStaticBinary(t *testing.T) {
	dockerfile := readFile(t, "../../Dockerfile")
	goVersion := regexp.MustCompile(`(?m)^go (\d+\.\d+)`).FindStringSubmatch(readFile(t, "../../go.mod"))[1]
	wantAll(t, dockerfile, " golang:"+goVersion+" ", "\nUSER 65532", " -o spez ", "/src/spez ")

	binary := filepath.Join(t.TempDir(), "spez")
	command := regexp.MustCompile(`(?m)^RUN (.* go build .*)$`).FindStringSubmatch(dockerfile)[1]
	build := exec.Command("sh", "-c", strings.Replace(command, " -o spez ", ` -o "$OUT" `, 1))
	build.Dir, build.Env = "../..", append(os.Environ(), "TARGETOS=linux", "TARGETARCH="+runtime.GOARCH, "OUT="+binary)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}

	f, err := elf.Open(binary)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	for _, p := range f.Progs {
		if p.Type == elf.PT_INTERP {
			t.Error("the binary needs a dynamic loader, which the image lacks")
		}
	}
	run := exec.Command(binary, "version")
	run.Env = newCLI(t).env
	if out, err := run.CombinedOutput(); err != nil || !strings.HasPrefix(string(out), "spez ") {
		t.Errorf("%v: %s", err, out)
	}
}
