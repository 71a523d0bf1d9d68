package poller_test

import (
	"fmt"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/internal/dialect"
)

func TestARowDeletionPolicyThatHasOvertakenAScanIsAGap(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d databasepb.DatabaseDialect) {
		t.Parallel()
		s := itemsStack(t, d)
		cfg := s.config(&recorder{})
		s.once(cfg)
		_, err := s.poller(cfg).Feed().Rewind(t.Context(), time.Now().Add(-10*24*time.Hour)) // as after an outage
		must(t, err)
		s.ddl("ALTER TABLE " + items + dialect.Dialect(d).Pick(
			" ADD ROW DELETION POLICY (OLDER_THAN(Timestamp, INTERVAL 9 DAY))", ` ADD TTL INTERVAL '9 days' ON "Timestamp"`))
		wantError(t, s.tryOnce(cfg), "row deletion policy")
		gaps := s.status(s.poller(cfg)).Gaps
		equal(t, "gaps", len(gaps), 1)
		equal(t, "its length", gaps[0].To.Sub(gaps[0].From).Round(time.Hour), 24*time.Hour)

		cfg.Feed = "new"
		s.once(cfg)
	})
}

// The lease is so long that the scan catches up before the replica next looks at the schema.
func TestAScanThatWasCutOffForLongerThanItsRowsLiveLeavesAGap(t *testing.T) {
	t.Parallel()
	s := itemsStack(t, googleSQL, "ALTER TABLE "+items+" ADD ROW DELETION POLICY (OLDER_THAN(Timestamp, INTERVAL 9 DAY))")
	cfg := s.config(&recorder{})
	cfg.LeaseDuration = time.Minute
	p := s.start(cfg)
	s.awaitPast(p.Poller, s.put(0, 1, 1, "a"))
	then := time.Now().Add(-10 * 24 * time.Hour)
	s.apply(spanner.Update("spez_tables", []string{"feed", "table_name", "history"},
		[]any{"default", items, fmt.Sprintf(`{"accounted":%q}`, then.Format(time.RFC3339Nano))}))
	_, err := p.Feed().Rewind(t.Context(), then)
	must(t, err)
	s.awaitPast(p.Poller, s.put(1, 2, 1, "a"))
	equal(t, "gaps", len(s.status(p.Poller).Gaps), 1)
}
