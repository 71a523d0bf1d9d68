package admin

import (
	"cmp"
	"fmt"
	"strings"
	"time"
)

// verdict is the whole picture in a few words.
type verdict struct {
	Level string `json:"level"`
	Text  string `json:"text"`
}

// standing is what both the page and status.json begin with.
type standing struct {
	Title   string    `json:"title"`
	Version string    `json:"version"`
	Time    time.Time `json:"time"`
	// Stale is set unless the stored state has been read in the last seconds.
	Stale       bool    `json:"stale"`
	SharedError string  `json:"shared_error"`
	Stopping    bool    `json:"stopping"`
	Verdict     verdict `json:"verdict"`
	Attention   []item  `json:"attention"`
}

func (s *Server) counting(p *picture) bool {
	return s.cfg.Store != nil && time.Since(p.queues.time) > countsStaleAfter
}

func (s *Server) standing(p *picture) standing {
	v := standing{
		Title: s.cfg.Title, Version: s.cfg.Version, Time: time.Now().UTC(), Stopping: s.stopping(),
		Attention: append([]item{}, p.attention...),
	}
	if err := cmp.Or(p.feeds.err, p.queues.err); err != nil {
		v.SharedError = err.Error()
	}
	v.Stale = s.cfg.Store != nil && (v.SharedError != "" || v.Time.Sub(p.feeds.time) > staleAfter)
	switch {
	case v.Stopping:
		v.Verdict = verdict{warn, "Stopping"}
	case v.Stale:
		v.Verdict = verdict{bad, "Stored state cannot be read"}
	case len(v.Attention) > 0:
		first := v.Attention[0]
		v.Verdict = verdict{first.Level, strings.ToUpper(first.Kind[:1]) + first.Kind[1:]}
		if len(v.Attention) > 1 {
			v.Verdict.Text += fmt.Sprintf(", and %d more", len(v.Attention)-1)
		}
	case s.counting(p):
		v.Verdict = verdict{warn, "Counting the queues"}
	default:
		v.Verdict = verdict{good, "Healthy"}
	}
	return v
}
