package poller_test

import (
	"testing"
	"time"

	"github.com/spez/spez/internal/proctest"
)

func TestLongAFirstRunStartsWhereItCanHaveExactRows(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	s := itemsStack(t, googleSQL,
		createStream(googleSQL, "changes", items, "OLD_AND_NEW_VALUES"), createStream(googleSQL, "whole", items, "NEW_ROW"))
	long := s.put(0, 1, 1, "a")
	s.apply(rename(0, "expired"))
	s.expireVersions()
	s.apply(rename(0, "b"))
	rec := &recorder{}
	cfg := s.config(rec)
	cfg.ChangeStream, cfg.Tables[0].Start = "changes", long
	wantError(t, s.tryOnce(cfg), "startingTimestamp", "missingColumns=latest")
	equal(t, "units that were stored", len(s.status(s.poller(cfg)).Units), 0)

	cfg.Tables[0].Start = time.Time{}
	log := logged(&cfg)
	s.once(cfg)
	equal(t, "history", history(rec.all()), []string{"update 0 blue/b"})
	equal(t, "warnings", log.count("the feed starts after them"), 1)

	_, err := s.poller(cfg).Feed().Rewind(t.Context(), long)
	wantError(t, err, "no longer has the rows")
	s.once(cfg)
	equal(t, "events after the refusal", rec.len(), 1)

	cfg.Feed, cfg.ChangeStream = "whole", "whole"
	s.once(cfg)
	equal(t, "events from whole rows", rec.len(), 1+3)
}
