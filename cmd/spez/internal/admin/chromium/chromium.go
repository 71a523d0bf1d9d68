// Package chromium drives a real browser for the tests of the console.
package chromium

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
)

// Browser drives one tab of Chromium by the DevTools protocol, over pipes.
type Browser struct {
	t             testing.TB
	send, receive *os.File
	replies       *bufio.Reader
	session       string
	lastID        int
}

type params = map[string]any

// Open shows a page until the test ends.
func Open(t testing.TB, url string) *Browser {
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

	b := &Browser{t: t, send: send, receive: replies, replies: bufio.NewReader(replies)}
	target := b.call("Target.createTarget", params{"url": "about:blank"}).TargetID
	b.session = b.call("Target.attachToTarget", params{"targetId": target, "flatten": true}).SessionID
	b.Size(1180, 700)
	b.Go(url)
	return b
}

type result struct {
	TargetID, SessionID string
	Data                []byte
	Result              struct{ Value string }
}

func (b *Browser) call(method string, p params) result {
	b.t.Helper()
	b.lastID++
	_ = b.receive.SetReadDeadline(time.Now().Add(2 * time.Minute))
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

// Eval returns the value of an expression as text, or "" if it throws.
func (b *Browser) Eval(expression string) string {
	b.t.Helper()
	return b.call("Runtime.evaluate", params{"expression": "String(" + expression + ")"}).Result.Value
}

// Go opens an address.
func (b *Browser) Go(url string) { b.call("Page.navigate", params{"url": url}) }

// OnEachPage has a script run before those of each page that is opened from now on.
func (b *Browser) OnEachPage(script string) {
	b.call("Page.enable", params{})
	b.call("Page.addScriptToEvaluateOnNewDocument", params{"source": script})
}

// Size sets the size of the window.
func (b *Browser) Size(width, height int) {
	b.call("Emulation.setDeviceMetricsOverride", params{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false})
}

// Scheme asks for the "light" or the "dark" colours.
func (b *Browser) Scheme(name string) {
	b.call("Emulation.setEmulatedMedia", params{"features": []params{{"name": "prefers-color-scheme", "value": name}}})
}

// Text returns what the page shows, with single spaces between its words.
func (b *Browser) Text() string {
	return strings.Join(strings.Fields(b.Eval("document.body.innerText")), " ")
}

// Shows waits until the page has all the texts at once.
func (b *Browser) Shows(texts ...string) {
	b.t.Helper()
	b.Until(fmt.Sprintf("the page shows %q", texts), func() bool {
		page := b.Text()
		for _, text := range texts {
			if !strings.Contains(page, text) {
				return false
			}
		}
		return true
	})
}

// Until waits for a condition, and if that fails, logs what the page shows.
func (b *Browser) Until(what string, cond func() bool) {
	b.t.Helper()
	met := false
	defer func() {
		if !met {
			b.t.Log("the page shows:", b.Text())
		}
	}()
	proctest.Eventually(b.t, what, cond)
	met = true
}

// Use waits for a link, a button or a summary whose text begins so, in the dialog if that is open. It
// gives it the focus and presses Enter, so it works only on what the keyboard can reach.
func (b *Browser) Use(text string) {
	b.t.Helper()
	b.Until("the keyboard reaches "+text, func() bool {
		return b.Eval(`(e => (e.focus(), document.activeElement === e && e.tabIndex >= 0))([...(document.querySelector("dialog[open]") ?? document).
			querySelectorAll("a, button, summary")].find(e => e.checkVisibility() && e.innerText.startsWith(`+strconv.Quote(text)+`)))`) == "true"
	})
	b.Type("\r")
}

// Type presses a key for each character.
func (b *Browser) Type(text string) {
	for _, r := range text {
		key := params{"type": "keyDown", "text": string(r), "key": string(r)}
		if r == '\r' {
			key["key"], key["windowsVirtualKeyCode"] = "Enter", 13
		}
		b.call("Input.dispatchKeyEvent", key)
	}
}

// Screenshot returns the whole page as a PNG.
func (b *Browser) Screenshot() []byte {
	var width, height int
	_, _ = fmt.Sscan(b.Eval(`innerWidth + " " + document.documentElement.scrollHeight`), &width, &height) // an empty picture shows a failure
	return b.call("Page.captureScreenshot", params{"captureBeyondViewport": true, "clip": params{"x": 0, "y": 0, "width": width, "height": height, "scale": 1}}).Data
}
