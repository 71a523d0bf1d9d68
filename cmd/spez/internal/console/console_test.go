package console

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestTerminalKeepsProgressBelowTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var screen strings.Builder
		c := &Console{w: &screen, width: func() int { return 8 }}
		stop := c.Progress(nil, func() string { return "12 rows, and more than fits" })
		time.Sleep(3*redrawEvery + time.Millisecond)
		fmt.Fprintln(c, "a log line")
		stop()
		fmt.Fprintln(c, "done")
		if want := eraseLine + "12 rows" + eraseLine + "a log line\n12 rows" + eraseLine + "done\n"; screen.String() != want {
			t.Errorf("got %q, want %q", &screen, want)
		}
	})
}

func TestElsewhereProgressIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var file strings.Builder
		c, lines := New(&file), []string{"12 rows", "", "34 rows"}
		stop := c.Progress(slog.New(slog.NewTextHandler(c, nil)), func() (line string) {
			line, lines = lines[0], lines[1:]
			return line
		})
		time.Sleep(3*logEvery + time.Millisecond)
		stop()
		if got := file.String(); strings.Count(got, "\n") != 2 || !strings.Contains(got, "34 rows") || strings.Contains(got, eraseLine) {
			t.Errorf("got %q", got)
		}
	})
}
