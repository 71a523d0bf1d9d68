package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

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
		Short:   "Make dead letters due again: those with these keys, or all",
		Example: "  spez queue redrive jobs order-7\n  spez queue redrive jobs --all",
	}, "redriven", func(ctx context.Context, q *queue.Queue, keys []string, _ bool) (int, error) {
		if len(keys) > 0 {
			return q.Redrive(ctx, keys...)
		}
		return q.RedriveAll(ctx)
	})
}

func (a *app) queuePurge() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "purge NAME [KEY...]",
		Short: "Delete dead letters: those with these keys, or all",
		Long: `Delete the dead letters with these keys, or with --all every one. With neither, it
asks first on a terminal. Elsewhere it warns, and deletes every one.`,
		Example: "  spez queue purge jobs order-7\n  spez queue purge jobs --all",
	}
	return a.onDeadLetters(cmd, "purged", func(ctx context.Context, q *queue.Queue, keys []string, all bool) (int, error) {
		switch {
		case len(keys) > 0:
			return q.Purge(ctx, keys...)
		case all:
		case !a.console.Terminal() || !term.IsTerminal(int(os.Stdin.Fd())):
			a.log.Warn("no key was given, so every dead letter is deleted: pass --all if that is meant", "queue", q.Name())
		case !a.confirm(ctx, "Delete every dead letter of "+q.Name()+"?"):
			return 0, errors.New("nothing was deleted: give keys, or pass --all")
		}
		return q.PurgeAll(ctx)
	})
}

// confirm asks at the terminal. A signal is a no.
func (a *app) confirm(ctx context.Context, question string) bool {
	fmt.Fprint(a.console, question, " [y/N] ")
	answer := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		answer <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case word := <-answer:
		return word == "y" || word == "yes"
	case <-ctx.Done():
		return false
	}
}

func (a *app) onDeadLetters(cmd *cobra.Command, done string, act func(ctx context.Context, q *queue.Queue, keys []string, all bool) (int, error)) *cobra.Command {
	all := cmd.Flags().Bool("all", false, "every dead letter")
	return a.onQueue(cmd, func(ctx context.Context, q *queue.Queue) error {
		keys := cmd.Flags().Args()[1:]
		if *all && len(keys) > 0 {
			return usagef("give keys or --all, not both")
		}
		n, err := act(ctx, q, keys, *all)
		if err == nil || n > 0 {
			fmt.Fprintf(cmd.OutOrStdout(), "dead letters %s: %d\n", done, n)
		}
		if err == nil && n < len(keys) {
			return fmt.Errorf("%d of the keys name no dead letter: `spez queue dead %s` lists them", len(keys)-n, q.Name())
		}
		return err
	})
}
