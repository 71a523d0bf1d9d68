package telemetry_test

import (
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/spez/spez/cmd/spez/internal/telemetry"
)

func TestLogsQuoteNoReplyAndNoLongInput(t *testing.T) {
	var out strings.Builder
	for _, log := range []*slog.Logger{telemetry.TextLogger(&out, slog.LevelInfo),
		telemetry.JSONLogger(&out, slog.LevelInfo, "")} {
		log.Info(`Unsolicited response received on idle HTTP channel starting with "hunter2"; err=<nil>`)
		log.Error("failed", "error", errors.New("the subject "+strings.Repeat("x", 1<<20)+": the fix"))
	}
	if got := out.String(); len(got) > 2000 || strings.Contains(got, "hunter2") || strings.Count(got, ": the fix") != 2 {
		t.Errorf("%d bytes: %.2000s", len(got), got)
	}
}
