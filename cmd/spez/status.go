package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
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
		Short: "Show problems, positions, lag, rejected rows, gaps and queue depths",
		Long: `Show problems, positions, lag, owners, rejected rows, gaps and queue depths. It reads
what is stored in Spanner, so it works whether or not a replica runs. Without
tableName it shows all the tables that the feed knows.`,
		Example: `  spez status
  spez status --json | jq '.tables[].lag_seconds'`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			s, err := a.readStatus(cmd.Context())
			if err != nil {
				return err
			} else if asJSON {
				out := json.NewEncoder(cmd.OutOrStdout())
				out.SetIndent("", "  ")
				err = out.Encode(s)
			} else {
				err = printStatus(cmd.OutOrStdout(), s, units)
			}
			// A script must not take the zeros of a queue that was not read for counts.
			for _, q := range s.Queues {
				if q.Error != "" {
					err = errors.Join(err, errors.New(q.Error))
				}
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	cmd.Flags().BoolVar(&units, "units", false, "also list each shard and stream partition")
	return cmd
}

func (a *app) readStatus(ctx context.Context) (s feed.Status, err error) {
	if len(a.settings.Tables) > 0 {
		err = a.withFeed(ctx, func(ctx context.Context, f *feed.Feed) (err error) {
			s, err = f.Report(ctx)
			return err
		})
		return s, err
	}
	f, _, err := a.storedFeed(ctx, a.settings.FeedName)
	if err != nil {
		return s, err
	}
	err = withDeadline(ctx, func(ctx context.Context) (err error) {
		if s, err = feed.Stored(ctx, f); err != nil {
			return err
		}
		s.Queues, err = feed.StoredDepths(ctx, f.State, s.Tables)
		return err
	})
	return s, err
}

func printStatus(out io.Writer, s feed.Status, units bool) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "Feed %s (%s) at %s\n", s.Feed, s.Source, s.Time.UTC().Format(time.RFC3339))
	advise := func(text string) { fmt.Fprintln(w, admin.Aim(text, s.View().Flags)) }
	var rejected int64
	printRows(w, "TABLE\tSTATE\tPOSITION\tLAG\tREJECTED\tOWNERS\tDESTINATION", s.Tables, func(t admin.SharedTable) string {
		rejected += t.Rejected
		return fmt.Sprintf("%s\t%s\t%s\t%d\t%s\t%s", t.Name, describeState(t), positionAndLag(t.Position, t.LagSeconds), t.Rejected,
			cmp.Or(strings.Join(t.Owners, ", "), "-"), cmp.Or(t.Destination, "-"))
	})
	printProblems(w, s.View())
	printRows(w, "REPLICA\tUNITS\tSTATE", s.Replicas, func(r admin.Replica) string {
		return fmt.Sprintf("%s\t%d\t%s", r.Name, r.Units, r.State)
	})
	if units {
		printRows(w, "UNIT\tTABLE\tPOSITION\tLAG\tOWNER", s.Units, func(u admin.Unit) string {
			return fmt.Sprintf("%s %.24s\t%s\t%s\t%s", u.Kind, u.Name, cmp.Or(u.Table, "-"), positionAndLag(u.Position, u.LagSeconds), cmp.Or(u.Owner, "-"))
		})
	}
	printRows(w, "QUEUE\tDUE\tOLDEST\tIN FLIGHT\tDELAYED\tBLOCKED\tDEAD", s.Queues, describeQueue)
	printRows(w, rejectsHeading, s.Rejects, describeReject)
	if more := rejected - int64(len(s.Rejects)); more > 0 {
		advise(fmt.Sprintf("and %d more: `spez rejects list` prints them all", more))
	}
	if len(s.Rejects) > 0 {
		advise("\nMend the cause and run `spez rejects resend --all`, or give them up with `spez rejects dismiss --all`.")
	}
	printRows(w, "GAP IN\tFROM\tTO\tREASON", s.Gaps, func(g admin.Gap) string {
		to := "now"
		if !g.To.IsZero() {
			to = stamp(g.To)
		}
		return fmt.Sprintf("%s\t%s\t%s\t%s", g.Table, stamp(g.From), to, g.Reason)
	})
	if len(s.Gaps) > 0 {
		advise("\nChanges may have been missed: " + admin.GapFix("--all") + ".")
	}
	if len(s.MixedShaping) > 0 {
		fmt.Fprintf(w, "\nReplicas filter, hash or route %s differently. Give them all the same settings.\n", strings.Join(s.MixedShaping, ", "))
	}
	return w.Flush()
}

func describeState(t admin.SharedTable) string {
	state := t.State
	if len(t.WaitsFor) > 0 {
		state += " for " + strings.Join(t.WaitsFor, ", ")
	}
	if t.BackfillTotal > 0 {
		state += ", " + feed.Share(t.BackfillRows, t.BackfillTotal)
	}
	if t.BackfillSecondsLeft > 0 {
		state += fmt.Sprintf(", %v left", roughly(t.BackfillSecondsLeft))
	}
	return state
}

// printProblems says what is wrong, since when, and what to do.
func printProblems(w io.Writer, f admin.Feed) {
	say := func(subject string, p admin.Problem) {
		since := p.Since.UTC().Format(time.RFC3339)
		fmt.Fprintf(w, "\n%s since %s, on %s: %s\n", subject, since, p.Replica, printable(p.What))
		fmt.Fprintf(w, "  To do: %s\n", printable(admin.Aim(cmp.Or(p.Fix, "-"), f.Flags)))
	}
	if !f.PausedSince.IsZero() {
		state := admin.Paused
		if f.Pausing() {
			state = admin.Pausing
		}
		fmt.Fprintf(w, "\nThe feed is %s since %s: %s.\n", state, f.PausedSince.UTC().Format(time.RFC3339), admin.PauseFix(f))
	}
	if f.Exit.What != "" {
		say("The feed is stopped", f.Exit)
	}
	if f.PeerExit.What != "" {
		say("A replica is stopped", f.PeerExit)
	}
	for _, t := range f.Tables {
		if t.Problem.What != "" {
			say(t.Name+" is "+t.State, t.Problem)
		}
	}
}

func describeQueue(q admin.Queue) string {
	if q.Error != "" {
		return fmt.Sprintf("%s\t-\t-\t-\t-\t-\t-\t%s", q.Name, q.Error)
	}
	line := fmt.Sprintf("%s\t%d\t%v\t%d\t%d\t%d\t%d", q.Name, q.Due, roughly(q.OldestDueSeconds), q.InFlight, q.Delayed, q.Blocked, q.Dead)
	if q.Paused {
		line += "\tpaused since " + q.PausedSince.UTC().Format(time.RFC3339)
	}
	return line
}

const rejectsHeading = "REJECTED ROW\tTABLE\tKEY\tCOMMITTED\tREASON"

func describeReject(r admin.Reject) string {
	return fmt.Sprintf("%s\t%s\t%s\t%s\t%s", r.ID, r.Table, printable(r.Key), stamp(r.CommitTime), printable(r.Reason))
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
