package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/feed"
)

func (a *app) statusCommand() *cobra.Command {
	var asJSON, units bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show positions, lag, owners, rejected rows, gaps and queue depths",
		Long: `Show positions, lag, owners, rejected rows, gaps and queue depths. It reads what
is stored in Spanner, so it works whether or not a replica runs.`,
		Example: `  spez status
  spez status --json | jq '.tables[].lag_seconds'`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withFeed(cmd.Context(), func(ctx context.Context, f *feed.Feed) error {
				s, err := f.Report(ctx)
				if err != nil {
					return err
				}
				if asJSON {
					out := json.NewEncoder(cmd.OutOrStdout())
					out.SetIndent("", "  ")
					return out.Encode(s)
				}
				return printStatus(cmd.OutOrStdout(), s, units)
			})
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	cmd.Flags().BoolVar(&units, "units", false, "also list each shard and stream partition")
	return cmd
}

func printStatus(out io.Writer, s feed.Status, units bool) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "Feed %s (%s) at %s\n", s.Feed, s.Source, s.Time.UTC().Format(time.RFC3339))
	printRows(w, "TABLE\tSTATE\tPOSITION\tLAG\tREJECTED\tOWNERS\tDESTINATION", s.Tables, func(t feed.Table) string {
		if t.BackfillTotal > 0 {
			t.State += ", " + feed.Share(t.BackfillRows, t.BackfillTotal)
		}
		return fmt.Sprintf("%s\t%s\t%s\t%d\t%s\t%s", t.Name, t.State, positionAndLag(t.Position, t.LagSeconds), t.Rejected,
			cmp.Or(strings.Join(t.Owners, ", "), "-"), cmp.Or(t.Destination, "-"))
	})
	printRows(w, "REPLICA\tUNITS", s.Replicas, func(r admin.Replica) string { return fmt.Sprintf("%s\t%d", r.Name, r.Units) })
	if units {
		printRows(w, "UNIT\tTABLE\tPOSITION\tLAG\tOWNER", s.Units, func(u feed.Unit) string {
			return fmt.Sprintf("%s %.24s\t%s\t%s\t%s", u.Kind, u.Name, cmp.Or(u.Table, "-"), positionAndLag(u.Position, u.LagSeconds), cmp.Or(u.Owner, "-"))
		})
	}
	printRows(w, "QUEUE\tDUE\tOLDEST\tIN FLIGHT\tDELAYED\tBLOCKED\tDEAD", s.Queues, func(q admin.Queue) string {
		return fmt.Sprintf("%s\t%d\t%v\t%d\t%d\t%d\t%d", q.Name, q.Due, roughly(q.OldestDueSeconds), q.InFlight, q.Delayed, q.Blocked, q.Dead)
	})
	printRows(w, "REJECTED ROW\tTABLE\tKEY\tCOMMITTED\tREASON", s.Rejects, func(r feed.Reject) string {
		return fmt.Sprintf("%s\t%s\t%s\t%s\t%s", r.ID, r.Table, printable(r.Key), stamp(r.CommitTime), printable(r.Reason))
	})
	if len(s.Rejects) > 0 {
		fmt.Fprintln(w, "\nMend the cause and run `spez rejects resend`, or give them up with `spez rejects dismiss`.")
	}
	printRows(w, "GAP IN\tFROM\tTO\tREASON", s.Gaps, func(g feed.Gap) string {
		to := "now"
		if !g.To.IsZero() {
			to = stamp(g.To)
		}
		return fmt.Sprintf("%s\t%s\t%s\t%s", g.Table, stamp(g.From), to, g.Reason)
	})
	if len(s.Gaps) > 0 {
		fmt.Fprintln(w, "\nChanges may have been missed. Mend the cause and run `spez gaps resend`, or accept it with `spez gaps dismiss`.")
	}
	if len(s.MixedShaping) > 0 {
		fmt.Fprintf(w, "\nReplicas filter, hash or route %s differently. Give them all the same settings.\n", strings.Join(s.MixedShaping, ", "))
	}
	return w.Flush()
}

// printRows prints nothing, not even the heading, if there are no rows.
func printRows[T any](w io.Writer, heading string, rows []T, format func(T) string) {
	if len(rows) > 0 {
		fmt.Fprintln(w, "\n"+heading)
	}
	for _, row := range rows {
		fmt.Fprintln(w, format(row))
	}
}

func positionAndLag(position time.Time, lagSeconds float64) string {
	if position.IsZero() {
		return "-\t-"
	}
	return fmt.Sprintf("%s\t%v", stamp(position), roughly(lagSeconds))
}

func roughly(seconds float64) time.Duration {
	return time.Duration(min(seconds, 9e9) * float64(time.Second)).Round(100 * time.Millisecond)
}

// printable keeps a row's key from moving the cursor or breaking the columns.
func printable(s string) string {
	if strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}
