package poller_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/spez/spez/poller"
	"github.com/spez/spez/speztest"
)

func TestADestinationThatRefusesEverythingLosesNothing(t *testing.T) {
	t.Parallel()
	var broken atomic.Bool
	s, rec := itemsStack(t, googleSQL), &recorder{before: func(context.Context, poller.Batch) error {
		if broken.Load() {
			return poller.Permanent(errors.New("422"))
		}
		return nil
	}}
	cfg := s.streamConfig(rec)
	p := s.start(cfg)
	s.awaitPast(p.Poller, s.put(0, 1, 1, "first"))
	broken.Store(true)
	for _, name := range []string{"a", "b", "c"} {
		s.put(0, 1, 1, name)
	}
	s.awaitStatus(p.Poller, "it says why the table waits", func(st poller.Status) bool {
		return strings.Contains(st.ByTable[items].Problem.What, "refuses every row")
	})
	p.stop()
	wantError(t, s.tryOnce(cfg), "refuses every row", "422")
	p = s.start(cfg)
	p.awaitError(t, 0, "422")
	broken.Store(false)
	must(t, p.Wait(t.Context(), time.Time{}))
	equal(t, "names", column(rec.all(), "Name"), []string{"first", "a", "b", "c"})
	equal(t, "rejected", s.status(p.Poller).Rejected, map[string]int{})
}

// limited is a sink with a limit, which it either states or only enforces.
type limited struct {
	recorder
	stated int
}

func (s *limited) Describe(string) poller.Destination {
	return poller.Destination{MaxEventBytes: s.stated}
}

func TestADeleteGoesWithoutTheRowBeforeIfThatDoesNotFit(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	s.apply(item(items, 1, strings.Repeat("x", 2000)), item(items, 2, "small"))
	cfg := s.streamConfig(nil)
	cfg.Tables[0].OldValues = true
	s.apply(spanner.Delete(items, spanner.AllKeys()))
	for feed, stated := range map[string]int{"stated": 1000, "enforced": 0} {
		sink := &limited{stated: stated}
		sink.before = func(_ context.Context, b poller.Batch) error {
			for _, e := range b.Events {
				if len(e.Data) > 1000 {
					return poller.Permanent(errors.New("too large"))
				}
			}
			return nil
		}
		cfg.Feed, cfg.Sink = feed, sink
		s.once(cfg)
		before := map[string]string{}
		for _, e := range sink.all() {
			before[e.row["ID"]] = e.before["Name"]
		}
		equal(t, feed, before, map[string]string{"1": "", "2": "small"})
	}
}

func TestStateCommitsAreSerializableAndUnwatched(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL)
	lax, err := spanner.NewClientWithConfig(t.Context(), s.Spanner.DatabaseName(), spanner.ClientConfig{
		DisableNativeMetrics: true,
		TransactionOptions:   spanner.TransactionOptions{IsolationLevel: spannerpb.TransactionOptions_REPEATABLE_READ},
	}, s.ClientOptions("")...)
	must(t, err)
	defer lax.Close()
	var sound, other atomic.Int64
	s.Inject(speztest.Fault{Match: func(c speztest.Call) bool {
		var opts *spannerpb.TransactionOptions
		switch r := c.Request.(type) {
		case *spannerpb.ReadRequest:
			opts = r.GetTransaction().GetBegin()
		case *spannerpb.BeginTransactionRequest:
			opts = r.GetOptions()
		}
		if opts.GetIsolationLevel() == spannerpb.TransactionOptions_SERIALIZABLE && opts.GetExcludeTxnFromChangeStreams() {
			sound.Add(1)
		} else if opts.GetReadWrite() != nil {
			other.Add(1)
		}
		return false
	}})
	cfg := s.config(&recorder{})
	cfg.State = lax
	s.once(cfg)
	if sound.Load() == 0 || other.Load() > 0 {
		t.Errorf("%d transactions were as they must be, and %d were not", sound.Load(), other.Load())
	}
}
