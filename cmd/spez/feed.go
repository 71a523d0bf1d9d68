package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spez/spez/cmd/spez/internal/feed"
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
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	if err = f(ctx, configured); err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("no answer from Spanner in %v: check the network, and SPANNER_EMULATOR_HOST if it is set: %w", answerTimeout, err)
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
