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
func (p *Poller) Rewind(ctx context.Context, to time.Time, tables ...string) (_ []Move, err error) {
	if p, err = p.expanded(ctx); err != nil {
		return nil, err
	}
	f := p.feed
	chosen, err := p.choose(tables...)
	if err != nil {
		return nil, err
	}
	if f.Stream != nil && len(chosen) < len(f.Tables) {
		return nil, errors.New("the tables of a change stream share its positions: rewind them all, or replay one from the archive")
	}
	view, err := f.Store.View(ctx)
	if err != nil {
		return nil, err
	}
	if to = to.UTC(); to.After(view.Time.Add(clockSlack)) {
		return nil, fmt.Errorf("%s is in the future, and changes until then would be skipped: give an earlier time", to.Format(time.RFC3339))
	} else if to.After(view.Time) {
		to = view.Time
	}
	if f.Stream != nil {
		if err := f.Stream.CheckRetained(ctx, to); err != nil {
			return nil, err
		}
	}
	moves := make([]Move, len(chosen))
	err = f.Store.Change(ctx, "spez-rewind", view, func(v *state.View) (state.Change, error) {
		for i, t := range chosen {
			from, _ := v.Watermark(t.ID)
			moves[i] = Move{Table: t.Name, From: from, To: to}
		}
		return f.Settings.Rewind(v, to, chosen.IDs())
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
func (p *Poller) SwitchSource(ctx context.Context) error {
	p, err := p.live(ctx)
	if err != nil {
		return err
	}
	f := p.feed
	view, err := f.Store.View(ctx)
	if err != nil || f.Settings.CheckSource(view) == nil {
		return err
	}
	var earliest time.Time
	if f.Stream != nil && view.Feed.Stream != f.Settings.Stream {
		earliest, err = f.Stream.Succeed(ctx, view.Feed.Stream, f.Settings.SwitchPoint(view), f.Settings.Snapshot)
	}
	if problem.Is(err) {
		return fmt.Errorf("let the feed run on its old source until it has passed the stream's creation (after scans, snapshot=true will do instead): %w", err)
	} else if err != nil {
		return err
	}
	return f.Store.Change(ctx, "spez-switch", view, func(v *state.View) (state.Change, error) {
		return f.Settings.SwitchSource(v, earliest), nil
	})
}

// SwitchSink ties a feed to the configured destinations and hash keys, in place of those that it
// had before. Run refuses to do that by itself, since the old ones would silently
// miss rows. The positions stay, so the new destinations get only what follows: to
// fill them, rewind. Replicas that still have the old settings stop with an error.
func (p *Poller) SwitchSink(ctx context.Context) error {
	if err := p.requireSinks(); err != nil {
		return err
	}
	p, err := p.expanded(ctx)
	if err != nil {
		return err
	}
	view, err := p.feed.Store.View(ctx)
	if err == nil {
		err = p.feed.Store.Change(ctx, "spez-switch", view, p.feed.Settings.SwitchSink)
	}
	return err
}
