package speztest_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/md5"
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// freshMachine returns the variables of a process that has no emulator, and may not fetch one.
func freshMachine(t *testing.T) []string {
	home := t.TempDir()
	return []string{
		"PATH=", "SPEZ_SPANNER_EMULATOR=", "SPEZ_TEST_CLOUD_INSTANCE=", "SPANNER_EMULATOR_HOST=",
		"SPEZ_TEST_SPANNER_ENDPOINT=", "SPEZ_EMULATOR_URL=off", "HOME=" + home, "XDG_CACHE_HOME=" + home,
	}
}

func needDownloads(t *testing.T) {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		t.Skip("the archive is for Linux on x86-64")
	}
}

func spannerAddress(env *speztest.Env) string {
	for _, pair := range env.Environ() {
		if addr, ok := strings.CutPrefix(pair, "SPANNER_EMULATOR_HOST="); ok {
			return addr
		}
	}
	return ""
}

// standIn returns a script that passes for an emulator, by naming the port of a real one.
func standIn(t *testing.T) string {
	return "echo 'Server address: " + spannerAddress(speztest.New(t, speztest.Config{})) + "'; exec /bin/sleep 600"
}

// archiveOf returns a .tar.gz with one script, which is not marked as a program.
func archiveOf(t *testing.T, name, script string) []byte {
	var buf bytes.Buffer
	zipped := gzip.NewWriter(&buf)
	archive, content := tar.NewWriter(zipped), "#!/bin/sh\n"+script+"\n"
	must(t, archive.WriteHeader(&tar.Header{Name: name, Size: int64(len(content)), Mode: 0o600}))
	_, err := archive.Write([]byte(content))
	must(t, err)
	must(t, archive.Close())
	must(t, zipped.Close())
	return buf.Bytes()
}

// describe sets the headers with which Cloud Storage would serve an object.
func describe(w http.ResponseWriter, object []byte) {
	crc, sum := crc32.Checksum(object, crc32.MakeTable(crc32.Castagnoli)), md5.Sum(object)
	w.Header().Add("X-Goog-Hash", "crc32c="+base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, crc)))
	w.Header().Add("X-Goog-Hash", "md5="+base64.StdEncoding.EncodeToString(sum[:]))
	w.Header().Set("Content-Length", strconv.Itoa(len(object)))
}

func mirror(t *testing.T, serve http.HandlerFunc) string {
	server := httptest.NewServer(serve)
	t.Cleanup(server.Close)
	return "SPEZ_EMULATOR_URL=" + server.URL + "/emulator.tar.gz?token=secret"
}

func TestProcessesThatStartAtOnceShareOneDownload(t *testing.T) {
	needDownloads(t)
	t.Parallel()
	archive, release := archiveOf(t, "./emulator_main", standIn(t)), make(chan struct{})
	var requests atomic.Int32
	machine := freshMachine(t)
	url := mirror(t, func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		describe(w, archive)
		_, _ = w.Write(archive[:len(archive)/2])
		w.(http.Flusher).Flush()
		select {
		case <-release:
			_, _ = w.Write(archive[len(archive)/2:])
		case <-r.Context().Done():
		}
	})
	start := func(says string) *proctest.Process {
		p := proctest.StartChild(t, append(machine, url), "stack")
		proctest.Eventually(t, says, func() bool { return strings.Contains(p.Stderr(), says) })
		return p
	}
	killed := start("0 of 0 MB")
	var others []*proctest.Process
	for range 8 {
		others = append(others, start("Waiting for another process"))
	}
	killed.Kill()
	close(release)
	for _, p := range others {
		p.Await("ready")
	}
	proctest.StartChild(t, machine, "stack").Await("ready") // with fetching off
	if n := requests.Load(); n != 2 {
		t.Errorf("%d downloads, want the one that was killed and one more", n)
	}
	if said := killed.Stderr(); !strings.Contains(said, "/emulator.tar.gz") || strings.Contains(said, "secret") {
		t.Errorf("it said: %s", said)
	}
}

