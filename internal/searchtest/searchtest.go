// Package searchtest runs OpenSearch for a test, on loopback.
package searchtest

import (
	"cmp"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spez/spez/internal/child"
	"github.com/spez/spez/internal/proctest"
)

// startTimeout is several times what a start takes on two busy cores.
const startTimeout = 5 * time.Minute

// Server is an OpenSearch or an Elasticsearch with no login.
type Server struct {
	// URL has the form http://HOST:PORT.
	URL string
}

// Start returns the server that SPEZ_SEARCH_URL names, or else starts conda-forge's OpenSearch until the test
// ends. Without that in SPEZ_OPENSEARCH, by default /opt/spez-opensearch, the test is skipped, or fails in CI.
func Start(t testing.TB) *Server {
	t.Helper()
	if url := os.Getenv("SPEZ_SEARCH_URL"); url != "" {
		return &Server{URL: url}
	}
	prefix := cmp.Or(os.Getenv("SPEZ_OPENSEARCH"), "/opt/spez-opensearch")
	proctest.Need(t, prefix+"/bin/opensearch")
	home, port := makeHome(t, prefix+"/libexec/opensearch"), proctest.FreePort(t)
	cmd := proctest.Unprivileged("KILL",
		home+"/bin/opensearch", "-Ediscovery.type=single-node", "-Enetwork.host=127.0.0.1", "-Ehttp.port="+port,
		"-Etransport.port="+proctest.FreePort(t), "-Ecluster.routing.allocation.disk.threshold_enabled=false")
	log := &child.Output{Limit: 1 << 20}
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "OPENSEARCH_JAVA_HOME=" + prefix + "/lib/jvm",
		"OPENSEARCH_TMPDIR=" + home + "/logs", "OPENSEARCH_JAVA_OPTS=-Xms768m -Xmx768m -XX:TieredStopAtLevel=1",
	}
	process, err := child.Start(cmd)
	proctest.Must(t, err)
	t.Cleanup(process.Kill)
	for deadline := time.After(startTimeout); !strings.Contains(log.String(), "indices into cluster_state"); {
		select {
		case <-process.Done():
			t.Fatalf("OpenSearch has ended:\n%s", log)
		case <-deadline:
			t.Fatalf("OpenSearch has not started:\n%s", log)
		case <-time.After(250 * time.Millisecond):
		}
	}
	return &Server{URL: "http://127.0.0.1:" + port}
}

// makeHome returns a home that any user may write, with the programs of an installed one.
func makeHome(t testing.TB, installed string) string {
	home := proctest.OpenDir(t)
	for _, name := range []string{"plugins", "extensions", "logs", "config"} {
		proctest.Must(t, os.MkdirAll(filepath.Join(home, name), 0o777))
		proctest.Must(t, os.Chmod(filepath.Join(home, name), 0o777))
	}
	for _, name := range []string{"bin", "config"} {
		proctest.Must(t, os.CopyFS(filepath.Join(home, name), os.DirFS(filepath.Join(installed, name))))
	}
	for _, name := range []string{"agent", "lib", "modules"} {
		proctest.Must(t, os.Symlink(filepath.Join(installed, name), filepath.Join(home, name)))
	}
	return home
}

// Do makes a request that must succeed, and returns the answer.
func (s *Server) Do(t testing.TB, method, path, body string) string {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, s.URL+"/"+path, strings.NewReader(body))
	proctest.Must(t, err)
	req.Header.Set("Content-Type", "application/json")
	reply, err := http.DefaultClient.Do(req)
	proctest.Must(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	if err != nil || reply.StatusCode >= http.StatusMultipleChoices {
		t.Fatalf("%s %s: %s, %v: %.2000s", method, path, reply.Status, err, text)
	}
	return string(text)
}
