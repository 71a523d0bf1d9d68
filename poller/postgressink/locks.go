package postgressink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/googleapis/gax-go/v2"
	"github.com/jackc/pgx/v5"

	"github.com/spez/spez/poller/copysink"
)

const (
	// feedLock is the key of the advisory lock under which a feed's tables change. The feed's name is $1.
	feedLock = "hashtext('spez ' || current_schema()), hashtext($1)"
	// creationLock keeps two from creating one thing, which fails one of them even with IF NOT EXISTS.
	creationLock = "SELECT pg_advisory_xact_lock(hashtext('spez creates'))"

	lockTries = 40
	lockPause = 5 * time.Millisecond
)

// feedLocked says that another replica is in a long step, or has frozen with the lock of the feed of this name.
type feedLocked struct{ name string }

func (feedLocked) Error() string { return "another replica holds the copy's lock" }
func (feedLocked) Unwrap() error { return copysink.ErrStale }

// endFrozen ends the sessions of Spez's that hold a feed's lock, and have long been waiting for their client.
// The server has no time limit for one that falls silent in the middle of a pipeline. Its transaction is rolled back.
const endFrozen = `SELECT pg_terminate_backend(a.pid) FROM pg_locks l JOIN pg_stat_activity a USING (pid)
	WHERE l.locktype = 'advisory' AND l.granted AND (l.classid::int, l.objid::int) = (` + feedLock + `)
		AND a.datname = current_database() AND a.usename = session_user
		AND a.application_name = current_setting('application_name')
		AND a.wait_event = 'ClientRead' AND a.state_change < now() - interval '10 s'`

// lockFeed returns the state of a feed's progress, which then stays so until the commit.
func (s session) lockFeed(ctx context.Context, feed string, seen copysink.Status) (progress, error) {
	err := s.exec(ctx, "SELECT pg_advisory_xact_lock("+feedLock+")", feedName(feed))
	if hasCode(err, lockNotAvailable) {
		return progress{}, feedLocked{feedName(feed)}
	} else if err != nil {
		return progress{}, err
	}
	p, err := s.progress(ctx, feed, "FOR UPDATE")
	if err == nil && p.Version != seen.Version {
		err = copysink.ErrStale
	}
	return p, err
}

// lockToAlter takes the lock that ALTER TABLE needs, but never waits for it:
// every reader that came later would wait as well, behind whoever is in the way.
func (s session) lockToAlter(ctx context.Context, tables []string) (err error) {
	if len(tables) == 0 {
		return nil
	}
	lock := "LOCK " + strings.Join(tables, ", ")
	// This mode holds up no reader, and waiting for it makes an automatic vacuum give way.
	if err := s.exec(ctx, lock+" IN SHARE UPDATE EXCLUSIVE MODE"); err != nil {
		return err
	}
	for range lockTries {
		err = s.try(ctx, func() error { return s.exec(ctx, lock+" IN ACCESS EXCLUSIVE MODE NOWAIT") })
		if !hasCode(err, lockNotAvailable) {
			break
		}
		if err := gax.Sleep(ctx, lockPause); err != nil {
			return err
		}
	}
	return err
}

// holders describes the oldest sessions that have a lock on some tables. Their queries may have row data.
const holders = `SELECT format('process %s (user %s, application %L, in a transaction for %s) has a lock on %s',
		COALESCE(l.pid::text, 'of a prepared transaction'), COALESCE(a.usename, 'unknown'), COALESCE(a.application_name, ''),
		COALESCE(date_trunc('second', now() - a.xact_start)::text, 'an unknown time'), min(l.relation::regclass::text))
	FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
	WHERE l.granted AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
		AND l.relation IN (SELECT unnest(ARRAY[to_regclass(name)::oid, conrelid, confrelid])
			FROM unnest($1::text[]) name LEFT JOIN pg_constraint ON contype = 'f' AND to_regclass(name) IN (conrelid, confrelid))
	GROUP BY l.pid, a.usename, a.application_name, a.xact_start ORDER BY a.xact_start LIMIT 3`

// explainFor is [explain] for work on some of the source's tables. Of a lock, it says who has it.
func (s *Sink) explainFor(ctx context.Context, sources []string, err error) error {
	if locked, ok := errors.AsType[feedLocked](err); ok {
		failed := s.transact(ctx, readWrite, func(tx session) error { return tx.exec(ctx, endFrozen, locked.name) })
		return explain(cmp.Or(failed, err))
	} else if !hasCode(err, lockNotAvailable) {
		return explain(err)
	}
	var who []string
	failed := s.transact(ctx, readWrite, func(tx session) (err error) {
		who, err = pgx.CollectRows(tx.rows(ctx, holders, tableNames(sources)), pgx.RowTo[string])
		return err
	})
	if failed != nil || len(who) == 0 {
		return explain(err)
	}
	return &copysink.Held{
		What:    fmt.Sprintf("the copy waits, and holds up no reader, because %s", strings.Join(who, ", and ")),
		Fix:     "end that transaction, as with SELECT pg_terminate_backend(PROCESS), or wait for it; nothing is lost",
		Passing: true,
	}
}
