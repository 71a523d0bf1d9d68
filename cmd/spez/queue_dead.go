package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spez/spez/cmd/spez/internal/queueline"
	"github.com/spez/spez/queue"
)

func (a *app) queueDead() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "dead NAME",
		Short:   "Print dead letters as JSON lines, with their last errors",
		Example: "  spez queue dead jobs | jq -r .last_error",
	}
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		for d, err := range q.DeadLetters(ctx) {
			if err != nil {
				return err
			}
			line := queueline.From(d.Envelope)
			line.Attempts, line.LastError, line.DiedAt = d.Attempts, d.LastError, d.DiedAt.UTC()
			if err := line.Print(cmd.OutOrStdout()); err != nil {
				return err
			}
		}
		return nil
	})
}

func (a *app) queueRedrive() *cobra.Command {
	return a.onDeadLetters(&cobra.Command{
		Use:     "redrive NAME [KEY...]",
		Short:   "Make dead letters due again: those with these keys, or --all",
		Example: "  spez queue redrive jobs order-7\n  spez queue redrive jobs --all",
	}, "redriven", (*queue.Queue).Redrive, (*queue.Queue).RedriveAll)
}

func (a *app) queuePurge() *cobra.Command {
	return a.onDeadLetters(&cobra.Command{
		Use:     "purge NAME [KEY...]",
		Short:   "Delete dead letters: those with these keys, or --all",
		Example: "  spez queue purge jobs order-7\n  spez queue purge jobs --all",
	}, "purged", (*queue.Queue).Purge, (*queue.Queue).PurgeAll)
}

// onDeadLetters makes cmd act on the dead letters that are named. No key never means all of them,
// since an unset shell variable gives none.
func (a *app) onDeadLetters(
	cmd *cobra.Command, done string, some keysAction, every func(*queue.Queue, context.Context) (int, error),
) *cobra.Command {
	all := cmd.Flags().Bool("all", false, "every dead letter")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) (err error) {
		keys, n := keysOf(cmd), 0
		switch {
		case *all && len(keys) > 0:
			return usagef("give keys or --all, not both")
		case *all:
			n, err = every(q, ctx)
		case len(keys) == 0:
			return usagef("give the keys of dead letters, or --all for every one")
		default:
			n, err = some(q, ctx, keys...)
		}
		if err == nil || n > 0 {
			fmt.Fprintf(cmd.OutOrStdout(), "dead letters %s: %d\n", done, n)
		}
		if err == nil && n < len(keys) {
			return fmt.Errorf("%d of the keys name no dead letter: `spez queue dead %s` lists them", len(keys)-n, q.Name())
		}
		return err
	})
}
