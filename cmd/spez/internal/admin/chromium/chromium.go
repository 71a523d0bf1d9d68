package admin

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
)

// browser drives one tab of Chromium by the DevTools protocol, over pipes.
type browser struct {
	t       *testing.T
	send    *os.File
	replies *bufio.Reader
	session string
	lastID  int
}

type params = map[string]any

func openBrowser(t *testing.T, url string) *browser {
	t.Helper()
	profile, err := os.MkdirTemp("", "spez-chromium") // not t.TempDir, which fails if a child writes during cleanup
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(profile) })
	cmd := exec.Command(proctest.Need(t, "chromium"), "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
		"--disable-background-networking", "--disable-component-update", "--disable-sync", "--remote-debugging-pipe",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--user-data-dir="+profile)
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox")
	}
	theirIn, send, err1 := os.Pipe()
	replies, theirOut, err2 := os.Pipe()
	if err1 != nil || err2 != nil {
		t.Fatal(err1, err2)
	}
	cmd.ExtraFiles = []*os.File{theirIn, theirOut}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	theirIn.Close()
	theirOut.Close()
	t.Cleanup(func() {
		send.Close() // Chromium ends when its pipe does
		defer time.AfterFunc(10*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
		_ = cmd.Wait()
		replies.Close()
	})
	_ = replies.SetReadDeadline(time.Now().Add(2 * time.Minute))

	b := &browser{t: t, send: send, replies: bufio.NewReader(replies)}
	target := b.call("Target.createTarget", params{"url": "about:blank"}).TargetID
	b.session = b.call("Target.attachToTarget", params{"targetId": target, "flatten": true}).SessionID
	b.call("Page.navigate", params{"url": url})
	return b
}

type result struct {
	TargetID, SessionID string
	Result              struct{ Value string }
}

func (b *browser) call(method string, p params) result {
	b.t.Helper()
	b.lastID++
	request, _ := json.Marshal(struct {
		ID      int    `json:"id"`
		Session string `json:"sessionId,omitempty"`
		Method  string `json:"method"`
		Params  params `json:"params"`
	}{b.lastID, b.session, method, p})
	if _, err := b.send.Write(append(request, 0)); err != nil {
		b.t.Fatal(err)
	}
	for {
		message, err := b.replies.ReadBytes(0)
		if err != nil {
			b.t.Fatalf("%s: %v", method, err)
		}
		var reply struct {
			ID     int
			Result result
		}
		if json.Unmarshal(message[:len(message)-1], &reply) == nil && reply.ID == b.lastID {
			return reply.Result
		}
	}
}

// eval returns the value of an expression as text, or "" if it throws.
func (b *browser) eval(expression string) string {
	b.t.Helper()
	return b.call("Runtime.evaluate", params{"expression": "String(" + expression + ")"}).Result.Value
}
