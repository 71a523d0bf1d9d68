package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
)

// answerTimeout ends a short command that Google's clients would retry for ever.
const answerTimeout = time.Minute

// withFeed calls f on the configured feed, without its sinks, and under a deadline.
func (a *app) withFeed(ctx context.Context, f func(context.Context, *feed.Feed) error) error {
	return a.withFeedOf(ctx, feed.Config{}, f)
}

func (a *app) withFeedOf(ctx context.Context, cfg feed.Config, f func(context.Context, *feed.Feed) error) error {
	cfg.Settings, cfg.Clients, cfg.Logger = a.settings, a.clients, a.log
	configured, err := feed.New(cfg)
	if err != nil {
		return err
	}
	return withDeadline(ctx, func(ctx context.Context) error { return f(ctx, configured) })
}

// storedFeed returns a feed that has run, and whose settings are not needed. The feed is of
// the configured source, unless an @ and another database's full name follow its name.
func (a *app) storedFeed(ctx context.Context, name string) (f poller.Feed, all []poller.Feed, err error) {
	if f.Name, f.SourceName, _ = strings.Cut(name, "@"); f.SourceName == "" {
		f.SourceName, err = a.clients.DatabaseName(a.settings.DBName)
	}
	if err == nil {
		f.State, err = a.clients.State()
	}
	if err != nil {
		return f, nil, err
	}
	err = withDeadline(ctx, func(ctx context.Context) (err error) {
		all, err = poller.Feeds(ctx, f.State)
		return err
	})
	if err == nil && !listed(all, f.String()) {
		err = fmt.Errorf("feed %s has never run: `spez feeds list` names those that have", f)
	}
	return f, all, err
}

func listed(feeds []poller.Feed, name string) bool {
	return slices.ContainsFunc(feeds, func(f poller.Feed) bool { return f.String() == name })
}

// withDeadline calls f, and ends it after answerTimeout, or sooner if ctx has a deadline of its own.
func withDeadline(ctx context.Context, f func(context.Context) error) (err error) {
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	deadline, _ := ctx.Deadline()
	if err = f(ctx); err != nil && !time.Now().Before(deadline) { // a call may end by its deadline before ctx says so
		waited := max(0, deadline.Sub(began)).Round(100 * time.Millisecond)
		return fmt.Errorf("no answer from Spanner in the %v before the deadline: check the network, and SPANNER_EMULATOR_HOST if it is set: %w", waited, err)
	}
	return err
}

// stamp spells a position in full, so that it can be given to rewind.
func stamp(t time.Time) string {
	if t.IsZero() {
		return "the beginning"
	}
	return t.UTC().Format(time.RFC3339Nano)
}
