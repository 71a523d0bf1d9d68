package main

import (
	"bytes"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spez/spez/internal/proctest"
)

func TestLongDemoIgnoresSettingsAndKeepsRunning(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	c := newCLI(t, "SPEZ_POLL_RATE=nonsense", "TABLE_NAME=other", "PUBLISH_TO_PUBSUB=false", "SPEZ_TEST_CLOUD_INSTANCE=nonsense",
		"SPEZ_SPANNER_EMULATOR="+os.Getenv("SPEZ_SPANNER_EMULATOR"))
	if err := os.WriteFile(filepath.Join(c.dir, "spez.conf"), []byte("spez {"), 0o600); err != nil {
		t.Fatal(err)
	}
	p := c.start("demo", "--keep").says("Ctrl-C")
	out := p.stdout.String()
	for _, want := range []string{`upsert    {"ID":`, "kill -9", "snapshot  {", `delete    {"ID":3`, "spez_table=Orders", "Every check passed"} {
		if !strings.Contains(out, want) {
			t.Errorf("no %q in: %v", want, p)
		}
	}
	resp, err := http.Get(regexp.MustCompile(`http://127\.0\.0\.1:\d+/?`).FindString(out))
	if err != nil {
		t.Fatal(err, p)
	}
	defer resp.Body.Close()
	if page, _ := io.ReadAll(resp.Body); !bytes.Contains(page, []byte("<html")) {
		t.Errorf("the status page is:\n%s", page)
	}
	console, token, _ := strings.Cut(regexp.MustCompile(`http://\S+#token=\w+`).FindString(out), "#")
	proctest.Eventually(t, "the console has something to show", func() bool {
		page := fetch(t, console+"status.json")
		return strings.Contains(page, `"kind":"rejected rows"`) && strings.Contains(page, `"kind":"dead letters"`) && strings.Contains(page, `"name":"live"`)
	})
	fetch(t, strings.Replace(console, "//", "//:"+strings.TrimPrefix(token, "token=")+"@", 1)+"debug/pprof/")
	if p.stop(); p.stderr.String() != "" {
		t.Errorf("the demo logged: %v", p)
	}
}
