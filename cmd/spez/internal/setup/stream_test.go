package setup

import (
	"strings"
	"testing"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller"
)

func TestOnlyAStreamThatWouldRecordSpezItselfAllowsExclusion(t *testing.T) {
	const create = "CREATE CHANGE STREAM s FOR ALL OPTIONS (value_capture_type = 'NEW_ROW')"
	for _, c := range []struct {
		table, sink string
		state       db
		allows      bool
	}{
		{config.AllTables, config.Queue, "source", true},
		{config.AllTables, config.Queue, "other", false},
		{config.AllTables, config.Postgres, "source", false},
		{"Orders", config.Queue, "source", false},
	} {
		settings := &config.Settings{Tables: []config.Table{{Name: c.table, Sink: c.sink}}}
		p := &planner{Config: Config{Settings: settings}, source: "source", state: c.state, sourceDDL: poller.SourceDDL{Stream: []string{create}}}
		if got := p.createStream(false)[0]; strings.HasSuffix(got, "'NEW_ROW', allow_txn_exclusion = true)") != c.allows {
			t.Errorf("%+v: %s", c, got)
		}
		if got := p.createStream(true)[0]; got != create {
			t.Errorf("%+v on an emulator: %s", c, got)
		}
	}
}
