// Package browsertest has the steps that the console's tests take in Chromium. Only tests may import it.
package browsertest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/spez/spez/internal/proctest"
)

// Tab is one tab of a browser of its own. A step that fails ends the test.
type Tab struct {
	t   testing.TB
	ctx context.Context
}

// Open shows a page until the test ends. The browser can reach only 127.0.0.1, and its time zone is Tokyo's.
// chromedp turns the sandbox off only for root.
func Open(t testing.TB, url string) *Tab {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(proctest.Need(t, "chromium")),
		chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true),
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.WSURLReadTimeout(2*time.Minute))
	ctx, closeBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(closeBrowser)
	ctx, closeTab := chromedp.NewContext(ctx)
	t.Cleanup(closeTab)

	b := &Tab{t: t, ctx: ctx}
	b.Size(1180, 700)
	call(b, emulation.SetTimezoneOverride, emulation.SetTimezoneOverrideParams{TimezoneID: "Asia/Tokyo"})
	b.Go(url)
	return b
}

func run[T any](b *Tab, action chromedp.Action[T]) T {
	b.t.Helper()
	result, err := chromedp.Run(b.ctx, action)
	if err != nil {
		b.t.Fatal(err)
	}
	return result
}

func call[P, R any](b *Tab, command cdp.Command[P, R], params P) {
	b.t.Helper()
	if _, err := chromedp.Call(b.ctx, command, params); err != nil {
		b.t.Fatal(err)
	}
}

// Go opens an address. It does not wait for a load, since an address that differs only after its # has none.
func (b *Tab) Go(url string) { call(b, page.Navigate, page.NavigateParams{URL: url}) }

// OnEachPage has a script run before those of each page that is opened from now on.
func (b *Tab) OnEachPage(script string) {
	call(b, page.AddScriptToEvaluateOnNewDocument, page.AddScriptToEvaluateOnNewDocumentParams{Source: script})
}

// Size sets the size of the window.
func (b *Tab) Size(width, height int64) { run(b, chromedp.EmulateViewport(width, height)) }

// Scheme asks for the "light" or the "dark" colours.
func (b *Tab) Scheme(name string) {
	features := []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: name}}
	call(b, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: features})
}

// Screenshot returns the whole page as a PNG.
func (b *Tab) Screenshot() []byte { return run(b, chromedp.FullScreenshot(100)) }

// Type presses a key for each character. As on a keyboard, and unlike with [chromedp.KeyEvent], a page that
// cancels the key's press also cancels its character.
func (b *Tab) Type(text string) {
	for _, r := range text {
		press := *kb.Encode(r)[0]
		press.Text = string(r)
		call(b, input.DispatchKeyEvent, press)
	}
}

// Eval returns the value of an expression as text, or "" if it throws, as it may while a page loads.
func (b *Tab) Eval(expression string) string {
	text, _ := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	return text
}

// Text returns what the page shows, with single spaces between its words.
func (b *Tab) Text() string {
	return strings.Join(strings.Fields(b.Eval("document.body.innerText")), " ")
}

// Shows waits until the page has all the texts at once, and returns all that it showed then.
func (b *Tab) Shows(texts ...string) (shown string) {
	b.t.Helper()
	b.Until(fmt.Sprintf("the page shows %q", texts), func() bool {
		shown = b.Text()
		return !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(shown, text) })
	})
	return shown
}

// Until waits for a condition, and if that fails, logs what the page shows.
func (b *Tab) Until(what string, cond func() bool) {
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

// focus waits for a link, a button or a summary whose text begins so, in the dialog if that is open, and focuses it.
func (b *Tab) focus(text string) {
	b.t.Helper()
	script := fmt.Sprintf(`(() => {
		const all = (document.querySelector("dialog[open]") ?? document).querySelectorAll("a, button, summary");
		const e = [...all].find(e => e.checkVisibility() && !e.ariaDisabled && e.innerText.startsWith(%q));
		e.focus();
		return document.activeElement === e && e.tabIndex >= 0;
	})()`, text)
	b.Until("the keyboard reaches "+text, func() bool { return b.Eval(script) == "true" })
}

// Use presses Enter on the link, button or summary whose text begins so. It works only on what the keyboard reaches.
func (b *Tab) Use(text string) {
	b.t.Helper()
	b.focus(text)
	b.Type("\r")
}

// DoubleClick clicks twice where [Tab.Use] would press Enter.
func (b *Tab) DoubleClick(text string) {
	b.t.Helper()
	b.focus(text)
	const middle = `(r => [r.x + r.width / 2, r.y + r.height / 2])(document.activeElement.getBoundingClientRect())`
	at := run(b, chromedp.Evaluate[[2]float64](middle))
	run(b, chromedp.MouseClickXY(at[0], at[1]))
	run(b, chromedp.MouseClickXY(at[0], at[1], chromedp.ClickCount(2)))
}
