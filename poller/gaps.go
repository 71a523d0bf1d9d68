package poller

import (
	"context"
	"time"

	"github.com/spez/spez/poller/internal/state"
)

// Gap is a span in which a table's changes may have been missed, because the table did
// not exist or the change stream left them out. The feed goes on, and the gap stays on
// record until [Feed.ResendGaps] or [Feed.DismissGaps].
type Gap struct {
	Table string
	// To is zero while the cause lasts.
	From, To time.Time
	Reason   string
	// Unsure marks a span in which Spez cannot tell whether anything was missed.
	Unsure bool
}

// String words the gap for an operator.
func (g Gap) String() string {
	return state.Gap{From: g.From, To: g.To, Reason: g.Reason}.Describe(g.Table)
}

// ResendGaps mends the ended gaps of the named tables, or of all, and returns how many.
// The feed sends every row that such a table now has: a scan starts again, and a stream
// takes a snapshot. Rows that were deleted in a gap are not found.
func (f Feed) ResendGaps(ctx context.Context, tables ...string) (int, error) {
	return f.closeGaps(ctx, tables, true)
}

// DismissGaps forgets the gaps of the named tables, or of all, and returns how many.
func (f Feed) DismissGaps(ctx context.Context, tables ...string) (int, error) {
	return f.closeGaps(ctx, tables, false)
}

func (f Feed) closeGaps(ctx context.Context, tables []string, resend bool) (closed int, err error) {
	feed, chosen, view, err := f.open(ctx, tables...)
	if err != nil {
		return 0, err
	}
	err = feed.Store.Change(ctx, "spez-gaps", view, func(v *state.View) (c state.Change, err error) {
		c, closed, err = feed.Settings.CloseGaps(v, chosen.IDs(), resend)
		return c, err
	})
	if err != nil {
		return 0, err
	}
	return closed, nil
}