func TestADamagedDownloadIsNeitherRunNorKept(t *testing.T) {
	needDownloads(t)
	t.Parallel()
	archive := archiveOf(t, "emulator_main", "echo it was run; exit 1")
	altered := bytes.Clone(archive)
	altered[4]++ // a byte of the header, which gzip's own checksum does not cover
	torn := bytes.Clone(archive)
	torn[len(torn)-6]++
	for want, c := range map[string]struct {
		status          int
		described, body []byte
	}{
		"answered 404":           {http.StatusNotFound, nil, nil},
		"crc32c checksum":        {http.StatusOK, archive, altered},
		"cut short":              {http.StatusOK, append(bytes.Clone(archive), 0), archive},
		"gzip: invalid checksum": {http.StatusOK, nil, torn},
		"not a .tar.gz":          {http.StatusOK, nil, []byte("<html>Please sign in</html>")},
		"has no emulator_main":   {http.StatusOK, nil, archiveOf(t, "README", "")},
	} {
		machine := freshMachine(t)
		url := mirror(t, func(w http.ResponseWriter, _ *http.Request) {
			if c.described != nil {
				describe(w, c.described)
			}
			w.WriteHeader(c.status)
			_, _ = w.Write(c.body)
		})
		if p := proctest.StartChild(t, append(machine, url), "stack"); p.Wait() != 1 || !strings.Contains(p.Stderr(), want) {
			t.Errorf("want %q: %s", want, p.Stderr())
		}
		if p := proctest.StartChild(t, machine, "stack"); p.Wait() != 1 || !strings.Contains(p.Stderr(), "is off") {
			t.Errorf("after %q: %s", want, p.Stderr())
		}
	}
}

// A download that cannot run leads to the container, as another platform does.
func TestTheContainerIsPulledOnceAndAlwaysRemoved(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("it needs sh")
	}
	t.Parallel()
	bin := t.TempDir()
	must(t, os.WriteFile(bin+"/docker", []byte("#!/bin/sh\necho no daemon; exit 1\n"), 0o700))
	must(t, os.WriteFile(bin+"/podman", []byte(`#!/bin/sh
cd `+bin+`
case $1 in
image) test -e pulled ;;
pull) echo "$2" >>pulled ;;
run) echo "$*" >"$4"; `+standIn(t)+` ;;
rm) /bin/rm "$3" ;;
esac
`), 0o700))
	archive := archiveOf(t, "emulator_main", "echo error while loading shared libraries; exit 127")
	url := mirror(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive) })
	machine := append(freshMachine(t), "PATH="+bin, url)
	containers := func(want int) []string {
		t.Helper()
		found, _ := filepath.Glob(bin + "/spez-emulator-*")
		if len(found) != want {
			t.Fatalf("containers: %q, want %d", found, want)
		}
		return found
	}
	start := func() *proctest.Process {
		p := proctest.StartChild(t, machine, "stack")
		p.Await("ready")
		return p
	}

	killed, lasting := start(), start()
	killed.Kill()
	args, _ := os.ReadFile(containers(2)[0])
	if !bytes.Contains(args, []byte("--publish 127.0.0.1:")) || !bytes.Contains(args, []byte(":1.5.28 ./emulator_main")) {
		t.Errorf("it ran with %s", args)
	}
	start().Stop()
	containers(1)
	lasting.Stop()
	containers(0)
	if pulled, _ := os.ReadFile(bin + "/pulled"); bytes.Count(pulled, []byte("\n")) != 1 {
		t.Errorf("pulled %q", pulled)
	}

	must(t, os.Remove(bin+"/pulled"))
	p := proctest.StartChild(t, append(machine, "SPEZ_EMULATOR_URL=off"), "stack")
	if p.Wait() != 1 || !strings.Contains(p.Stderr(), "is off") {
		t.Errorf("with fetching off: %s", p.Stderr())
	}
}

func TestASpannerAtAnEndpointNeedsNoEmulator(t *testing.T) {
	t.Parallel()
	omni := speztest.New(t, speztest.Config{Project: "default", Instance: "default"})
	p := proctest.StartChild(t, append(freshMachine(t), "SPEZ_TEST_SPANNER_ENDPOINT="+spannerAddress(omni)), "stack")
	p.Await("ready")
	if code := p.Stop(); code != 0 || omni.Count("Commit") != 1 || omni.Count("DropDatabase") != 1 {
		t.Errorf("exit code %d, %d commits and %d databases dropped", code, omni.Count("Commit"), omni.Count("DropDatabase"))
	}
}
