// Package console shares standard error between logs and a line of progress.
package console

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"time"

	"golang.org/x/term"
)

const (
	redrawEvery = 200 * time.Millisecond
	logEvery    = 10 * time.Second
	eraseLine   = "\r\x1b[K"
)

// Console is a writer that keeps the progress line below what is written.
type Console struct {
	w     io.Writer
	width func() int // nil unless w is a terminal

	mu   sync.Mutex
	line string // what the last row of the terminal shows
}

// New returns a Console on w.
func New(w io.Writer) *Console {
	c := &Console{w: w}
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		c.width = func() int {
			width, _, _ := term.GetSize(int(f.Fd()))
			return width
		}
	}
	return c
}

// Terminal reports whether a person is watching.
func (c *Console) Terminal() bool { return c.width != nil }

// Write writes whole lines above the progress line.
func (c *Console) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.line != "" {
		fmt.Fprint(c.w, eraseLine)
		defer fmt.Fprint(c.w, c.line)
	}
	return c.w.Write(p)
}

func (c *Console) draw(line string) {
	// A line that wraps cannot be erased.
	if runes, width := []rune(line), c.width(); width > 0 && len(runes) >= width {
		line = string(runes[:width-1])
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if line != c.line {
		c.line = line
		fmt.Fprint(c.w, eraseLine+line)
	}
}

// Progress shows what describe returns until stop is called: redrawn in place
// on a terminal, and logged every ten seconds elsewhere. An empty description
// shows nothing. describe is called from one goroutine, and not after stop.
func (c *Console) Progress(log *slog.Logger, describe func() string) (stop func()) {
	every, show := redrawEvery, c.draw
	if !c.Terminal() {
		every, show = logEvery, func(line string) {
			if line != "" {
				log.Info("progress", "state", line)
			}
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		defer show("")
		for tick := time.Tick(every); ; {
			select {
			case <-ctx.Done():
				return
			case <-tick:
				show(describe())
			}
		}
	})
	return func() { cancel(); wg.Wait() }
}
