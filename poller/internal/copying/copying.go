// Package copying keeps a feed's copies right. It tells each how far the sink has confirmed
// all changes, has it follow the source's schema, and holds what the copy says of itself against
// the feed's state. Where the two do not fit, it rewinds the feed or resyncs the table.
//
// Every replica runs a Driver, and none leads. Each decision rests on one [copysink.Status]
// and on a view of the state from after it, and the copy refuses it if that status is stale.
package copying

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/spez/spez/internal/outage"
	"github.com/spez/spez/poller/copysink"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/tableplan"
)

// idle is how often a replica looks at the copies while there is nothing for it to pass on.
const idle = 3 * time.Second

// Copy is a destination that holds the present rows of some of the feed's tables.
type Copy struct {
	Keeper copysink.Keeper
	Tables tableplan.Tables
}

// Config configures a [Driver].
type Config struct {
	Feed *monitor.Feed
	// Owner names the feed, as its batches do.
	Owner  string
	Copies []Copy
	// Timeout bounds a call to a copy. A step that needs more gets twice as much each time.
	Timeout time.Duration
	Log     *slog.Logger

	// Refresh brings the feed's history up to the present.
	Refresh func(context.Context) error
	// Changed is called once the driver has moved the feed's units, and Advanced once it has stored how far a copy is.
	Changed, Advanced func()
	// Done is told how each pass over a copy has ended, and the last time that it was to advance to.
	// The error is worded as a problem unless it is an outage.
	Done func(ctx context.Context, c Copy, tried time.Time, err error)
}

// Driver drives one replica's side of a feed's copies.
type Driver struct {
	cfg   Config
	ids   []string // of all their tables
	wakes chan struct{}

	// The rest belongs to Start, and then to Run.
	copies []*driven
	schema schema
}

// driven is a copy, and what the driver remembers of it.
type driven struct {
	Copy
	// status, if set, is from after the last change that this replica made.
	status *copysink.Status
	// place is its last [copysink.Status.Place].
	place string
	// tried is the time of its last step.
	tried time.Time
	// stepTimeout is how long a step may take.
	stepTimeout time.Duration
	outage      *outage.Tracker
}

// New returns a Driver. It makes no calls.
func New(cfg Config) *Driver {
	d := &Driver{cfg: cfg, wakes: make(chan struct{}, 1)}
	for _, c := range cfg.Copies {
		d.ids = append(d.ids, c.Tables.IDs()...)
		tracker := outage.New(cfg.Log.With("copy", c.Keeper.Name()), "copy")
		d.copies = append(d.copies, &driven{Copy: c, stepTimeout: cfg.Timeout, outage: tracker})
	}
	return d
}

// Start readies the copies for rows, and refuses one that is another feed's. It must succeed before any is sent.
func (d *Driver) Start(ctx context.Context) error {
	if len(d.copies) == 0 {
		return nil
	}
	if _, err := d.LeaveExpired(ctx); err != nil {
		return err
	}
	if _, err := d.checkSchema(ctx); err != nil {
		return err
	}
	for _, c := range d.copies {
		for again := true; again; {
			var err error
			again, err = d.pass(ctx, c, false)
			if held, ok := errors.AsType[*copysink.Held](err); ok && held.Passing {
				break // rows can be staged meanwhile, and Run reports it
			} else if err != nil {
				return asProblem(c.Copy, err)
			}
		}
	}
	return nil
}

// Run keeps the copies up with the feed until ctx ends.
func (d *Driver) Run(ctx context.Context) {
	for again := false; len(d.copies) > 0; {
		if !again {
			select {
			case <-d.wakes:
			case <-time.After(idle):
			case <-ctx.Done():
			}
		}
		again = false
		for _, c := range d.copies {
			more, err := d.pass(ctx, c, true)
			if ctx.Err() != nil {
				return
			}
			again = again || more
			d.report(ctx, c, more, err)
		}
	}
}

func (d *Driver) report(ctx context.Context, c *driven, more bool, err error) {
	if err == nil && more {
		return // a trouble ends only with a whole pass
	}
	d.cfg.Done(ctx, c.Copy, c.tried, asProblem(c.Copy, err))
	if err == nil {
		c.outage.Succeeded(ctx)
		return
	}
	_ = c.outage.Wait(ctx, err) // Run sees for itself if ctx has ended
	d.wake()
}

// Saw tells the driver of the state after a tick. It acts at once unless another replica has passed that on already.
func (d *Driver) Saw(v *state.View) {
	through := confirmed(v)
	if slices.ContainsFunc(d.ids, func(id string) bool { return v.Copied[id].Complete().Before(through) }) {
		d.wake()
	}
}

func (d *Driver) wake() {
	select {
	case d.wakes <- struct{}{}:
	default:
	}
}

// confirmed returns the time up to which the sink has confirmed all that it will ever be sent.
// A snapshot may yet send rows as of its barrier.
func confirmed(v *state.View) time.Time {
	through, _ := v.Watermark("")
	for _, u := range v.Units {
		if u.Kind.HasWatermark() && u.Position.Time.Before(through) {
			through = u.Position.Time
		}
	}
	if barrier := v.Barrier(); !barrier.IsZero() && !through.Before(barrier) {
		through = barrier.Add(-time.Nanosecond)
	}
	return through.Truncate(time.Microsecond)
}

// HandOver makes a feed the owner of a copy's tables that are another's. Its next run resyncs them.
// A migrated table has no owner on record, and counts as another's if the feed is new.
func HandOver(ctx context.Context, owner string, isNew bool, c Copy) error {
	for {
		status, err := c.Keeper.Inspect(ctx, owner, names(c.Tables))
		if err != nil {
			return err
		}
		migrated := slices.ContainsFunc(slices.Collect(maps.Values(status.Records)), unowned)
		if checkOwner(owner, c, status) == nil && (!isNew || !migrated) {
			return nil
		}
		var tables []copysink.Table
		for _, name := range slices.Sorted(maps.Keys(status.Records)) {
			// To prepare a copy accepts it as it is, so a restored one must not be believed afterwards.
			if r := status.Records[name]; r.Feed != owner || status.Restored {
				r.Feed = owner
				tables = append(tables, copysink.Table{Name: name,
					Record: disowned(r, "its copy was handed over from another feed")})
			}
		}
		if err := c.Keeper.Prepare(ctx, owner, status, tables); !errors.Is(err, copysink.ErrStale) {
			return err
		}
	}
}

// CheckOwner returns a problem if a copy is another feed's.
func CheckOwner(ctx context.Context, owner string, c Copy) error {
	status, err := c.Keeper.Inspect(ctx, owner, names(c.Tables))
	if err != nil {
		return err
	}
	return checkOwner(owner, c, status)
}

func names(tables tableplan.Tables) (list []string) {
	for _, t := range tables {
		list = append(list, t.Name)
	}
	return list
}
