package poller

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/state"
)

// waitPoll is how often Wait looks at the positions at first. It slows to once a second.
const waitPoll = 50 * time.Millisecond

// Wait returns once the sink has confirmed every change to the configured tables that
// was committed up to a time, or until now if that is zero. A snapshot that is under way
// must end too. Rejected rows and gaps do not hold it up.
//
// It asks the running replicas to hurry, if this account may write the state. If ctx
// ends first, the error names the tables that are behind.
func (p *Poller) Wait(ctx context.Context, until time.Time) error {
	return p.following(ctx, func(p *Poller) error { return p.wait(ctx, &until) })
}

// wait sets a zero until to the present.
func (p *Poller) wait(ctx context.Context, until *time.Time) error {
	var behind []string
	for began, asked := time.Now(), false; ; {
		view, err := p.feed.Store.Brief(ctx)
		if err == nil {
			err = p.feed.Settings.CheckSource(view)
		}
		if err == nil {
			if until.IsZero() {
				*until = view.Time
			}
			behind = nil
			for _, t := range p.feed.Tables {
				if !view.HasSent(t.ID, *until) {
					behind = append(behind, t.Name)
				}
			}
			if len(behind) == 0 {
				return nil
			} else if !asked && !until.After(view.Time) {
				asked = true
				_ = p.feed.Store.Change(ctx, "spez-wait", view, state.Hurry(*until)) // without it the wait is only longer
			}
		} else if !failure.IsOutage(err) {
			return err
		}
		if ended := gax.Sleep(ctx, min(max(waitPoll, time.Since(began)/20), time.Second)); ended != nil && behind == nil {
			return errors.Join(ended, err)
		} else if ended != nil {
			return fmt.Errorf("feed %s has not sent %s up to %s, and `spez status` says how far it is: %w",
				p.cfg.Feed, strings.Join(behind, ", "), until.UTC().Format(time.RFC3339Nano), ended)
		}
	}
}

// ResendWhere has the feed send a table's rows that meet an SQL condition again, now or
// when it next runs, and returns how many meet it at present. A stream sends them as a
// snapshot. A scan sends them as upserts, under the IDs that they had.
//
// The condition is run as it is, in a read-only query: it must come from an operator,
// never from a user. A table takes one such request at a time.
func (p *Poller) ResendWhere(ctx context.Context, table, condition string) (_ int64, err error) {
	if p, err = p.expanded(ctx); err != nil {
		return 0, err
	}
	chosen, err := p.choose(table)
	if err != nil {
		return 0, err
	}
	rows, err := p.feed.Count(ctx, chosen[0], condition)
	if err != nil {
		return 0, err
	}
	view, err := p.feed.Store.View(ctx)
	if err != nil {
		return 0, err
	}
	return rows, p.feed.Store.Change(ctx, "spez-resend", view, func(v *state.View) (state.Change, error) {
		return p.feed.Settings.ResendWhere(v, chosen[0].ID, condition)
	})
}
