package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/googleapis/gax-go/v2"
	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
)

func (a *app) feedsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "feeds",
		Short: "List, pause, resume or delete feeds",
		Long: `A feed is what the replicas with one feedName share: positions, rejected rows and
gaps. These commands need only its database, and none of its other settings.`,
		Example: "  spez feeds list\n  spez feeds pause billing",
	}
	var opts poller.DeleteOptions
	remove := a.feedsAction(&cobra.Command{
		Use:   "delete NAME",
		Short: "Forget a feed and its positions, for good",
		Long: `Forget a feed: its positions, destinations and history. Stop its replicas first. Its
topics and queues stay. A later run under the same name begins anew.`,
		Example: "  spez feeds delete trial",
		Args:    cobra.ExactArgs(1),
	}, "deleted", func(ctx context.Context, f poller.Feed) error {
		return withDeadline(ctx, func(ctx context.Context) error { return f.Delete(ctx, opts) })
	})
	remove.Flags().BoolVar(&opts.Force, "force", false, "delete it even if rejected rows or gaps are on record")
	cmd.AddCommand(a.feedsListCommand(), remove,
		a.feedsAction(&cobra.Command{
			Use:   "pause [NAME]",
			Short: "Stop a feed's sending, and leave its replicas running",
			Long: `Stop a feed's sending until it is resumed, also over restarts. It returns once the
replicas have finished what they had read. A change stream must be resumed before
its changes are older than its retention.`,
			Example: "  spez feeds pause billing",
			Args:    cobra.MaximumNArgs(1),
		}, "paused", pauseFeed),
		a.feedsAction(&cobra.Command{
			Use:     "resume [NAME]",
			Short:   "Let a paused feed go on from its positions",
			Example: "  spez feeds resume billing",
			Args:    cobra.MaximumNArgs(1),
		}, "resumed", func(ctx context.Context, f poller.Feed) error { return withDeadline(ctx, f.Resume) }))
	return cmd
}

func (a *app) feedsAction(
	cmd *cobra.Command, done string, act func(context.Context, poller.Feed) error,
) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		f, all, err := a.storedFeed(cmd.Context(), append(args, a.settings.FeedName)[0])
		if err != nil {
			return err
		} else if len(args) > 0 && args[0] == f.Name && f.Name != f.String() && listed(all, f.Name) {
			return fmt.Errorf("two feeds go by the name %s: write %s, or %[1]s@%[3]s", f.Name, f, f.State.DatabaseName())
		}
		if err := act(cmd.Context(), f); err != nil {
			return err
		}
		fmt.Fprintf(cmd.OutOrStdout(), "feed %s is %s\n", f, done)
		return nil
	}
	return cmd
}

// pauseFeed succeeds only once nothing more is being sent.
func pauseFeed(ctx context.Context, f poller.Feed) error {
	if err := withDeadline(ctx, f.Pause); err != nil {
		return err
	}
	for {
		s, err := f.Status(ctx)
		if err != nil {
			return fmt.Errorf("the pause is stored, but the replicas cannot be seen: %w", err)
		} else if s.PausedSince.IsZero() {
			return fmt.Errorf("feed %s was resumed meanwhile", f)
		}
		maps.DeleteFunc(s.ByReplica, func(_ string, r poller.ReplicaStatus) bool { return r.Paused })
		if len(s.ByReplica) == 0 {
			return nil
		} else if gax.Sleep(ctx, 200*time.Millisecond) != nil {
			return fmt.Errorf("the pause is stored, but %s may still be sending", strings.Join(slices.Sorted(maps.Keys(s.ByReplica)), ", "))
		}
	}
}

// feedLine is a line of `spez feeds list --json`, so fields are only ever added.
type feedLine struct {
	Feed        string    `json:"feed"`
	Source      string    `json:"source"`
	State       string    `json:"state"`
	Tables      int       `json:"tables"`
	Replicas    int       `json:"replicas"`
	LagSeconds  float64   `json:"lag_seconds"`
	Rejected    int64     `json:"rejected"`
	PausedSince time.Time `json:"paused_since,omitzero"`
	Error       string    `json:"error,omitempty"`
}

func (a *app) feedsListCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the feeds of the state database",
		Example: "  spez feeds list\n  spez feeds list --json | jq -r .feed",
		RunE: func(cmd *cobra.Command, _ []string) error {
			state, err := a.clients.State()
			if err != nil {
				return err
			}
			return withDeadline(cmd.Context(), func(ctx context.Context) error {
				feeds, err := poller.Feeds(ctx, state)
				if err != nil {
					return err
				}
				var lines []feedLine
				for _, f := range feeds {
					lines = append(lines, readFeedLine(ctx, f))
				}
				return printFeeds(cmd.OutOrStdout(), lines, asJSON)
			})
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a JSON object on a line for each feed")
	return cmd
}

// readFeedLine gives a feed the state of its worst table.
func readFeedLine(ctx context.Context, f poller.Feed) feedLine {
	s, err := feed.Stored(ctx, f)
	if err != nil {
		return feedLine{Feed: f.String(), State: "unreadable", Error: err.Error()}
	}
	line := feedLine{Feed: f.String(), Source: s.Source, State: admin.Running, Tables: len(s.Tables), Replicas: len(s.Replicas), PausedSince: s.PausedSince}
	switch {
	case s.View().Pausing():
		line.State = admin.Pausing
	case !s.PausedSince.IsZero():
		line.State = admin.Paused
	case len(s.Replicas) == 0:
		line.State = admin.Stopped
	}
	for _, t := range s.Tables {
		line.LagSeconds, line.Rejected = max(line.LagSeconds, t.LagSeconds), line.Rejected+t.Rejected
		if admin.Gravity(t.State) < admin.Gravity(line.State) {
			line.State = t.State
		}
	}
	return line
}

func printFeeds(out io.Writer, lines []feedLine, asJSON bool) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if !asJSON {
		fmt.Fprintln(w, "FEED\tSTATE\tSOURCE\tTABLES\tREPLICAS\tLAG\tREJECTED")
	}
	for _, l := range lines {
		if asJSON {
			_ = json.NewEncoder(w).Encode(l) // Flush reports a failed write
		} else if l.Error != "" {
			fmt.Fprintf(w, "%s\t%s\t%s\n", l.Feed, l.State, l.Error)
		} else {
			fmt.Fprintf(w, "%s\t%s\t%s\t%d\t%d\t%v\t%d\n", l.Feed, l.State, l.Source, l.Tables, l.Replicas, roughly(l.LagSeconds), l.Rejected)
		}
	}
	return w.Flush()
}
