package poller_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func (s stack) sourceConfig(source string, sink poller.Sink) poller.Config {
	if source == "stream" {
		return s.streamConfig(sink)
	}
	return s.config(sink)
}

func TestWaitReturnsOnceAWriteIsSent(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"scan", "stream"} {
		s := itemsStack(t, googleSQL)
		rec := &recorder{}
		cfg := s.sourceConfig(source, rec)
		cfg.Tables[0].PollInterval = time.Hour // only a wait can wake it
		p := s.start(cfg)
		for id := range 2 {
			s.put(id, id+1, 1, "a")
			must(t, s.poller(cfg).Wait(t.Context(), time.Time{}))
			equal(t, "events", rec.len(), id+1)
		}
		p.stop()
		ctx, giveUp := context.WithCancel(t.Context())
		s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
			if tagged("spez-wait")(c) { // Wait has seen that the table is behind, and asks for a hurry
				giveUp()
			}
			return false
		}})
		err := p.Wait(ctx, s.put(2, 3, 1, "a"))
		if giveUp(); !errors.Is(err, context.Canceled) {
			t.Errorf("with no replica, Wait = %v", err)
		}
		wantError(t, err, "has not sent "+items)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		err = p.Wait(ctx, time.Time{})
		if cancel(); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with no replica and a deadline, Wait = %v", err)
		}
	}
}

func TestLongResendWhere(t *testing.T) {
	proctest.Long(t)
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		source, op := "stream", "snapshot"
		if d == postgreSQL {
			source, op = "scan", "upsert"
		}
		s := itemsStack(t, d)
		rec := &recorder{}
		cfg := s.sourceConfig(source, rec)
		cfg.Tables[0].BatchSize, cfg.Tables[0].OrderingLanes = 2, 1
		p, id := s.poller(cfg), dialect.Dialect(d).Quote("ID")
		_, err := p.Feed().ResendWhere(t.Context(), items, "TRUE")
		wantError(t, err, "has not begun")
		s.put(0, 10, 10, "a")
		s.once(cfg)
		for _, bad := range []string{"", "nonsense = 1", id + " + 1", "TRUE) OR (TRUE", "TRUE; DELETE FROM " + items} {
			_, err := p.Feed().ResendWhere(t.Context(), items, bad)
			wantError(t, err, "not a condition")
		}
		rows, err := p.Feed().ResendWhere(t.Context(), items, id+" < 2 OR "+id+" > 6 -- both ends")
		must(t, err)
		_, err = p.Feed().ResendWhere(t.Context(), items, "TRUE")
		wantError(t, err, "spez wait")
		s.start(cfg)
		must(t, p.Wait(t.Context(), time.Time{}))
		again := rec.all()[10:]
		equal(t, "rows", column(again, "ID"), []string{"0", "1", "7", "8", "9"})
		if rows != 5 || slices.ContainsFunc(again, func(e seen) bool { return string(e.Op) != op }) {
			t.Errorf("%d rows were promised, and these came: %v", rows, history(again))
		}
	})
}

func TestWaitNeedsNoHeartbeatAndSkipsNoChange(t *testing.T) {
	t.Parallel()
	s, rec := newStack(t, speztest.Config{PartitionLifetime: time.Hour}, itemsDDL(googleSQL, items)), &recorder{}
	cfg := s.streamConfig(rec)
	quiet := cfg.Tables[0].Start.Add(10 * time.Microsecond)
	committed := s.put(0, 1, 1, "a")
	mend := s.Inject(speztest.Fault{Stall: true, Match: func(c speztest.Call) bool { // only queries with an end get through
		query, _ := c.Request.(*spannerpb.ExecuteSqlRequest)
		return tagged("spez-stream")(c) && query.Params.Fields["p2"].GetStringValue() == "" && query.Params.Fields["p3"].GetStringValue() != ""
	}})
	p := s.start(cfg)
	must(t, p.Wait(t.Context(), quiet))

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if p.Wait(ctx, committed.Add(time.Millisecond)) == nil {
		t.Fatal("Wait passed a change that was never read")
	}
	mend()
	must(t, p.Wait(t.Context(), committed))
	exactlyOnce(t, rec.all(), 1)
}

func TestLongAResendThatFailsOnARowHoldsNothingUp(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	for _, source := range []string{"scan", "stream"} {
		s, rec := itemsStack(t, googleSQL), &recorder{}
		cfg := s.sourceConfig(source, rec)
		s.put(0, 1, 1, "7")
		s.once(cfg)
		_, err := s.poller(cfg).Feed().ResendWhere(t.Context(), items, "CAST(Name AS INT64) = 8")
		must(t, err)
		s.put(1, 2, 1, "no number")
		ctx, cancel := context.WithTimeout(t.Context(), proctest.Patience)
		must(t, s.start(cfg).Wait(ctx, time.Time{}))
		cancel()
		equal(t, source, column(rec.all(), "ID"), []string{"0", "1"})
	}
}
