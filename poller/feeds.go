package poller

import (
	"cmp"
	"context"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/capture"
	"github.com/spez/spez/poller/internal/state"
)

const defaultFeed = "default"

// ErrPaused is returned by a Run with [Config.Once] whose feed is paused.
var ErrPaused = capture.ErrPaused

// Feed is a handle on a feed's stored state. Unlike a [Poller] it needs none of the feed's settings.
type Feed struct {
	// State is the database that holds the state tables.
	State *spanner.Client
	// Name is the [Config.Feed], with the same default.
	Name string
	// SourceName is the full name of the database that the feed reads. It may be empty if that is State.
	SourceName string
}

// Feeds returns every feed that has run with its state in a database, by name.
func Feeds(ctx context.Context, state *spanner.Client) (feeds []Feed, err error) {
	keys, err := Feed{State: state}.store().Keys(ctx)
	for _, key := range keys {
		name, source, _ := strings.Cut(key, "@")
		feeds = append(feeds, Feed{State: state, Name: name, SourceName: source})
	}
	return feeds, err
}

// Feed returns the handle on the Poller's feed.
func (p *Poller) Feed() Feed {
	f := Feed{State: p.cfg.State, Name: p.cfg.Feed}
	if source := p.cfg.Source.DatabaseName(); source != f.State.DatabaseName() {
		f.SourceName = source
	}
	return f
}

// String returns the name, followed by an @ and the source if that is not the state database.
// Several sources may share one.
func (f Feed) String() string {
	name := cmp.Or(f.Name, defaultFeed)
	if f.SourceName == "" || f.SourceName == f.State.DatabaseName() {
		return name
	}
	return name + "@" + f.SourceName
}

func (f Feed) store() state.Store {
	return state.Store{Client: f.State, Feed: f.String(), Timeout: time.Minute}
}

// Pause has the feed's replicas finish what they have read, and read no more until [Feed.Resume].
// It returns before they have: see [ReplicaStatus.Paused]. A replica whose
// [ReplicaStatus.EarlierRelease] is set knows no pause, and runs the whole feed meanwhile.
//
// A pause loses nothing, unless it outlasts the retention of the feed's change stream.
func (f Feed) Pause(ctx context.Context) error {
	view, err := f.store().Brief(ctx)
	if err != nil {
		return err
	}
	return f.store().SetPaused(ctx, view.Time)
}

// Resume ends a pause. The feed goes on from its positions.
func (f Feed) Resume(ctx context.Context) error { return f.store().SetPaused(ctx, time.Time{}) }

// DeleteOptions are the choices of [Feed.Delete].
type DeleteOptions struct {
	// Force deletes a feed that has rejected rows or gaps on record.
	Force bool
}

// Delete forgets the feed: its positions, ties and history. A later run under its name begins anew.
// It refuses while any replica runs, and unless forced while rejected rows or gaps are on record.
func (f Feed) Delete(ctx context.Context, opts DeleteOptions) error {
	view, err := f.store().Brief(ctx)
	if err != nil {
		return err
	}
	return f.store().Delete(ctx, view.Time, opts.Force)
}
