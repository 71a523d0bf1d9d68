package admin

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"io"
	"net/http"
	"strings"
	"sync"
)

//go:embed page
var files embed.FS

// joined returns the text of some of the page's files.
func joined(names ...string) string {
	var all strings.Builder
	for _, name := range names {
		text, _ := files.ReadFile("page/" + name) // they are part of the program
		all.Write(text)
	}
	return all.String()
}

// page returns the one document, and a policy that lets it run its own script and style and nothing else.
var page = sync.OnceValues(func() (document, policy string) {
	policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
	document = joined("page.html")
	script := joined("dom.js", "views.js", "rejects.js", "job.js", "queue.js", "actions.js", "main.js")
	for _, part := range [][2]string{{"style", joined("page.css")}, {"script", script}} {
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
