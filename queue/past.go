package queue

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
)

// A long group whose messages were sent one by one stands in the way of all others until each has been parked, which
// is a write. Meanwhile a query looks past it, which is only a read.
const (
	maxBlockers = 32
	// maxPassed bounds the index entries that one such query steps over.
	maxPassed = 100_000
)

// blockers returns the few groups that take up most of the candidates, if there are such.
func (pl plan) blockers(candidates int) []string {
	groups := map[string]bool{}
	for _, p := range pl.parkings {
		groups[p.message.groupID] = true
	}
	if pl.full || len(groups) > maxBlockers || len(pl.parkings) < min(candidates/2, maxParkings) {
		return nil
	}
	return slices.Collect(maps.Keys(groups))
}

// past returns up to limit ready messages that are in none of these groups.
func (s *scanner) past(ctx context.Context, groups []string, limit int) (found []*row, err error) {
	d, err := s.q.dialect(ctx)
	if err != nil {
		return nil, err
	}
	t, columns := s.q.table, strings.Join(stateIndexColumns, ", ")
	hint := fmt.Sprintf(d.Pick("@{FORCE_INDEX=%s, spanner_emulator.disable_query_null_filtered_index_check=true}", " /*@ FORCE_INDEX = %s */"), d.Quote(t.unqualified(t.byState)))
	stmt := d.Statement(fmt.Sprintf(`SELECT %s FROM (SELECT %[1]s FROM %s%s
		WHERE state IS NOT NULL AND state = '%s' AND shard IN (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
		AND due_at = @p1 AND changed_at >= @p2 AND seq IS NOT NULL LIMIT %d) AS m WHERE group_id IS NULL OR NOT (group_id %s) LIMIT %d`,
		columns, d.Quote(t.name), hint, ready, maxPassed, d.Pick("IN UNNEST(@p3)", "= ANY(@p3)"), limit), untimed, s.pastFloor, groups)
	tx := s.q.client.Single()
	err = tx.QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-queue-past"}).Do(func(src *spanner.Row) error {
		r, err := decodeRow(src, stateIndexColumns)
		if err == nil && !r.misplaced() {
			found = append(found, r)
		}
		return err
	})
	if err == nil && len(found) == 0 {
		s.pastFloor, err = tx.Timestamp()
	}
	return found, err
}

// planPast plans anew with the messages behind the groups that block a plan. Every other time
// that it finds some, parking waits, so that neither holds the other up for long.
func (r *Receiver) planPast(ctx context.Context, pl plan, candidates []*row, b budget) plan {
	groups := pl.blockers(len(candidates))
	if groups == nil {
		r.scanner.pastFloor = time.Time{}
	}
	if groups == nil || len(pl.runs) > b.messages/2 {
		return pl
	}
	var behind []*row
	err := r.scanner.reads.Try(ctx, func(ctx context.Context) (err error) {
		behind, err = r.scanner.past(ctx, groups, max(b.messages, minScan))
		return err
	})
	if err == nil && len(behind) == 0 {
		return pl
	}
	seen := map[string]bool{}
	candidates = slices.DeleteFunc(slices.Concat(candidates, behind), func(c *row) (repeat bool) {
		repeat, seen[c.key] = seen[c.key], true
		return repeat
	})
	var wider plan
	if err == nil {
		wider, err = r.plan(ctx, candidates, b)
	}
	if err != nil {
		r.log.WarnContext(ctx, "could not look past a long group, so the messages behind it wait until it has been set aside", "error", err)
		return pl
	}
	if r.parkingWaited = !r.parkingWaited; r.parkingWaited {
		wider.parkings, wider.stale = nil, true
	}
	return wider
}
