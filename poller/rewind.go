package poller

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
)

// clockSlack is how far a caller's "now" may be ahead of Spanner's.
const clockSlack = time.Minute

// Move says how a table's position was moved.
type Move struct {
	Table string
	// From is zero for a table that had not got past the beginning.
	From, To time.Time
}

// Rewind moves the positions of the named tables, or of all, so that the feed
// next sends the changes committed after to. It may move them forward as well.
//
// It is safe while replicas run: the units get new tokens, so no checkpoint from
// before can undo it. A change stream's tables move only together, and if the
// feed takes snapshots, moving it forward takes a new one, since changes are skipped.
func (f Feed) Rewind(ctx context.Context, to time.Time, tables ...string) (_ []Move, err error) {
	feed, chosen, view, err := f.open(ctx, tables...)
	if err != nil {
		return nil, err
	}
	if feed.Stream != nil && len(chosen) < len(feed.Tables) {
		return nil, errors.New("the tables of a change stream share its positions: " +
			"rewind them all, or replay one from the archive")
	}
	if to = to.UTC(); to.After(view.Time.Add(clockSlack)) {
		return nil, fmt.Errorf("%s is in the future, and changes until then would be skipped: give an earlier time", to.Format(time.RFC3339))
	} else if to.After(view.Time) {
		to = view.Time
	}
	if feed.Stream != nil {
		if err := feed.Stream.CheckStart(ctx, feed.Tables, to); err != nil {
			return nil, err
		}
	}
	moves := make([]Move, len(chosen))
	err = feed.Store.Change(ctx, "spez-rewind", view, func(v *state.View) (state.Change, error) {
		for i, t := range chosen {
			from, _ := v.Watermark(t.ID)
			moves[i] = Move{Table: t.Name, From: from, To: to}
		}
		return feed.Settings.Rewind(v, to, chosen.IDs())
	})
	if err != nil {
		return nil, err
	}
	return moves, nil
}

// SwitchSource makes a feed that read one source read the configured one: a
// change stream in place of scans or of another stream, scans in place of a
// stream, or a stream for fewer tables. Run refuses to do that by itself.
//
// The new source starts at the earliest of the old positions, so nothing is lost
// and a little may repeat. With [Config.Snapshot], a stream that follows scans starts
// with a snapshot instead. One that follows a stream which can no longer be read starts
// where it can, and the span between is a [Gap]. Replicas that still have the old settings
// stop with an error. If the feed already reads the configured source, nothing changes.
// With [AllTables], it also takes out of the feed the tables that are gone.
func (f Feed) SwitchSource(ctx context.Context) error {
	if f.wiring == nil {
		return errNoSettings
	}
	feed, err := f.wiring.present(ctx)
	if err != nil {
		return err
	}
	view, err := feed.Store.View(ctx)
	if err != nil || feed.Settings.CheckSource(view) == nil {
		return err
	}
	var earliest time.Time
	if feed.Stream != nil && view.Feed.Stream != feed.Settings.Stream {
		earliest, err = feed.Stream.Succeed(ctx, view.Feed.Stream, feed.Settings.SwitchPoint(view), feed.Settings.Snapshot)
	}
	if problem.Is(err) {
		return fmt.Errorf("let the feed run on its old source until it has passed the stream's creation (after scans, snapshot=true will do instead): %w", err)
	} else if err != nil {
		return err
	}
	return feed.Store.Change(ctx, "spez-switch", view, func(v *state.View) (state.Change, error) {
		return feed.Settings.SwitchSource(v, earliest), nil
	})
}

// SwitchSink ties a feed to the configured destinations, hash keys and hashed columns, in place of those that
// it had before. Run refuses to do that by itself, since the old destinations would silently miss rows, and a
// column that is no longer hashed is sent in the clear. Replicas that still have the old settings stop with an error.
//
// The positions stay, so a new destination of events gets only what follows: to fill it, rewind or resync.
// A copy is resynced by itself, and one that another feed owns is taken over.
func (f Feed) SwitchSink(ctx context.Context) error {
	feed, view, err := f.openToSend(ctx)
	if err != nil {
		return err
	}
	if err := feed.Settings.CheckSource(view); err != nil {
		return err
	}
	if err := f.wiring.takeOverCopies(ctx, feed, view.Feed == nil); err != nil {
		return err
	}
	return feed.Store.Change(ctx, "spez-switch", view, feed.Settings.SwitchSink)
}

// Resync has the feed send all present rows of the named tables again, or of all, now or when it next runs.
// A stream takes a snapshot, and a scan starts over. A copy then also loses the rows that the source lacks.
func (f Feed) Resync(ctx context.Context, tables ...string) error {
	feed, chosen, view, err := f.open(ctx, tables...)
	if err != nil {
		return err
	}
	if view.Feed == nil {
		return fmt.Errorf("feed %s has never run, and so has nothing to send again", f)
	}
	return feed.Store.Change(ctx, "spez-resync", view, func(v *state.View) (state.Change, error) {
		return feed.Settings.Resync(v, chosen.IDs(), "an operator asked for it")
	})
}

// ResendWhere has the feed send a table's rows that meet an SQL condition again, now or
// when it next runs, and returns how many meet it at present. A stream sends them as a
// snapshot. A scan sends them as upserts, under the IDs that they had.
//
// The condition is run as it is, in a read-only query: it must come from an operator,
// never from a user. A table takes one such request at a time.
func (f Feed) ResendWhere(ctx context.Context, table, condition string) (int64, error) {
	feed, chosen, view, err := f.open(ctx, table)
	if err != nil {
		return 0, err
	}
	rows, err := feed.Count(ctx, chosen[0], condition)
	if err != nil {
		return 0, err
	}
	return rows, feed.Store.Change(ctx, "spez-resend", view, func(v *state.View) (state.Change, error) {
		return feed.Settings.ResendWhere(v, chosen[0].ID, condition)
	})
}
