// Spez turns writes to Cloud Spanner into events, and works with the queues
// and archives that they go to. Run "spez help" for its commands.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/brief"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/console"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal kills
	os.Exit(execute(ctx, os.Args[1:]))
}

// usageError is a mistake on the command line.
type usageError struct{ error }

// usagef returns an error that makes the process exit with code 2.
func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// execute runs one command and returns the exit code.
func execute(ctx context.Context, args []string) int {
	a := &app{console: console.New(os.Stderr)}
	root := a.rootCommand()
	addHelp(root)
	addCompletion(root)
	cmd := root
	args, err := config.Respell(args)
	if err == nil {
		root.SetArgs(args)
		cmd, err = root.ExecuteContextC(ctx)
	}
	interrupted := ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx)) || status.Code(err) == codes.Canceled)
	_, endless := cmd.Annotations[runsUntilStopped]
	once, _ := cmd.Flags().GetBool("once") // most commands have no such flag
	switch {
	case interrupted && (!endless || once):
		err = fmt.Errorf("interrupted before it had finished: %w", err)
	case err == nil && once && ctx.Err() != nil:
		err = errors.New("interrupted before it had finished")
	case err == nil || interrupted:
		return 0
	}

	message := strings.ReplaceAll(strings.TrimSpace(brief.Message(err.Error())), "\n", "\n      ")
	fmt.Fprintln(a.console, "spez:", a.aim(message))
	if host := os.Getenv("SPANNER_EMULATOR_HOST"); host != "" && unanswered(err) && cmd.Name() != "wait" {
		fmt.Fprintf(a.console, "SPANNER_EMULATOR_HOST is %s. Is that emulator, or `spez dev`, still running?\n", host)
	}
	if _, ok := errors.AsType[*config.Error](err); ok {
		return 2
	}
	if _, ok := errors.AsType[usageError](err); ok || a.settings == nil {
		fmt.Fprintf(a.console, "Run '%s --help' for usage.\n", cmd.CommandPath())
		return 2
	}
	return 1
}

// aim adds --feed-name to the commands in a text, unless the feed is the default one.
func (a *app) aim(text string) string {
	if s := a.settings; s != nil && s.FeedName != "" && s.FeedName != "default" {
		return admin.Aim(text, "--feed-name "+s.FeedName)
	}
	return text
}

func unanswered(err error) bool {
	code := status.Code(err)
	return code == codes.DeadlineExceeded || code == codes.Unavailable || errors.Is(err, context.DeadlineExceeded)
}
