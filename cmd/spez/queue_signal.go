package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/spf13/cobra"

	"github.com/spez/spez/queue"
	"github.com/spez/spez/queue/workflow"
)

var signalFates = map[workflow.Fate]string{
	workflow.Taken:  "the run has the signal",
	workflow.Early:  "no run has that key: the signal is kept for seven days, for one that starts",
	workflow.Late:   "the signal came too late: its wait has timed out, or the run has ended",
	workflow.Repeat: "the run has a signal of that name already, and keeps that one",
}

func (a *app) queueSignal() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "signal NAME KEY SIGNAL",
		Short: "Send a signal to a workflow's run",
		Long:  "It exits 1 if the signal changes nothing, since it is late or a repeat.",
		Example: `  spez queue signal orders order-7 shipped --payload '{"Tracking": "Z-1"}'
  spez queue signal orders order-7 approved`,
	}
	payload := cmd.Flags().String("payload", "null", "the signal's value, as `JSON`")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		if !json.Valid([]byte(*payload)) {
			return usagef(`--payload is not JSON: write a text with its quotes, as '"text"'`)
		}
		fate, err := workflow.Deliver(ctx, q, cmd.Flags().Arg(1), cmd.Flags().Arg(2), json.RawMessage(*payload))
		if err != nil {
			return err
		}
		if fate == workflow.Late || fate == workflow.Repeat {
			return errors.New(signalFates[fate])
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), signalFates[fate])
		return err
	})
}

func (a *app) queueSignalSQL() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "signal-sql NAME",
		Short: "Print an INSERT that signals a workflow's run from any language",
		Long: `Prints one statement, for a program to run in its own transaction. Its parameters
are the strings @key, @signal and @payload, which is JSON. In the PostgreSQL
dialect they are $1, $2 and $3.`,
		Example: "  spez queue signal-sql orders",
	}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		if err := q.Check(ctx); err != nil {
			return err
		}
		return a.printSQL(cmd, func(d databasepb.DatabaseDialect) string {
			statement, _ := workflow.SignalSQL(d, q.Name()) // onQueue has checked the name
			return statement
		})
	})
}
