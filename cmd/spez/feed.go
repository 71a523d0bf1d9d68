package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
)

// answerTimeout ends a short command that Google's clients would retry for ever.
const answerTimeout = time.Minute

// newFeed returns the configured feed. The caller fills in only the options of cfg.
func (a *app) newFeed(cfg feed.Config) (*feed.Feed, error) {
	cfg.Settings, cfg.Clients, cfg.Logger = a.settings, a.clients, a.log
	return feed.New(cfg)
}

// withFeed calls f on the configured feed, without its sinks, and under a deadline.
func (a *app) withFeed(ctx context.Context, f func(context.Context, *feed.Feed) error) error {
	configured, err := a.newFeed(feed.Config{})
	if err != nil {
		return err
	}
	return withDeadline(ctx, func(ctx context.Context) error { return f(ctx, configured) })
}

// eachTable calls visit for the table that cmd's argument names, or else for each configured one, under one deadline.
func (a *app) eachTable(
	cmd *cobra.Command, cfg feed.Config, visit func(ctx context.Context, f *feed.Feed, table string) error,
) error {
	if args := cmd.Flags().Args(); len(args) == 1 {
		a.settings.Tables = []config.Table{a.settings.Table(args[0])}
	}
	f, err := a.newFeed(cfg)
	if err != nil {
		return err
	}
	return withDeadline(cmd.Context(), func(ctx context.Context) error {
		tables, err := f.Tables(ctx)
		for i := 0; err == nil && i < len(tables); i++ {
			err = visit(ctx, f, tables[i])
		}
		return err
	})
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
