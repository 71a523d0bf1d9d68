package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
)

func (a *app) rejectsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rejects",
		Short: "Send rejected rows again, or dismiss them",
		Long: `A row that the sink can never take, such as one over Pub/Sub's size limit, is
recorded and passed over. "spez status" lists these rows with their IDs.`,
		Example: "  spez rejects resend --all",
	}
	cmd.AddCommand(
		a.rejectsAction(&cobra.Command{
			Use:   "resend [ID...]",
			Short: "Send rejected rows again, as they are now",
			Long: `Send rejected rows again, as they are now. --exclude-columns and --include-columns
apply on top of the feed's own lists: a resend can only leave out more.`,
			Annotations: map[string]string{narrowsColumns: ""},
			Example: `  spez rejects resend --all
  spez rejects resend --table Orders --exclude-columns Scan`,
		}, true, func(ctx context.Context, out io.Writer, f *feed.Feed, filter poller.RejectFilter) (int, error) {
			r, err := f.ResendReport(ctx, filter)
			if fmt.Fprintln(out, "rejected rows resent:", r.Sent); r.Outdated > 0 {
				fmt.Fprintln(out, "cleared with nothing to send, since the row was deleted or written again:", r.Outdated)
			}
			return r.Sent + r.Outdated, err
		}),
		a.rejectsAction(&cobra.Command{
			Use:     "dismiss [ID...]",
			Short:   "Forget rejected rows without sending them",
			Example: "  spez rejects dismiss --table Orders",
		}, false, func(ctx context.Context, out io.Writer, f *feed.Feed, filter poller.RejectFilter) (int, error) {
			n, err := f.Dismiss(ctx, filter)
			fmt.Fprintln(out, "rejected rows dismissed:", n)
			return n, err
		}))
	return cmd
}

func (a *app) rejectsAction(cmd *cobra.Command, sends bool, act func(context.Context, io.Writer, *feed.Feed, poller.RejectFilter) (int, error)) *cobra.Command {
	var filter poller.RejectFilter
	cmd.Flags().StringSliceVar(&filter.Tables, "table", nil, "the rejected rows of this `TABLE`; may be repeated")
	cmd.Flags().BoolVar(&filter.All, "all", false, "all the feed's rejected rows")
	cmd.Args = func(_ *cobra.Command, ids []string) error {
		if filter.All == (len(ids)+len(filter.Tables) > 0) {
			return usagef("choose the rows by ID or --table, or else pass --all")
		}
		return nil
	}
	cmd.RunE = func(cmd *cobra.Command, ids []string) error {
		f, err := feed.New(feed.Config{Settings: a.settings, Clients: a.clients, Sinks: sends, Logger: a.log})
		if err != nil {
			return err
		}
		filter.IDs = ids
		n, err := act(cmd.Context(), cmd.OutOrStdout(), f, filter)
		if err == nil && n < len(ids) {
			return fmt.Errorf("%d of the IDs name no rejected row of feed %s: `spez status` lists them", len(ids)-n, a.settings.FeedName)
		}
		return err
	}
	return cmd
}
