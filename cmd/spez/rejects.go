package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
)

func (a *app) rejectsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rejects",
		Short: "List rejected rows, send them again, or dismiss them",
		Long: `A row that the sink can never take, such as one over Pub/Sub's size limit, is
recorded and passed over. It stays on record until it is resent or dismissed.`,
		Example: "  spez rejects resend --all",
	}
	cmd.AddCommand(
		a.rejectsListCommand(),
		a.rejectsAction(&cobra.Command{
			Use:   "resend [ID...]",
			Short: "Send rejected rows again, as they are now",
			Long: `Send rejected rows again, as they are now. --exclude-columns and --include-columns
apply on top of the feed's own lists: a resend can only leave out more.`,
			Annotations: map[string]string{narrowsColumns: ""},
			Example: `  spez rejects resend --all
  spez rejects resend --table Orders --exclude-columns Scan`,
		}, true, func(ctx context.Context, out io.Writer, f *feed.Feed, filter poller.RejectFilter) (int, error) {
			r, err := f.Feed().Resend(ctx, filter)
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
			n, err := f.Feed().Dismiss(ctx, filter)
			fmt.Fprintln(out, "rejected rows dismissed:", n)
			return n, err
		}))
	return cmd
}

func (a *app) rejectsListCommand() *cobra.Command {
	var table string
	var asJSON bool
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "Print every rejected row's ID, key and reason",
		Example: "  spez rejects list --table Orders\n  spez rejects list --json | jq -r .key",
		RunE: func(cmd *cobra.Command, _ []string) error {
			f, _, err := a.storedFeed(cmd.Context(), a.settings.FeedName)
			if err != nil {
				return err
			}
			return printRejects(cmd.Context(), cmd.OutOrStdout(), f, table, asJSON)
		},
	}
	cmd.Flags().StringVar(&table, "table", "", "only the rows of this `TABLE`")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a JSON object on a line for each row")
	return cmd
}

// printRejects prints the rejected rows of one table, or of all, a page at a time.
func printRejects(ctx context.Context, out io.Writer, f poller.Feed, table string, asJSON bool) error {
	const pageSize = 500
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if !asJSON {
		fmt.Fprintln(w, rejectsHeading)
	}
	for after := (poller.Reject{Table: table}); ; {
		var page []poller.Reject
		err := withDeadline(ctx, func(ctx context.Context) (err error) {
			page, err = f.Rejects(ctx, after, pageSize)
			return err
		})
		if err != nil {
			return err
		}
		for _, r := range page {
			switch {
			case table != "" && !sameTable(r.Table, table):
				return w.Flush()
			case asJSON:
				_ = json.NewEncoder(w).Encode(admin.Reject(r)) // Flush reports a failed write
			default:
				fmt.Fprintln(w, describeReject(admin.Reject(r)))
			}
			after = r
		}
		if err := w.Flush(); err != nil || len(page) == 0 {
			return err
		}
	}
}

func sameTable(a, b string) bool { return config.Fold(a) == config.Fold(b) }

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
		f, err := a.newFeed(feed.Config{Sinks: sends})
		if err != nil {
			return err
		}
		filter.IDs = ids
		n, err := act(cmd.Context(), cmd.OutOrStdout(), f, filter)
		if err == nil && n < len(ids) {
			return fmt.Errorf("%d of the IDs name no rejected row of feed %s: `spez rejects list` prints them", len(ids)-n, a.settings.FeedName)
		}
		return err
	}
	return cmd
}
