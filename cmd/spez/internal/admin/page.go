package admin

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"io"
	"net/http"
	"strings"
	"sync"
)

var (
	//go:embed page/page.html
	markup string
	//go:embed page/page.css
	style string
	//go:embed page/dom.js
	domScript string
	//go:embed page/views.js
	viewsScript string
	//go:embed page/main.js
	mainScript string
)

// page returns the one document, and a policy that lets it run its own script and style and nothing else.
var page = sync.OnceValues(func() (document, policy string) {
	policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
	document = markup
	for _, part := range [][2]string{{"style", style}, {"script", domScript + viewsScript + mainScript}} {
		// A browser hashes the text after it has normalised the line ends.
		element, text := part[0], strings.ReplaceAll(part[1], "\r\n", "\n")
		sum := sha256.Sum256([]byte(text))
		policy += "; " + element + "-src 'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
		document = strings.Replace(document, "<"+element+">", "<"+element+">"+text, 1)
	}
	return document, policy
})

func (s *Server) servePage(w http.ResponseWriter, _ *http.Request) {
	document, policy := page()
	if s.cfg.Token != "" { // another site could lay its own buttons over a framed page's
		policy += "; frame-ancestors 'none'"
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", policy)
	_, _ = io.WriteString(w, document)
}
