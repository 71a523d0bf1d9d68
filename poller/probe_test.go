package poller_test

import (
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/speztest"
)

// The scan package tests probes step by step. This is a whole feed, with the default poll interval.
func TestLongIdleTablesShareAQuery(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s, tables := manyTables(t, 3)
	sink := &recorder{}
	cfg := s.config(sink, tables...)
	cfg.CheckpointInterval, cfg.ProbeIdleTables = 0, true
	for i := range cfg.Tables {
		cfg.Tables[i].PollInterval = 0
	}
	probes := s.counter(tagged("spez-probe"))
	p := s.start(cfg)
	awaitMore(t, probes, 1)
	s.awaitPast(p.Poller, s.status(p.Poller).Time)
	s.apply(item("t1", 0, "a"))
	sink.await(t, 1)

	s.Inject(speztest.Fault{Match: tagged("spez-probe"), Stall: true})
	s.apply(item("t0", 1, "a"), item("t2", 2, "a"))
	must(t, p.Wait(t.Context(), time.Time{}))
	exactlyOnce(t, sink.all(), 3)
}
