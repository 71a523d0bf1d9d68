package poller_test

import (
	"testing"
	"time"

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
