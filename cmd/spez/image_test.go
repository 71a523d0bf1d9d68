//go:build linux

package main

import (
	"bytes"
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/spez/spez/internal/proctest"
)

// imageConfig is what a container runtime takes from an image.
type imageConfig struct {
	User                 string
	Env, Entrypoint, Cmd []string
	ExposedPorts         map[string]struct{}
}

// The base is an empty image in a registry on loopback. So the binary runs with no other
// file around it, which asks more of it than the real base does.
func TestReleaseImageCapturesRows(t *testing.T) {
	releaseTest(t)
	registry, dir := "127.0.0.1:"+proctest.FreePort(t), t.TempDir()
	proctest.Start(t, nil, proctest.Need(t, "crane"), "registry", "serve", "--address", registry)
	proctest.Eventually(t, "the registry listens", func() bool {
		conn, err := net.Dial("tcp", registry)
		return err == nil && conn.Close() == nil
	})
	repository, _ := filepath.Abs("../..")
	sh := func(script string) string {
		t.Helper()
		var stderr bytes.Buffer
		cmd := exec.CommandContext(t.Context(), "bash", "-euo", "pipefail", "-c", script)
		cmd.Dir, cmd.Stderr, cmd.Env = dir, &stderr, append(os.Environ(), "REPOSITORY="+repository, "DOCKER_CONFIG="+dir, "DIST="+dir,
			"BASE="+registry+"/base:1", "IMAGE="+registry+"/spez:1", "PLATFORMS=linux/"+runtime.GOARCH, "TARGETOS=linux", "TARGETARCH="+runtime.GOARCH)
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%s: %v\n%s%s", script, err, out, &stderr)
		}
		return string(out)
	}
	sh(`tar -cf empty.tar -T /dev/null
		crane append --oci-empty-base --new_layer empty.tar --new_tag "$BASE"
		crane mutate "$BASE" --set-platform "$PLATFORMS" --env PATH=/usr/local/bin:/usr/bin`)
	sh(`"$REPOSITORY/.ci/release" "$IMAGE"
		mkdir -m 755 root && crane export --platform "$PLATFORMS" "$IMAGE" - | tar -x -C root
		sha256sum --check SHA256SUMS
		tar -xzf "spez_linux_$TARGETARCH.tar.gz" && cmp spez root/usr/local/bin/spez`)

	var image struct{ Config imageConfig }
	if err := json.Unmarshal([]byte(sh(`crane config --platform "$PLATFORMS" "$IMAGE"`)), &image); err != nil {
		t.Fatal(err)
	}
	s := newShop(t).setUp()
	s.paint("Paints", 1, 3)
	p := startContainer(s.cli, dir+"/root", image.Config)
	s.awaitMessages(3)
	p.stop()
	s.expect(1, 2, 3)

	// The Dockerfile must give the same settings, and the same binary.
	dockerfile, c := readFile(t, "../../Dockerfile"), image.Config
	goVersion := regexp.MustCompile(`(?m)^go (\d+\.\d+)`).FindStringSubmatch(readFile(t, "../../go.mod"))[1]
	base := regexp.MustCompile(`BASE:-(.*)}`).FindStringSubmatch(readFile(t, "../../.ci/release"))[1]
	wantAll(t, dockerfile, " golang:"+goVersion+" ", "\nFROM "+base+"\n", " /src/spez /usr/local/bin/spez\n", "\nUSER "+c.User+"\n",
		"\nENTRYPOINT [\""+strings.Join(c.Entrypoint, " ")+"\"]\n", "\nCMD [\""+strings.Join(c.Cmd, " ")+"\"]\n", "\nEXPOSE 9010\n")
	if _, ok := c.ExposedPorts["9010/tcp"]; !ok {
		t.Errorf("the image exposes %v", c.ExposedPorts)
	}
	build := regexp.MustCompile(`(?m)^RUN (.* go build .*)$`).FindStringSubmatch(dockerfile)[1]
	sh(`cd "$REPOSITORY"; ` + strings.Replace(build, " -o spez ", ` -o "$DIST/docker" `, 1) + `; cmp "$DIST/docker" "$DIST/spez"`)
}

// startContainer runs an image's entrypoint as its user, with the unpacked image as the root of the file system.
func startContainer(c cli, root string, image imageConfig) *process {
	c.t.Helper()
	user, group, _ := strings.Cut(image.User, ":")
	program, args := "chroot", []string{"--userspec", image.User, root}
	if os.Geteuid() != 0 { // anyone may change root in a namespace of their own
		program, args = "unshare", []string{"--map-user", user, "--map-group", group, "--root", root}
	}
	c.program = proctest.Need(c.t, program)
	return c.with(image.Env...).start(slices.Concat(args, image.Entrypoint, image.Cmd)...)
}
