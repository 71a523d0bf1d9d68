package poller

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/capture"
	"github.com/spez/spez/poller/internal/monitor"
	"github.com/spez/spez/poller/internal/state"
	"github.com/spez/spez/poller/internal/store"
	"github.com/spez/spez/poller/internal/tableplan"
)

const defaultFeed = "default"

// ErrPaused is returned by a Run with [Config.Once] whose feed is paused.
var ErrPaused = capture.ErrPaused

var errNoSettings = errors.New("poller: this needs the feed's settings: get the Feed from Poller.Feed")

// Feed is a handle on a feed's stored state, whether or not it runs in this process. To see, pause or delete a
// feed, its name is enough. To move its positions or send rows again, get the handle from [Poller.Feed],
// which has the settings.
type Feed struct {
	// State is the database that holds the state tables.
	State *spanner.Client
	// Name is the [Config.Feed], with the same default.
	Name string
	// SourceName is the full name of the database that the feed reads. It may be empty if that is State.
	SourceName string

	wiring *wiring // or nil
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
	cfg := p.wiring.cfg
	f := Feed{State: cfg.State, Name: cfg.Feed, wiring: p.wiring}
	if source := cfg.Source.DatabaseName(); source != f.State.DatabaseName() {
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

func (f Feed) store() store.Store {
	if f.wiring != nil {
		return f.wiring.store
	}
	return store.Store{Client: f.State, Feed: f.String(), Timeout: time.Minute}
}

// open returns the feed as its settings have it, some of its tables or all if none is named, and its state.
func (f Feed) open(ctx context.Context, tables ...string) (*monitor.Feed, tableplan.Tables, *state.View, error) {
	if f.wiring == nil {
		return nil, nil, nil, errNoSettings
	}
	feed, err := f.wiring.whole(ctx)
	if err != nil {
		return nil, nil, nil, err
	}
	chosen, err := choose(feed, tables...)
	if err != nil {
		return nil, nil, nil, err
	}
	view, err := feed.Store.View(ctx)
	return feed, chosen, view, err
}

// openToSend is open for a command that needs the sinks.
func (f Feed) openToSend(ctx context.Context) (*monitor.Feed, *state.View, error) {
	if f.wiring == nil {
		return nil, nil, errNoSettings
	}
	if err := f.wiring.requireSinks(); err != nil {
		return nil, nil, err
	}
	feed, err := f.wiring.whole(ctx)
	if err != nil {
		return nil, nil, err
	}
	view, err := feed.Open(ctx)
	return feed, view, err
}

// Pause has the feed's replicas finish what they have read, and read no more until [Feed.Resume].
// It returns before they have: see [ReplicaStatus.Paused].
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

// Delete forgets the feed: its positions, destinations and history. A later run under its name begins anew.
// It refuses while any replica runs, and unless forced while rejected rows or gaps are on record.
func (f Feed) Delete(ctx context.Context, opts DeleteOptions) error {
	view, err := f.store().Brief(ctx)
	if err != nil {
		return err
	}
	return f.store().Delete(ctx, view.Time, opts.Force)
}
