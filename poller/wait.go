package poller

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/capture"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/state"
)

// waitPoll is how often Wait looks at the positions at first. It slows to once a second.
const waitPoll = 50 * time.Millisecond

// Wait returns once the sink has confirmed every change to the configured tables that
// was committed up to a time, or until now if that is zero. A snapshot that is under way
// must end too, and a copy must be complete up to that time. Rejected rows do not hold it up.
//
// It asks the running replicas to hurry, if this account may write the state. If ctx
// ends first, the error names the tables that are behind.
func (p *Poller) Wait(ctx context.Context, until time.Time) error {
	return p.wiring.follow(ctx, func(f *monitor.Feed) (capture.Outcome, error) {
		return capture.Outcome{}, wait(ctx, f, &until)
	})
}

// wait sets a zero until to the present.
func wait(ctx context.Context, f *monitor.Feed, until *time.Time) error {
	var behind []string
	for began, asked := time.Now(), false; ; {
		view, err := f.Store.Brief(ctx)
		if err == nil {
			err = f.Settings.CheckSource(view)
		}
		if err == nil {
			if until.IsZero() {
				*until = view.Time
			}
			behind = nil
			for _, t := range f.Tables {
				if !view.HasSent(t.ID, *until) {
					behind = append(behind, t.Name)
				}
			}
			if len(behind) == 0 {
				return nil
			} else if !asked && view.Feed != nil && !until.After(view.Time) {
				asked = true
				_ = f.Store.Change(ctx, "spez-wait", view, state.Hurry(*until)) // without it the wait is only longer
			}
		} else if !failure.IsOutage(err) {
			return err
		}
		if ended := gax.Sleep(ctx, min(max(waitPoll, time.Since(began)/20), time.Second)); ended != nil && behind == nil {
			return errors.Join(ended, err)
		} else if ended != nil {
			return fmt.Errorf("feed %s has not sent %s up to %s, and `spez status` says how far it is: %w",
				f.Settings.Name, strings.Join(behind, ", "), until.UTC().Format(time.RFC3339Nano), ended)
		}
	}
}
